# SPDX-License-Identifier: Apache-2.0
"""sys/events and sys/devN/allocations, read by a strict JSON parser."""

from __future__ import annotations

import json
import os
import select
import subprocess
import sys
import threading
import time
import unittest
from pathlib import Path
from typing import Any

import tap

from fs import mount

MIB = 1 << 20
BOB = 1002
Line = dict[str, Any]


def parse(text: bytes) -> list[Line]:
    return [json.loads(line) for line in text.decode("utf-8").splitlines()]


def exact_path(line: Line) -> bytes:
    return bytes.fromhex(line["path_hex"]) if "path_hex" in line else line["path"].encode()


class Lines(unittest.TestCase):
    def setUp(self) -> None:
        self.mount = mount.start(self, "size=4M")
        self.dev = self.mount.root / "dev0"
        self.events = self.mount.root / "sys/events"
        self.allocations = self.mount.root / "sys/dev0/allocations"

    def follow(self, path: Path) -> int:
        fd = os.open(path, os.O_RDONLY)
        self.addCleanup(os.close, fd)
        return fd

    def drain(self, fd: int) -> list[Line]:
        return parse(b"".join(iter(lambda: os.read(fd, 1 << 16), b"")))

    def listing(self) -> list[Line]:
        return parse(self.allocations.read_bytes())

    def test_a_life_is_told_with_the_path_of_the_moment(self) -> None:
        began = time.time()
        (self.dev / "d").mkdir()
        path = self.dev / "d/a"
        path.write_bytes(b"x" * 3000)
        handle = os.getxattr(path, "user.gpumem.handle").decode()
        os.setxattr(path, "user.gpumem.state", b"swapped")
        os.setxattr(path, "user.gpumem.pin", b"1")
        os.setxattr(path, "user.gpumem.pin", b"0")
        path.rename(self.dev / "b")
        (self.dev / "b").unlink()
        self.assertTrue(mount.eventually(lambda: not self.mount.stat("files")))

        events = [line for line in parse(self.events.read_bytes()) if "handle" in line]
        before = ["resize", "swap_out", "swap_in", "pin", "unpin"]
        self.assertEqual(
            [("create", "d/a", 0)]
            + [(name, "d/a", 3000) for name in before]
            + [(name, "b", 3000) for name in ("rename", "delete", "free")],
            [(line["event"], line["path"], line["size"]) for line in events],
        )
        self.assertEqual({handle}, {line["handle"] for line in events})
        times = [began] + [line["time"] for line in events] + [time.time()]
        self.assertEqual(sorted(times), times)

    def test_devices_have_events_too(self) -> None:
        for i in range(32):
            (self.dev / str(i)).write_bytes(b"x" * (MIB // 8))
        for i in range(0, 32, 2):
            (self.dev / str(i)).unlink()
        os.setxattr(self.dev, "user.gpumem.pin", b"1")
        for i in range(1, 32, 2):
            os.setxattr(self.dev / str(i), "user.gpumem.pin", b"1")
        self.assertTrue(mount.eventually(lambda: self.mount.stat("files") == 16))
        (self.dev / "big").touch()
        os.truncate(self.dev / "big", 2 * MIB)
        self.assertRaises(OSError, os.truncate, self.dev / "big", 4 * MIB)
        seen = {line["event"] for line in parse(self.events.read_bytes()) if line.get("bytes")}
        self.assertLessEqual({"compact", "out_of_memory"}, seen)

    def test_any_name_stays_text(self) -> None:
        names = {
            b'quote"back\\slash',
            b"line\nbreak\x1b[31m\x7f",
            "caf\u00e9 \U0001f600 \u2028 \u0085 \u009b".encode(),
            b"\xff\xc0\xaf\xed\xa0\x80\xf4\x90\x80\x80\xe2\x82",
        }
        for name in names:
            (self.dev / os.fsdecode(name)).touch()
        for source in self.allocations, self.events:
            lines = parse(source.read_bytes())
            self.assertEqual(names, {exact_path(line) for line in lines})
            self.assertEqual(1, sum("path_hex" in line for line in lines))
            self.assertNotRegex(source.read_text("utf-8"), "[\x1b\x7f\x9b]")

    def test_a_slow_reader_is_told_what_it_missed(self) -> None:
        fd = self.follow(self.events)
        self.assertEqual([], self.drain(fd))
        deep = self.dev.joinpath(*["d" * 250] * 12)
        deep.mkdir(parents=True)
        with (deep / "a").open("wb", buffering=0) as file:
            for _ in range(1000):
                file.write(b"x")
        missed, *kept = self.drain(fd)
        self.assertEqual("missed", missed["event"])
        self.assertEqual(list(range(missed["count"] + 1, 1002)), [line["seq"] for line in kept])
        self.assertEqual(kept, parse(self.events.read_bytes()))

    def test_epoll_wakes_for_each_new_event(self) -> None:
        fd = self.follow(self.events)
        with select.epoll() as epoll:
            epoll.register(fd, select.EPOLLIN | select.EPOLLET)
            for name in "abc":
                self.assertEqual([], epoll.poll(0))
                (self.dev / name).touch()
                self.assertTrue(epoll.poll(10 * tap.TIME_SCALE))
                self.assertEqual([name], [line["path"] for line in self.drain(fd)])

    def test_a_listing_can_be_read_in_any_way(self) -> None:
        for i in range(300):
            (self.dev / str(i)).touch()
        expected = sorted(str(i) for i in range(300))
        self.assertEqual(expected, sorted(line["path"] for line in self.listing()))
        script = 'while read -r line; do echo "$line"; done <"$1"'
        by_shell = subprocess.check_output(["bash", "-c", script, "-", self.allocations])
        self.assertEqual(expected, sorted(line["path"] for line in parse(by_shell)))

        fd = self.follow(self.allocations)
        self.assertEqual(b"", os.pread(fd, 10, 1 << 40))
        self.assertEqual(100, len(os.pread(fd, 100, 30000)))
        self.assertEqual(b'"path"', os.pread(fd, 6, 1))
        start = os.read(fd, 1000)
        for name in expected[100:]:
            (self.dev / name).unlink()
        rest = b"".join(iter(lambda: os.read(fd, 999), b""))
        paths = [line["path"] for line in parse(start + rest)]
        self.assertEqual(expected[:100], sorted(set(expected[:100]) & set(paths)))
        self.assertEqual(len(set(paths)), len(paths))

    def test_a_search_of_the_whole_mount_ends(self) -> None:
        (self.dev / "needle").touch()
        found = subprocess.check_output(["grep", "-rl", "needle", "."], cwd=self.mount.root)
        self.assertEqual([b"./sys/dev0/allocations", b"./sys/events"], sorted(found.split()))

    def test_holders_are_live_processes(self) -> None:
        path = self.dev / "a"
        path.write_bytes(b"x" * 100)
        thread = threading.Thread(target=lambda: [self.follow(path) for _ in range(2)])
        thread.start()
        thread.join()
        script = "import sys; file = open(sys.argv[1]); print(flush=True); sys.stdin.read()"
        command = [sys.executable, "-c", script, str(path)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
            assert child.stdout
            child.stdout.readline()
            path.unlink()
            (line,) = self.listing()
            self.assertEqual(sorted([os.getpid(), child.pid]), line["holders"])
            self.assertEqual(("a", 100, True), (line["path"], line["size"], line["deleted"]))
        self.assertEqual([os.getpid()], self.listing()[0]["holders"])

    def test_users_see_only_their_own(self) -> None:
        if os.geteuid():
            self.skipTest("needs root")
        self.mount.scratch.chmod(0o755)
        (self.dev / "secret").touch()
        subprocess.run(["touch", self.dev / "mine"], user=BOB, check=True)
        for source in self.allocations, self.events:
            seen = parse(subprocess.check_output(["cat", source], user=BOB))
            self.assertEqual([("mine", BOB)], [(line["path"], line["uid"]) for line in seen])
            self.assertEqual(2, len(parse(source.read_bytes())))


tap.main()
