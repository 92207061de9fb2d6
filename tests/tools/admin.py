#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""sys/options, the listings by user, and errors that name their cause."""

from __future__ import annotations

import errno
import os
import re
import resource
import socket
import subprocess
from pathlib import Path

import tap
from fs.mount import eventually
from tools.rig import GPUMEM, MIB, PATIENCE, Case

COUNTER = str(tap.BUILDDIR / "examples/counter")
ALICE, BOB = 1001, 1002


class Admin(Case):
    def options(self) -> dict[str, str]:
        lines = (self.fs.root / "sys/options").read_text().splitlines()
        return dict(line.split(" ", 1) for line in lines)

    def change(self, text: str) -> None:
        (self.fs.root / "sys/options").write_text(text + "\n")

    def need_root(self) -> None:
        if os.geteuid():
            self.skipTest("needs root")


class Options(Admin):
    def test_lists_every_option(self) -> None:
        swap = self.scratch / "swap\ndir"
        swap.mkdir()
        self.mount(f"split=8M:16M,wait=0.25,user_hold=50%,noatime,swap=1G,swap_dir={swap}")
        options = self.options()
        text = subprocess.check_output([tap.BUILDDIR / "fs/gpumemfs", "--help"], text=True)
        self.assertLessEqual(set(re.findall(r"^  (\w+)[= ]", text, re.MULTILINE)), set(options))
        wanted = {
            "size": f"{8 * MIB}:{16 * MIB}",
            "user_hold": f"{4 * MIB}:{8 * MIB}",
            "user_size": "none",
            "swap": str(1024 * MIB),
            "swap_dir": f"{self.scratch}/swap\\x0adir",
            "headroom": str(self.fs.stat("headroom_bytes")),
            "wait": "0.25",
            "linger": "60",
            "policy": "adaptive",
            "share": "writers",
            "noatime": "1",
        }
        self.assertEqual(wanted, {name: options[name] for name in wanted})

    def test_a_bad_write_changes_nothing(self) -> None:
        self.mount("size=8M,swap=16M,swap_warm=2M")
        before = self.options()
        for bad in (
            *("", "wait", "wait=", "wait=-1", "wait 1", "policy=mru", "swap=lots", "colour=red"),
            *("size=4M", "threads=2", "ro", "headroom=100%", "swap=1M", "swap_warm=17M"),
            *("user_hold.0=1M", "user_hold.alice=1M", "user_size.4294967295=1M", "user_size.7"),
            *("user_hold=default", "wait=1" + "0" * 5000, "user_size.7=1," * 64 + "user_size.7=1"),
        ):
            with self.subTest(bad[:30]), self.assertRaises(OSError) as caught:
                self.change(f"linger=5,user_size.7=1M,{bad}")
            self.assertEqual(errno.EINVAL, caught.exception.errno)
            self.assertEqual(before, self.options())
        self.assertIn("policy takes adaptive or lru", self.fs.log.read_text())

    def test_changes_show(self) -> None:
        self.mount()
        self.change("policy=lru\nlinger=2s,user_size.7=1M,user_hold.7=none")
        self.change("user_size=2T")
        now = self.options()
        names = "policy", "linger", "user_size.7", "user_hold.7", "user_size"
        self.assertEqual(["lru", "2", str(MIB), "none", str(2 << 40)], [now[n] for n in names])
        self.change("user_size.7=default")
        self.assertNotIn("user_size.7", self.options())

    def test_wait(self) -> None:
        self.mount("size=4M")
        first, second = self.make("first", 4 * MIB), self.make("second", 4 * MIB)
        self.change(f"wait={PATIENCE}")
        for command in [COUNTER, second], [GPUMEM, "pin", second]:
            self.out("pin", first)
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as waiter:
                self.assertTrue(eventually(lambda: self.fs.stat("waiters")))
                self.out("unpin", first)
            self.assertEqual(0, waiter.returncode)

    def test_linger(self) -> None:
        self.mount()
        self.make("a").unlink()
        info = self.fs.root / "sys/dev0/info"
        self.assertIn("context 1", info.read_text())
        self.change("linger=0")
        self.assertTrue(eventually(lambda: "context 0" in info.read_text()))

    def test_headroom(self) -> None:
        self.mount("emu_memory=64M,headroom=0")
        path = self.make("a", 32 * MIB)
        self.change("headroom=75%")
        self.assertEqual(16 * MIB, self.fs.stat("device_bytes"))
        self.change("headroom=0")
        self.out("pin", path)

    def test_swap_can_go_below_what_is_staged(self) -> None:
        self.mount("size=16M,swap=0")
        first, second = self.make("first", 8 * MIB), self.make("second", 2 * MIB)
        self.assertIn("swap is off", self.err("evict", first))
        self.change("swap=32M,swap_warm=4M")
        self.assertTrue(eventually(lambda: self.fs.stat("warm_bytes") == 4 * MIB))
        self.out("evict", first)
        self.change("swap=4M,swap_warm=0")
        self.assertIn("only 0 B left of swap=4 MiB", self.err("evict", second))
        self.assertEqual(b"x" * 8 * MIB, first.read_bytes())
        self.out("prefetch", first)
        self.out("evict", second)


