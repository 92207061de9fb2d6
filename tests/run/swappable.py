# SPDX-License-Identifier: Apache-2.0
"""Whole programs under `gpumem run --swappable`, which together do not fit on their GPU."""

import os
import signal
import sys
import time
from pathlib import Path

import tap
from rig import MIB, UNAVAILABLE, Case

from fs import mount

WORKLOAD = tap.BUILDDIR / "tests/run/workload"
STYLES = ["pytorch", "expandable", "async", "comfyui", "llama", "jax", "vllm", "numba"]
WAYS = ["link", "dlsym", "runtime", "per-thread"]
# No size= caps the device: the daemon and the programs draw on the same 44 MiB.
SMALL_GPU = "emu_memory=44M,headroom=4M,turn=0.02"
DEVICE, SHARE = 40, 28
SCRATCH = 6  # what a workload's threads may add to its share
SEED = int(os.environ.get("GPUMEM_TEST_SEED", "1"))


class Workloads(Case):
    def workload(self, style, way, flag="--swappable", size=SHARE, rounds=12):
        self.started = getattr(self, "started", 0) + 1
        flags = [flag, *[f"--limit={size + SCRATCH}M"] * (style == "vllm")]
        arguments = [style, way, size, rounds, 16 * SEED + self.started]
        return self.program(*flags, command=[WORKLOAD, *map(str, arguments)])

    def await_ready(self, programs):
        self.assertEqual(["ready"] * len(programs), [program.line() for program in programs])

    def await_swapping(self, programs, size):
        """Wait until that much more has been swapped in, or a program has failed."""
        wanted = self.mount.stat("swap_in_bytes") + size * MIB

        def is_over():
            ended = any(program.process.poll() is not None for program in programs)
            return ended or self.mount.stat("swap_in_bytes") >= wanted

        self.assertTrue(mount.eventually(is_over))

    def finish(self, programs):
        for program in programs:
            program.process.stdin.close()
        for program in programs:
            self.assertEqual(("right", 0), (program.line(), program.process.wait()))
            # Like most programs, they leave their memory for the end of the process to free.
            self.assertEqual([], [line for line in program.said() if "emu: leaked" not in line])

    def assert_nothing_is_left(self):
        keys = ("files", "used_bytes", "leased_bytes", "staging_bytes", "waiters")

        def left():
            figures = {key: self.mount.stat(key) for key in keys if self.mount.stat(key)}
            return figures or os.listdir(self.mount.root / "dev0")

        self.assertTrue(mount.eventually(lambda: not left()), left())


class Together(Workloads):
    def four(self, styles, ways):
        self.start(SMALL_GPU, sanitized=True)
        programs = [self.workload(style, way) for style, way in zip(styles, ways, strict=True)]
        self.await_ready(programs)
        self.assertEqual(DEVICE * MIB, self.mount.stat("limit_bytes"))
        for program in programs:
            self.assertGreaterEqual(sum(program.sizes()), SHARE * MIB)
        self.await_swapping(programs, 4 * (2 * SHARE - DEVICE))
        self.finish(programs)
        self.assertGreaterEqual(self.mount.stat("swap_out_bytes"), (4 * SHARE - DEVICE) * MIB)
        self.assertEqual(0, self.mount.stat("alloc_failures"))
        self.assert_nothing_is_left()

    def test_four_of_70_percent_with_pytorchs_allocators(self):
        self.four(STYLES[:4], WAYS)

    def test_four_of_70_percent_with_the_other_allocators(self):
        self.four(STYLES[4:], WAYS[::-1])

    def test_each_style_by_each_way_with_a_recall_after_every_call(self):
        self.start("turn=0.02")
        for way in WAYS:
            programs = [self.workload(s, way, "--recall-always", 8, rounds=2) for s in STYLES]
            self.await_ready(programs)
            self.finish(programs)
        self.assert_nothing_is_left()

    def test_without_swapping_every_style_is_files(self):
        self.start("turn=0.02")
        programs = [self.workload(style, "runtime", "--all", 8, rounds=2) for style in STYLES]
        self.await_ready(programs)
        for program in programs:
            self.assertGreaterEqual(sum(program.sizes()), 8 * MIB)
        self.assertGreaterEqual(self.mount.stat("pinned_bytes"), len(STYLES) * 8 * MIB)
        self.finish(programs)

    def test_two_that_each_allocate_40_percent_twice(self):
        self.start(SMALL_GPU)
        for take in (
            "get('cuMemAlloc_v2', n)",
            "get('cuMemAllocAsync', n, 0)",
            "mapped(create(n), n)",
        ):
            before = self.mount.stat("swap_out_bytes")
            programs = [self.program(), self.program()]
            for i, program in enumerate(programs):
                program(f"n = 16 * MIB; a = fill({take}, n, {i + 1})")
            for i, program in enumerate(programs):
                program.send(f"values(fill({take}, n, {i + 3}), n) + values(a, n)")
            self.assertEqual([[3, 1], [4, 2]], [program.answer() for program in programs])
            self.assertGreaterEqual(self.mount.stat("swap_out_bytes") - before, 24 * MIB)
            for program in programs:
                program.end()
            self.assert_nothing_is_left()

    def test_what_a_program_is_told_holds_steady_while_files_come_and_go(self):
        self.start(SMALL_GPU)
        cold, asker = self.mount.root / "dev0/cold", self.program()
        cold.write_bytes(bytes(DEVICE * MIB))
        asker("info()")
        asker.send("{ask()[0] for _ in iter(is_told, True) for ask in (info, nvml_info)}")
        for state in [b"swapped", b"resident"] * 4:
            os.setxattr(cold, "user.gpumem.state", state)
        asker.send("0")
        self.assertEqual({DEVICE * MIB}, asker.answer())

    def test_a_busy_program_that_is_stopped_leaves_the_gpu_to_the_other(self):
        self.start(SMALL_GPU)
        programs = [self.workload("comfyui", "link"), self.workload("llama", "per-thread")]
        self.await_ready(programs)
        for program in programs * 2:
            program.process.send_signal(signal.SIGTSTP)
            self.assertTrue(mount.eventually(program.is_stopped))
            # A file that it was just allocating may be resident, but is not mapped.
            states = [os.getxattr(file, "user.gpumem.state").strip() for file in program.files()]
            self.assertGreaterEqual(states.count(b"swapped"), max(1, len(states) - 1))
            program.swap_out()
            program.process.send_signal(signal.SIGCONT)
            self.await_swapping(programs, SHARE)
        self.finish(programs)

    def test_signals_make_no_call_fail(self):
        self.start(SMALL_GPU)
        programs = [self.workload(style, "link") for style in ("pytorch", "llama")]
        self.await_ready(programs)
        sizes = [program.sizes() for program in programs]
        wanted = self.mount.stat("swap_in_bytes") + 4 * SHARE * MIB

        def interrupt():
            for program in programs * 20:
                program.process.send_signal(signal.SIGUSR1)
                time.sleep(0.0002)
            return self.mount.stat("swap_in_bytes") >= wanted or any(p.said() for p in programs)

        self.assertTrue(mount.eventually(interrupt))
        for program, before in zip(programs, sizes, strict=True):
            self.assertLessEqual(sum(program.sizes()), sum(before) + SCRATCH * MIB)
        self.finish(programs)

    def two_of(self, module, script):
        tap.need(module)
        self.start(SMALL_GPU)
        command = [sys.executable, Path(__file__).with_name(script), str(SHARE)]
        programs = [self.program(command=[*command, str(mark)]) for mark in (1, 2)]
        self.await_ready(programs)
        self.await_swapping(programs, 2 * (2 * SHARE - DEVICE))
        self.finish(programs)
        self.assert_nothing_is_left()

    def test_two_of_nvidias_python_bindings(self):
        self.two_of("cuda.bindings", "bindings_loop.py")

    def test_two_of_numba(self):
        self.two_of("numba_cuda", "numba_loop.py")


