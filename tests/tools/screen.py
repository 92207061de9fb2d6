#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""What gpumem does on a terminal: top, colour and progress."""

from __future__ import annotations

import contextlib
import fcntl
import os
import pty
import signal
import struct
import subprocess
import termios

import tap
from tools.rig import GPUMEM, HOSTILE, MIB, PATIENCE, Case

from fs import mount


class Terminal(Case):
    def start(self, *words: str) -> None:
        self.master, slave = pty.openpty()
        self.addCleanup(os.close, self.master)
        os.set_blocking(self.master, False)
        self.resize(24, 100)
        self.seen = b""
        self.process = subprocess.Popen([GPUMEM, *words], stdin=slave, stdout=slave, stderr=slave)
        os.close(slave)
        self.addCleanup(self.process.wait)
        self.addCleanup(self.process.kill)

    def resize(self, lines: int, columns: int) -> None:
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def read(self) -> bytes:
        with contextlib.suppress(OSError):
            while more := os.read(self.master, 65536):
                self.seen += more
        return self.seen

    def press(self, keys: bytes, expected: bytes) -> None:
        """Curses sends only what has changed, so expect single words."""
        self.seen = b""
        os.write(self.master, keys)
        self.assertTrue(mount.eventually(lambda: expected in self.read()), self.seen)

    def finish(self, status: int = 0) -> bytes:
        mount.eventually(lambda: self.read() is None or self.process.poll() is not None)
        self.assertEqual(status, self.process.wait(PATIENCE), self.read())
        return self.read()

    def test_top_acts_on_the_chosen_file(self) -> None:
        self.mount()
        large, small = self.make("large", 4 * MIB), self.make("small")
        self.start("top", "-d", "1h")
        self.press(b"", b"quit")
        self.press(b"p", b"yes")
        self.assertEqual("1", self.attr(large, "pin"))
        self.press(b"je", b"swapped")
        self.assertEqual("swapped", self.attr(small, "state"))
        self.press(b"d", b"(y/n)")
        self.press(b"n", b"quit")
        self.assertTrue(small.exists())

        small.unlink()
        self.make("small")
        self.press(b"dy", b"another")
        self.assertTrue(small.exists())
        self.press(b"rdy", b"Deleted")
        self.assertEqual(["large"], os.listdir(self.dev))
        os.write(self.master, b"q")
        self.finish()

    def test_holds_are_shown_on_a_terminal(self) -> None:
        self.mount()
        pid = self.holder(self.make("a"))
        self.start("top", "-d", "1h")
        self.press(b"", b"quit")
        self.assertRegex(self.seen, rb"(?s)HOLD\b.*HOLDERS.*open.*%d" % pid)
        self.assertNotIn(b"SLEEPERS", self.seen)
        self.resize(24, 160)
        self.process.send_signal(signal.SIGWINCH)
        self.press(b" ", b"SLEEPERS")
        os.write(self.master, b"q")
        self.finish()
        for command in "ls", "who":
            self.start(command)
            self.assertRegex(self.finish(), rb"(?s)HOLD\b.*NAME.* open ")

    def test_top_with_any_name_and_size(self) -> None:
        self.mount()
        for name in HOSTILE:
            self.make(name + b"\x1b]0;title\x07" + "語".encode() * 60)
        self.start("top", "-d", "0.1")
        self.press(b"", b"quit")
        self.assertIn(b"\\x1b[31", self.seen)
        self.assertNotIn(b"\x1b]0;", self.seen)
        self.seen.decode()
        for lines, columns in (1, 1), (3, 21), (5, 41), (50, 200):
            self.resize(lines, columns)
            self.process.send_signal(signal.SIGWINCH)
            self.press(b"sG<g", b"\x1b")
        self.process.terminate()
        self.finish()

    def test_top_leaves_the_screen_when_the_daemon_goes(self) -> None:
        self.mount()
        self.assertIn("needs a terminal", self.err("top"))
        self.start("top", "-d", "0.1")
        self.press(b"", b"quit")
        self.fs.stop()
        self.assertRegex(self.finish(1), rb"(?s)\x1b\[\?1049l.*gpumem: ")

    def test_colour(self) -> None:
        self.mount()
        self.make("a")
        for command in "ls", "map", "doctor":
            for refusal in "", "1":
                os.environ["NO_COLOR"] = refusal
                self.start(command)
                self.assertEqual(not refusal, b"\x1b[" in self.finish())

    def test_progress(self) -> None:
        self.mount("size=64M,emu_devices=1")
        self.make("a", 8 * MIB)
        self.steer("download", 8 * MIB // tap.TIME_SCALE)
        self.start("evict", "-r", "dev0")
        self.assertRegex(self.finish(), rb"\revicting 1 of 1, .* moved in .*\r +\r$")


tap.main()