class Users(Admin):
    def test_df(self) -> None:
        self.need_root()
        self.mount("size=64M,user_hold=8M,user_size.1002=1G")
        pinned, swapped = self.make("pinned", 4 * MIB), self.make("swapped", 2 * MIB)
        self.out("pin", pinned)
        self.out("evict", swapped)
        for path in pinned, swapped:
            os.chown(path, ALICE, ALICE)
        keys = "resident", "swapped", "held", "size_limit", "hold_limit"
        rows = self.rows("df", "--users")
        self.assertEqual(
            {
                ALICE: [2, 4 * MIB, 2 * MIB, 4 * MIB, None, 8 * MIB],
                BOB: [0, 0, 0, 0, 1024 * MIB, 8 * MIB],
            },
            {r["uid"]: [r["files"], *(r[f"{key}_bytes"] for key in keys)] for r in rows},
        )
        out = self.out("df", "-no", "UID,MAXSIZE", "dev0", "--users")
        self.assertEqual(["1001", "-", "1002", "1G"], out.split())

    def test_ls_and_who(self) -> None:
        self.need_root()
        self.mount()
        ours, theirs = self.make("ours"), self.make("theirs")
        os.chown(theirs, ALICE, ALICE)
        self.assertEqual("dev0/theirs\n", self.out("ls", "-no", "NAME", "--user", ALICE))
        self.assertEqual("dev0/ours\n", self.out("ls", "-no", "NAME", "-u", "root"))
        pid = self.holder(theirs)
        self.assertEqual(f"{pid}\n", self.out("who", "--pids", "--user", "root"))
        self.assertEqual([], self.rows("who", "--user", ALICE))
        self.assertIn("no such user", self.err("ls", "--user", "no one", ours, status=2))


