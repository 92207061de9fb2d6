# SPDX-License-Identifier: Apache-2.0
"""Each part of the preload library, with --all and --swappable, driven through agent.py."""

import itertools
import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import tap
from classes import CLASSES, classes
from rig import AGENT, GPUMEM, INVALID_VALUE, MIB, OUT_OF_MEMORY, UNAVAILABLE, Case

from fs import mount

LIBRARIES = tap.BUILDDIR / "tests/run/.libs"
EMULATOR = tap.BUILDDIR / "cuda/emu/.libs/libcuda.so.1"
# The emulator's calls that reach device memory or check addresses in it.
WORK = r"cu(?:Launch(?!Host)|Graph(?:Launch|Upload|Add|Instantiate|Clone|ExecUpdate|\w+Set)"
WORK += r"|Mem(?:cpy|set|Batch|Advise|Discard|Prefetch|Range|MapArray|PoolExport)|Fabric|Te|Surf"
WORK += r"|MemGet(?:Access|Location|AddressRange(?!_))"
WORK += r"|Stream(?:BatchMem|WaitValue|WriteValue|Attach|SetAttribute))\w*"


class Gate(Case):
    def test_every_spelling_works_while_swapped_out(self):
        self.start()
        names = sorted(set(re.findall(rf"(?<=\0){WORK}(?=\0)", EMULATOR.read_text("latin-1"))))
        program = self.program("--recall-always")
        names = program(f"[name for name in {names} if hasattr(driver, name)]")
        self.assertEqual(sorted(classes(CLASSES.read_text())["GATED"]), names)
        differ = "address_of(linked(name)) != address_of(driver[name])"
        self.assertEqual([], program(f"[name for name in {names} if {differ}]"))
        program("a = alloc(2 * MIB)")
        (file,) = program.files()
        for i, name in enumerate(names):
            os.setxattr(file, "user.gpumem.state", b"swapped")
            program(f"touch({name!r}, a + {i}, {i + 1})")
        program.swap_out()
        self.assertEqual(bytes(range(1, len(names) + 1)), file.read_bytes()[: len(names)])
        self.assertGreaterEqual(self.mount.stat("swap_in_bytes"), len(names) * 2 * MIB)
        self.assertEqual([], program.said())

    def test_each_version_gets_the_hook_with_its_abi(self):
        self.start()
        program = self.program()
        for name, version, flags, exact in [
            ("cuMemcpyBatchAsync", 12080, 0, "cuMemcpyBatchAsync"),
            ("cuMemcpyBatchAsync", 13000, 2, "cuMemcpyBatchAsync_v2_ptsz"),
            ("cuMemcpyHtoD", 3000, 0, "cuMemcpyHtoD"),
            ("cuMemcpyHtoD", 13000, 2, "cuMemcpyHtoD_v2_ptds"),
            ("cuCtxCreate", 11000, 0, "cuCtxCreate_v2"),
            ("cuCtxCreate", 13000, 0, "cuCtxCreate_v4"),
            ("cuMemAllocAsync", 13000, 2, "cuMemAllocAsync_ptsz"),
        ]:
            found = program(f"address_of(by_version({name!r}, {version}, {flags}))")
            self.assertEqual(program(f"address_of(linked({exact!r}))"), found, exact)
        found = program("address_of(by_version('cuCtxSynchronize', 13000))")
        self.assertEqual(program("address_of(driver.cuCtxSynchronize_v2)"), found)
        self.assertFalse(program("hasattr(driver, 'cuMipmappedArrayCreate')"))
        self.assertFalse(program("hasattr(c.CDLL(None), 'ncclCommInitRank')"))

    def test_an_unknown_function_is_gated(self):
        self.start()
        program = self.program()
        program("a = alloc(2 * MIB)")
        for value, how in enumerate(["'cuFromTheFuture'", "by_version('cuFromTheFuture', 13000)"]):
            program.swap_out()
            program(f"touch({how}, a + {value}, {value + 1})")
        self.assertEqual([0, 1, 2], program("values(a, 3)"))
        self.assertEqual([], program.firm() + program.said())

    def test_an_unknown_version_of_ours_holds_the_memory_once_it_is_called(self):
        self.start()
        program = self.program()
        program("a = alloc(2 * MIB); new = driver.cuIpcCloseMemHandle_v99")
        program.swap_out()
        program("touch(new, a, 7); b = alloc(4 * MIB)")
        self.assertEqual([2 * MIB, 4 * MIB], program.firm())
        self.assertRegex(*program.said(), "unknown version of cuIpcCloseMemHandle_v99")

    def test_linking_to_an_unknown_function_holds_the_memory(self):
        self.start()
        program = self.program()
        program("a = alloc(2 * MIB)")
        program.swap_out()
        program(f"touch(c.CDLL('{LIBRARIES}/libfuture.so').call_future, a, 7)")
        self.assertEqual([7], program("values(a, 1)"))
        self.assertEqual([2 * MIB], program.firm())
        self.assertRegex(*program.said(), "links to cuFromTheFuture")

    def test_a_recall_waits_for_queued_work_in_every_context(self):
        self.start()
        first, second = self.program(), self.program()
        first("a = alloc(24 * MIB); get('cuCtxCreate_v2', 0, 0); go = stall(); fill(a, MIB, 5)")
        second.send("values(alloc(24 * MIB, 6), 24 * MIB)")
        self.assertFalse(second.has_answered(0.5))
        first("go()")
        self.assertEqual([6], second.answer())
        self.assertEqual([5], first("values(a, MIB)"))

    def test_a_blocked_drain_reopens_the_gate(self):
        self.start("size=32M,recall=0.1,turn=0.1")
        first, second = self.program(), self.program()
        first("a = alloc(24 * MIB); go = stall()")
        second.send("alloc(24 * MIB) > 0")
        self.assertFalse(second.has_answered(0.6))
        first("fill(a, MIB, 5); go()")
        self.assertTrue(second.answer())
        self.assertEqual([5], first("values(a, MIB)"))

    def test_a_capture_is_one_use(self):
        self.start("size=32M,turn=0.1")
        first, second = self.program(), self.program()
        first("a = alloc(20 * MIB); s = get('cuStreamCreate', 1); graph = U64()")
        first("ok('cuStreamBeginCapture_v2', s, 2)")
        second.send("alloc(24 * MIB) > 0")
        self.assertFalse(second.has_answered(0.6))
        first("b = get('cuMemAlloc_v2', 4 * MIB); ok('cuMemsetD8Async', b, 8, MIB, s)")
        first("ok('cuMemFree_v2', get('cuMemAlloc_v2', 2 * MIB))")
        first("ok('cuStreamEndCapture', s, c.byref(graph))")
        self.assertTrue(second.answer())
        first("ok('cuGraphLaunch', get('cuGraphInstantiateWithFlags', graph, 0), s)")
        first("ok('cuStreamSynchronize', s)")
        self.assertEqual([8], first("values(b, MIB)"))
        self.assertEqual([4 * MIB, 20 * MIB], first.sizes())

    def test_a_capture_ends_with_its_stream_or_context(self):
        self.start("size=32M,turn=0.1")
        program = self.program()
        program("a = alloc(20 * MIB, 1); values(a, 1); stream = lambda: get('cuStreamCreate', 1)")
        for begin, end in [
            ("s = stream()", "ok('cuStreamDestroy_v2', s)"),
            ("own = get('cuCtxCreate_v2', 0, 0); s = stream()", "ok('cuCtxDestroy_v2', own)"),
            ("use(1); s = stream()", "ok('cuDevicePrimaryCtxReset_v2', 1)"),
        ]:
            other = self.program()
            program(f"{begin}; ok('cuStreamBeginCapture_v2', s, 2)")
            program("ok('cuStreamDestroy_v2', stream())")
            other.send("alloc(24 * MIB) > 0")
            self.assertFalse(other.has_answered(0.3))
            program(f"{end}; use(0)")
            self.assertTrue(other.answer())
            other.end()
            self.assertEqual([1], program("values(a, MIB)"))

    def two_that_capture(self):
        """The first waits for room inside its capture."""
        self.start("size=30M,turn=0.05")
        programs = [self.program(), self.program()]
        for program in programs:
            program("alloc(12 * MIB); s = get('cuStreamCreate', 1)")
            program("ok('cuStreamBeginCapture_v2', s, 2)")
        programs[0].send("fails('cuMemAlloc_v2', 12 * MIB)")
        self.assertTrue(mount.eventually(lambda: self.mount.stat("waiters")))
        return programs

    def test_two_that_grow_inside_captures_do_not_wait_for_ever(self):
        first, second = self.two_that_capture()
        self.assertEqual(OUT_OF_MEMORY, second("fails('cuMemAlloc_v2', 12 * MIB)"))
        self.assertRegex(*second.said(), "each other.*out of memory")
        second("ok('cuStreamEndCapture', s, c.byref(U64()))")
        self.assertEqual(0, first.answer())

    def test_an_allocation_outlasts_another_threads_capture(self):
        first, second = self.two_that_capture()
        second("seen = []; t = beside(lambda: seen.append(fails('cuMemAlloc_v2', 12 * MIB)))")
        second("ok('cuStreamEndCapture', s, c.byref(U64()))")
        self.assertEqual(0, first.answer())
        first("ok('cuStreamEndCapture', s, c.byref(U64()))")
        self.assertEqual([0], second("t.join() or seen"))

    def test_an_allocation_waits_for_memory_that_is_still_being_freed(self):
        self.start()
        frees = [
            (
                "ok('cuStreamBeginCapture_v2', s, 2); ok('cuMemFree_v2', a)",
                "ok('cuStreamEndCapture', s, c.byref(U64()))",
            ),
            ("go = stall(s); beside(lambda: ok('cuMemFree_v2', a))", "go()"),
        ]
        takes = ["get('cuMemAlloc_v2', n)", "get('cuMemAllocAsync', n, other)", "create(n)"]
        for flag, (begin, end), take in itertools.product(["--all", "--swappable"], frees, takes):
            with self.subTest(flag=flag, begin=begin, take=take):
                program = self.program(flag, "--limit=4M")
                program("n = 4 * MIB; a = alloc(n); values(a, 1)")
                program("s, other = get('cuStreamCreate', 1), get('cuStreamCreate', 1)")
                program(begin)
                program(f"seen = []; t = beside(lambda: seen.append({take} > 0))")
                program(end)
                self.assertEqual(([True], []), (program("t.join() or seen"), program.said()))
                program.end()

    def test_programs_on_two_gpus_in_opposite_orders(self):
        self.start("size=16M,turn=0.05")
        programs = [self.program(), self.program()]
        for i, program in enumerate(programs):
            program.send(
                f"use({i}); a = alloc(12 * MIB, 1); use({1 - i}); b = alloc(12 * MIB, 2); "
                f"seen = values(b, MIB); use({i}); seen += values(a, MIB)"
            )
        for program in programs:
            program.answer()
            self.assertEqual([2, 1], program("seen"))

    def test_a_recall_on_one_gpu_waits_for_a_peers_work_and_keeps_its_access(self):
        self.start("size=16M,turn=0.05")
        first, second = self.program(), self.program()
        first("a = alloc(12 * MIB); values(a, 1); own = use(0); use(1); b = alloc(12 * MIB, 1)")
        first("ok('cuCtxEnablePeerAccess', own, 0); go = stall(); fill(a, MIB, 5)")
        second.send("values(alloc(16 * MIB, 6), MIB)")
        self.assertFalse(second.has_answered(0.3))
        first("go()")
        self.assertEqual([6], second.answer())
        self.assertEqual([5, 7], first("values(fill(a, 1, 7), MIB)"))
        self.assertEqual(0, self.mount.stat("swap_out_bytes", 1))

    def test_many_files(self):
        self.start("size=256M")
        program = self.program()
        program("all = [get('cuMemAlloc_v2', 2 * MIB) for i in range(70)]")
        program("for i, a in enumerate(all): fill(a, 16, i)")
        program.swap_out()
        program("all.append(alloc(2 * MIB, 70))")
        self.assertEqual(list(range(71)), program("[values(a, 16)[0] for a in all]"))

    def test_an_idle_programs_threads_sleep(self):
        self.start()
        program = self.program()
        program("ok('cuMemFreeAsync', get('cuMemAllocAsync', 2 * MIB, 0), 0); alloc(2 * MIB)")

        def switches():
            tasks = Path(f"/proc/{program.process.pid}/task").glob("*/status")
            return [re.findall(r"ctxt_switches:\s*(\d+)", task.read_text()) for task in tasks]

        def is_still():
            before = switches()
            time.sleep(0.3)
            return switches() == before

        self.assertTrue(mount.eventually(is_still))

    def test_recall_always_exposes_work_that_goes_around_the_gate(self):
        self.start()
        program = self.program("--recall-always")
        program("a = alloc(2 * MIB, 3); raw = unhooked(driver, 'cuMemGetAddressRange_v2')")
        self.assertTrue(mount.eventually(lambda: program("call(raw, 0, 0, a)")))
        self.assertEqual([3], program("values(a, 2 * MIB)"))

    def test_a_forked_child_is_not_held_up(self):
        self.start()
        program = self.program()
        program("a = alloc(2 * MIB, 3)")
        program.swap_out()
        status = program("os.waitpid(os.fork() or os._exit(call('cuMemsetD8_v2', a, 1, 1)), 0)[1]")
        self.assertEqual(3, os.waitstatus_to_exitcode(status))
        self.assertEqual([3], program("values(a, 2 * MIB)"))


