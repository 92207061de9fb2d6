# SPDX-License-Identifier: Apache-2.0
"""PyTorch on attached weights gives what it gives on ordinary tensors, bit for bit."""

import tap
from shared import COMMAND, MIB, Case

DTYPES = ("float32", "bfloat16")


class Attached(Case):
    options = "size=2G,swap=1G"

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.worker = cls.new_worker()
        # Compiling for a GPU takes as long as all the rest, so it need not share a process.
        cls.compiler = cls.new_worker() if tap.ON_GPU else cls.worker
        if tap.ON_GPU:
            cls.compiler.begin("attach_jobs.compare_compiled", cls.dev, DTYPES)

    def each_dtype(self, job, *args):
        for dtype in DTYPES:
            with self.subTest(dtype):
                path = self.dev / f"{self.id()}.{dtype}"
                self.worker.call(f"attach_jobs.{job}", path, dtype, *args)

    def test_cublas_reads_a_read_only_mapping(self):
        self.each_dtype("compare", "infer")

    def test_training_over_a_frozen_base(self):
        self.each_dtype("compare", "train", True)

    def test_training_a_writable_file_changes_it(self):
        self.each_dtype("train_in_place")

    def test_a_graph_replays(self):
        self.each_dtype("compare", "replay")

    def test_a_graph_replays_after_release_and_acquire(self):
        self.each_dtype("replay_after_swapping")

    def test_with_torch_compile(self):
        if not self.compiler.job:
            self.compiler.begin("attach_jobs.compare_compiled", self.dev, DTYPES)
        self.compiler.finish()

    def test_pool_blocks_nest(self):
        self.need_gpu("PyTorch's CUDA allocator")
        self.worker.call("attach_jobs.nested_pools", self.dev)

    def test_pool_blocks_in_a_loop_do_not_pile_up_files(self):
        self.need_gpu("PyTorch's CUDA allocator")
        counts = self.worker.call("attach_jobs.pool_in_a_loop", self.dev)
        self.assertEqual(counts[:1] * len(counts), counts)

    def test_transformers_reserves_no_second_model_on_the_default_device(self):
        source, folder = self.mount.scratch / "model", self.dev / "model"
        sizes = {"n_layer": 1, "n_head": 2, "n_embd": 512 if tap.ON_GPU else 8}
        logits = self.mount.scratch / "logits"
        self.worker.call("model_jobs.save_random", source, sizes)
        self.worker.call("model_jobs.save_usual_logits", source, logits)
        self.command(COMMAND, "load", "-q", source, folder)
        reserved = self.worker.call("model_jobs.attach_with_a_default_device", folder)
        self.worker.call("model_jobs.check_logits", logits)
        self.assertLess(reserved, 32 * MIB)  # on a GPU the weights are over 100 MiB


if __name__ == "__main__":
    tap.main()
