# SPDX-License-Identifier: Apache-2.0
"""Putting a checkpoint's new version at the addresses of the old one.

Everything that can fail is done first: checking the headers, making aligned or converted copies,
and reading the private tensors. The library then exchanges the files between uses. The private
tensors are written by whichever thread comes next, before any use goes ahead.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import threading
import time
import weakref
from typing import Any, Callable, NamedTuple

from . import _align, _convert, _derived, _native, _use
from ._align import Placement
from ._buffer import Mapping, make_firm
from ._checkpoint import Checkpoint, Folder, Shard, in_one_version
from ._format import FormatError
from ._frameworks import Framework
from ._native import Deadline, call, lib
from ._use import Group
from ._warn import warn

_RETRY = 1  # seconds before following tries again after a failure that may pass

Stamp = tuple[int, int, int, int]
Layout = dict[str, tuple[str, list[int], int, int]]  # type, shape, shard, offset in its data


class _Rebinding(ctypes.Structure):
    _fields_ = (
        ("buffer", ctypes.c_void_p),
        ("shift", ctypes.c_int64),
        ("fd", ctypes.c_int),
        ("reserved", ctypes.c_uint32 * 3),
    )


class Held(NamedTuple):
    """A shard as this process has it."""

    placement: Placement
    private: dict[str, Any]  # tensors in the framework's own memory
    temporary: Mapping | None  # has placement.left instead, at these offsets
    offsets: dict[str, int]


class Converted(NamedTuple):
    """What transformers made of a checkpoint."""

    open: Callable[[Folder], Checkpoint] | None  # opens the converted copy, if there is one
    tensors: dict[str, Any]  # otherwise those that it changed, on the host


class _Unfinished(OSError):
    """Some shards are of the new version, and some may not be."""


def _layout(checkpoint: Checkpoint) -> Layout:
    layout = {}
    for number, shard in enumerate(checkpoint.shards):
        entries = {entry.name: entry for entry in shard.header.entries}
        for name in shard.names:
            begin, _, _, dtype, shape = entries[shard.header.tied.get(name, name)]
            key = (
                name if checkpoint.homes[name] is shard else f"{name} (unused, shard {number + 1})"
            )
            layout[key] = dtype.name, list(shape), number, begin - shard.header.data_start
    return layout


def _difference(old: Layout, new: Layout) -> str | None:
    """Causes come before effects: a tensor of another size also moves those after it."""
    added = [name for name in new if name not in old]
    for name in (name for name in old if name not in new):
        instead = f", and has {added[0]!r:.200}" if added else ""
        return f"the new version lacks tensor {name!r:.200}{instead}"
    if added:
        return f"tensor {added[0]!r:.200} is only in the new version"
    for field, what in enumerate(("type", "shape")):
        for name in (name for name in old if old[name][field] != new[name][field]):
            return f"tensor {name!r:.200} has {what} {new[name][field]}, not {old[name][field]}"
    for name in (name for name in old if old[name] != new[name]):
        now, was = (f"byte {at[name][3]} of shard {at[name][2] + 1}" for at in (new, old))
        return f"tensor {name!r:.200} is in another place: {now}, not {was}"
    return None


def _stamp(found: os.stat_result) -> Stamp:
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns


def _stamp_of(path: str) -> Stamp | None:
    try:
        return _stamp(os.stat(path))
    except OSError:
        return None


class Version:
    """Which files a checkpoint had when it was opened, and what they held."""

    def __init__(self, folder: Folder, checkpoint: Checkpoint) -> None:
        files = [(shard.path, shard.stat) for shard in checkpoint.shards]
        files += [checkpoint.index_file] if checkpoint.index_file else []
        self.folder = _stamp(os.fstat(folder.fd))[:2]
        self.paths = [os.path.abspath(path) for path, _ in files]
        self.stamps: list[Stamp | None] = [_stamp(found) for _, found in files]
        self.arrivals = [found.st_ctime_ns for _, found in files]
        self.shards = len(checkpoint.shards)
        self.layout = _layout(checkpoint)

    def now(self) -> list[Stamp | None]:
        return [_stamp_of(path) for path in self.paths]

    def check_whole(self, old: Version, following: bool) -> None:
        """Refuse shards that are being replaced one by one, until the writer has finished."""
        count = self.shards
        if count == 1 or self.folder != old.folder:
            return
        new = [stamp not in old.stamps for stamp in self.stamps]
        if new[-1] and self.arrivals[-1] == max(self.arrivals):  # the index came last
            return
        # Between two looks, a writer may have finished one version and begun the next.
        in_order = self.arrivals[:count] == sorted(self.arrivals[:count])
        if not all(new[:count]) or (following and not in_order):
            problem = f"only {sum(new[:count])} of its {count} shards are new, so the old weights"
            remedy = "stay; replace the rest, or touch the index if that was all"
            raise _Unfinished(errno.EBUSY, f"{problem} {remedy}", self.paths[-1])


class Change:
    """A reload that has been prepared."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.files: list[tuple[Mapping, int, int]] = []  # with the shift and the new file
        self.steps: list[Callable[[], object]] = []  # what is left to do once they are exchanged
        self._lock = threading.RLock()
        self._exchanged = False
        self._writing = False

    def settle(self) -> None:
        """Finish it if the files have been exchanged. Each step may safely be repeated."""
        with self._lock:
            self._exchanged |= any(lib.gpumem_buffer_handle(m) != m.handle for m, *_ in self.files)
            if not self._exchanged or self._writing:
                return
            try:
                self._writing = True
                for mapping, *_ in self.files:
                    mapping.measure()
                for step in self.steps:
                    step()
                self.steps = []
                _use.unsettled.discard(self)
            finally:
                self._writing = False

    def _displaced(self) -> list[Mapping]:
        """Firm mappings whose room another request took, between the old file and the new."""
        firm = (mapping for mapping, *_ in self.files if not mapping.terms.swappable)
        return [mapping for mapping in firm if mapping.has(_native.BUFFER_SWAPPABLE)]

    def _exchange(self, timeout: float | None) -> None:
        entries = [_Rebinding(m._as_parameter_, shift, fd) for m, shift, fd in self.files]
        arguments = (_Rebinding * len(entries))(*entries), len(entries)
        # Another request may take the room between the old file and the new. If it has gone
        # again, a second try finds room. If not, the mappings are swappable now and need none.
        for tries, wait in enumerate([Deadline(timeout, _native.MOUNT_WAIT), 0, 0]):
            try:
                call(lib.gpumem_rebind, *arguments, wait)
                break
            except OSError as error:
                if error.errno != errno.ENOSPC or tries == 2 or (tries and not self._displaced()):
                    raise
        self._exchanged = True

    def apply(self, timeout: float | None) -> None:
        try:
            _use.unsettled.add(self)
            self._exchange(timeout)
        finally:
            self.settle()
            _use.unsettled.discard(self)
            if displaced := self._displaced():  # the caller may touch them with no use
                make_firm(displaced, Deadline(None, _native.FOREVER))