class Allocators(Case):
    def test_small_allocations_share_files(self):
        self.start()
        program = self.program()
        program("all = [alloc(1000 * (i + 1), i) for i in range(70)]")
        self.assertEqual([2 * MIB, 2 * MIB], program.sizes())
        program.swap_out()
        self.assertTrue(program("extent(all[5] + 9) == (all[5], 6000)"))
        program("for a in all[::2]: ok('cuMemFree_v2', a)")
        self.assertEqual({"swapped"}, program.states())
        self.assertEqual(INVALID_VALUE, program("call('cuMemFree_v2', all[0])"))
        program("all[::2] = [alloc(1000 * (i + 1), i) for i in range(0, 70, 2)]")
        seen = program("[values(a, 1000 * (i + 1)) for i, a in enumerate(all)]")
        self.assertEqual([[i] for i in range(70)], seen)
        self.assertEqual([2 * MIB, 2 * MIB], program.sizes())
        program("for a in all: ok('cuMemFree_v2', a)")
        self.assertEqual([], program.sizes())

    def test_pitched(self):
        self.start()
        program = self.program("--all")
        program("pitch = U64(); a = get('cuMemAllocPitch_v2', c.byref(pitch), 3000, 1024, 4)")
        self.assertEqual(3072, program("pitch.value"))
        self.assertEqual([3 * MIB], program.firm())

    def test_a_pool_reuses_and_trims(self):
        self.start()
        program = self.program()
        program("pool = get('cuMemPoolCreate', c.byref(Prop(1, 0, 1, 0)))")
        program("ok('cuMemPoolSetAttribute', pool, 4, c.byref(U64(64 * MIB)))")
        program("s, t = get('cuStreamCreate', 1), get('cuStreamCreate', 1)")
        program("a = get('cuMemAllocFromPoolAsync', 4 * MIB, pool, s); go = stall(s)")
        program("ok('cuMemsetD8Async', a, 1, MIB, s); ok('cuMemFreeAsync', a, s)")
        self.assertFalse(program("a == get('cuMemAllocFromPoolAsync', 4 * MIB, pool, t)"))
        program("go(); ok('cuStreamSynchronize', s)")
        self.assertEqual([8 * MIB, 4 * MIB], program("[pool_figure(pool, n) for n in (5, 7)]"))
        self.assertTrue(program("a == get('cuMemAllocFromPoolAsync', 4 * MIB, pool, t)"))
        program("ok('cuMemFreeAsync', a, t); ok('cuStreamSynchronize', t)")
        program("ok('cuMemPoolTrimTo', pool, 0)")
        self.assertEqual([4 * MIB], program.sizes())

    def test_a_pools_spare_files_make_way(self):
        self.start()
        program = self.program()
        program("pool = get('cuDeviceGetDefaultMemPool', 0)")
        program("ok('cuMemPoolSetAttribute', pool, 4, c.byref(U64(64 * MIB)))")
        program("ok('cuMemFreeAsync', get('cuMemAllocAsync', 24 * MIB, 0), 0); alloc(20 * MIB)")
        self.assertEqual([20 * MIB], program.sizes())
        self.assertEqual([], program.said())

    def test_the_programs_own_mappings_and_grants_come_back(self):
        self.start()
        for flag in ("--swappable", "--all"):
            program = self.program(flag)
            program("h = create(8 * MIB); a, b = mapped(h, 8 * MIB), mapped(h, 8 * MIB)")
            program("ok('cuMemRelease', h); use(1); use(0); fill(a, 8 * MIB, 4)")
            program("grant(b, 8 * MIB, 1); grant(a, 8 * MIB, 1, gpu=1)")
            self.assertEqual([8 * MIB], program.sizes())
            if flag == "--swappable":
                program.swap_out()
            self.assertEqual(INVALID_VALUE, program("call('cuMemAddressFree', a, 8 * MIB)"))
            self.assertEqual(INVALID_VALUE, program("call('cuMemUnmap', a, 2 * MIB)"))
            self.assertEqual(
                [3, 1, 1, 0], program("[access(x, n) for x in (a, b) for n in (0, 1)]")
            )
            program("ok('cuCtxSynchronize'); ok('cuMemUnmap', a, 8 * MIB)")
            program("ok('cuMemAddressFree', a, 8 * MIB)")
            self.assertEqual([4], program("values(b, 8 * MIB)"))
            program("ok('cuMemUnmap', b, 8 * MIB)")
            self.assertEqual([], program.sizes() + program.said())

    def test_one_call_covers_neighbouring_mappings(self):
        self.start()
        program = self.program()
        program("ok('cuCtxSetCurrent', 0); hs = [create(2 * MIB) for _ in range(3)]; use(0)")
        program("a = get('cuMemAddressReserve', 8 * MIB, 0, 0, 0)")
        program("for i, h in enumerate(hs): ok('cuMemMap', a + i * 2 * MIB, 2 * MIB, 0, h, 0)")
        program("grant(a, 6 * MIB); fill(a, 6 * MIB, 2)")
        program.swap_out()
        self.assertEqual(INVALID_VALUE, program("call('cuMemMap', a, 2 * MIB, 0, hs[1], 0)"))
        program("ok('cuMemUnmap', a, 4 * MIB); ok('cuMemMap', a, 2 * MIB, 0, hs[1], 0)")
        program("grant(a, 2 * MIB)")
        self.assertEqual([2], program("values(a, 2 * MIB)"))

    def test_a_handle_that_is_not_mapped_has_no_address_and_outlives_its_name(self):
        self.start()
        program = self.program()
        address = program("fill(a := mapped(h := create(4 * MIB), 4 * MIB), 4 * MIB, 6)")
        (file,) = program.files()
        self.assertEqual(address, int(os.getxattr(file, "user.gpumem.address"), 0))
        program("ok('cuCtxSynchronize'); ok('cuMemUnmap', a, 4 * MIB)")
        self.assertRaises(OSError, os.getxattr, file, "user.gpumem.address")
        file.unlink()
        self.assertEqual([6], program("values(mapped(h, 4 * MIB), 4 * MIB)"))

    def test_a_reset_leaves_the_program_swappable(self):
        self.start()
        program = self.program()
        program(
            "alloc(4 * MIB); ok('cuDevicePrimaryCtxReset_v2', 0); use(0); a = alloc(2 * MIB, 3)"
        )
        self.assertEqual([2 * MIB], program.sizes())
        program.swap_out()
        self.assertEqual([3], program("values(a, 2 * MIB)"))

    def test_destroying_a_context_frees_its_memory(self):
        self.start()
        program = self.program()
        program(
            "a = alloc(2 * MIB, 1); own = get('cuCtxCreate_v2', 0, 0); alloc(4 * MIB); alloc(9)"
        )
        program("ok('cuCtxDestroy_v2', own); use(0)")
        self.assertEqual([2 * MIB], program.sizes())
        program.swap_out()
        self.assertEqual([1], program("values(a, MIB)"))

    def test_without_the_flags_room_is_made_for_the_drivers_memory(self):
        self.start("emu_memory=64M,size=48M,headroom=4M")
        program = self.program("--min-size=2M")
        for line in ("create(32 * MIB)", "get('cuMemAllocAsync', 16 * MIB, 0)"):
            (self.mount.root / "dev0/cold").write_bytes(b"c" * 44 * MIB)
            self.assertGreater(program(line), 0)
            self.assertEqual([], program.sizes())
        self.assertEqual(b"c" * 44 * MIB, (self.mount.root / "dev0/cold").read_bytes())


