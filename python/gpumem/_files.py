# SPDX-License-Identifier: Apache-2.0
"""Residency and status of files, which need no attachment."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Literal

from ._mount import mount_of
from ._native import MOUNT_WAIT, Deadline, Owner, StrPath, call, encode, lib
from ._status import Status

_STATES: tuple[Literal["resident", "partial", "swapped"], ...] = ("resident", "partial", "swapped")


@dataclass(frozen=True)
class Stat:
    """What :func:`stat` found."""

    handle: int
    generation: int  #: changes with the size, and never repeats
    device: int  #: the N of devN
    size: int
    resident_bytes: int
    state: Literal["resident", "partial", "swapped"]
    pin: bool  #: whether its own pin is set
    pins: int  #: how many things keep it resident: that pin, attaches and working sets
    attaches: int
    writers: int
    shared: bool  #: whether readers may attach
    idle: float  #: seconds since its last use


def stat(path: StrPath) -> Stat:
    """A file's status. Asking does not count as using it."""
    raw = Status()
    call(lib.gpumem_stat, encode(path), ctypes.byref(raw), path=path)
    return Stat(
        handle=raw.handle,
        generation=raw.generation,
        device=raw.device,
        size=raw.size,
        resident_bytes=raw.resident_bytes,
        state=_STATES[raw.state],
        pin=bool(raw.pin),
        pins=raw.pins,
        attaches=raw.attaches,
        writers=raw.writers,
        shared=bool(raw.shared),
        idle=raw.idle_ms / 1000,
    )


def _files(path: StrPath) -> list[str]:
    """The path itself, or the regular files under a folder, with links followed.

    A link that leads nowhere, or out of the mount, is an error before anything has been done.
    """
    top = os.fsdecode(path)
    if not os.path.isdir(top):
        return [top]
    root = mount_of(top).root
    files, folders, seen = [], [top], {os.stat(top).st_ino}
    while folders:
        with os.scandir(folders.pop()) as entries:
            found = sorted(entries, key=operator.attrgetter("name"))
        for entry in found:
            if entry.is_symlink():
                if not os.path.exists(entry.path):
                    problem = "it is a link to nothing; remove it, or copy its target in"
                    raise FileNotFoundError(errno.ENOENT, problem, entry.path)
                if not Path(entry.path).resolve().is_relative_to(root):
                    problem = "it is a link out of the mount; copy the folder with 'gpumem load'"
                    raise OSError(errno.EXDEV, problem, entry.path)
            if (inode := entry.stat().st_ino) not in seen:
                seen.add(inode)
                if entry.is_file():
                    files.append(entry.path)
                elif entry.is_dir():
                    folders.append(entry.path)
    return files


def _each(function: Callable[[bytes], int], path: StrPath) -> None:
    for file in _files(path):
        call(function, encode(file), path=file)


def pin(path: StrPath) -> None:
    """Make a file, or all those in a folder, resident until :func:`unpin`: all or none."""
    files = [file for file in _files(path) if not stat(file).pin]
    with contextlib.ExitStack() as hold, contextlib.ExitStack() as undo:
        # A working set that cannot fit fails before anything is evicted, so try one first.
        # It is refused for too many files or another user's, which are pinned one by one.
        try:
            hold.enter_context(working_set(files))
        except OSError as error:
            if error.errno not in (errno.E2BIG, errno.EACCES):
                raise
        for file in files:
            call(lib.gpumem_pin, encode(file), path=file)
            undo.callback(lib.gpumem_unpin, encode(file))
        undo.pop_all()


def unpin(path: StrPath) -> None:
    """Let a file, or all those in a folder, be swapped out again."""
    _each(lib.gpumem_unpin, path)


def prefetch(path: StrPath) -> None:
    """Make a file, or all those in a folder, resident for now."""
    _each(lib.gpumem_prefetch, path)


def evict(path: StrPath) -> None:
    """Swap out a file, or all those in a folder. One that is pinned or attached is EBUSY."""
    _each(lib.gpumem_evict, path)


def check_generation(value: int) -> int:
    if not 0 <= operator.index(value) < 2**64:
        raise ValueError(f"{value} is not a generation")
    return value


class WorkingSet:
    """Files held resident until :meth:`close`, the end of a ``with`` block or of the process."""

    def __init__(self, hold: Owner | None) -> None:
        self._hold = hold

    def close(self) -> None:
        self._hold = None

    def __enter__(self) -> WorkingSet:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def working_set(
    paths: StrPath | Iterable[StrPath] | Mapping[StrPath, int], timeout: float | None = None
) -> WorkingSet:
    """Make files and folders resident and hold them so, all or none.

    A mapping gives each file the generation expected, and a mismatch is ESTALE. It waits
    ``timeout`` seconds for room, by default the mount's ``wait=``.
    """
    if isinstance(paths, (str, bytes, os.PathLike)):
        paths = [paths]
    if isinstance(paths, Mapping):
        expected = {path: check_generation(generation) for path, generation in paths.items()}
    else:
        expected = {file: 0 for path in paths for file in _files(path)}
    if not expected:
        return WorkingSet(None)
    first = next(iter(expected))
    members = {stat(path).handle: generation for path, generation in expected.items()}
    array = ctypes.c_uint64 * len(members)
    hold = ctypes.c_void_p()
    arguments = array(*members), array(*members.values()), len(members)
    deadline = Deadline(timeout, MOUNT_WAIT)
    call(lib.gpumem_set_pin, mount_of(first), *arguments, deadline, ctypes.byref(hold), path=first)
    return WorkingSet(Owner(hold, lib.gpumem_set_unpin))
