# SPDX-License-Identifier: Apache-2.0
"""All that the daemon knows of an open file, in one request."""

from __future__ import annotations

import ctypes

from ._native import call, lib


class Status(ctypes.Structure):
    """struct gpumem_stat"""

    _fields_ = (
        *(
            (name, ctypes.c_uint64)
            for name in ("handle", "generation", "size", "granted", "resident_bytes", "idle_ms")
        ),
        *(
            (name, ctypes.c_uint32)
            for name in ("device", "start", "state", "pin", "pins", "attaches", "writers", "shared")
        ),
        ("version", ctypes.c_uint64),
        ("deleted", ctypes.c_uint64),
        ("reserved", ctypes.c_uint64 * 4),
    )


def status_of(fd: int, path: str) -> Status:
    """Errors call the file ``path``."""
    status = Status()
    call(lib.gpumem_stat_fd, fd, ctypes.byref(status), path=path)
    return status
