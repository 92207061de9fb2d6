# SPDX-License-Identifier: Apache-2.0
"""Attaching a shard so that every tensor is aligned as kernels need.

The file's bytes never change. Misaligned tensors are used from ``FILE.aligned``, which all
processes share. It has no header: where a tensor lies follows from the original's header. It holds
only the misaligned tensors if they are a small part of the file. Otherwise it holds them all, and
the original is swapped out and never attached.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable
from typing import NamedTuple

from . import _derived, _files, _native
from ._buffer import Mapping
from ._checkpoint import Shard
from ._format import DATA_ALIGNMENT, Entry
from ._mount import Mount
from ._native import call, lib

KERNEL_ALIGNMENT = 16
_GRANULE = 2 << 20  # about what an attached file takes beyond its size


class Placement(NamedTuple):
    """Where the tensors of a shard are."""

    file: Mapping | None  # the original, unless the copy has every tensor
    copy: Mapping | None
    offsets: dict[str, int]  # of the tensors in the copy
    left: list[Entry]  # misaligned, and not in the copy
    obstacle: str = ""  # why those could not be shared


def is_few(size: int, total: int) -> bool:
    """Whether each process may copy this much of a checkpoint for itself, without a warning."""
    return size <= max(1 << 10, min(64 << 10, total // 1000))


def attach_file(mount: Mount, shard: Shard, writable: bool = False) -> Mapping:
    flags = _native.WRITE if writable else 0
    mapping = Mapping(mount, lib.gpumem_attach_fd, shard.fd, flags, path=shard.path)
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


def private_copy(source: Mapping, entries: list[Entry]) -> tuple[Mapping, dict[str, int]]:
    """Copy tensors to aligned offsets in one temporary."""
    offsets, size = _lay_out(entries)
    target = Mapping.temporary(source.mount, source.device, size)
    for entry in entries:
        call(lib.gpumem_copy, target, offsets[entry.name], source.ptr + entry.begin, entry.size)
    return target, offsets


def _shared_copy(mount: Mount, shard: Shard, entries: list[Entry], start: int) -> Placement:
    offsets, size = _lay_out(entries)
    whole = entries is shard.header.entries

    def make(path: str) -> None:
        if whole:
            _derived.swap_out(shard.fd)  # so that other files need not make room for the copy
        call(lib.gpumem_create, mount, _native.encode(path), size, 0, 0o600, None, path=shard.path)
        with open(path, "r+b", buffering=0) as file:
            for entry in entries:
                offset = offsets[entry.name]
                _derived.copy_range(shard.fd, entry.begin, file.fileno(), offset, entry.size)

    folder, name = os.path.split(_derived.real_path(shard.fd))
    recipe = f"aligned 1 {start % KERNEL_ALIGNMENT}"
    derived = _derived.Derived(
        mount, [shard.fd], folder, _derived.name_for(name, ".aligned"), recipe
    )
    if derived.stats[0].st_mtime_ns != shard.stat.st_mtime_ns:
        raise _derived.changed(shard.path)
    path = derived.get(make)
    if whole:
        _derived.swap_out(shard.fd)
    copy = Mapping(mount, lib.gpumem_attach, _native.encode(path), 0, path=path)
    if copy.size != size or not derived.is_current():
        raise _derived.changed(shard.path)
    return Placement(None if whole else attach_file(mount, shard), copy, offsets, [])


def place(mount: Mount, shard: Shard, writable: bool) -> Placement:
    """Attach a shard, its aligned copy, or both."""
    start = int(os.getxattr(shard.fd, "user.gpumem.start"))
    entries = shard.header.entries
    off = [e for e in entries if (start + e.begin) % KERNEL_ALIGNMENT and e.end > e.begin]
    size = sum(entry.size for entry in off)
    obstacle = ""
    if writable:
        obstacle = "Writes to them do not reach the file."
    elif not is_few(size, shard.stat.st_size):
        if _files.stat(f"/proc/self/fd/{shard.fd}").writers:
            obstacle = "They cannot be shared while the file is attached for writing."
        else:
            partial = size + _GRANULE <= shard.stat.st_size * 0.03
            try:
                return _shared_copy(mount, shard, off if partial else entries, start)
            except OSError as error:
                if error.errno not in _derived.CANNOT_MAKE:
                    raise
                obstacle = f"Making one aligned copy for all processes failed: {error.strerror}."
    return Placement(attach_file(mount, shard, writable), None, {}, off, obstacle)
