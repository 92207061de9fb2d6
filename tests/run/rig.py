# SPDX-License-Identifier: Apache-2.0
"""Programs under `gpumem run`, and a mount for them."""

import ast
import os
import select
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import tap

from fs import mount

MIB = 1 << 20
GPUMEM = tap.BUILDDIR / "tools/gpumem"
AGENT = [sys.executable, "-S", Path(__file__).with_name("agent.py")]
OUT_OF_MEMORY, INVALID_VALUE, UNAVAILABLE = 2, 1, 46
# `gpumem run` loads its library before the sanitizer's.
ENVIRONMENT = {
    **os.environ,
    "ASAN_OPTIONS": f"{os.environ.get('ASAN_OPTIONS', '')}:verify_asan_link_order=0",
}


class Program:
    """A command that is told and answers a line at a time. By default that is agent.py."""

    def __init__(self, case, flags, command=AGENT, fds=()):
        self.root = case.mount.root
        self.errors = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [GPUMEM, "run", "--root", self.root, *flags, "--", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            bufsize=0,  # a buffer would hide the next line from has_answered()
            pass_fds=fds,
            process_group=0,
            env=ENVIRONMENT,
        )
        case.addCleanup(self.errors.close)
        case.addCleanup(self.end)

    def end(self):
        with self.process:
            self.process.kill()

    def send(self, line):
        self.process.stdin.write(f"{line}\n".encode())

    def has_answered(self, seconds):
        return bool(select.select([self.process.stdout], [], [], seconds)[0])

    def line(self):
        line = self.process.stdout.readline() if self.has_answered(15 * tap.TIME_SCALE) else ""
        assert line, f"no answer from {self.process.args[4:]}: {self.said()}"
        return line.decode().strip()

    def answer(self):
        return ast.literal_eval(self.line())

    def __call__(self, line):
        self.send(line)
        return self.answer()

    def said(self):
        self.errors.seek(0)
        return self.errors.read().splitlines()

    def files(self):
        return sorted(self.root.glob(f"dev*/*-{self.process.pid}/*"))

    def sizes(self):
        try:
            return sorted(file.stat().st_size for file in self.files())
        except FileNotFoundError:
            return self.sizes()

    def states(self):
        return {os.getxattr(file, "user.gpumem.state").decode().strip() for file in self.files()}

    def swap_out(self):
        for file in self.files():
            os.setxattr(file, "user.gpumem.state", b"swapped")
        assert self.states() == {"swapped"}

    def firm(self):
        return sorted(
            file.stat().st_size
            for file in self.files()
            if int(os.getxattr(file, "user.gpumem.pins"))
        )

    def is_stopped(self):
        return Path(f"/proc/{self.process.pid}/stat").read_text().rsplit(") ")[1][0] == "T"


class Case(unittest.TestCase):
    def start(self, options="size=32M", sanitized=False):
        if tap.SANITIZER and not sanitized:
            self.skipTest("only the cases of four workloads run under a sanitizer")
        self.mount = mount.start(self, f"emu_devices=2,{options}")

    def program(self, *flags, **keywords):
        return Program(self, flags or ["--swappable"], **keywords)
