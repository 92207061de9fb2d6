# SPDX-License-Identifier: Apache-2.0
"""Waiting for room for a new file.

The mount's ``wait=`` is 0 by default, and a swappable model in steady use gives up its memory only
to a request that waits. So where only leases are in the way, which is never for long, we wait.
"""

from __future__ import annotations

import errno
import time
from typing import Callable, TypeVar

from . import _native, _use
from ._buffer import Mapping
from ._mount import Mount
from ._native import Deadline, StrPath, lib

_RECHECK = 30  # seconds after which firm holds may have taken the leases' place
_TRIES = 20

T = TypeVar("T")


def _only_leases_in_the_way(mount: Mount, device: int, size: int) -> bool:
    lines = (mount.root / f"sys/dev{device}/stats").read_text().splitlines()
    stats = dict(line.split(" ", 1) for line in lines)
    fits = size + int(stats["pinned_bytes"]) <= int(stats["limit_bytes"])
    return fits and int(stats.get("leased_bytes", 0)) > 0 and not _use.is_inside()


def allocate(
    mount: Mount, device: int, size: int, timeout: float | None, path: StrPath | None = None
) -> Mapping:
    """A temporary, for which the request waits its turn."""
    wait = timeout
    while True:
        began, deadline = time.monotonic(), Deadline(wait, _native.MOUNT_WAIT)
        try:
            return Mapping(mount, lib.gpumem_alloc_wait, device, size, 0, deadline, path=path)
        except OSError as error:
            hopeless = wait is not None and time.monotonic() - began < _RECHECK / 2
            if error.errno != errno.ENOSPC or timeout is not None or hopeless:
                raise
            if not _only_leases_in_the_way(mount, device, size):
                raise
        wait = _RECHECK


def patiently(
    write: Callable[[], T], mount: Mount, device: int, size: int, timeout: float | None
) -> T:
    """Call ``write``, which makes about ``size`` bytes of files, and again once there is room.

    Writes cannot be given a timeout. So a temporary waits in their place, and is freed at once.
    """
    began = time.monotonic()
    for _ in range(_TRIES):
        try:
            return write()
        except OSError as error:
            left = None if timeout is None else timeout - (time.monotonic() - began)
            if error.errno != errno.ENOSPC:
                raise
            if not (_only_leases_in_the_way(mount, device, size) if left is None else left > 0):
                raise
        allocate(mount, device, size, left)
    return write()