class Origin:
    """Where some weights came from, and all that this process made of them."""

    def __init__(self, framework: Framework, writable: bool) -> None:
        self.group = Group([])
        self.framework = framework
        self.writable = writable
        self.held: list[Held] = []
        self.layout: Layout = {}  # of the attached files
        self.metadata: dict[str, str] = {}
        self.written: list[str] = []  # tensors that have become private copies
        self.copies: list[tuple[str, weakref.ref[Any]]] = []  # a model's buffers
        self.convert: Callable[[], Converted] | None = None
        self.converted: dict[str, weakref.ref[Any]] = {}
        self.refusal = ""  # why it cannot be reloaded
        self.reloads = 0
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._failed: list[Stamp | None] = []  # the version that following may try again
        self._retry_at = 0.0

    def record(self, group: Group, attached: Checkpoint) -> None:
        self.group, self.layout = group, _layout(attached)
        for mapping in group.mappings:
            mapping.origin = weakref.ref(self)

    def watch(
        self, folder: Folder, checkpoint: Checkpoint, reopen: Callable[[Folder], Checkpoint]
    ) -> None:
        """Name the source, which is not what is attached if that is a converted copy."""
        self._where = os.path.abspath(folder.path)
        self._reopen = reopen
        self._version = Version(folder, checkpoint)
        self._seen = self._version.stamps
        self._said = ""

    @property
    def path(self) -> str:
        return self._version.paths[-1]

    def _compare(self, old: Layout, new: Layout) -> None:
        if problem := _difference(old, new):
            remedy = "the old weights stay, so load it anew"
            raise FormatError(errno.EINVAL, f"{problem}; {remedy}", self.path)

    def _check_unwritten(self) -> None:
        if self.written:
            problem = f"this process has written or replaced {self.written[0]!r:.200}, which a"
            remedy = "reload would leave as it is; the old weights stay, so load it anew"
            raise OSError(errno.ENOTSUP, f"{problem} {remedy}", self.path)

    def _plan_shard(self, change: Change, held: Held, shard: Shard, folder: Folder) -> Held:
        old, timeout = held.placement, self.group.timeout
        shift = old.data_start - shard.header.data_start
        if old.file:
            change.files.append((old.file, shift, shard.fd))
        if old.copy:
            start = old.file.ptr + shift if old.file else None
            fd = _align.copy_again(old.copy.mount, shard, old.offsets, start, folder, timeout)
            change.files.append((old.copy, 0, fd))
        for entry in shard.header.entries:
            if entry.name in held.private:
                write = functools.partial(self.framework.overwrite, held.private[entry.name])
            elif held.temporary and entry.name in held.offsets:
                write = functools.partial(_write, held.temporary, held.offsets[entry.name])
            else:
                continue
            change.steps.append(functools.partial(write, _align.read(shard, entry)))
        return held._replace(placement=old._replace(data_start=old.data_start - shift))

    def _plan_model(self, change: Change, attached: Checkpoint, made: dict[str, Any]) -> None:
        values = [(target, made[name]) for name, target in self.converted.items()]
        values += [(target, read_tensor(attached, name)) for name, target in self.copies]
        for target, value in values:
            if (tensor := target()) is not None:
                change.steps.append(functools.partial(_assign, tensor, value))

    def _reload(self, following: bool, folder: Folder) -> bool:
        source = attached = self._reopen(folder)
        new, old = Version(folder, source), self._version
        if new.stamps[: new.shards] == old.stamps[: old.shards]:
            self._seen = new.stamps
            return False
        new.check_whole(old, following)
        self._compare(old.layout, new.layout)
        self._check_unwritten()
        converted = self.convert() if self.convert else Converted(None, {})
        if converted.open:
            attached = converted.open(folder)
            self._compare(self.layout, _layout(attached))
        change = Change(self.group)
        held = [self._plan_shard(change, *p, folder) for p in zip(self.held, attached.shards)]
        self._plan_model(change, attached, converted.tensors)
        notes = {k: v for shard in attached.shards for k, v in shard.header.metadata.items()}
        change.steps.append(functools.partial(self._note, new, held, notes, self.reloads + 1))
        if new.now() != new.stamps:
            raise _derived.changed(self.path)
        try:
            change.apply(self.group.timeout)
        except OSError as error:
            if error.errno != errno.EBUSY or self.writable:
                raise
            self._use_shifted_copies(change, attached, folder)
            change.apply(self.group.timeout)
        return True

    def _use_shifted_copies(self, change: Change, attached: Checkpoint, folder: Folder) -> None:
        """For files that a process whose first version had another header has attached first."""
        shards = {shard.fd: shard for shard in attached.shards}
        for number, (mapping, shift, fd) in enumerate(change.files):
            if fd in shards:
                where = mapping.ptr + shift, folder, self.group.timeout
                if (copy := _align.shifted_copy(mapping.mount, shards[fd], *where)) is not None:
                    change.files[number] = mapping, shift, copy

    def _note(self, version: Version, held: list[Held], notes: dict[str, str], count: int) -> None:
        self._version, self._seen, self.held, self.reloads = version, version.stamps, held, count
        self.metadata.clear()
        self.metadata.update(notes)

    def _reload_locked(self, following: bool) -> bool:
        while True:
            before = self._version.now()
            try:
                return in_one_version(
                    self._where, self.writable, functools.partial(self._reload, following)
                )
            except OSError as error:
                # A writer that publishes often may have been faster than we were.
                if error.errno != errno.ESTALE or before == self._version.now():
                    raise

    def reload(self) -> bool:
        if self.refusal:
            raise OSError(errno.ENOTSUP, self.refusal, self.path)
        if os.getpid() != self._pid:
            raise OSError(errno.EBADF, "it was loaded before fork(); load it again", self.path)
        if any(use._group.thread.uses for use in _use.uses_of(self.group)):
            problem = "this thread is inside a use of it; reload after the use"
            raise OSError(errno.EDEADLK, problem, self.path)
        with self._lock:
            return self._reload_locked(following=False)

    def follow(self) -> None:
        """Before a use, take a new version if there is one. If that fails, warn and go on."""
        if (found := self._version.now()) == self._seen:
            return
        if found == self._failed and time.monotonic() < self._retry_at:
            return
        # Waiting for the uses of these weights from inside a use of others could deadlock.
        busy = self._lock.locked() or _use.uses_of(self.group)
        if os.getpid() != self._pid or (busy and _use.is_inside()):
            return
        with self._lock:
            if (found := self._version.now()) == self._seen:
                return
            try:
                self._reload_locked(following=True)
            except _Unfinished:
                self._seen = found
            except (OSError, ValueError, RuntimeError) as error:
                if isinstance(error, OSError) and error.errno not in (errno.EINVAL, errno.ENOTSUP):
                    self._failed, self._retry_at = found, time.monotonic() + _RETRY
                else:
                    self._seen = found
                if self._said != (said := f"{error} {found}"):
                    self._said = said
                    warn(f"not following to the new version: {error}", RuntimeWarning)


def _write(mapping: Mapping, offset: int, data: bytes) -> None:
    call(lib.gpumem_write, mapping, offset, data, len(data))


def _assign(tensor: Any, value: Any) -> None:
    tensor.data.copy_(value.view(tensor.shape))


def read_tensor(checkpoint: Checkpoint, name: str) -> Any:
    """A PyTorch tensor in host memory, read through the file system, which takes no room."""
    shard = checkpoint.homes[name]
    stored = shard.header.tied.get(name, name)
    entry = next(entry for entry in shard.header.entries if entry.name == stored)
    return _convert.read_tensor(shard.path, shard.fd, entry)