class Sharing(Case):
    def test_legacy_ipc(self):
        self.start()
        for flag, size in [("--swappable", 1000), ("--min-size=2M", 3 * MIB)]:
            owner, user = self.program(flag), self.program(flag)
            owner(f"other = alloc(4 * MIB); alloc(100); a = alloc({size}, 5); values(a, 1)")
            handle = owner("ipc_get(a)")
            self.assertIn(max(size, 2 * MIB), owner.firm())
            self.assertEqual(flag != "--swappable", 4 * MIB in owner.firm())
            user(f"a = ipc_open({handle})")
            self.assertTrue(user(f"extent(a + 1) == (a, {size}) and ipc_open({handle}) == a"))
            user("ok('cuIpcCloseMemHandle', a)")
            self.assertEqual([5], user(f"values(a, {size})"))
            user(f"fill(a, {size}, 6); ok('cuIpcCloseMemHandle', a)")
            self.assertEqual([6], owner(f"values(a, {size})"))
            owner.process.kill()
            self.assertTrue(mount.eventually(lambda: not self.mount.stat("files")))
            opening = f"fails('cuIpcOpenMemHandle_v2', IpcHandle.from_buffer_copy({handle}), 1)"
            self.assertEqual(INVALID_VALUE, user(opening))

    def test_an_export_by_address_has_the_whole_range(self):
        self.start()
        for size in (2 * MIB, 12 * MIB):
            ends = [self.enterContext(end).fileno() for end in socket.socketpair()]
            owner, user = (self.program(fds=[end]) for end in ends)
            owner(f"h = create({size}, 1); a = fill(mapped(h, {size}), {size}, 9)")
            owner("ok('cuMemRelease', h); b = alloc(4 * MIB)")
            owner.swap_out()
            self.assertTrue(owner(f"extent(a + {size} - 1) == (a, {size})"))
            self.assertEqual(INVALID_VALUE, owner("fails('cuMemRetainAllocationHandle', b)"))
            owner(f"h = get('cuMemRetainAllocationHandle', a); send(h, {ends[0]})")
            self.assertEqual([size], owner.firm())
            user(f"a = mapped(receive({ends[1]}), {size})")
            self.assertEqual([9], user(f"values(a, {size})"))
            user(f"values(fill(a, {size}, 8), 1)")
            self.assertEqual([8], owner(f"values(a, {size})"))

    def test_an_import_keeps_its_bytes_when_the_exporter_frees_them(self):
        self.start()
        for size in (2 * MIB, 12 * MIB):
            ends = [self.enterContext(end).fileno() for end in socket.socketpair()]
            owner, user = (self.program(fds=[end]) for end in ends)
            owner(f"h = create({size}, 1); a = fill(mapped(h, {size}), {size}, 9); values(a, 1)")
            owner(f"send(h, {ends[0]})")
            user(f"a = mapped(receive({ends[1]}), {size})")
            owner(f"ok('cuMemUnmap', a, {size}); ok('cuMemRelease', h)")
            owner(f"values(alloc({size}, 1), 1)")
            self.assertEqual([9], user(f"values(a, {size})"))

    def test_memory_for_other_devices_is_held(self):
        self.start()
        program = self.program()
        program(f"verbs = c.CDLL('{LIBRARIES}/libneighbours.so')")
        program("a, b, d, e, f = (alloc(n * MIB) for n in (2, 3, 4, 5, 6)); h = create(8 * MIB)")
        program.swap_out()
        self.assertEqual(123, program("call(verbs.ibv_reg_mr, 100, a + 5, 20, 3)"))
        program("call('cuMemGetHandleForAddressRange', 0, b, MIB, 1, 0)")
        program(
            "call('cuMulticastBindAddr', 0, 0, d, MIB, 0); call('cuPointerSetAttribute', 0, 6, e)"
        )
        program("call(linked('cuMulticastBindMem'), 0, 0, h, 0, MIB, 0)")
        self.assertEqual([n * MIB for n in (2, 3, 4, 5, 8)], program.firm())

    def test_nccl_holds_everything_once_it_is_used(self):
        self.start()
        program = self.program()
        program(f"nccl = c.CDLL('{LIBRARIES}/libneighbours.so'); a = alloc(2 * MIB, 1)")
        program("mapped(create(4 * MIB), 4 * MIB)")
        program.swap_out()
        self.assertEqual(4321, program("nccl.call_nccl()"))
        program("alloc(6 * MIB); mapped(create(8 * MIB), 8 * MIB)")
        self.assertEqual([n * MIB for n in (2, 4, 6, 8)], program.firm())
        self.assertRegex(*program.said(), "uses NCCL")
        self.assertEqual([1], program("values(a, MIB)"))


