# SPDX-License-Identifier: Apache-2.0
"""JAX and CuPy compute on files in place."""

from pathlib import Path

import tap
from shared import Case

from fs import mount


class Arrays(Case):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.jax, cls.cupy = cls.new_worker(), cls.new_worker()

    def test_jax_multiplies_a_read_only_file(self):
        self.jax.call("array_jobs.jax_in_place", self.dev / "read", "float32", False)

    def test_jax_multiplies_a_writable_file_of_bfloat16(self):
        self.jax.call("array_jobs.jax_in_place", self.dev / "write", "bfloat16", True)

    def test_jax_saves_and_loads_a_checkpoint(self):
        self.jax.call("array_jobs.jax_checkpoint", self.dev / "checkpoint")

    def test_cupy_multiplies_a_read_only_file_through_dlpack(self):
        self.cupy.call("array_jobs.cupy_in_place", self.dev / "dlpack", "from_dlpack")

    def test_cupy_multiplies_a_read_only_file_through_the_array_interface(self):
        self.cupy.call("array_jobs.cupy_in_place", self.dev / "interface", "asarray")

    def test_cupy_pool_reuses_its_file_and_then_frees_it(self):
        self.need_gpu("CuPy's allocator")
        counts, path = self.cupy.call("array_jobs.cupy_pool", self.dev)
        self.assertEqual([1, 1, 1, 1], counts)
        self.assertTrue(mount.eventually(lambda: not Path(path).exists()), path)


if __name__ == "__main__":
    tap.main()
