# SPDX-License-Identifier: Apache-2.0
"""Imports the package from the tree, over the library that make built, and mounts for it."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import unittest
import warnings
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


class Case(unittest.TestCase):
    """Has a mount, whose first device is ``dev``."""

    options = "size=64M"
    strict = False  # the same throughout a script, since a process starts the emulator only once

    def setUp(self) -> None:
        self.mount = mount.start(self, self.options, self.strict)
        self.dev = self.mount.root / "dev0"

    def need_host_memory(self):
        """NumPy, which cannot use a GPU's memory in place."""
        if tap.ON_GPU:
            self.skipTest("only for the emulator")
        return tap.need("numpy")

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

    @contextlib.contextmanager
    def warns(self, category: type[Warning], pattern: str = "") -> Iterator[None]:
        """assertWarns() looks into every module, which makes transformers import all of its own."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
        said = [str(warning.message) for warning in caught if warning.category is category]
        self.assertRegex("\n".join(said), pattern or ".")

    def eventually(self, condition) -> None:
        self.assertTrue(mount.eventually(condition))

    def python(self, code: str, *args: object) -> str:
        """What another process prints, which must end cleanly and with nothing on stderr."""
        command = [sys.executable, "-c", f"import gpumem, sys\n{code}", *map(str, args)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        self.assertEqual((0, ""), (done.returncode, done.stderr))
        return done.stdout.strip()

    def as_user(self, uid: int, code: str, *args: object, first: str = "") -> str:
        """The same as another user, who may not be able to read modules: import them ``first``."""
        if os.geteuid():
            self.skipTest("only root can act as other users")
        self.mount.scratch.chmod(0o755)
        switch = f"import os; os.setgroups([]); os.setgid({uid}); os.setuid({uid})"
        return self.python(f"{first}\n{switch}\n{code}", *args)


def pack(header: object, data: bytes = b"", padding: int = 0) -> bytes:
    """A safetensors file with any header at all."""
    raw = (header if isinstance(header, bytes) else json.dumps(header).encode()) + b" " * padding
    return len(raw).to_bytes(8, "little") + raw + data


def entry(begin: object, end: object, shape: object = None, dtype: object = "U8") -> dict:
    shape = [end - begin] if shape is None else shape
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def is_inside(address: int, buffer: gpumem.Buffer) -> bool:
    return buffer.ptr <= address < buffer.ptr + buffer.size


def contents(weights: gpumem.Weights, name: str) -> bytes:
    """The bytes of a tensor that was loaded as a DLPack view."""
    view = weights[name]
    buffer = next(buffer for buffer in weights.buffers if is_inside(view.ptr, buffer))
    return buffer.read(view.nbytes, view.offset)


def tree(folder: Path) -> list[str]:
    """The files under a folder."""
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
