# SPDX-License-Identifier: Apache-2.0
"""Waiting for a new version of a file or a folder."""

from __future__ import annotations

import ctypes
import errno
import os
import time

from ._files import check_generation, stat
from ._native import FOREVER, Deadline, StrPath, call, encode, lib
from ._upload import walk

_POLL = 0.05


def _folder_generation(path: str) -> int:
    """Of all its files together, or 0 if it has none or is being replaced."""
    try:
        names = (name for name in walk(path) if not os.path.basename(name).startswith("."))
        return sum(stat(os.path.join(path, name)).generation for name in names) % 2**64
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return 0


def wait(path: StrPath, generation: int = 0, timeout: float | None = None) -> int:
    """Wait until ``path`` names a file or a folder of another generation, and return that.

    With 0 it waits for the file to exist, or for the folder to have a file. A folder's generation
    changes with that of any file in it. It raises TimeoutError after ``timeout`` seconds.
    """
    name, found, deadline = os.fsdecode(path), ctypes.c_uint64(), Deadline(timeout, FOREVER)
    arguments = encode(path), check_generation(generation), deadline, ctypes.byref(found)
    while True:
        if not os.path.isdir(name):
            try:
                call(lib.gpumem_wait, *arguments, path=path)
                return found.value
            except OSError:
                if not os.path.isdir(name):
                    raise
        # Reading it twice rules out a sum over parts of two versions.
        if generation != (now := _folder_generation(name)) == _folder_generation(name) != 0:
            return now
        if not deadline._as_parameter_:
            raise TimeoutError(errno.ETIMEDOUT, "no new generation came in time", name)
        time.sleep(_POLL)