class Figures(Case):
    def test_free_memory_counts_what_others_could_give_up(self):
        self.start()
        first, second, firm = self.program(), self.program(), self.program("--all")
        firm("alloc(4 * MIB)")
        first("alloc(20 * MIB)")
        self.assertEqual(28 * MIB, second("info()[0]"))
        second("alloc(16 * MIB)")
        for program, free in [(first, 8 * MIB), (second, 12 * MIB)]:
            self.assertEqual(free, program("info()[0]"))
            self.assertEqual(program("info()"), program("nvml_info()"))

    def test_nvml_does_not_start_cuda(self):
        self.start()
        program = self.program(command=[*AGENT, "bare"])
        self.assertEqual(32 * MIB, program("nvml_info()[0]"))
        self.assertEqual(0, program("os.waitpid(os.fork() or os._exit(call('cuInit', 0)), 0)[1]"))
        work = "ok('cuInit', 0) or use(0) and values(alloc(2 * MIB, 5), 9)[0] + info()[0] // MIB"
        status = program(f"os.waitpid(os.fork() or os._exit({work}), 0)[1]")
        self.assertEqual(5 + 30, os.waitstatus_to_exitcode(status))

    def test_more_than_the_device_is_out_of_memory_with_one_line(self):
        self.start()
        program = self.program()
        program("a = alloc(20 * MIB, 1)")
        for line in [
            "fails('cuMemAlloc_v2', 14 * MIB)",
            "fails('cuMemAllocAsync', 1 << 63, 0)",
            "fails('cuMemCreate', 14 * MIB, c.byref(Prop(1, 0, 1, 0)), 0)",
        ]:
            self.assertEqual(OUT_OF_MEMORY, program(line))
        self.assertRegex(*program.said(), "no room for 14 MiB beside the program's 20 MiB")
        self.assertEqual([1], program("values(a, MIB)"))
        self.assertEqual([20 * MIB], program.sizes())

    def test_a_pin_in_the_way_is_out_of_memory(self):
        self.start()
        firm, program = self.program("--all"), self.program()
        firm("alloc(20 * MIB)")
        self.assertEqual(OUT_OF_MEMORY, program("fails('cuMemAlloc_v2', 14 * MIB)"))
        self.assertEqual([], program.sizes())

    def test_a_limit_is_the_total(self):
        self.start()
        program = self.program("--swappable", "--limit=10M")
        program("alloc(4 * MIB)")
        self.assertEqual((6 * MIB, 10 * MIB), program("info()"))
        self.assertEqual((6 * MIB, 10 * MIB), program("nvml_info()"))
        self.assertEqual(10 * MIB, program("get('cuDeviceTotalMem_v2', 0)"))
        self.assertEqual(OUT_OF_MEMORY, program("fails('cuMemAlloc_v2', 7 * MIB)"))
        self.assertRegex(*program.said(), "--limit 10 MiB leaves 6 MiB")

    def test_children_share_the_limit(self):
        self.start()
        parent, stranger = self.program("--limit=10M"), self.program("--limit=10M")
        stranger("alloc(8 * MIB)")
        parent("import subprocess; ok('cuMemFree_v2', alloc(1000)); a = alloc(5 * MIB)")
        parent.files()[0].unlink()
        nested = f"[{str(GPUMEM)!r}, 'run', '--limit=1G', sys.executable, '-S', __file__]"
        child = f"subprocess.check_output({nested}, input='alloc(2 * MIB) and info()', text=True)"
        self.assertEqual(str((2 * MIB, 10 * MIB)), parent(child).strip())
        parent("ok('cuMemFree_v2', a)")
        self.assertTrue(mount.eventually(lambda: parent("info()[0]") == 10 * MIB))

    def test_other_users_of_the_gpu_are_not_counted_as_free(self):
        self.start("emu_memory=64M,headroom=4M")
        program, other = self.program(), self.program("--min-size=1G")
        other("alloc(20 * MIB)")
        self.assertEqual([40 * MIB] * 2, program("[info()[0], nvml_info()[0]]"))
        self.assertEqual(OUT_OF_MEMORY, program("fails('cuMemAlloc_v2', 42 * MIB)"))
        self.assertEqual([1], program("values(alloc(40 * MIB, 1), MIB)"))

    def test_a_priority_is_that_of_the_files(self):
        self.start()
        for priority in (-7, 3):
            program = self.program("--swappable", f"--priority={priority}")
            program("alloc(2 * MIB)")
            self.assertEqual(priority, int(os.getxattr(*program.files(), "user.gpumem.priority")))

    def test_bad_options_are_refused(self):
        for option in ("--limit=0", "--limit=lots", "--priority=high", "--priority=1000000"):
            result = subprocess.run(
                [GPUMEM, "run", option, "true"], capture_output=True, check=False
            )
            self.assertEqual(2, result.returncode)
            self.assertIn(option.split("=")[0].encode(), result.stderr)


