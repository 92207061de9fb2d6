# SPDX-License-Identifier: Apache-2.0
"""A mount, and the gpumem command pointed at it."""

from __future__ import annotations

import json
import os
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path
from typing import Any
from unittest import mock

import tap

from fs import mount

MIB = 1 << 20
GPUMEM = str(tap.BUILDDIR / "tools/gpumem")
PATIENCE = 20 * tap.TIME_SCALE

# From include/gpumem_ioctl.h
ROOM_SIZE = 88 + 512 * 24
MAKE_ROOM = 0xC000E704 | ROOM_SIZE << 16

HOSTILE = [
    b"new\nline",
    b"\x1b[31mred",
    b"c1\xc2\x9b2J",
    b"quo\"te', and\\x41",
    b"<script>&amp;",
    b"=1+1",
    b"bad\xff\xc0utf",
    b"\xed\xa0\x80half",
    "right\u202eleft".encode(),
    "not\uffffxml".encode(),
    "日本語 é 🙂".encode(),
]

# Words of struct gm_emu_device in cuda/emu/control.h, an array of which ends the control file.
_DEVICE_WORDS = 19
_MAX_DEVICES = 64
_KNOBS = {
    "upload": 8,
    "download": 9,
    "foreign_bytes": 14,
    "foreign_pid": 16,
    "foreign_mps": 17,
    "nvml_error": 18,
}


class Case(unittest.TestCase):
    """Call ``mount()`` first."""

    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory(prefix="gpumem-test.")
        self.addCleanup(scratch.cleanup)
        self.scratch = Path(scratch.name)
        self.control = self.scratch / "control"
        settings = {
            "GPUMEM_EMU_CONTROL": str(self.control),
            "GPUMEM_ROOT": str(self.scratch),
            "LC_ALL": "C.UTF-8",
            "TERM": "xterm",
            "NO_COLOR": "",
        }
        patch = mock.patch.dict(os.environ, settings)
        patch.start()
        self.addCleanup(patch.stop)

    def mount(self, options: str = "size=64M") -> None:
        self.fs = mount.start(self, options)
        self.dev = self.fs.root / "dev0"
        os.environ["GPUMEM_ROOT"] = str(self.fs.root)

    def steer(self, knob: str, value: int) -> None:
        """Set one of the first emulated GPU's knobs."""
        with self.control.open("r+b") as control:
            control.seek(8 * (_KNOBS[knob] - _DEVICE_WORDS * _MAX_DEVICES), os.SEEK_END)
            control.write(struct.pack("Q", value))

    def make(self, name: str | bytes, size: int = 1000) -> Path:
        path = self.dev / os.fsdecode(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.truncate(size)
            file.write(b"x" * size)
        return path

    def holder(self, path: Path, name: bytes = b"holder") -> int:
        """Start a process of that name that keeps ``path`` open."""
        script = 'printf %s "$1" >/proc/$$/comm && exec 3<"$0" && echo && read -r'
        command = [b"bash", b"-c", script.encode(), bytes(path), name]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.addCleanup(process.communicate)
        assert process.stdout
        self.assertEqual(b"\n", process.stdout.readline())
        return process.pid

    def run_gpumem(self, *words: object, status: int = 0, **options: Any) -> tuple[str, str]:
        """Both outputs, which must be valid UTF-8 with nothing that drives a terminal."""
        command = [GPUMEM, *map(str, words)]
        done = subprocess.run(command, capture_output=True, timeout=PATIENCE, **options)
        out, err = done.stdout.decode(), done.stderr.decode()
        self.assertEqual(status, done.returncode, err)
        self.assertNotRegex(out + err, "[\0-\t\v-\x1f\x7f-\x9f\u202e]")
        self.assertNotRegex(err, "Sanitizer|runtime error:")
        return out, err

    def out(self, *words: object) -> str:
        out, err = self.run_gpumem(*words)
        self.assertEqual("", err)
        return out

    def err(self, *words: object, status: int = 1) -> str:
        return self.run_gpumem(*words, status=status)[1]

    def rows(self, *words: object) -> list[dict[str, Any]]:
        [rows] = json.loads(self.out(*words, "--json")).values()
        return list(rows)

    def attr(self, path: Path, name: str) -> str:
        return os.getxattr(path, f"user.gpumem.{name}").decode()
