#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""gpumem ls, stat, df, who, map, events and doctor."""

from __future__ import annotations

import csv
import fcntl
import io
import json
import os
import signal
import subprocess
import threading
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import tap
from tools.rig import GPUMEM, HOSTILE, MAKE_ROOM, MIB, PATIENCE, ROOM_SIZE, Case

from fs import mount

NOBODY = 65534


def exact(row: dict[str, Any], key: str) -> bytes:
    return bytes.fromhex(row[f"{key}_hex"]) if f"{key}_hex" in row else row[key].encode()


class Ls(Case):
    def test_agrees_with_the_attributes(self) -> None:
        self.mount()
        pinned, swapped = self.make("a/pinned", 3 * MIB), self.make("swapped", 1536)
        self.out("pin", pinned)
        self.out("evict", swapped)
        pid = self.holder(swapped)
        for row, path in zip(self.rows("ls"), (pinned, swapped), strict=True):
            self.assertEqual((str(path), path.stat().st_size), (row["path"], row["size"]))
            self.assertEqual(path == pinned, row["pin"])
            self.assertEqual([] if path == pinned else [pid], row["holders"])
            for key in "state", "handle", "generation":
                self.assertEqual(self.attr(path, key), str(row[key]))
        self.assertRegex(self.out("ls"), rf"\n1.5K +0% swapped +no .* {pid} +dev0/swapped\n")

    def test_columns_and_order(self) -> None:
        self.mount()
        for name, size in ("f10", 2000), ("f9", 1), ("g", 3000):
            self.make(name, size)
        self.assertEqual("dev0/f9\ndev0/f10\ndev0/g\n", self.out("ls", "-no", "name"))
        sizes = ["ls", "-nbo", "SIZE", "--sort", "size"]
        self.assertEqual(["3000", "2000", "1"], self.out(*sizes).split())
        self.assertEqual(["1", "2000", "3000"], self.out(*sizes, "--reverse").split())
        self.assertRegex(self.out("ls", "-o", "+handle"), "^ *SIZE .* NAME +HANDLE\n")
        self.assertEqual([{"size": 1}], self.rows("ls", "-o", "size", "dev0/f9"))

    def test_a_long_table_looks_like_a_short_one(self) -> None:
        self.mount()
        self.make("a/語\n", 3 * MIB)
        (self.dev / "b").mkdir()
        for number in range(2001):
            (self.dev / f"b/{number}").touch()
        for options in ["-o", "name,size,state"], ["-o", "size,name,pin,res%"]:
            long, short = self.out("ls", *options), self.out("ls", *options, "dev0/a", "dev0/b/0")
            self.assertEqual(short, long[: len(short)])
            self.assertIn(" dev0/b/2000 ", " " + long.splitlines()[-1])

    def test_a_mig_instance_is_selected_by_its_uuid(self) -> None:
        os.environ["GPUMEM_EMU_MIG"] = "1"
        self.addCleanup(os.environ.pop, "GPUMEM_EMU_MIG")
        self.mount("emu_devices=1")
        self.make("a")
        uuid = self.rows("df")[0]["uuid"]
        self.assertRegex(uuid, "^MIG-")
        self.assertEqual("dev0/a\n", self.out("ls", "-no", "name", uuid))

    def test_paths_select(self) -> None:
        self.mount("split=16M:16M")
        self.make("a/x")
        self.make("ab")
        (self.fs.root / "dev1/c").touch()
        os.link(self.dev / "ab", self.dev / "link")
        uuid = self.rows("df")[0]["uuid"]
        self.assertEqual("dev0/a/x\n", self.out("ls", "-no", "name", "dev0/a/", self.dev / "a"))
        self.assertEqual(2, len(self.rows("ls", uuid)))
        for name in "dev0/ab", "dev0/link":
            self.assertEqual(f"{name}\n", self.out("ls", "-no", "name", name))
        for device in "1", "dev1", self.fs.root / "dev1":
            self.assertEqual("dev1/c\n", self.out("ls", "-no", "name", device))
        self.assertIn("not on a device", self.err("ls", "dev2"))
        self.assertIn("not on a device", self.err("ls", self.fs.root / "sys"))
        self.run_gpumem("evict", "1", cwd=self.dev, status=1)

    def test_tree_sums(self) -> None:
        self.mount()
        for name, size in ("a/b/x", 1), ("a.txt", 20), ("a/y", 300), ("a/b/z", 4000):
            self.make(name, size)
        [top] = self.rows("ls", "--tree", "-s", "size")
        self.assertEqual(4321, top["size"])
        folder, text = top["children"]
        self.assertEqual(("dev0/a", 4301, 20), (folder["name"], folder["size"], text["size"]))
        self.assertEqual([4000, 1], [row["size"] for row in folder["children"][0]["children"]])
        self.assertIn("\n│ │ └─z\n│ └─y\n└─a.txt\n", self.out("ls", "-to", "name"))

    def test_files_that_vanish(self) -> None:
        self.mount()
        self.make("d/stays")
        stop = threading.Event()

        def churn() -> None:
            while not stop.is_set():
                for path in [self.make(f"d/{i}") for i in range(30)]:
                    path.unlink()

        thread = threading.Thread(target=churn)
        thread.start()
        self.addCleanup(thread.join)
        self.addCleanup(stop.set)
        for _ in range(3):
            self.assertIn("stays", self.out("ls"))
            self.out("map")
            self.out("prefetch", "-r", self.dev)

    def test_stat_goes_on_after_a_failure(self) -> None:
        self.mount()
        self.make("a", 2048)
        out, err = self.run_gpumem("stat", "dev0/none", "dev0", "/", "dev0/a", status=1)
        os.mkfifo(self.dev / "fifo")
        self.assertIn("not a regular file", self.err("stat", "dev0/fifo"))
        self.assertIn("SIZE: 2K (2048 bytes)\n", out)
        self.assertRegex(err, "^.*none: No such file.*\n.*a directory.*\n.*not in a gpumemfs.*\n$")


