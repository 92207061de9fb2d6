# SPDX-License-Identifier: Apache-2.0
"""Imports the package from the tree, over the library that make built, and mounts for it."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import unittest
from collections.abc import Iterator
from pathlib import Path

import tap

from fs import mount

if tap.SANITIZER:
    tap.skip_all("the interpreter cannot load a library built with a sanitizer")

os.environ["GPUMEM_PYTHON_LIBRARY"] = str(tap.BUILDDIR / "python/.libs/_libgpumem.so")
os.environ["PYTHONPATH"] = f"{tap.SRCDIR / 'python'}:{os.environ.get('PYTHONPATH', '')}"
sys.path.insert(0, str(tap.SRCDIR / "python"))

import gpumem  # noqa: E402

MIB = 1 << 20
COMMAND = str(tap.BUILDDIR / "tools/gpumem")


def on_host(test):
    """Mark a case that uses device memory from the CPU, as NumPy does."""
    test.strict = False
    return unittest.skipIf(tap.ON_GPU, "only for the emulator")(test)


class Case(unittest.TestCase):
    """Has a mount, whose first device is ``dev``. The emulator is strict where it can be."""

    options = "size=64M"
    strict = True

    def setUp(self) -> None:
        test = getattr(self, self.id().rpartition(".")[2], None)
        self.mount = mount.start(self, self.options, getattr(test, "strict", self.strict))
        self.dev = self.mount.root / "dev0"

    def put(self, name: str, data: bytes) -> Path:
        path = self.dev / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
        return path

    @contextlib.contextmanager
    def fails(self, code: int, *words: object) -> Iterator[None]:
        with self.assertRaises(OSError) as caught:
            yield
        self.assertEqual(code, caught.exception.errno, caught.exception)
        for word in words:
            self.assertIn(str(word), str(caught.exception))

    def eventually(self, condition) -> None:
        self.assertTrue(mount.eventually(condition))

    def python(self, code: str, *args: object) -> str:
        """What another process prints, which must end cleanly and with nothing on stderr."""
        command = [sys.executable, "-c", f"import gpumem, sys\n{code}", *map(str, args)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        self.assertEqual((0, ""), (done.returncode, done.stderr))
        return done.stdout.strip()


def pack(header: object, data: bytes = b"", padding: int = 0) -> bytes:
    """A safetensors file with any header at all."""
    raw = (header if isinstance(header, bytes) else json.dumps(header).encode()) + b" " * padding
    return len(raw).to_bytes(8, "little") + raw + data


def entry(begin: object, end: object, shape: object = None, dtype: object = "U8") -> dict:
    shape = [end - begin] if shape is None else shape
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def is_inside(address: int, buffer: gpumem.Buffer) -> bool:
    return buffer.ptr <= address < buffer.ptr + buffer.size
