# SPDX-License-Identifier: Apache-2.0
"""Attaching a shard so that every tensor is aligned as kernels need.

The file's bytes never change. Misaligned tensors are used from ``FILE.aligned``, which all
processes share. It has no header: where a tensor lies follows from the original's header. It holds
only the misaligned tensors if they are a small part of the file. Otherwise it holds them all, and
the original is swapped out and never attached.
"""

from __future__ import annotations

import errno
import hashlib
import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Callable, NamedTuple

from . import _derived, _room
from ._buffer import Mapping
from ._checkpoint import Replaced, Shard
from ._format import DATA_ALIGNMENT, Entry, read_bytes
from ._mount import Mount
from ._native import call, lib
from ._status import Status, status_of
from ._use import Terms

KERNEL_ALIGNMENT = 16
_GRANULE = 2 << 20  # about what an attached file takes beyond its size


class Placement(NamedTuple):
    """Where the tensors of a shard are."""

    data_start: int  # the length of its header
    file: Mapping | None  # the original, unless the copy has every tensor
    copy: Mapping | None
    offsets: dict[str, int]  # of the tensors in the copy
    left: list[Entry]  # misaligned, and not in the copy
    obstacle: str = ""  # why those could not be shared


def is_few(size: int, total: int) -> bool:
    """Whether each process may copy this much of a checkpoint for itself, without a warning."""
    return size <= max(1 << 10, min(64 << 10, total // 1000))


def attach_file(mount: Mount, shard: Shard, writable: bool, terms: Terms) -> Mapping:
    mapping = Mapping.attach(mount, shard.path, writable, terms, shard.fd)
    if mapping.size != shard.stat.st_size:
        raise OSError(errno.ESTALE, "its size has just changed; wait for its writer", shard.path)
    return mapping


def _lay_out(entries: Iterable[Entry]) -> tuple[dict[str, int], int]:
    """Aligned offsets, and the size of it all. Small tensors get less padding."""
    offsets, size = {}, 0
    for begin, end, name, _, _ in entries:
        length = end - begin
        size += -size % (DATA_ALIGNMENT if length >= 8192 else 64 if length >= 2048 else 16)
        offsets[name] = size
        size += length
    return offsets, size


def read(shard: Shard, entry: Entry) -> bytes:
    if len(data := read_bytes(shard.fd, entry.size, entry.begin)) < entry.size:
        raise _derived.changed(shard.path)
    return data


def private_copy(
    source: Mapping, shard: Shard, entries: list[Entry], terms: Terms
) -> tuple[Mapping, dict[str, int]]:
    """Copy tensors to aligned offsets in one temporary."""
    offsets, size = _lay_out(entries)
    target = _room.allocate(source.mount, source.device, size, terms.timeout)
    for entry in entries:
        offset = offsets[entry.name]
        if terms.leased:  # the file is not mapped, and the two need not fit together yet
            call(lib.gpumem_write, target, offset, read(shard, entry), entry.size)
        else:
            call(lib.gpumem_copy, target, offset, source.ptr + entry.begin, entry.size)
    return target, offsets


def _misaligned(shard: Shard, start: int) -> list[Entry]:
    entries = shard.header.entries
    return [e for e in entries if (start + e.begin) % KERNEL_ALIGNMENT and e.end > e.begin]


def _to_share(shard: Shard, off: list[Entry], size: int) -> list[Entry]:
    """``size`` is that of the misaligned tensors, ``off``."""
    partial = size + _GRANULE <= shard.stat.st_size * 0.03
    return off if partial else shard.header.entries


def _derive(
    mount: Mount, shard: Shard, status: Status, suffix: str, recipe: str
) -> _derived.Derived:
    if not os.path.lexists(real := _derived.real_path(shard.fd)):
        raise Replaced(shard.path)
    folder, name = os.path.split(real)
    name = _derived.name_for(name, suffix)
    derived = _derived.Derived(mount, [shard.fd], folder, name, recipe, [status])
    if derived.stats[0].st_mtime_ns != shard.stat.st_mtime_ns:
        raise _derived.changed(shard.path)
    return derived


def _open(
    derived: _derived.Derived, make: Callable[[str], None], closer: ExitStack, timeout: float | None
) -> tuple[str, int]:
    """Find or make a copy. Returns its path, and a descriptor that ``closer`` closes."""
    with _room.waiting(timeout):
        path = derived.get(make)
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        raise Replaced(path) from None
    closer.callback(os.close, fd)
    derived.check_copy(fd)
    return path, fd


class _Copy:
    """The copy of some of a shard's tensors that all processes share."""

    def __init__(
        self, mount: Mount, shard: Shard, status: Status, entries: list[Entry], start: int | None
    ) -> None:
        """``start`` is the file's for which these are the usual tensors, if there is one."""
        self.shard, self.entries = shard, entries
        self.whole = len(entries) == len(shard.header.entries)
        self.offsets, self.size = _lay_out(entries)
        if start is None:  # as an older version needed
            recipe = f"aligned 1 {self.offsets!r}"
            suffix = f".{hashlib.sha256(recipe.encode()).hexdigest()[:8]}.aligned"
        else:
            recipe, suffix = f"aligned 1 {start % KERNEL_ALIGNMENT}", ".aligned"
        self.derived = _derive(mount, shard, status, suffix, recipe)

    def _make(self, path: str) -> None:
        shard = self.shard
        if self.whole:
            _derived.swap_out(shard.fd)  # so that other files need not make room for the copy
        _room.create(path, self.size, name=shard.path)
        with open(path, "r+b", buffering=0) as file:
            for entry in self.entries:
                offset = self.offsets[entry.name]
                _derived.copy_range(shard.fd, entry.begin, file.fileno(), offset, entry.size)

    def open(self, closer: ExitStack, timeout: float | None) -> tuple[str, int]:
        path, fd = _open(self.derived, self._make, closer, timeout)
        if self.whole and self.derived.statuses[0].resident_bytes:
            _derived.swap_out(self.shard.fd)
        return path, fd


def copy_again(
    mount: Mount,
    shard: Shard,
    offsets: dict[str, int],
    start: int | None,
    closer: ExitStack,
    timeout: float | None,
) -> int:
    """Open a copy like an older version's. ``start`` is where the file will be attached."""
    entries = [entry for entry in shard.header.entries if entry.name in offsets]
    status = status_of(shard.fd, shard.path)
    start = status.start if start is None else start
    off = _misaligned(shard, start)
    usual = entries == _to_share(shard, off, sum(entry.size for entry in off))
    return _Copy(mount, shard, status, entries, start if usual else None).open(closer, timeout)[1]


def shifted_copy(
    mount: Mount, shard: Shard, address: int, closer: ExitStack, timeout: float | None
) -> int | None:
    """Open a whole copy that can be mapped at ``address``, unless the shard itself can be.

    A file has one offset within its granule, which cannot change while anybody has it attached.
    """
    status = status_of(shard.fd, shard.path)
    if (start := address % _GRANULE) == status.start % _GRANULE:
        return None

    def make(path: str) -> None:
        _room.create(path, shard.stat.st_size, name=shard.path)
        with open(path, "r+b", buffering=0) as file:
            _derived.copy_range(shard.fd, 0, file.fileno(), 0, shard.stat.st_size)

    derived = _derive(mount, shard, status, f".at-{start}.aligned", f"shifted 1 {start}")
    return _open(derived, make, closer, timeout)[1]


def _with_copy(
    mount: Mount, shard: Shard, status: Status, entries: list[Entry], terms: Terms
) -> Placement:
    shared = _Copy(mount, shard, status, entries, status.start)
    with ExitStack() as closer:
        path, fd = shared.open(closer, terms.timeout)
        copy = Mapping.attach(mount, path, False, terms, fd)
    file = None if entries is shard.header.entries else attach_file(mount, shard, False, terms)
    shared.derived.check_sources()
    if copy.size != shared.size:
        raise _derived.changed(shard.path)
    return Placement(shard.header.data_start, file, copy, shared.offsets, [])


def place(mount: Mount, shard: Shard, writable: bool, terms: Terms) -> Placement:
    """Attach a shard, its aligned copy, or both."""
    status = status_of(shard.fd, shard.path)
    off, obstacle = _misaligned(shard, status.start), ""
    if writable:
        obstacle = "Writes to them do not reach the file."
    elif not is_few(size := sum([e.end - e.begin for e in off]), shard.stat.st_size):
        if status.writers:
            obstacle = "They cannot be shared while the file is attached for writing."
        else:
            try:
                return _with_copy(mount, shard, status, _to_share(shard, off, size), terms)
            except OSError as error:
                if error.errno not in _derived.CANNOT_MAKE:
                    raise
                obstacle = f"Making one aligned copy for all processes failed: {error.strerror}."
    file = attach_file(mount, shard, writable, terms)
    return Placement(shard.header.data_start, file, None, {}, off, obstacle)