class Deaths(Workloads):
    def test_a_program_that_is_killed_in_a_recall_leaves_nothing(self):
        self.start(SMALL_GPU)
        for hold_up in ("go = stall()", "ok('cuStreamBeginCapture_v2', s, 2)"):
            victim, waiter = self.program(), self.program()
            victim(f"a = alloc({SHARE} * MIB); s = get('cuStreamCreate', 1); {hold_up}")
            recalls = self.mount.stat("recalls")
            waiter.send(f"values(alloc({SHARE} * MIB, 2), {SHARE} * MIB)")
            self.assertTrue(mount.eventually(lambda n=recalls: self.mount.stat("recalls") > n))
            self.assertFalse(waiter.has_answered(0))
            victim.end()
            self.assertEqual([2], waiter.answer())
            self.assertTrue(mount.eventually(lambda victim=victim: not victim.files()))
            waiter.end()
            self.assert_nothing_is_left()

    def test_the_others_go_on_when_programs_are_killed_at_any_moment(self):
        self.start(SMALL_GPU)
        survivor = self.workload("comfyui", "runtime")
        self.await_ready([survivor])
        for style in ("pytorch", "expandable", "vllm"):
            victim = self.workload(style, "runtime")
            self.await_ready([victim])
            self.await_swapping([victim, survivor], 2)
            victim.end()
        self.finish([survivor])
        self.assert_nothing_is_left()

    def test_when_the_daemon_is_killed_only_swapped_programs_fail(self):
        self.start(SMALL_GPU)
        partly, wholly, waiting = self.program(), self.program(), self.program()
        for program in (partly, wholly, waiting):
            program("a, b = alloc(2 * MIB, 1), mapped(create(2 * MIB), 2 * MIB)")
        wholly.swap_out()
        os.setxattr(partly.files()[1], "user.gpumem.state", b"swapped")
        waiting.swap_out()
        resident = self.workload("comfyui", "runtime", size=8)
        self.await_ready([resident])
        self.mount.daemon.send_signal(signal.SIGSTOP)
        copy = "call('cuMemcpyDtoH_v2', c.byref(U64()), a, 8)"
        waiting.send(copy)
        self.assertFalse(waiting.has_answered(0.1))
        self.mount.kill()
        self.assertEqual([UNAVAILABLE] * 3, [waiting.answer(), partly(copy), wholly(copy)])
        for program in (partly, wholly, waiting):
            self.assertEqual(UNAVAILABLE, program(copy))
            self.assertRegex(*program.said(), "daemon.*cannot be brought back")
        resident.process.stdin.close()
        self.assertEqual("right", resident.line())

    def test_under_a_supervisor_nobody_notices_that_the_daemon_is_killed(self):
        self.start(f"{SMALL_GPU},supervise")
        styles = ("pytorch", "expandable", "async", "vllm")
        programs = [self.workload(style, way) for style, way in zip(styles, WAYS, strict=True)]
        idle = self.program()
        idle("a = alloc(4 * MIB, 9)")
        self.await_ready(programs)
        for restarts in (1, 2, 3):
            os.kill(self.mount.fact("pid"), signal.SIGKILL)
            self.assertTrue(mount.eventually(lambda n=restarts: self.mount.fact("restarts") == n))
            self.await_swapping(programs, SHARE)
        self.finish(programs)
        self.assertEqual([9], idle("values(a, 4 * MIB)"))
        self.assertEqual([], idle.said())
        idle.end()
        self.assert_nothing_is_left()


if __name__ == "__main__":
    tap.main()
