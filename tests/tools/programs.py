#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""What the command shows of programs under `gpumem run`, and does to them."""

import errno
import itertools
import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import tap
from run.rig import AGENT, OUT_OF_MEMORY, Program
from tools.rig import MIB

from fs import mount
from tools import rig


class Case(rig.Case):
    def start(self, options="size=32M"):
        if tap.SANITIZER:
            self.skipTest("a sanitizer must be the first library loaded")
        self.mount(options)

    def program(self, *flags, **keywords):
        case = SimpleNamespace(mount=self.fs, addCleanup=self.addCleanup)
        return Program(case, flags or ["--swappable"], **keywords)

    def until(self, condition):
        self.assertTrue(mount.eventually(condition))

    def holds(self):
        return {row["hold"] for row in self.rows("who") if row["path"]}

    def await_waiters(self, count):
        self.until(lambda: self.fs.stat("waiters") == count)


class Seeing(Case):
    def test_labels(self):
        self.start()
        program = self.program()
        pid = program.process.pid
        first, second = program("alloc(4 * MIB)"), program("mapped(create(2 * MIB), 2 * MIB)")
        rows = self.rows("ls", "-s", "sequence")
        expected = [(hex(second), 2, "cuMemCreate"), (hex(first), 1, "cuMemAlloc")]
        names = "address", "sequence", "allocator"
        self.assertEqual(expected, [tuple(row[name] for name in names) for row in rows])
        for row in rows:
            os.setxattr(row["path"], "user.gpumem.sequence", b"9")  # as an archiver would
            listed = set(os.listxattr(row["path"]))
            self.assertEqual(7, len(listed))
            for name in names:
                self.assertIn(f"user.gpumem.{name}", listed)
                self.assertEqual(str(row[name]), self.attr(row["path"], name))
            with self.assertRaises(OSError) as caught:
                os.getxattr(row["path"], "label")
            self.assertEqual(errno.EOPNOTSUPP, caught.exception.errno)
        by_address = self.out("ls", "-no", "address", "-s", "address").split()
        self.assertEqual(sorted([first, second]), [int(text, 16) for text in by_address])
        [row] = self.rows("ls", "--summary")
        self.assertEqual(("program", 2, 6 * MIB), (row["kind"], row["files"], row["size"]))
        self.assertEqual([pid], row["holders"])

        for pointer, row in (first, 1), (first + 4 * MIB - 1, 1), (second + 5, 0):
            [found] = self.rows("stat", "--address", f"{pid}:{pointer:#x}")
            self.assertEqual(rows[row]["path"], found["path"])
        self.assertIn(hex(first), self.out("stat", rows[1]["path"]))
        for absent in f"{pid}:{min(first, second) - 1:#x}", f"{pid + 1}:{first:#x}":
            self.assertIn("has no file at", self.err("stat", "--address", absent))
        for bad in "", "1", "1:", "1:0x", ":0x1", "0:0x1", "1:12", "1:0x1g", "1:0x" + "f" * 17:
            self.assertIn("expected a process", self.err("stat", "--address", bad, status=2))
        self.assertIsNone(self.rows("stat", self.make("plain"))[0]["address"])

    def test_who_gives_the_reason_for_a_firm_hold(self):
        self.start()
        program = self.program()
        program("a, b = alloc(4 * MIB), alloc(2 * MIB); ipc_get(a)")
        self.assertRegex(self.out("who"), r"SIZE +HOLD +REASON +NAME\n")
        reasons = {row["size"]: row["reason"] for row in self.rows("who") if row["path"]}
        self.assertIsNone(reasons[2 * MIB])
        self.assertRegex(reasons[4 * MIB], "(?i)ipc")
        self.assertIn("4M of it is still on the GPU", self.err("pause", program.process.pid))
        self.assertIn("busy", self.err("evict", program.files()[0].parent))

    def test_scripts_keep_their_columns(self):
        self.mount()
        self.holder(self.make("a"))
        ls = "SIZE RES% STATE PIN GENERATION OWNER IDLE HOLDERS NAME"
        self.assertEqual(ls, self.out("ls", "--raw").splitlines()[0])
        who = self.out("who", "--raw").splitlines()[0].replace("POD", "CGROUP")
        self.assertEqual("PID USER COMMAND CGROUP SIZE NAME", who)