class Holders(Case):
    def test_deleted_files(self) -> None:
        self.mount()
        gone, kept = self.make("gone", 4 * MIB), self.make("kept", 2 * MIB)
        first, second = self.holder(gone), self.holder(kept, b"other")
        gone.unlink()
        self.out("pin", kept)
        row = next(row for row in self.rows("who") if row["pid"] == first)
        self.assertEqual(
            ("holder", os.getuid(), True), (row["command"], row["uid"], row["deleted"])
        )
        self.assertIn(f":{row['cgroup']}\n", Path(f"/proc/{first}/cgroup").read_text())
        self.assertIn("dev0/gone (deleted)\n", self.out("who"))
        self.assertEqual(f"{first}\n", self.out("who", "--pids", gone))
        self.assertEqual(sorted([first, second]), list(map(int, self.out("who", "-p").split())))
        [device] = self.rows("df")
        figures = [device[f"{key}_bytes"] // MIB for key in ("limit", "used", "pinned", "deleted")]
        self.assertEqual([64, 6, 2, 4], figures)

    def test_another_pid_namespace(self) -> None:
        self.mount()
        pid = self.holder(self.make("a"))
        inside = ["unshare", "--pid", "--fork", "--mount-proc", GPUMEM, "who"]
        if subprocess.run([*inside, "--help"], capture_output=True).returncode:
            self.skipTest("cannot make a PID namespace")
        done = subprocess.run([*inside, "--pids"], capture_output=True, text=True)
        self.assertEqual((1, ""), (done.returncode, done.stdout))
        self.assertIn("PID namespace", done.stderr)
        done = subprocess.run([*inside, "--json"], capture_output=True, text=True, check=True)
        [row] = json.loads(done.stdout)["holders"]
        self.assertEqual((pid, None, "dev0/a"), (row["pid"], row["command"], row["name"]))
        self.assertIn("PID namespace", done.stderr)

    def test_programs_outside(self) -> None:
        self.mount("emu_memory=256M,headroom=0")
        self.make("a", 2 * MIB)
        self.steer("foreign_bytes", 100 * MIB)
        self.steer("foreign_pid", os.getpid())
        [row] = self.rows("who")
        self.assertEqual((os.getpid(), 100 * MIB, None), (row["pid"], row["size"], row["path"]))
        self.assertEqual("", self.out("who", "--pids"))
        [device] = self.rows("df")
        self.assertEqual((100 * MIB, 154 * MIB), (device["other_bytes"], device["free_bytes"]))

    def test_clients_of_mps(self) -> None:
        self.mount("emu_memory=256M,headroom=0")
        self.steer("foreign_bytes", 100 * MIB)
        self.steer("foreign_pid", os.getpid())
        self.steer("foreign_mps", 1)
        [row] = self.rows("who")
        self.assertEqual((os.getpid(), 100 * MIB), (row["pid"], row["size"]))

    def test_a_refusal_of_nvml_is_not_an_empty_list(self) -> None:
        self.mount()
        pid = self.holder(self.make("a"))
        for code, cause in (4, "permission"), (3, "not support"), (15, "lost"), (999, "failed"):
            self.steer("nvml_error", code)
            out, err = self.run_gpumem("who", "-no", "PID")
            self.assertEqual([str(pid)], out.split())
            self.assertRegex(err, f"^gpumem: dev0: cannot list the programs .*{cause}")


class Names(Case):
    def test_stay_text(self) -> None:
        self.mount()
        paths = [self.make(name, 2 * MIB) for name in HOSTILE]
        self.holder(paths[0], b'\x1b[2J"<\xff\n')
        wanted = sorted(map(bytes, paths))
        self.assertEqual(wanted, sorted(exact(row, "path") for row in self.rows("ls")))
        self.assertEqual(b'\x1b[2J"<\xff\n', exact(self.rows("who", paths[0])[0], "command"))
        self.assertEqual(len(paths), self.out("ls", "-n").count("\n"))
        self.assertEqual(len(paths), len(self.out("ls", "--raw", "-no", "path").split()))
        self.assertIn("dev0/日本語 é 🙂\n", self.out("ls"))
        self.assertTrue(self.run_gpumem("ls", env={**os.environ, "LC_ALL": "C"})[0].isascii())
        for words in "ls -t", "who", "map", "events --no-follow", "evict -rnv dev0":
            self.assertIn("new\\x0aline", self.out(*words.split()))
        self.assertEqual(len(paths), self.out("stat", *paths).count("PATH: "))
        missing = [f"{path}?" for path in paths]
        self.assertEqual(len(paths), self.err("pin", *missing).count("\n"))

        text = "".join(ElementTree.fromstring(self.out("map", "--svg")).itertext())
        self.assertIn("dev0/<script>&amp;", text)
        table = list(csv.reader(io.StringIO(self.out("events", "--no-follow", "--csv"))))
        self.assertEqual([("dev0/", 4)] * len(paths), [(r[0][:5], len(r)) for r in table[1:]])

    def test_usage_errors(self) -> None:
        for words in (
            "nonsense\x1b",
            "ls --\x1b[2J",
            "ls -\x1b",
            "ls -o size,\x1b",
            "ls -o size,",
            "ls -o " + "size," * 64 + "size",
            "ls --sort",
            "stat",
            "pin",
            "evict --free lots",
            "evict --free -1",
            "evict --free 1G --hold soon",
            "evict --hold 1m",
            "events --json --csv",
            "top -d 0",
        ):
            self.assertEqual(1, self.err(*words.split(), status=2).count("\n"), words)


class Map(Case):
    def test_holes(self) -> None:
        self.mount()
        big = self.make("big", 12 * MIB)
        small = [self.make(f"s{i}", MIB // 2) for i in range(4)]
        small[1].unlink()
        lines = [json.loads(line) for line in (self.fs.root / "sys/dev0/map").open()]
        extents = [line for line in lines if line["kind"] == "extent"]
        self.assertEqual({self.attr(big, "handle")}, {line["handle"] for line in extents})
        self.assertEqual(12 * MIB, sum(line["used"] for line in extents))
        inside = [(line["kind"], line["offset"] * 2 // MIB) for line in lines if "offset" in line]
        self.assertEqual([("block", 0), ("hole", 1), ("block", 2), ("block", 3)], inside)

        picture = self.out("map")
        self.assertRegex(picture, "\nbig +12M ▓+│▓+│▓+\n")
        self.assertRegex(picture, "\n3 files, 1 hole +2M ▓{12}░{12,13}▓{24,25}\n")
        self.assertEqual(80, max(map(len, picture.splitlines())))
        self.out("map", "--svg", self.scratch / "map.svg", "dev0")
        self.assertIn("512K spare<", (self.scratch / "map.svg").read_text())
        self.assertIn("No space", self.err("map", "--svg=/dev/full"))


class Users(Case):
    def test_others_see_the_shape_but_no_handles(self) -> None:
        if os.getuid():
            self.skipTest("only root can become another user")
        self.mount()
        self.make("private", 2 * MIB)
        self.fs.scratch.chmod(0o755)
        os.seteuid(NOBODY)
        self.addCleanup(os.seteuid, 0)
        [line] = (self.fs.root / "sys/dev0/map").read_text().splitlines()
        self.assertEqual(
            ("extent", None), (json.loads(line)["kind"], json.loads(line).get("handle"))
        )
        with (self.fs.root / "sys/ctl").open("rb") as control, self.assertRaises(PermissionError):
            fcntl.ioctl(control, MAKE_ROOM, bytearray(ROOM_SIZE))


class Events(Case):
    def follow(self, *words: str) -> subprocess.Popen[str]:
        pipe = subprocess.PIPE
        process = subprocess.Popen([GPUMEM, "events", *words], stdout=pipe, stderr=pipe, text=True)
        self.addCleanup(process.communicate)
        self.addCleanup(process.kill)
        return process

    def test_follows(self) -> None:
        self.mount()
        (self.dev / "d").mkdir()
        process = self.follow("--json", "dev0/d")
        self.make("elsewhere")
        self.make("d/a")
        assert process.stdout
        event = json.loads(process.stdout.readline())
        self.assertEqual(("create", "d/a"), (event["event"], event["path"]))
        process.send_signal(signal.SIGINT)
        self.assertEqual(0, process.wait(PATIENCE))

    def test_lifetimes_can_be_planned(self) -> None:
        self.mount()
        self.make("before", 64 * 1024).unlink()
        process = self.follow("--new", "--csv")
        assert process.stdout
        header = process.stdout.readline()
        self.make("whole, run", 1024)
        for name in "first", "second":
            self.make(name, 4096).unlink()
            self.assertTrue(mount.eventually(lambda: self.fs.stat("files") == 1))
        process.terminate()
        trace = header + process.stdout.read()
        self.assertEqual(0, process.wait(PATIENCE))
        plan = self.run_gpumem("plan", input=trace.encode())[0]
        rows = list(csv.DictReader(io.StringIO(plan)))
        self.assertEqual(3, len(rows))
        self.assertEqual(5120, max(int(row["offset"]) + int(row["size"]) for row in rows))


class Trouble(Case):
    COMMANDS = "ls", "df", "who", "top", "map", "events", "compact", "pin dev0/a", "stat dev0/a"

    def test_no_mount(self) -> None:
        for words in self.COMMANDS:
            self.assertRegex(self.err(*words.split()), "^gpumem: .*mount it with gpumemfs.*\n$")
        self.assertRegex(self.run_gpumem("doctor", status=1)[0], "^fail +mount .*\n +-> run")

    def test_dead_mount(self) -> None:
        self.mount()
        self.fs.stop()
        options = f"driver=emu,chardev=none,socket={self.scratch}/socket"
        command = [str(tap.BUILDDIR / "fs/gpumemfs"), str(self.fs.root), "-f", "-o", options]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as daemon:
            self.addCleanup(subprocess.run, ["fusermount3", "-uzq", self.fs.root])
            ready = mount.eventually(self.dev.exists)
            daemon.kill()
        self.assertTrue(ready)
        for words in self.COMMANDS:
            self.assertRegex(self.err(*words.split()), "^gpumem: .*daemon.*; .*gpumemfs.*\n$")

    def test_doctor(self) -> None:
        self.mount()
        rows = self.rows("doctor")
        checks = {row["check"] for row in rows}
        self.assertLessEqual({"driver", "fuse", "cuse", "mmap", "limits", "socket"}, checks)
        for row in rows:
            self.assertEqual(row["status"] != "ok", bool(row["remedy"]))
        Path(f"{self.fs.root}.socket").unlink()
        self.assertRegex(self.run_gpumem("doctor", status=1)[0], "\nfail +socket .*\n +-> ")
        broken = {**os.environ, "GPUMEM_DRIVER": str(self.scratch / "libcuda.so.1")}
        self.assertIn("\nfail  driver", self.run_gpumem("doctor", status=1, env=broken)[0])


tap.main()
