# SPDX-License-Identifier: Apache-2.0
"""Frameworks under `gpumem run --swappable`, two at a time on a device that holds only one.

The second of each pair is recalled after every call, so it crashes if any of its work reaches the
GPU around the gate. Both must give the results of a third that runs alone.
"""

import os

import tap
from shared import COMMAND, MIB, Case
from worker import together

DEVICE_SIZE = 2048 * MIB if tap.ON_GPU else 16 * MIB
BALLAST = DEVICE_SIZE // 16 * 9
PYTORCH = [
    ("torch_jobs.on_new_weights", "train", "bfloat16"),
    ("torch_jobs.on_new_weights", "infer", "float32"),
    ("torch_jobs.on_new_weights", "replay", "bfloat16"),
    ("torch_jobs.convolve",),
    ("torch_jobs.with_triton",),
]


class Swappable(Case):
    options = f"size={DEVICE_SIZE},turn=0.05"
    trio = None

    @classmethod
    def new_trio(cls, setting):
        command = ["env", *setting, COMMAND, "run", "--root", cls.mount.root]
        wrappers = [["env", *setting], [*command, "--swappable"], [*command, "--recall-always"]]
        return [cls.new_worker(*wrapper) for wrapper in wrappers]

    def check(self, module, jobs, allocator, *setting):
        # Allocators do not differ on the CPU, so there one set of processes serves every case.
        if tap.ON_GPU or not self.trio:
            type(self).trio = self.new_trio(setting)
        for worker in self.trio if tap.ON_GPU else []:
            self.addCleanup(worker.close)
        pair, swapped_in = self.trio[1:], self.mount.stat("swap_in_bytes")
        together(self.trio, f"{module}.keep", BALLAST, 0xA7)
        for job in jobs:
            alone, *others = together(self.trio, *job)
            self.assertEqual([alone, alone], others, job)
        self.assertEqual([[0xA7, 0xA7]] * 2, together(pair, f"{module}.kept_range"))

        self.need_gpu("a framework's CUDA allocator")
        self.assertGreaterEqual(
            self.mount.stat("swap_in_bytes") - swapped_in, 2 * BALLAST - DEVICE_SIZE
        )
        self.assertEqual(0, self.mount.stat("pinned_bytes"))
        for worker in pair:
            made = [
                file.stat().st_size
                for file in self.dev.glob(f"*-{worker.process.pid}/*")
                if os.getxattr(file, "user.gpumem.allocator").decode().startswith(allocator)
            ]
            self.assertGreaterEqual(sum(made), BALLAST)

    def check_pytorch(self, setting, allocator):
        self.check("torch_jobs", PYTORCH, allocator, f"PYTORCH_CUDA_ALLOC_CONF={setting}")

    def test_pytorch_with_its_usual_allocator(self):
        self.check_pytorch("backend:native", "cuMemAlloc")

    def test_pytorch_with_expandable_segments(self):
        self.check_pytorch("expandable_segments:True", "cuMemCreate")

    def test_pytorch_with_stream_ordered_allocation(self):
        self.check_pytorch("backend:cudaMallocAsync", ("cuMemAllocAsync", "cuMemAllocFromPool"))

    def test_cupy(self):
        self.check("cupy_jobs", [("cupy_jobs.multiply",)], "cuMemAlloc")

    def test_jax(self):
        self.check("jax_jobs", [("jax_jobs.multiply",)], ("cuMemCreate", "cuMemAlloc"))


if __name__ == "__main__":
    tap.main()
