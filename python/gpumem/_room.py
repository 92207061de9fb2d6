# SPDX-License-Identifier: Apache-2.0
"""Waiting for room for a new file.

The mount's ``wait=`` is 0 by default, and a swappable model in steady use gives up its memory only
to a request that waits. So where only leases are in the way, which is never for long, we wait.
"""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Iterator
from contextvars import ContextVar

from . import _native, _place, _use
from ._buffer import Mapping
from ._mount import Mount, mount_of
from ._native import Deadline, StrPath, call, encode, lib

_RECHECK = 30  # seconds after which firm holds may have taken the leases' place

_end: ContextVar[float | None] = ContextVar("gpumem_room", default=None)


def _only_leases_in_the_way(mount: Mount, device: int, size: int) -> bool:
    lines = (mount.root / f"sys/dev{device}/stats").read_text().splitlines()
    stats = dict(line.split(" ", 1) for line in lines)
    fits = size + int(stats["pinned_bytes"]) <= int(stats["limit_bytes"])
    return fits and int(stats.get("leased_bytes", 0)) > 0 and not _use.is_inside()


def allocate(
    mount: Mount,
    device: int,
    size: int,
    timeout: float | None,
    path: StrPath | None = None,
    start: int = 0,
) -> Mapping:
    """A temporary, for which the request waits its turn."""
    wait = timeout
    while True:
        began, deadline = time.monotonic(), Deadline(wait, _native.MOUNT_WAIT)
        try:
            return Mapping(mount, lib.gpumem_alloc_wait, device, size, start, deadline, path=path)
        except OSError as error:
            hopeless = wait is not None and time.monotonic() - began < _RECHECK / 2
            if error.errno != errno.ENOSPC or timeout is not None or hopeless:
                raise
            if not _only_leases_in_the_way(mount, device, size):
                raise
        wait = _RECHECK


@contextlib.contextmanager
def waiting(timeout: float | None) -> Iterator[None]:
    """Give :func:`create` this many seconds to wait, for all its files together."""
    token = _end.set(None if timeout is None else time.monotonic() + timeout)
    try:
        yield
    finally:
        _end.reset(token)


def create(path: str, size: int, start: int = 0, name: str | None = None) -> None:
    """Make a private file of zeros. Overwriting them takes no room. Errors call it ``name``."""
    mount, end = mount_of(path), _end.get()
    try:
        call(lib.gpumem_create, mount, encode(path), size, start, 0o600, None, path=name or path)
        return
    except OSError as error:
        device = mount.device_of(path)
        if error.errno != errno.ENOSPC:
            raise
        if end is None and not _only_leases_in_the_way(mount, device, size):
            raise
    # Only a temporary can be given a timeout, so one waits and then takes the name.
    timeout = None if end is None else max(0, end - time.monotonic())
    temporary = allocate(mount, device, size, timeout, name or path, start)
    try:
        _place.inherit(os.path.dirname(path), temporary.path)
        os.chmod(temporary.path, 0o600)
        os.rename(temporary.path, path)
    finally:
        del temporary  # a traceback would otherwise keep this frame, and so the memory