class Steering(Case):
    def test_evict_and_read_without_waking(self):
        self.start()
        program = self.program()
        program("a, b = alloc(4 * MIB, 7), alloc(2 * MIB, 7)")
        self.assertEqual("", self.out("evict", program.files()[0].parent))
        before = self.fs.stat("swap_in_bytes")
        self.assertEqual(b"\7" * 6 * MIB, b"".join(file.read_bytes() for file in program.files()))
        self.assertEqual({"swapped"}, program.states())
        self.assertEqual((0, before), (self.fs.stat("used_bytes"), self.fs.stat("swap_in_bytes")))
        self.assertEqual([7], program("values(a, 4 * MIB)"))
        self.assertIn("add -r", self.err("evict", self.make("d/a").parent))

    def test_pause_and_resume(self):
        self.start()
        program = self.program()
        program("a = alloc(4 * MIB, 7)")
        names = program.files()[0].parent, program.process.pid
        for pause, resume in names, names[::-1]:
            self.assertEqual("", self.out("pause", pause))
            self.assertEqual((0, {"paused"}), (self.fs.stat("used_bytes"), self.holds()))
            program.send("values(a, 4 * MIB), values(alloc(2 * MIB, 8), 9)")
            self.await_waiters(1)
            self.assertEqual(0, self.fs.stat("used_bytes"))
            self.assertEqual("", self.out("resume", resume))
            self.assertEqual(([7], [8]), program.answer())

    def test_a_paused_program_gets_no_memory_by_allocating(self):
        self.start()
        program = self.program()
        program("alloc(2 * MIB)")
        self.out("pause", program.process.pid)
        program.send("values(alloc(8 * MIB, 8), 9)")
        self.await_waiters(1)
        self.assertEqual(0, self.fs.stat("used_bytes"))
        self.out("resume", program.process.pid)
        self.assertEqual([8], program.answer())

    def test_a_pid_stands_for_its_descendants(self):
        self.start()
        parent = [sys.executable, "-S", "-c", "import subprocess,sys; subprocess.run(sys.argv[1:])"]
        server, stranger = self.program(command=parent + AGENT), self.program()
        server("alloc(4 * MIB)")
        stranger("alloc(2 * MIB)")
        self.out("pause", server.process.pid)
        self.assertEqual(2 * MIB, self.fs.stat("used_bytes"))
        self.out("resume", server.process.pid)
        self.assertNotIn("paused", self.holds())

    def test_refusals(self):
        self.start()
        firm = self.program("--all")
        firm("alloc(2 * MIB)")
        for argument, why in (
            (firm.process.pid, "not swappable"),
            (firm.files()[0].parent, "not swappable"),
            (firm.files()[0], "not a program's directory"),
            (self.make("d/a").parent, "not a program's directory"),
            ("dev0", "not a program's directory"),
            ("dev0/none", "No such file"),
            (0, "no such process"),
            (10**30, "no such process"),
            (self.holder(self.make("b")), "no such process"),
        ):
            self.assertRegex(self.err("pause", argument), why)
        self.assertIn("name a program", self.err("resume", status=2))

    def test_rm(self):
        self.start()
        kept, ended = self.program(), self.program()
        for program in kept, ended:
            program("a = alloc(4 * MIB, 7)")
        self.out("rm", "-r", "--kill", ended.files()[0].parent)
        self.assertEqual(-signal.SIGTERM, ended.process.wait(rig.PATIENCE))
        self.assertIn("goes on", "".join(self.run_gpumem("rm", "-r", kept.files()[0].parent)))
        self.assertEqual(0, self.fs.stat("used_bytes"))
        self.assertEqual([7], kept("values(a, 4 * MIB)"))

    def test_a_program_is_not_ended_under_a_recursive_removal(self):
        self.start("size=32M,delete=kill")
        for flag in "--swappable", "--all":
            program = self.program(flag)
            program("[alloc(2 * MIB) for _ in range(14)]")
            folder = program.files()[0].parent
            subprocess.run(["rm", "-r", folder], check=True)
            self.assertEqual(-signal.SIGTERM, program.process.wait(rig.PATIENCE))
        self.assertEqual(2, self.fs.log.read_text().count("sent SIGTERM"))
        program = self.program()
        program("alloc(2 * MIB), alloc(2 * MIB)")
        program.files()[0].unlink()  # by a remover that does not exit
        self.assertEqual(-signal.SIGTERM, program.process.wait(rig.PATIENCE))

    def test_evicting_a_device_is_no_failure_when_programs_come_back(self):
        self.start("size=16M,turn=0.01")
        for program in self.program(), self.program():
            program("a = [alloc(2 * MIB) for _ in range(6)]")
            program.send("{values(a[0], 1)[0] for _ in iter(is_told, True)}")
        for _ in range(12):
            self.assertEqual("", self.out("evict", "dev0"))

    def test_memory_is_freed_while_programs_take_turns(self):
        self.start("emu_memory=20M,headroom=4M,turn=0.01")
        for program in self.program(), self.program():
            program("a = [alloc(2 * MIB) for _ in range(6)]")
            program.send("{values(a[0], 1)[0] for _ in iter(is_told, True)}")
        for _ in range(8):
            swapped_in = self.fs.stat("swap_in_bytes")
            self.until(lambda before=swapped_in: self.fs.stat("swap_in_bytes") > before)
            self.out("evict", "--free", "16M", "dev0")

    def test_deleted_memory_can_be_shared(self):
        self.start()
        owner, user = self.program(), self.program()
        owner("a = alloc(4 * MIB, 7); values(a, 1)")
        owner.files()[0].unlink()
        self.assertEqual([7], user(f"values(ipc_open({owner('ipc_get(a)')}), 4 * MIB)"))

    def test_another_file_is_never_exported_in_place_of_the_memory(self):
        self.start()
        owner = self.program()
        owner("h = create(12 * MIB, 1); values(fill(mapped(h, 12 * MIB), 12 * MIB, 7), 1)")
        owner.swap_out()
        self.make("other", 12 * MIB).rename(owner.files()[0])
        self.assertNotEqual(0, owner("fails('cuMemExportToShareableHandle', h, 1, 0)"))
        self.assertRegex(owner.said()[-1], "moved or deleted")

    def test_a_deleted_handle_can_be_mapped_again(self):
        self.start()
        program = self.program()
        program("h = create(2 * MIB); a = fill(mapped(h, 2 * MIB), 2 * MIB, 7); values(a, 1)")
        program("ok('cuMemUnmap', a, 2 * MIB)")
        self.assertIsNone(self.rows("ls")[0]["address"])
        self.run_gpumem("rm", "-r", program.files()[0].parent)
        self.assertEqual([7], program("values(mapped(h, 2 * MIB), 2 * MIB)"))