class Errors(Admin):
    def test_held_files(self) -> None:
        self.mount("size=8M")
        wanted, held = self.make("wanted", 6 * MIB), self.make("he\x1bld", 4 * MIB)
        self.out("pin", held)
        text = self.err("pin", wanted)
        self.assertIn("limit is 8 MiB; 4 MiB is held, including dev0/he?ld (4 MiB, pinned)", text)
        self.assertNotRegex(text, "swap|other programs")

    def test_full_staging_is_not_blamed_for_a_swap_in(self) -> None:
        self.mount("size=8M,swap=2M")
        wanted, held = self.make("wanted", 6 * MIB), self.make("held", 4 * MIB)
        self.out("pin", held)
        text = self.err("pin", wanted)
        self.assertIn("4 MiB is held", text)
        self.assertNotIn("swap", text)

    def test_staging_too_small_for_any_victim(self) -> None:
        self.mount("size=8M,swap=1M")
        self.make("a", 8 * MIB)
        source = self.scratch / "source"
        source.write_bytes(b"small")
        text = self.err("load", source, self.dev / "b")
        self.assertIn("staging has only 1 MiB left of swap=1 MiB", text)
        self.assertNotIn("try again", text)

    def test_other_programs(self) -> None:
        self.mount("emu_memory=64M,headroom=0")
        path = self.make("a", 16 * MIB)
        self.out("evict", path)
        self.steer("foreign_bytes", 56 * MIB)
        text = self.err("pin", path)
        self.assertIn("other programs on the GPU and the headroom leave it only 8 MiB", text)
        self.assertNotRegex(text, "swap|held")

    def test_room_kept_for_another_program(self) -> None:
        self.mount("emu_memory=64M,headroom=0")
        path = self.make("a", 16 * MIB)
        self.out("evict", "--free", "56M", "--hold", "1m", "dev0")
        self.assertIn("evict --hold keeps it under 8 MiB", self.err("pin", path))

    def test_a_full_disk(self) -> None:
        disk = self.scratch / "disk"
        disk.mkdir()
        if subprocess.run(["mount", "-ttmpfs", "-osize=5M", "none", disk], check=False).returncode:
            self.skipTest("cannot mount a tmpfs")
        self.addCleanup(subprocess.run, ["umount", disk], check=True)
        self.mount(f"size=8M,swap=1G,swap_dir={disk}")
        source = self.scratch / "source"
        source.write_bytes(bytes(8 * MIB))
        path = self.make("a", 8 * MIB)
        for words in ("evict", path), ("load", source, self.dev / "b"):
            text = self.err(*words)
            self.assertIn("the disk of swap_dir is full", text)
            self.assertNotIn("raise", text)

    def test_attaching_stops_before_a_full_disk_locks_files_out(self) -> None:
        disk = self.scratch / "disk"
        disk.mkdir()
        if subprocess.run(["mount", "-ttmpfs", "-osize=5M", "none", disk], check=False).returncode:
            self.skipTest("cannot mount a tmpfs")
        self.addCleanup(subprocess.run, ["umount", disk], check=True)
        self.mount(f"size=8M,swap=64M,swap_dir={disk}")
        paths = [self.make(str(i), 8) for i in range(16)]
        for path in paths:
            done = subprocess.run([COUNTER, path], capture_output=True, text=True, timeout=PATIENCE)
        self.assertIn("the disk of swap_dir is full", done.stderr)
        self.out("prefetch", *paths)

    def test_a_daemon_out_of_descriptors(self) -> None:
        self.mount()
        path = self.make("a", 4 * MIB)
        pid = self.fs.daemon.pid
        usual = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        used = {int(fd.name) for fd in Path(f"/proc/{pid}/fd").iterdir()}
        # The first client gets as far as the driver, and the second not past the socket.
        for spare in 1, 0, 0:
            limit = min(set(range(len(used) + 1)) - used) + spare
            resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, usual[1]))
            done = subprocess.run([COUNTER, path], capture_output=True, text=True, timeout=PATIENCE)
            self.assertIn(f"out of file descriptors: its limit is {limit};", done.stderr)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, usual)
        subprocess.run([COUNTER, path], capture_output=True, check=True, timeout=PATIENCE)

    def test_a_client_that_is_cut_off_before_its_greeting_connects_again(self) -> None:
        self.mount()
        address = self.scratch / "socket"
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as dying:
            dying.bind(str(address))
            dying.listen()
            dying.settimeout(PATIENCE)
            client = subprocess.Popen(
                [COUNTER, self.make("a", 4 * MIB)],
                env={**os.environ, "GPUMEM_SOCKET": str(address)},
                stdout=subprocess.DEVNULL,
            )
            with dying.accept()[0]:
                address.unlink()
                address.symlink_to(f"{self.fs.root}.socket")
        self.assertEqual(0, client.wait(PATIENCE))

    def test_nothing_to_validate(self) -> None:
        for text in b"", b"\n", b"\xef\xbb\xbf ,,\r\n":
            _, err = self.run_gpumem("plan", "--validate", status=1, input=text)
            self.assertNotIn("PASS", err)


tap.main()