class Stopping(Case):
    def test_ctrl_z_gives_the_gpu_up_first(self):
        self.start()
        program = self.program()
        program("a = alloc(24 * MIB)")
        for value in (1, 2):
            program(f"fill(a, 24 * MIB, {value})")
            program.process.send_signal(signal.SIGTSTP)
            self.assertTrue(mount.eventually(program.is_stopped))
            self.assertEqual({"swapped"}, program.states())
            program.process.send_signal(signal.SIGCONT)
            self.assertEqual([value], program("values(a, 24 * MIB)"))

    def test_ctrl_z_withdraws_a_request_for_room(self):
        self.start()
        waiter, busy = self.program(), self.program()
        waiter("a = alloc(24 * MIB, 1)")
        busy("b = alloc(24 * MIB); go = stall()")
        waiter.send("values(a, MIB)")
        self.assertFalse(waiter.has_answered(0.2))
        waiter.process.send_signal(signal.SIGTSTP)
        self.assertTrue(mount.eventually(waiter.is_stopped))
        self.assertEqual([2], busy("go() or values(fill(b, MIB, 2), MIB)"))
        waiter.process.send_signal(signal.SIGCONT)
        self.assertEqual([1], waiter.answer())

    def test_a_timer_does_not_cost_a_program_its_place_in_the_queue(self):
        self.start("size=32M,turn=0")
        first, second, busy = self.program(), self.program(), self.program()
        first("a = alloc(24 * MIB, 1)")
        second("a = alloc(24 * MIB, 2)")
        busy("b = alloc(24 * MIB); go = stall()")
        first("import signal; signal.signal(signal.SIGALRM, lambda *_: None) and None")
        first("signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02) and None")
        for count, program in enumerate((first, second), 1):
            program.send(f"go = stall(); fill(a, 1, {count})")
            self.assertTrue(mount.eventually(lambda n=count: self.mount.stat("waiters") == n))
        self.assertFalse(first.has_answered(0.2))
        busy("go()")
        first.answer()
        self.assertFalse(second.has_answered(0))
        first("go()")
        second.answer()
        self.assertEqual([2], second("go() or values(a, MIB)"))
        self.assertEqual([1], first("values(a, MIB)"))

    def test_continuing_cancels_a_stop_that_has_not_happened_yet(self):
        self.start()
        program = self.program()
        program("a = alloc(2 * MIB, 1); go = stall()")
        program("os.kill(os.getpid(), 20); os.kill(os.getpid(), 18); go()")
        self.assertEqual([1], program("values(a, MIB)"))
        time.sleep(0.2)
        self.assertFalse(program.is_stopped())

    def test_a_second_ctrl_z_while_the_first_waits_stops_it_once(self):
        self.start()
        program = self.program()
        program("a = alloc(2 * MIB, 1); go = stall()")
        program.send("os.kill(os.getpid(), 20); os.kill(os.getpid(), 20); go()")
        self.assertTrue(mount.eventually(program.is_stopped))
        program.process.send_signal(signal.SIGCONT)
        program.answer()
        self.assertEqual([1], program("values(a, MIB)"))

    def test_a_programs_own_handler_stays(self):
        self.start()
        program = self.program()
        program("import signal; seen = []; signal.signal(20, lambda *_: seen.append(1))")
        self.assertEqual([1], program("alloc(2 * MIB) and os.kill(os.getpid(), 20) or seen"))

    def test_after_the_daemons_death_only_a_swapped_program_fails(self):
        self.start()
        swapped, resident = self.program(), self.program()
        swapped("a = alloc(4 * MIB, 1)")
        resident("a = alloc(4 * MIB, 2)")
        swapped.swap_out()
        self.mount.daemon.terminate()
        self.mount.daemon.wait()
        self.assertEqual([2], resident("values(a, 4 * MIB)"))
        self.assertEqual([3], resident("values(alloc(2 * MIB, 3), MIB)"))
        for _ in range(2):
            self.assertEqual(UNAVAILABLE, swapped("call('cuMemcpyDtoH_v2', c.byref(U64()), a, 8)"))
        self.assertRegex(*swapped.said(), "daemon")


if __name__ == "__main__":
    tap.main()