class Restart(Case):
    def crash(self):
        def facts():
            lines = (self.fs.root / "sys/daemon").read_text().splitlines()
            return dict(line.split(" ", 1) for line in lines)

        before = facts()
        os.kill(int(before["pid"]), signal.SIGKILL)
        self.until(lambda: facts()["restarts"] != before["restarts"])

    def supervise(self, options):
        self.start(f"supervise,private_socket={self.scratch}/private/socket,{options}")

    def test_labels_limit_priority_and_pause(self):
        self.supervise("size=32M")
        program = self.program("--swappable", "--limit=10M", "--priority=-4", "--keep")
        program("a, b = alloc(4 * MIB, 7), alloc(2 * MIB)")
        folder = program.files()[0].parent
        self.out("pause", folder)
        program.send("values(a, 4 * MIB)")
        self.await_waiters(1)
        listing = "ls", "-o", "name,address,sequence,allocator,hold"
        before = self.out(*listing)
        for restart in self.crash, lambda: self.out("restart"):
            restart()
            self.await_waiters(1)
            self.assertEqual((before, 0), (self.out(*listing), self.fs.stat("used_bytes")))
        self.out("resume", folder)
        self.assertEqual([7], program.answer())
        self.crash()
        self.assertEqual((4 * MIB, 10 * MIB), program("info()"))
        self.assertEqual(OUT_OF_MEMORY, program("fails('cuMemAlloc_v2', 6 * MIB)"))
        program("ok('cuMemFree_v2', b); alloc(6 * MIB)")
        self.assertEqual(["-4"] * 2, [self.attr(file, "priority") for file in program.files()])

    def test_its_own_files_are_not_taken_for_other_programs(self):
        self.supervise("emu_memory=12M,headroom=4M")
        self.program()("values(alloc(8 * MIB), 1)")
        self.crash()
        self.assertNotIn("GPU is full", self.fs.log.read_text())

    def test_demotion_outlasts_the_deleted_file(self):
        self.supervise("size=8M,turn=60")
        demoted, later, firm = self.program(), self.program(), self.program("--all")
        demoted("gone = alloc(2 * MIB)")
        demoted.files()[0].unlink()
        demoted("a = alloc(6 * MIB, 1); ok('cuMemFree_v2', gone)")
        later("a = alloc(6 * MIB, 2)")
        self.out("evict", "dev0")
        firm("a = alloc(8 * MIB)")
        self.crash()
        demoted.send("values(a, 1)")
        self.await_waiters(1)
        later.send("values(a, 1)")
        self.await_waiters(2)
        firm.end()
        self.assertEqual([2], later.answer())
        self.assertEqual([1], demoted.answer())
        events = self.out("events", "--no-follow", "--json").splitlines()
        paths = [e["path"] for e in map(json.loads, events) if e["event"] == "swap_in"]
        arrivals = [folder for folder, _ in itertools.groupby(map(os.path.dirname, paths))]
        expected = [program.files()[0].parent.name for program in (later, demoted)]
        self.assertEqual(expected, arrivals[-2:])


tap.main()
