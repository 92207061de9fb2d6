#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""gpumem pin, unpin, prefetch, evict and compact."""

from __future__ import annotations

import fcntl
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tap
from tools.rig import MAKE_ROOM, MIB, ROOM_SIZE, Case

from fs import mount

GPU = "emu_memory=64M,headroom=0"


class Files(Case):
    def test_a_tree(self) -> None:
        self.mount()
        paths = [self.make("d/a", 2 * MIB), self.make("d/e/b")]
        paths.append(self.make("linked"))
        outside = self.make("outside")
        (self.dev / "d/link").symlink_to(paths[-1])
        os.mkfifo(self.dev / "d/fifo")
        self.assertIn("add -r", self.err("pin", "dev0/d"))
        for command, name, value in (
            ("pin", "pin", "1"),
            ("unpin", "pin", "0"),
            ("evict", "state", "swapped"),
            ("prefetch", "state", "resident"),
        ):
            before = self.attr(outside, name)
            self.assertEqual(3, self.out(command, "-rv", "dev0/d").count("\n"))
            self.assertEqual(
                [value, value, value, before], [self.attr(p, name) for p in [*paths, outside]]
            )

    def test_one_failure_does_not_stop_the_rest(self) -> None:
        self.mount()
        pinned, plain = self.make("pinned"), self.make("plain")
        self.out("pin", pinned)
        self.assertRegex(self.err("evict", "dev0/none", pinned, plain), "No such.*\n.*--unpin\n$")
        self.assertEqual("swapped", self.attr(plain, "state"))
        self.assertIn("would unpin", self.out("evict", "--unpin", "--dry-run", pinned))
        self.assertEqual("1", self.attr(pinned, "pin"))
        self.out("evict", "--unpin", pinned)
        self.assertEqual("swapped", self.attr(pinned, "state"))

    def test_a_failed_eviction_keeps_the_pin(self) -> None:
        self.mount("size=64M,swap=0")
        path = self.make("a")
        self.out("pin", path)
        self.err("evict", "--unpin", path)
        self.assertEqual("1", self.attr(path, "pin"))
        self.make("b")
        self.assertIn("still resident", self.err("evict", "dev0"))

    def test_a_device_spares_its_pins(self) -> None:
        self.mount()
        self.out("pin", self.make("pinned", 2 * MIB))
        self.make("plain", 4 * MIB)
        self.assertRegex(self.out("evict", "-n", "dev0"), "^would evict .*/plain\n$")
        self.out("evict", "dev0")
        self.assertEqual(2 * MIB, self.fs.stat("used_bytes"))
        self.out("evict", "--unpin", "dev0")
        self.assertEqual(0, self.fs.stat("used_bytes"))

    def test_compact(self) -> None:
        self.mount()
        for path in [self.make(f"f{i}", MIB // 2) for i in range(16)][::2]:
            path.unlink()
        self.assertIn("dev0: gave", self.out("compact"))
        self.assertEqual(4 * MIB, self.fs.stat("device_bytes"))


class Room(Case):
    def fill(self, options: str = GPU) -> list[Path]:
        """Three files of 16 MiB, the coldest first, which leave 16 MiB free."""
        self.mount(options)
        return [self.make(name, 16 * MIB) for name in "abc"]

    def free(self) -> int:
        return int(self.out("df", "-nbo", "FREE", "dev0")) // MIB

    def states(self, paths: list[Path]) -> str:
        return "".join(self.attr(path, "state")[0] for path in paths)

    def test_frees_just_enough(self) -> None:
        paths = self.fill()
        self.assertIn("would evict 16M of dev0/a\n", self.out("evict", "--free=50%", "-n", "dev0"))
        self.assertEqual(16, self.free())
        self.out("evict", "--free", "32M", "dev0")
        self.assertEqual((32, "srr"), (self.free(), self.states(paths)))
        self.assertEqual(b"x" * 16 * MIB, paths[0].read_bytes())

    def test_names_what_is_in_the_way(self) -> None:
        paths = self.fill()
        self.out("pin", *paths[:2])
        self.steer("foreign_bytes", 8 * MIB)
        err = self.err("evict", "--free", "40M", "dev0")
        for words in "at most 24M", "dev0/a: pinned", "dev0/b: pinned", "--unpin", "have 8M":
            self.assertIn(words, err)
        self.assertEqual("rrr", self.states(paths))
        out = self.out("evict", "--free", "40M", "--unpin", "dev0")
        self.assertIn("unpinned and evicted 16M of dev0/a\n", out)
        self.assertEqual((40, "srs"), (self.free(), self.states(paths)))
        self.assertIn("has only 64M", self.err("evict", "--free", "1T", "dev0"))

    def test_names_short_staging(self) -> None:
        self.fill(GPU + ",swap=8M")
        self.assertIn("swap=8M", self.err("evict", "--free", "32M", "dev0"))
        self.assertEqual(0, self.fs.stat("swapped_bytes"))

    def test_a_hold(self) -> None:
        paths = self.fill()
        self.out("evict", "--free", "32M", "--hold", "1h", "dev0")
        self.make("d", 8 * MIB)
        self.out("prefetch", paths[0])
        self.assertLessEqual(32, self.free())
        self.out("evict", "--hold", "0", "dev0")
        self.out("prefetch", *paths)
        self.assertGreater(32, self.free())
        self.out("evict", "--free", "32M", "--hold", "100ms", "dev0")
        self.assertTrue(mount.eventually(lambda: not self.fs.stat("reserved_bytes")))

    def test_a_hold_ends_with_its_descriptor(self) -> None:
        self.fill()
        request = bytearray(struct.pack("IIQQ", 0, 0, 32 * MIB, 3600_000).ljust(ROOM_SIZE, b"\0"))
        with (self.fs.root / "sys/ctl").open("r+b", buffering=0) as control:
            fcntl.ioctl(control, MAKE_ROOM, request)
            self.assertEqual(32 * MIB, self.fs.stat("reserved_bytes"))
        self.assertTrue(mount.eventually(lambda: not self.fs.stat("reserved_bytes")))

    def test_a_hold_allows_for_the_context(self) -> None:
        os.environ["GPUMEM_EMU_CONTEXT_MEMORY"] = str(8 * MIB)
        self.mount(GPU)
        self.out("evict", "--free", "32M", "--hold", "1h", "dev0")
        for name in "abc":
            self.make(name, 16 * MIB)
        self.assertLessEqual(32, self.free())

    def test_an_empty_gpu_is_given_back_whole(self) -> None:
        os.environ["GPUMEM_EMU_CONTEXT_MEMORY"] = str(8 * MIB)
        self.mount(GPU)
        for command in ["compact"], ["evict", "--free", "100%", "dev0"]:
            os.truncate(self.make("a", 3 * MIB), 0)
            self.assertGreaterEqual(56, self.free())
            self.out(*command)
            self.assertEqual(64, self.free())

    def test_small_files_and_a_busy_writer(self) -> None:
        self.mount(GPU)
        paths = [self.make(f"f{i}", 300_000) for i in range(100)]
        with ThreadPoolExecutor() as pool:
            rewrites = pool.submit(lambda: [self.make("hot", 3 * MIB) for _ in range(30)])
            for size in "40M", "48M", "56M":
                self.out("evict", "--free", size, "--hold", "1h", "dev0")
                self.out("map")
            paths.append(rewrites.result()[0])
        self.assertTrue(mount.eventually(lambda: self.free() >= 56))
        for path in paths:
            self.assertEqual(b"x" * path.stat().st_size, path.read_bytes())

    def test_virtual_devices_share_the_gpu(self) -> None:
        self.mount(GPU + ",split=32M:32M")
        paths = [self.make("../dev1/a", 24 * MIB), self.make("b", 16 * MIB)]
        self.assertIn("one device", self.err("evict", "--free", "48M"))
        self.out("evict", "--free", "48M", "--hold", "1h", "dev0")
        self.assertEqual((48, "ps"), (self.free(), self.states(paths)))
        self.make("../dev1/c", 8 * MIB)
        self.assertLessEqual(48, self.free())


tap.main()
