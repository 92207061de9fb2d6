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
import os
import stat
from collections.abc import Sequence
from typing import Callable

from . import _place
from ._mount import Mount
from ._native import encode, lib, refusal
from ._place import SHARE, Trust, attribute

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


class Derived:
    """The copy called ``name`` of some open files, which belongs in ``folder``."""

    def __init__(
        self, mount: Mount, sources: Sequence[int], folder: str, name: str, recipe: str
    ) -> None:
        if len(sources) > MAX_SOURCES:
            problem = f"a model of more than {MAX_SOURCES} files cannot be converted"
            raise OSError(errno.E2BIG, problem, folder)
        self.mount = mount
        self.sources = sources
        self.recipe = recipe
        self.beside = os.path.join(folder, name)
        self.device = mount.device_of(self.beside)
        self.stats = [os.fstat(fd) for fd in sources]
        self.handles = [os.getxattr(fd, "user.gpumem.handle") for fd in sources]
        owners = {found.st_uid for found in self.stats}
        self.owner = owners.pop() if len(owners) == 1 else None
        self.trust = Trust(mount, self.device, *([] if self.owner is None else [self.owner]))
        self.mark = self._version()

    def _version(self) -> bytes:
        facts: list[object] = [self.recipe]
        for fd in self.sources:
            found = os.fstat(fd)
            facts += found.st_size, found.st_mtime_ns, found.st_mode, found.st_uid, found.st_gid
            facts += os.getxattr(fd, "user.gpumem.generation"), os.getxattr(fd, SHARE)
        return hashlib.sha256(repr([self.handles, facts]).encode()).hexdigest().encode()

    def is_current(self) -> bool:
        """Whether the sources are still as they were when this object was made."""
        return self._version() == self.mark

    def _own_path(self, create: bool) -> str:
        name = f"{self.handles[0].decode()}-{os.path.basename(self.beside)}"
        return os.path.join(self.trust.own_folder("derived", create), name)

    def _is_good(self, path: str) -> bool:
        try:
            found = os.lstat(path)
            if not self.trust.allows(found) or not self.trust.allows_folder(os.path.dirname(path)):
                return False
            if stat.S_ISDIR(found.st_mode):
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
        own = self._own_path(create=False)
        return own if self._is_good(own) else None

    def _may_go_beside(self) -> bool:
        folder = os.path.dirname(self.beside)
        if not self.trust.is_admin and self.owner != os.geteuid():
            return False
        if not self.trust.allows_folder(folder) or not os.access(
            folder, os.W_OK, effective_ids=True
        ):
            return False
        try:
            old = os.lstat(self.beside)
        except FileNotFoundError:
            return True
        # Only an outdated copy may be replaced, never someone's own file of that name.
        return self.trust.allows(old) and old.st_uid == self.owner and is_derived(self.beside)

    def _adopt(self, path: str) -> None:
        """Mark a finished file or folder, and let only those read it who can read all sources."""
        mode = 0o644
        for found in self.stats:
            mode &= found.st_mode | 0o600
            if found.st_gid != self.stats[0].st_gid:
                mode &= 0o600 | (0o044 if found.st_mode & 0o004 else 0)
        if os.path.isdir(path):
            names = os.listdir(path)
            for name in names:
                self._adopt(os.path.join(path, name))
            _place.set_attribute(path, MARK, self.mark + b" %d" % len(names))
            mode |= (mode & 0o444) >> 2
        else:
            shared = all(os.getxattr(fd, SHARE) == b"readers" for fd in self.sources)
            _place.set_attribute(path, MARK, self.mark)
            _place.set_attribute(path, SHARE, b"readers" if shared else b"writers")
            try:
                _place.set_attribute(path, _SOURCES, b" ".join(self.handles))
            except OSError as error:
                if error.errno != errno.EINVAL:  # from a daemon that is older than the attribute
                    raise
        if self.owner is None or not _place.copy_owner(path, self.stats[0]):
            mode &= 0o777 if mode & 0o004 else 0o700
        os.chmod(path, mode)

    def get(self, make: Callable[[str], None]) -> str:
        """The copy's path. If there is none, ``make`` is called with a path at which to put it."""
        if found := self.find():
            return found
        beside = self._may_go_beside()
        target = self.beside if beside else self._own_path(create=True)
        with _place.making(target):
            if found := self.find():
                return found
            with _place.scratch(self.mount, self.device) as scratch:
                new = os.path.join(scratch, "new")
                make(new)
                self._adopt(new)
                if not self.is_current():
                    raise changed(real_path(self.sources[0]))
                if found := self.find():  # another user's process was faster
                    return found
                if os.path.isdir(target):
                    _remove_outdated(target, scratch)
                os.rename(new, target)
        return target


def _remove_outdated(folder: str, scratch: str) -> None:
    for path in _files(folder):
        if not is_derived(path) and os.path.lexists(path):  # the daemon may be removing it too
            problem = "it is in an outdated converted copy, which has to go; move it elsewhere"
            raise FileExistsError(errno.EEXIST, problem, path)
    # Deleting it here would take it from those who use it. In the scratch folder that is replacing.
    with contextlib.suppress(OSError):
        os.rename(folder, os.path.join(scratch, "old"))
