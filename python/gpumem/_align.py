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
from typing import NamedTuple

from . import _derived, _files, _room
from ._buffer import Mapping
from ._checkpoint import Shard
from ._format import DATA_ALIGNMENT, Entry, read_bytes
from ._mount import Mount
from ._native import call, lib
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
    for entry in entries:
        step = DATA_ALIGNMENT if entry.size >= 8192 else 64 if entry.size >= 2048 else 16
        offsets[entry.name] = size + -size % step
        size = offsets[entry.name] + entry.size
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


def _start(shard: Shard) -> int:
    return int(os.getxattr(shard.fd, "user.gpumem.start"))


def _misaligned(shard: Shard, start: int) -> list[Entry]:
    entries = shard.header.entries
    return [e for e in entries if (start + e.begin) % KERNEL_ALIGNMENT and e.end > e.begin]


def _to_share(shard: Shard, off: list[Entry]) -> list[Entry]:
    partial = sum(entry.size for entry in off) + _GRANULE <= shard.stat.st_size * 0.03
    return off if partial else shard.header.entries


def _shared_copy(
    mount: Mount, shard: Shard, entries: list[Entry], start: int, timeout: float | None
) -> tuple[str, _derived.Derived]:
    """Find or make a copy of these tensors, and return its path."""
    offsets, size = _lay_out(entries)
    whole = len(entries) == len(shard.header.entries)

    def make(path: str) -> None:
        if whole:
            _derived.swap_out(shard.fd)  # so that other files need not make room for the copy
        _room.create(path, size, name=shard.path)
        with open(path, "r+b", buffering=0) as file:
            for entry in entries:
                offset = offsets[entry.name]
                _derived.copy_range(shard.fd, entry.begin, file.fileno(), offset, entry.size)

    folder, name = os.path.split(_derived.real_path(shard.fd))
    recipe, suffix = f"aligned 1 {start % KERNEL_ALIGNMENT}", ".aligned"
    if entries != _to_share(shard, _misaligned(shard, start)):  # as an older version needed
        recipe = f"aligned 1 {offsets!r}"
        suffix = f".{hashlib.sha256(recipe.encode()).hexdigest()[:8]}.aligned"
    derived = _derived.Derived(mount, [shard.fd], folder, _derived.name_for(name, suffix), recipe)
    if derived.stats[0].st_mtime_ns != shard.stat.st_mtime_ns:
        raise _derived.changed(shard.path)
    with _room.waiting(timeout):
        path = derived.get(make)
    if whole:
        _derived.swap_out(shard.fd)
    return path, derived


def copy_again(
    mount: Mount, shard: Shard, offsets: dict[str, int], start: int | None, timeout: float | None
) -> str:
    """The path of a copy like an older version's. ``start`` is where the file will be attached."""
    entries = [entry for entry in shard.header.entries if entry.name in offsets]
    return _shared_copy(mount, shard, entries, _start(shard) if start is None else start, timeout)[
        0
    ]


def shifted_copy(mount: Mount, shard: Shard, address: int, timeout: float | None) -> str | None:
    """The path of a whole copy that can be mapped at ``address``, or None if the shard itself can.

    A file has one offset within its granule, which cannot change while anybody has it attached.
    """
    if (start := address % _GRANULE) == _start(shard) % _GRANULE:
        return None

    def make(path: str) -> None:
        _room.create(path, shard.stat.st_size, name=shard.path)
        with open(path, "r+b", buffering=0) as file:
            _derived.copy_range(shard.fd, 0, file.fileno(), 0, shard.stat.st_size)

    folder, name = os.path.split(_derived.real_path(shard.fd))
    name = _derived.name_for(name, f".at-{start}.aligned")
    derived = _derived.Derived(mount, [shard.fd], folder, name, f"shifted 1 {start}")
    if derived.stats[0].st_mtime_ns != shard.stat.st_mtime_ns:
        raise _derived.changed(shard.path)
    with _room.waiting(timeout):
        return derived.get(make)


def _with_copy(mount: Mount, shard: Shard, entries: list[Entry], terms: Terms) -> Placement:
    offsets, size = _lay_out(entries)
    path, derived = _shared_copy(mount, shard, entries, _start(shard), terms.timeout)
    copy = Mapping.attach(mount, path, False, terms)
    if copy.size != size or not derived.is_current():
        raise _derived.changed(shard.path)
    file = None if entries is shard.header.entries else attach_file(mount, shard, False, terms)
    return Placement(shard.header.data_start, file, copy, offsets, [])


def place(mount: Mount, shard: Shard, writable: bool, terms: Terms) -> Placement:
    """Attach a shard, its aligned copy, or both."""
    off, obstacle = _misaligned(shard, _start(shard)), ""
    if writable:
        obstacle = "Writes to them do not reach the file."
    elif not is_few(sum(entry.size for entry in off), shard.stat.st_size):
        if _files.stat(f"/proc/self/fd/{shard.fd}").writers:
            obstacle = "They cannot be shared while the file is attached for writing."
        else:
            try:
                return _with_copy(mount, shard, _to_share(shard, off), terms)
            except OSError as error:
                if error.errno not in _derived.CANNOT_MAKE:
                    raise
                obstacle = f"Making one aligned copy for all processes failed: {error.strerror}."
    file = attach_file(mount, shard, writable, terms)
    return Placement(shard.header.data_start, file, None, {}, off, obstacle)
