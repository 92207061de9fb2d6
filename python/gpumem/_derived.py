# SPDX-License-Identifier: Apache-2.0
"""Aligned and converted copies, which one process makes and all the others then use.

A copy lies beside its source if the source's owner or an admin made it, and otherwise in its
maker's ``devN/derived-UID``. Two attributes tie it to the source. ``user.gpumem-derived`` is a hash
of what was made and from which version of which files, and is how a copy is recognized.
``user.gpumem.sources`` has the daemon remove the copy when one of those files changes or goes.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import hashlib
import itertools
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Callable

from . import _place
from ._checkpoint import Replaced
from ._mount import Mount
from ._native import encode, lib, refusal
from ._place import SHARE, Trust, attribute
from ._status import Status, status_of

MARK = "user.gpumem-derived"
_SOURCES = "user.gpumem.sources"
MAX_SOURCES = 1024
#: Errors after which a process can still make do with a private copy.
CANNOT_MAKE = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.E2BIG, errno.ENOENT

# A Python that was built for an old glibc, as conda's are, has no os.copy_file_range().
_copy_file_range = ctypes.CDLL(None, use_errno=True).copy_file_range
_copy_file_range.restype = ctypes.c_ssize_t
_copy_file_range.argtypes = *(ctypes.c_int, ctypes.c_void_p) * 2, ctypes.c_size_t, ctypes.c_uint


def real_path(fd: int) -> str:
    return os.readlink(f"/proc/self/fd/{fd}")


def name_for(source: str, suffix: str) -> str:
    """A name for a copy of the file ``source`` that stays within the limit on names."""
    raw = os.fsencode(source)
    return (source if len(raw) <= 200 else hashlib.sha256(raw).hexdigest()) + suffix


def _files(folder: str) -> list[str]:
    """All that lies under a folder, but for its subfolders. A link to a folder counts as a file."""
    paths = (os.path.join(top, n) for top, dirs, files in os.walk(folder) for n in dirs + files)
    return [path for path in paths if os.path.islink(path) or not os.path.isdir(path)]


def is_derived(path: str) -> bool:
    """Whether this goes with its sources. A copy that was moved or written only keeps its mark."""
    if attribute(path, MARK) is None:
        return False
    if not os.path.isdir(path):
        return attribute(path, _SOURCES) != b"0"
    files = _files(path)
    return not files or any(map(is_derived, files))


def _is_expendable(path: str) -> bool:
    """Whether this is a copy with nothing in it that someone has written, kept or added."""
    if not os.path.isdir(path):
        return is_derived(path)
    return attribute(path, MARK) is not None and all(
        (is_derived(file) and not os.path.islink(file))
        or not os.path.lexists(file)  # the daemon may be removing it
        for file in _files(path)
    )


def is_copy_beside(path: str) -> bool:
    """Whether this is a copy that lies among a model's files, and is no part of the model.

    The files in a converted folder are derived too, so the name counts.
    """
    name = os.path.basename(path)
    return (name.endswith(".aligned") or "converted-" in name) and is_derived(path)


def copy_range(source: int, begin: int, target: int, offset: int, size: int) -> None:
    """Copy between two files of a mount. The daemon does it, and neither file is held."""
    while size:
        places = ctypes.byref(ctypes.c_int64(begin)), ctypes.byref(ctypes.c_int64(offset))
        done = _copy_file_range(source, places[0], target, places[1], size, 0)
        if done < 0 and (code := ctypes.get_errno()) != errno.EINTR:
            raise refusal(code, target)
        if not done:
            raise changed(real_path(source))
        done = max(done, 0)
        begin, offset, size = begin + done, offset + done, size - done


def changed(path: str) -> OSError:
    return OSError(errno.ESTALE, "it changed while it was being read; wait for its writer", path)


def swap_out(fd: int) -> bool:
    """Evict a file that a copy has replaced, unless it is held, not ours, or swap is full."""
    return bool(lib.gpumem_evict(encode(f"/proc/self/fd/{fd}")) == 0)


def _version(status: Status, found: os.stat_result) -> tuple[int, ...]:
    contents = status.handle, status.generation, found.st_size, found.st_mtime_ns
    return *contents, status.shared, found.st_mode, found.st_uid, found.st_gid


class Derived:
    """The copy called ``name`` of some open files, which belongs in ``folder``."""

    def __init__(
        self,
        mount: Mount,
        sources: Sequence[int],
        folder: str,
        name: str,
        recipe: str,
        statuses: Sequence[Status] = (),
    ) -> None:
        """``statuses`` are those of the sources, if the caller has them."""
        if len(sources) > MAX_SOURCES:
            problem = f"a model of more than {MAX_SOURCES} files cannot be converted"
            raise OSError(errno.E2BIG, problem, folder)
        self.mount = mount
        self.sources = sources
        self.beside = os.path.join(folder, name)
        self.statuses = statuses or [status_of(fd, folder) for fd in sources]
        self.stats = [os.fstat(fd) for fd in sources]
        for fd, status in zip(sources, self.statuses):
            if status.deleted:
                raise Replaced(real_path(fd))
            if status.writers:
                raise OSError(errno.EBUSY, "the file is attached for writing", real_path(fd))
        self.device = mount.device_of(self.beside)
        owners = {found.st_uid for found in self.stats}
        self.owner = owners.pop() if len(owners) == 1 else None
        self.trust = Trust(mount, self.device, *([] if self.owner is None else [self.owner]))
        self.versions = list(map(_version, self.statuses, self.stats))
        # Only the daemon's version shows that a swappable writer has had the memory again.
        facts = recipe, self.versions, [status.version for status in self.statuses]
        self.mark = hashlib.sha256(repr(facts).encode()).hexdigest().encode()

    def check_sources(self) -> None:
        """Raise unless the sources are still as they were when this object was made."""
        for fd, before, version in zip(self.sources, self.statuses, self.versions):
            if (status := status_of(fd, self.beside)).deleted:
                raise Replaced(real_path(fd))
            # A write may keep the time. A reload that moves the start raises the version too.
            written = status.version > before.version + (status.start != before.start)
            if written or _version(status, os.fstat(fd)) != version:
                raise changed(real_path(fd))

    def check_copy(self, fd: int) -> None:
        """Raise unless an open file is of this copy. Its path may be another copy's by now."""
        if not self.trust.allows(os.fstat(fd)) or attribute(fd, MARK) != self.mark:
            raise Replaced(real_path(fd))

    def _own_paths(self, create: bool) -> Iterator[str]:
        """The names for the caller's own copy. A later one serves where they kept the earlier."""
        stem = f"{self.trust.own_folder('derived', create)}/{self.statuses[0].handle:016x}"
        for number in itertools.count():
            yield f"{stem}{f'.{number}' if number else ''}-{os.path.basename(self.beside)}"

    def _is_good(self, path: str) -> bool:
        try:
            found = os.lstat(path)
            if not self.trust.allows(found) or not self.trust.allows_folder(os.path.dirname(path)):
                return False
            if stat.S_ISDIR(found.st_mode):
                if found.st_mode & 0o022:  # even if sticky: an adapter put there would be applied
                    return False
                # A folder's mark ends with the number of its entries, in case some are removed.
                paths = (os.path.join(path, name) for name in os.listdir(path))
                ours = [p for p in paths if (attribute(p, MARK) or b"").startswith(self.mark)]
                whole = attribute(path, MARK) == self.mark + b" %d" % len(ours)
                return whole and all(map(self._is_good, ours))
            return (
                attribute(path, MARK) == self.mark
                and attribute(path, _SOURCES) not in (b"0", b"-1")  # someone's own, or outdated
                and self.trust.can_attach(path, found)
            )
        except (FileNotFoundError, PermissionError):
            return False

    def find(self) -> str | None:
        """The path of a current copy that the caller can trust and use, if there is one."""
        if self._is_good(self.beside):
            return self.beside
        existing = itertools.takewhile(os.path.lexists, self._own_paths(create=False))
        return next(filter(self._is_good, existing), None)

    def _may_replace(self, path: str, owner: int | None = None) -> bool:
        """Only a copy may be replaced, never someone's own data of that name."""
        try:
            old = os.lstat(path)
        except FileNotFoundError:
            return True
        ours = self.trust.allows(old) and owner in (None, old.st_uid)
        return (ours and _is_expendable(path)) or not os.path.lexists(path)

    def _may_go_beside(self) -> bool:
        folder = os.path.dirname(self.beside)
        if not self.trust.is_admin and self.owner != os.geteuid():
            return False
        if not self.trust.allows_folder(folder) or not os.access(
            folder, os.W_OK, effective_ids=True
        ):
            return False
        if self.owner is None:
            return not os.path.lexists(self.beside)
        return self._may_replace(self.beside, self.owner)

    def _target(self) -> str:
        if self._may_go_beside():
            return self.beside
        return next(filter(self._may_replace, self._own_paths(create=True)))

    def _mode(self) -> int:
        """Only those may read the copy who can reach and read all sources."""
        mode, group = 0o644, self.stats[0].st_gid
        for found in self.stats:
            mode &= found.st_mode | 0o600
            if found.st_gid != group:
                mode &= 0o600 | (0o044 if found.st_mode & 0o004 else 0)
        # Subfolders and links lead through folders that do not guard the copy.
        folders = {folder for fd in self.sources for folder in Path(real_path(fd)).parents}
        for found in map(os.stat, folders.difference(Path(self.beside).parents)):
            for_group = found.st_mode & (stat.S_IXGRP if found.st_gid == group else stat.S_IXOTH)
            mode &= 0o600 | (0o040 if for_group else 0) | (0o004 if found.st_mode & 0o001 else 0)
        return mode

    def _adopt(self, path: str, mode: int) -> None:
        """Mark a finished file or folder, and give it its owner and mode."""
        if os.path.isdir(path):
            names = os.listdir(path)
            for name in names:
                self._adopt(os.path.join(path, name), mode)
            _place.set_attribute(path, MARK, self.mark + b" %d" % len(names))
            mode |= (mode & 0o444) >> 2
        else:
            shared = all(status.shared for status in self.statuses)
            handles = b" ".join(b"%016x" % status.handle for status in self.statuses)
            _place.set_attribute(path, MARK, self.mark)
            _place.set_attribute(path, SHARE, b"readers" if shared else b"writers")
            try:
                _place.set_attribute(path, _SOURCES, handles)
            except OSError as error:
                if error.errno != errno.EINVAL:  # from a daemon that is older than the attribute
                    self.check_sources()
                    raise
        if self.owner is None or not _place.copy_owner(path, self.stats[0]):
            mode &= 0o777 if mode & 0o004 else 0o700
        os.chmod(path, mode)

    def get(self, make: Callable[[str], None]) -> str:
        """The copy's path. If there is none, ``make`` is called with a path at which to put it."""
        if found := self.find():
            return found
        with _place.making(self._target()):
            if found := self.find():
                return found
            with _place.scratch(self.mount, self.device) as scratch:
                new = os.path.join(scratch, "new")
                make(new)
                self._adopt(new, self._mode())
                self.check_sources()
                if found := self.find():  # another user's process was faster
                    return found
                target = self._target()  # which someone may have taken meanwhile
                if os.path.isdir(target):
                    # Deleting it here would take it from its users. In scratch that is replacing.
                    with contextlib.suppress(OSError):
                        os.rename(target, os.path.join(scratch, "old"))
                os.rename(new, target)
        return target
