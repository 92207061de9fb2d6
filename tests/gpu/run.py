# SPDX-License-Identifier: Apache-2.0
"""Real CUDA programs under `gpumem run`: the same results as alone, and their memory as files."""

import shutil
import subprocess
from pathlib import Path

import tap
from shared import COMMAND, MIB, Case
from worker import finish_all, together

from fs import mount

NVCC = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
PROGRAM_SIZE = 6 * MIB  # SIZE in program.cu
KEPT_SIZE = 38 * MIB
DTYPES = ("float32", "bfloat16")


class Run(Case):
    options = "size=4G" if tap.ON_GPU else "size=64M"

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.wrapper = [COMMAND, "run", "--root", cls.mount.root, "--"]
        cls.torch, cls.cupy = cls.new_pair(), cls.new_pair()
        # Compiling for a GPU takes as long as all the rest, so there it starts now.
        cls.compilers = cls.new_pair() if tap.ON_GPU else cls.torch
        if tap.ON_GPU:
            cls.begin_compiling()

    @classmethod
    def new_pair(cls):
        """A worker that runs alone, and one that runs under the command."""
        return cls.new_worker(), cls.new_worker(*cls.wrapper)

    @classmethod
    def begin_compiling(cls):
        for worker in cls.compilers:
            worker.begin("torch_jobs.on_new_weights", "compiled", "bfloat16")

    def files_of(self, process):
        return list(self.dev.glob(f"*-{process.pid}/*"))

    def assert_same(self, pair, job, *args):
        alone, wrapped = together(pair, job, *args)
        self.assertEqual(alone, wrapped)

    def assert_kept_in_a_file(self, worker, module):
        worker.call(f"{module}.keep", KEPT_SIZE, 0xA7)
        self.need_gpu("a framework's CUDA allocator")
        sizes = {file: file.stat().st_size for file in self.files_of(worker.process)}
        large = (file for file, size in sizes.items() if size >= KEPT_SIZE)
        self.assertTrue(any(b"\xa7" * KEPT_SIZE in file.read_bytes() for file in large), sizes)

    def build(self, runtime):
        if not NVCC:
            self.skipTest("no nvcc")
        program, source = self.mount.scratch / runtime, tap.SRCDIR / "tests/gpu/program.cu"
        libraries = Path(NVCC).resolve().parent.parent / "lib64"
        flags = ["-cudart", runtime, "-Xlinker", f"-rpath={libraries}"]
        flags += ["-arch=native"] if tap.ON_GPU else []
        self.command(NVCC, *flags, "-o", program, source)
        self.assertEqual(runtime == "shared", "libcudart" in self.command("ldd", program))
        return program

    def check_program(self, runtime):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen([*self.wrapper, self.build(runtime)], text=True, **pipes)
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)

        def expect(line):
            seen = process.stdout.readline()
            if seen != f"{line}\n":
                process.stdin.close()
                self.fail(f"expected {line!r}, got:\n{seen}{process.stdout.read()}")

        def step(line):
            print(file=process.stdin, flush=True)
            expect(line)

        def expect_bytes(first):
            files = self.files_of(process)
            self.assertEqual([PROGRAM_SIZE], [file.stat().st_size for file in files])
            seen, period = files[0].read_bytes(), bytes((first + i) % 256 for i in range(256))
            self.assertTrue(seen == period * (PROGRAM_SIZE // 256), seen[:16])

        expect("started")
        self.need_gpu("the CUDA runtime")
        step("launched")
        expect_bytes(0)
        step("2 replayed")
        expect_bytes(3)
        step("freed")
        self.assertTrue(mount.eventually(lambda: not self.files_of(process)))
        print(file=process.stdin, flush=True)
        self.assertEqual(("", 0), (process.stdout.read(), process.wait()))

    def test_nvcc_with_the_static_runtime(self):
        self.check_program("static")

    def test_nvcc_with_the_shared_runtime(self):
        self.check_program("shared")

    def test_cupy_gives_the_same_product(self):
        self.assert_same(self.cupy, "cupy_jobs.multiply")

    def test_cupy_blocks_are_files(self):
        self.assert_kept_in_a_file(self.cupy[1], "cupy_jobs")

    def test_pytorch_learns_the_same(self):
        self.assert_same(self.torch, "torch_jobs.on_new_weights", "train", *DTYPES)

    def test_pytorch_replays_a_graph_the_same(self):
        self.assert_same(self.torch, "torch_jobs.on_new_weights", "replay", *DTYPES)

    def test_pytorch_segments_are_files(self):
        self.assert_kept_in_a_file(self.torch[1], "torch_jobs")

    def test_torch_compile_gives_the_same(self):
        if not self.compilers[0].job:
            self.begin_compiling()
        alone, wrapped = finish_all(self.compilers)
        self.assertEqual(alone, wrapped)
        self.assertEqual(tap.ON_GPU, bool(self.files_of(self.compilers[1].process)))


if __name__ == "__main__":
    tap.main()
