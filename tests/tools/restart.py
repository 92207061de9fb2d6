# SPDX-License-Identifier: Apache-2.0
"""A supervised mount's processes: gpumem restart, takeover, rollback, and how it all ends."""

import contextlib
import errno
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
from pathlib import Path

import tap

from fs import mount
from tools import rig

DAEMON = tap.BUILDDIR / "fs/gpumemfs"
DATA = bytes(range(256)) * 12345
FAILED, RESTART, TAKEOVER, START, HELLO, RESTORE, READY, COMMIT = range(1, 9)
CONTAINER = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def message(kind, value=0, text=b"", version=1):
    return struct.pack("HHIQ", version, kind, 0, value) + text


def is_running(pid):
    with contextlib.suppress(OSError):
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    return False


class Case(rig.Case):
    """The daemon is a copy in a prefix of its own, so that a case can install another."""

    def setUp(self):
        super().setUp()
        if not os.access("/dev/fuse", os.R_OK | os.W_OK):
            self.skipTest("no FUSE: cannot open /dev/fuse")
        self.scratch = self.scratch.resolve()
        self.root, self.log = self.scratch / "mount", self.scratch / "log"
        self.root.mkdir()
        self.file = self.root / "dev0/a"
        self.private, self.public = self.scratch / "private/s", self.scratch / "public/s"
        self.program = self.scratch / "gpumemfs"
        self.install(DAEMON.read_bytes())
        (self.scratch / "cuda").symlink_to(tap.BUILDDIR / "cuda")
        driver = "cuda" if tap.ON_GPU else "emu,emu_strict"
        self.options = f"driver={driver},chardev=none,size=16M,socket={self.public}"
        self.options += f",private_socket={self.private}"
        os.environ["GPUMEM_ROOT"] = str(self.root)
        self.addCleanup(self.clean_up)

    def clean_up(self):
        if self.is_mounted():
            subprocess.run(["fusermount3", "-uzq", self.root], check=False)
        self.assertNotRegex(self.said(), "Sanitizer|runtime error:|gpumem-emu:")

    def install(self, contents):
        new = self.scratch / "new"
        new.write_bytes(contents)
        new.chmod(0o755)
        new.replace(self.program)

    def said(self):
        return self.log.read_text(errors="replace") if self.log.exists() else ""

    def is_mounted(self):
        return f" {self.root} " in Path("/proc/self/mounts").read_text()

    def spawn(self, options, before=(), foreground=True, **more):
        command = [*before, self.program, self.root, "-o", options, *["-f"] * foreground]
        with self.log.open("a") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, **more)
        self.addCleanup(self.end, process)
        return process

    def end(self, process):
        process.send_signal(signal.SIGKILL if process.args[0] == "unshare" else signal.SIGTERM)
        try:
            return process.wait(rig.PATIENCE)
        finally:
            process.kill()

    def start(self, options="supervise", **more):
        process = self.spawn(f"{self.options},{options}", **more)
        self.until(lambda: os.path.exists(self.root / "sys/daemon") or process.poll())
        self.file.write_bytes(DATA)
        return process

    def refused(self, options, before=()):
        start = len(self.said())
        self.assertEqual(1, self.spawn(options, before).wait(rig.PATIENCE))
        return self.said()[start:]

    def until(self, condition):
        self.assertTrue(mount.eventually(condition), self.said())

    def facts(self, name="daemon"):
        lines = (self.root / "sys" / name).read_text().splitlines()
        return dict(line.split(" ", 1) for line in lines)

    def await_restarts(self, count):
        self.until(lambda: self.facts()["restarts"] == str(count))
        self.assertEqual(DATA, self.file.read_bytes())

    def crash(self, how=signal.SIGKILL):
        before = self.facts()
        os.kill(int(before["pid"]), how)
        self.await_restarts(int(before["restarts"]) + 1)

    @contextlib.contextmanager
    def undisturbed(self):
        before = self.facts()
        yield
        grows = {"journal_bytes": None}
        self.assertEqual(before | grows, self.facts() | grows)
        self.assertEqual(DATA, self.file.read_bytes())
        self.file.write_bytes(DATA)

    def connect(self):
        client = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.addCleanup(client.close)
        client.settimeout(rig.PATIENCE)
        client.connect(str(self.private))
        return client

    def need_namespaces(self):
        if subprocess.run([*CONTAINER, "true"], capture_output=True, check=False).returncode:
            self.skipTest("it needs root, and namespaces")


