# SPDX-License-Identifier: Apache-2.0
"""What the daemon tells a service manager, which these cases play."""

import os
import socket
import subprocess
import tempfile
import unittest
from pathlib import Path

import tap

from fs import mount


class Service(unittest.TestCase):
    def setUp(self):
        if not os.access("/dev/fuse", os.R_OK | os.W_OK):
            self.skipTest("no FUSE: cannot open /dev/fuse")
        scratch = tempfile.TemporaryDirectory(prefix="gpumem-test.")
        self.addCleanup(scratch.cleanup)
        self.scratch = Path(scratch.name).resolve()
        self.root, self.log = self.scratch / "mount", self.scratch / "log"
        self.root.mkdir()
        self.log.touch()

    def listen(self, name):
        manager = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.addCleanup(manager.close)
        manager.bind("\0" + name[1:] if name[0] == "@" else name)
        manager.settimeout(30 * tap.TIME_SCALE)
        return manager

    def start(self, *arguments, **variables):
        options = f"driver=emu,size=8M,chardev=none,socket={self.root}.socket"
        command = [tap.BUILDDIR / "fs/gpumemfs", self.root, "-o", options, *arguments]
        with self.log.open("w") as log:
            daemon = subprocess.Popen(command, stderr=log, env={**os.environ, **variables})
        self.addCleanup(self.stop, daemon)
        return daemon

    def stop(self, daemon):
        daemon.terminate()
        daemon.wait(10 * tap.TIME_SCALE)
        if os.path.ismount(self.root):
            subprocess.run(["fusermount3", "-u", self.root], check=True)
            mount.eventually(lambda: not Path(f"{self.root}.socket").exists())

    def assert_silent(self, manager):
        manager.setblocking(False)
        self.assertRaises(BlockingIOError, manager.recv, 4096)

    def test_ready_means_that_the_mount_and_the_socket_work(self):
        for name in (f"{self.scratch}/notify", f"@{self.scratch}"):
            manager = self.listen(name)
            daemon = self.start("-f", NOTIFY_SOCKET=name)
            ready, status = manager.recv(4096).decode().splitlines()
            (self.root / "dev0/a").write_text("data")
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
                client.connect(f"{self.root}.socket")
                self.assertTrue(client.recv(4096))
            self.assertEqual("READY=1", ready)
            self.assertRegex(status, r"^STATUS=Version \d")
            self.stop(daemon)
            self.assertEqual(0, daemon.returncode)

    def test_a_daemon_that_fails_is_never_ready(self):
        manager = self.listen(name := f"{self.scratch}/notify")
        self.assertEqual(1, self.start("-f", "-osize=900T", NOTIFY_SOCKET=name).wait())
        self.assert_silent(manager)

    def test_a_mount_made_by_another_service_does_not_speak_for_it(self):
        manager = self.listen(name := f"{self.scratch}/notify")
        self.assertEqual(0, self.start(NOTIFY_SOCKET=name).wait())
        self.assert_silent(manager)

    def test_a_bad_socket_is_reported_and_the_mount_goes_on(self):
        for name, cause in (
            (f"{self.scratch}/absent", "No such file"),
            (f"{self.scratch}/{'x' * 200}", "too long"),
            ("relative", "not supported"),
        ):
            daemon = self.start("-f", NOTIFY_SOCKET=name)
            self.assertTrue(mount.eventually(lambda: "NOTIFY_SOCKET" in self.log.read_text()))
            (self.root / "dev0/a").write_text("data")
            self.stop(daemon)
            self.assertIn(cause, self.log.read_text())

    def test_lines_have_priorities_only_in_the_journal(self):
        log = self.log.stat()
        for inode, start in ((log.st_ino, "<3>size="), (log.st_ino + 1, "gpumemfs: size=")):
            self.start("-f", "-osize=lots", JOURNAL_STREAM=f"{log.st_dev}:{inode}").wait()
            self.assertIn(f"\n{start}", f"\n{self.log.read_text()}")


if __name__ == "__main__":
    tap.main()