class Restart(Case):
    def test_it_keeps_files_and_counts(self):
        supervisor = self.start()
        before = self.facts()
        self.assertEqual(("0", "all"), (before["restarts"], before["survives"]))
        self.assertEqual(supervisor.pid, int(before["supervisor"]))
        self.assertIn(int(before["journal_bytes"]), range(1, 1 << 20))
        self.assertEqual(f"gpumem {before['version']}\n", self.out("--version"))
        self.assertIn("all files and attachments would survive", self.out("doctor"))
        with self.file.open("rb", buffering=0) as file:
            self.assertEqual("", self.out("restart"))
            self.assertEqual(DATA, file.read())
        self.assertEqual("1", self.facts()["restarts"])
        self.assertFalse(is_running(before["pid"]))
        self.assertNotIn("libcuda", Path(f"/proc/{supervisor.pid}/maps").read_text())
        self.assertIn("libcuda", Path(f"/proc/{self.facts()['pid']}/maps").read_text())

    def test_a_mount_that_is_not_supervised(self):
        self.options = self.options.partition(",private_socket")[0]
        daemon = self.start("rw")
        self.assertEqual(daemon.pid, int(self.facts()["pid"]))
        self.assertEqual("nothing", self.facts("dev0/info")["survives"])
        self.assertIn("nothing would survive", self.out("doctor"))
        with self.undisturbed():
            self.assertIn("-o supervise", self.err("restart"))
            self.assertIn("not supervised", self.refused("takeover"))

    def test_options_win_over_live_changes_and_last(self):
        self.start("supervise,wait=1,threads=2")
        (self.root / "sys/options").write_text("wait=2,linger=7")
        self.out("restart", "-o", "wait=3,size=8M", "-o", "threads=5,user_size.1001=2M", self.root)
        self.crash()
        self.out("restart")
        wanted = {"wait": "3", "linger": "7", "threads": "5", "size": str(8 * rig.MIB)}
        wanted["user_size.1001"] = str(2 * rig.MIB)
        options = self.facts("options")
        self.assertEqual(wanted, {name: options[name] for name in wanted})

    def test_paths_and_devices_cannot_change(self):
        self.start()
        paths = "driver", "swap_dir", "socket", "private_socket", "emu_costs"
        words = [f"{name}={self.scratch}/other" for name in paths]
        with self.undisturbed():
            for word in (*words, "chardev=x", "devices=0", "emu_devices=2", "ro", "share=readers"):
                self.assertIn(f"{word}: only a new mount", self.err("restart", "-o", word))
            self.assertIn("unknown option", self.err("restart", "-o", "speed=11"))
            self.assertIn("size=900T", self.err("restart", "-o", "size=900T"))
            self.assertIn("headroom", self.err("restart", "-o", "headroom=900T"))
            self.assertIn("under 32768", self.err("restart", "-o", "," * 40000, status=2))
        self.out("restart", "-o", self.options)

    def test_relative_paths_stay_the_same_in_the_background(self):
        (self.scratch / "swap").mkdir()
        options = f"{self.options},supervise,swap_dir=swap,socket=public/s,fsname=a\\,b"
        self.assertEqual(0, self.spawn(options, foreground=False, cwd=self.scratch).wait())
        supervisor = int(self.facts()["supervisor"])
        self.file.write_bytes(DATA)
        self.out("evict", self.file)
        self.out("restart")
        self.crash()
        options = self.facts("options")
        self.assertEqual(f"{self.scratch}/swap a,b", f"{options['swap_dir']} {options['fsname']}")
        self.assertEqual("/", os.readlink(f"/proc/{supervisor}/cwd"))
        os.kill(supervisor, signal.SIGTERM)
        self.until(lambda: not is_running(supervisor))
        self.assertFalse(self.is_mounted())

    def test_it_runs_the_installed_binary_and_a_crash_runs_the_same_again(self):
        self.start()
        self.install(DAEMON.read_bytes() + b"next")
        self.crash()
        self.assertFalse(self.program.samefile(f"/proc/{self.facts()['pid']}/exe"))
        self.out("restart")
        self.assertTrue(self.program.samefile(f"/proc/{self.facts()['pid']}/exe"))

    def test_the_old_daemon_goes_on_if_the_new_one_cannot_start(self):
        self.start()
        with self.undisturbed():
            for contents, why in (
                (b"#!/bin/sh\nexit 7\n", "exited with status 7"),
                (b"#!/bin/sh\nkill -KILL $$\n", "died: Killed"),
                (b"#!/bin/sh\necho nonsense >&3; exec sleep 100\n", "Bad message"),
                (b"\0", "Exec format error"),
            ):
                self.install(contents)
                self.assertIn(why, self.err("restart"))
            self.program.unlink()
            self.assertIn(f"cannot run {self.program}: No such file", self.err("restart"))
        self.crash()

    def test_the_old_daemon_goes_on_if_the_new_one_cannot_read_the_state(self):
        supervisor = self.start()
        kept = {os.readlink(path): path for path in Path(f"/proc/{supervisor.pid}/fd").iterdir()}
        for name in ("journal", "setup", "requests"):
            [path] = [path for target, path in kept.items() if f"gpumemfs-{name}" in target]
            with self.undisturbed(), path.open("r+b", buffering=0) as memory:
                first = memory.read(1)
                os.pwrite(memory.fileno(), b"\xee", 0)
                self.assertIn(name, self.err("restart"))
                os.pwrite(memory.fileno(), first, 0)
        self.out("restart")

    def test_a_crash_keeps_the_files_when_swap_dir_has_gone(self):
        folder = self.scratch / "swap"
        folder.mkdir()
        self.start(f"supervise,swap_dir={folder}")
        self.out("evict", self.file)
        folder.rmdir()
        self.assertIn("it takes a writable directory", self.err("restart"))
        self.crash()
        self.crash()
        self.assertIn("repair it and run 'gpumem restart'", self.said())
        folder.mkdir()
        self.out("restart")
        self.file.write_bytes(DATA * 3)
        self.out("evict", self.file)
        self.assertEqual(DATA * 3, self.file.read_bytes())

    def test_a_crash_after_the_memory_limit_fell_below_swap_warm(self):
        self.need_namespaces()
        script = 'mount -t tmpfs none /sys/fs/cgroup && mkdir /sys/fs/cgroup/memory && exec "$@"'
        inside = ["unshare", "--mount", "sh", "-c", script, "sh"]
        supervisor = self.spawn(f"{self.options},supervise,swap_warm=4M", inside)
        view = Path(f"/proc/{supervisor.pid}/root")
        self.root = view / self.root.relative_to("/")
        self.file = self.root / "dev0/a"
        self.until(lambda: os.path.exists(self.root / "sys/daemon"))
        self.file.write_bytes(DATA)
        for name in ("memory.max", "memory/memory.limit_in_bytes"):
            (view / "sys/fs/cgroup" / name).write_text(str(2 * rig.MIB))
        self.crash()
        self.assertEqual("0", self.facts("options")["swap_warm"])
        self.assertIn("swap_warm=4M: that is more", self.said())

    def test_a_signal_to_the_daemon_alone_restarts_it(self):
        self.start()
        self.crash(signal.SIGTERM)
        self.assertNotIn("died", self.said())

    def test_the_service_manager_hears_of_each_daemon(self):
        manager = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.addCleanup(manager.close)
        manager.bind(name := f"{self.scratch}/notify")
        manager.settimeout(rig.PATIENCE)
        self.start(env={**os.environ, "NOTIFY_SOCKET": name})
        self.out("restart")
        for _ in range(2):
            self.assertRegex(manager.recv(999), rb"^READY=1\nSTATUS=Version \d")

    def test_more_descriptors_than_one_message_holds(self):
        supervisor = self.start(before=["prlimit", "--nofile=4096"])
        clients = []
        for _ in range(300):
            clients.append(client := socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            self.addCleanup(client.close)
            client.connect(str(self.public))
            client.recv(4096)
        self.crash()
        self.out("restart")
        for client in clients:
            self.assertRaises(BlockingIOError, client.recv, 1, socket.MSG_DONTWAIT)
            client.close()
        self.until(lambda: len(os.listdir(f"/proc/{supervisor.pid}/fd")) < 32)


class PrivateSocket(Case):
    def test_it_is_for_admins_and_outside_the_shared_folder(self):
        self.assertIn(
            "outside it", self.refused(f"{self.options},supervise,socket={self.private}2")
        )
        self.assertFalse(self.is_mounted() or self.private.exists())
        self.options = self.options.partition(",private_socket")[0]
        self.start()
        private = Path(self.facts()["private_socket"])
        self.assertIn("gpumemfs-private", private.parent.name)
        self.assertEqual(
            [0o600, 0o700], [p.stat().st_mode & 0o777 for p in (private, private.parent)]
        )

    def test_another_user_is_refused_even_if_the_modes_allow_it(self):
        if os.geteuid():
            self.skipTest("it needs root")
        self.start()
        for path in (self.scratch, self.private.parent, self.private):
            path.chmod(0o777)
        os.seteuid(1001)
        try:
            client = self.connect()
        finally:
            os.seteuid(0)
        with self.undisturbed():
            self.assertIn(b"only root and the user", client.recv(999))

    def test_root_in_a_container_without_the_folder_can_do_neither(self):
        self.need_namespaces()
        self.start()
        hide = f'mount -t tmpfs none {self.private.parent} && exec "$@"'
        inside = [*CONTAINER, "sh", "-c", hide, "sh"]
        with self.undisturbed():
            done = subprocess.run(
                [*inside, rig.GPUMEM, "restart"], capture_output=True, check=False
            )
            self.assertIn(b"cannot reach its supervisor", done.stderr)
            self.assertIn("cannot reach its supervisor", self.refused("takeover", inside))

    def test_bad_requests_are_answered(self):
        self.start()
        with self.undisturbed():
            for request, why in (
                (b"x", b"not understand"),
                (message(99), b"not understand"),
                (message(RESTART, text=b"a\0b"), b"not understand"),
                (message(RESTART, text=b"," * 40000), b"not understand"),
                (message(RESTART, version=2), b"only version 1"),
                (message(TAKEOVER, 1), b"another mount's"),
            ):
                client = self.connect()
                client.send(request)
                answer = client.recv(999)
                self.assertEqual(message(FAILED), answer[:16])
                self.assertIn(why, answer)


class Takeover(Case):
    def test_with_nothing_to_take_over_it_mounts(self):
        first = self.start("takeover")
        self.crash()
        daemon = self.facts()["pid"]
        first.kill()
        self.until(lambda: not is_running(daemon))
        self.until(lambda: not os.path.exists(self.file))
        self.start("takeover")
        self.assertEqual("0", self.facts()["restarts"])

    def test_the_old_supervisor_idles_and_leaves_the_mount(self):
        old = self.start()
        daemon = self.facts()["pid"]
        new = self.spawn("takeover,wait=4")
        self.await_restarts(1)
        self.until(lambda: "has been taken over" in self.said())
        self.assertEqual(new.pid, int(self.facts()["supervisor"]))
        self.until(lambda: self.facts("options")["wait"] == "4")
        self.assertFalse(is_running(daemon))
        self.assertIsNone(old.poll())
        self.assertLess(len(os.listdir(f"/proc/{old.pid}/fd")), 8)
        self.assertEqual(0, self.end(old))
        self.crash()
        self.out("restart")
        self.assertEqual(0, self.end(new))
        self.assertFalse(self.is_mounted() or self.private.exists() or self.public.exists())

    def test_from_one_container_after_another(self):
        self.need_namespaces()
        old = self.start()
        with self.file.open("rb", buffering=0) as file:
            for count in (1, 2):
                new = self.spawn(f"{self.options},takeover", CONTAINER)
                self.await_restarts(count)
                self.assertEqual("1", self.facts()["supervisor"])
                self.end(old)
                old = new
                self.assertEqual(DATA[:999], os.pread(file.fileno(), 999, 0))
        self.out("restart")
        self.spawn("takeover")
        self.await_restarts(4)

    def test_it_does_not_take_the_numbers_of_another_pid_namespace_for_its_own(self):
        self.need_namespaces()
        outer = self.start(before=["unshare", "--pid", "--fork", "--kill-child"]).pid
        inside = Path(f"/proc/{outer}/task/{outer}/children").read_text()
        self.spawn("takeover")
        self.await_restarts(1)
        script = f"exec 3<{self.file}; cat {self.root}/sys/dev0/allocations"
        enter = ["nsenter", "--pid", "--target", inside.strip(), "sh", "-c", script]
        self.assertEqual([], json.loads(subprocess.check_output(enter))["holders"])

    def test_it_keeps_the_gpus_though_their_compute_modes_have_changed(self):
        if tap.ON_GPU:
            self.skipTest("only for the emulator")
        self.start("supervise,emu_devices=2", env=os.environ | {"GPUMEM_EMU_COMPUTE_MODE": "0,3"})
        uuid = self.facts("dev0/info")["uuid"]
        self.spawn("takeover", env=os.environ | {"GPUMEM_EMU_COMPUTE_MODE": "3,0"})
        self.await_restarts(1)
        self.crash()
        self.assertEqual(uuid, self.facts("dev0/info")["uuid"])
        self.assertFalse((self.root / "dev1").exists())

    def test_one_that_fails_leaves_the_mount_as_it_was(self):
        self.start()
        with self.undisturbed():
            self.assertIn("only a new mount can change", self.refused("takeover,swap_dir=/tmp"))
            self.assertIn("size=900T", self.refused("takeover,size=900T"))
            self.assertIn("Too many open", self.refused("takeover", ["prlimit", "--nofile=10"]))
        self.assertTrue(self.private.exists() and self.public.exists())

    def test_a_successor_that_goes_away_at_any_step(self):
        self.start()
        steps = [(message(TAKEOVER, self.root.stat().st_dev), START), (message(HELLO), RESTORE)]
        for count in (1, 2):
            with self.undisturbed(), self.connect() as client:
                for request, answer in steps[:count]:
                    client.send(request)
                    while struct.unpack_from("HH", client.recv(40000))[1] != answer:
                        pass


class Ending(Case):
    def assert_ends(self, supervisor, status):
        self.assertEqual(status, supervisor.wait(rig.PATIENCE), self.said())
        self.assertFalse(self.is_mounted() or self.private.exists() or self.public.exists())

    def test_by_unmounting_or_by_a_signal(self):
        for restarts in (0, 1):
            for unmount in (False, True):
                supervisor = self.start()
                for _ in range(restarts):
                    self.crash()
                daemon = self.facts()["pid"]
                if unmount:
                    subprocess.run(["fusermount3", "-u", self.root], check=True)
                    self.assert_ends(supervisor, 0)
                else:
                    with self.file.open("rb", buffering=0) as file:
                        supervisor.terminate()
                        self.assert_ends(supervisor, 0)
                        self.assertRaises(OSError, file.read)
                self.assertFalse(is_running(daemon))

    def test_it_leaves_alone_the_next_mount_at_its_path(self):
        first = self.start()
        first.send_signal(signal.SIGSTOP)
        self.addCleanup(first.send_signal, signal.SIGCONT)
        subprocess.run(["fusermount3", "-u", self.root], check=True)
        self.start(f"supervise,socket={self.public}2,private_socket={self.private}2")
        first.send_signal(signal.SIGCONT)
        first.wait(rig.PATIENCE)
        self.assertEqual(DATA, self.file.read_bytes())

    def test_by_a_signal_to_every_process(self):
        supervisor = self.start(start_new_session=True)
        os.killpg(supervisor.pid, signal.SIGINT)
        self.assert_ends(supervisor, 0)

    def test_a_daemon_that_cannot_be_started_again(self):
        if tap.ON_GPU:
            self.skipTest("only for the emulator")
        driver = self.scratch / "libcuda.so.1"
        shutil.copy(tap.BUILDDIR / "cuda/emu/.libs/libcuda.so.1", driver)
        supervisor = self.start(f"supervise,max_crashes=4,driver={driver}")
        daemon = int(self.facts()["pid"])
        driver.unlink()
        with self.file.open("rb", buffering=0) as file:
            os.kill(daemon, signal.SIGKILL)
            self.until(lambda: not is_running(daemon))
            with self.assertRaises(OSError) as caught:
                file.read()
        self.assertIn(caught.exception.errno, (errno.ENOTCONN, errno.ECONNABORTED))
        self.assert_ends(supervisor, 1)
        self.assertEqual(3, self.said().count("cannot start another daemon: driver="))

    def test_a_daemon_that_keeps_dying(self):
        supervisor = self.start("supervise,max_crashes=3")
        with self.assertRaises(OSError):
            for _ in range(50):  # one that serves for a second begins the count again
                self.crash()
        self.assert_ends(supervisor, 1)
        self.assertIn("has died 3 times in a row", self.said())

    def test_a_mount_that_fails_leaves_nothing(self):
        for word in ("size=900T", "auto_unmount"):
            self.assertEqual(1, self.refused(f"{self.options},supervise,{word}").count(word))
            self.assertFalse(self.is_mounted() or self.private.exists() or self.public.exists())
        self.assertEqual(2, self.spawn(self.options).wait())
        self.assertIn("need supervise", self.said())


if __name__ == "__main__":
    tap.main()
