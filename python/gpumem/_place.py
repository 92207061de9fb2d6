# SPDX-License-Identifier: Apache-2.0
"""Making files and folders out of sight, giving them their names, and deciding whose to trust."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ._mount import Mount, mount_of
from ._native import lib, text

SHARE = "user.gpumem.share"


def umask() -> int:
    # os.umask() can only read the mask by changing it, which would affect other threads.
    found = re.search(rb"^Umask:\s*([0-7]+)", Path("/proc/self/status").read_bytes(), re.MULTILINE)
    return int(found[1], 8) if found else 0o077


def attribute(file: str | int, name: str) -> bytes | None:
    """An extended attribute, or None if the file is missing, unreadable or without it."""
    try:
        return os.getxattr(file, name)
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.ENOENT, errno.EACCES, errno.ENOTSUP, errno.EINVAL):
            return None
        raise


def set_attribute(path: str, name: str, value: bytes) -> None:
    os.setxattr(path, name, value)


@contextlib.contextmanager
def scratch(mount: Mount, device: int) -> Iterator[str]:
    """A private folder on a device. If the process dies, the daemon removes it."""
    folder = tempfile.mkdtemp(dir=text(lib.gpumem_temp_dir, mount, device))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def making(path: str) -> Iterator[None]:
    """Let only one of this user's processes at a time make ``path``.

    That only saves work, since files get their names in one step. So each user has a lock file of
    their own, and nobody can be made to wait for another user.
    """
    folder, name = os.path.split(path)
    lock = os.path.join(folder, f".{name[:50]}.{os.geteuid()}.lock")
    while True:
        try:
            fd = os.open(lock, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
        except OSError as error:
            if error.errno == errno.ESTALE:
                continue  # the last holder removed it
            break  # making the path itself will say what is wrong, if anything is
        try:
            if os.fstat(fd).st_uid != os.geteuid():
                break
            fcntl.flock(fd, fcntl.LOCK_EX)
            if not os.fstat(fd).st_nlink:
                continue
            try:
                yield
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(lock)
            return
        finally:
            os.close(fd)
    yield


def is_lock(name: str) -> bool:
    return bool(re.fullmatch(r"\..*\.[0-9]+\.lock", name))


def is_on_mount(path: str) -> bool:
    try:
        mount_of(path)
    except OSError as error:
        if error.errno == errno.ENODEV:
            return False
        raise
    return True


def inherit(folder: str, scratch: str) -> None:
    """Have files made in ``scratch`` get the pin, sharing and group that ``folder`` gives."""
    for name in ("user.gpumem.pin", SHARE):
        if value := attribute(folder, name):
            set_attribute(scratch, name, value)
    found = os.stat(folder)
    if found.st_mode & stat.S_ISGID:
        with contextlib.suppress(PermissionError):  # for someone outside the group
            os.chown(scratch, -1, found.st_gid)
            os.chmod(scratch, stat.S_ISGID | 0o700)


class Trust:
    """Whose files may stand in for a model: the caller's, the admins' and those of ``owners``."""

    def __init__(self, mount: Mount, device: int, *owners: int) -> None:
        self.top = str(mount.root / f"dev{device}")
        self.admins = {0, os.stat(mount.root).st_uid}
        self.users = {os.geteuid(), *self.admins, *owners}

    @property
    def is_admin(self) -> bool:
        return os.geteuid() in self.admins

    def allows(self, found: os.stat_result) -> bool:
        """Whether only those users can change this file, or replace this folder's entries."""
        closed = not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if stat.S_ISDIR(found.st_mode):
            return found.st_uid in self.users and (closed or bool(found.st_mode & stat.S_ISVTX))
        return found.st_uid in self.users and closed and stat.S_ISREG(found.st_mode)

    def allows_folder(self, folder: str) -> bool:
        """The same for a folder and all those above it in the device. Links are not followed."""
        path = self.top
        try:
            for part in Path(folder).relative_to(self.top).parts:
                path = os.path.join(path, part)
                found = os.lstat(path)
                if not stat.S_ISDIR(found.st_mode) or not self.allows(found):
                    return False
        except (ValueError, FileNotFoundError, PermissionError):
            return False
        return True

    def can_attach(self, path: str, found: os.stat_result) -> bool:
        """Whether the caller may attach a file that only its owner can write."""
        return self.is_admin or found.st_uid == os.geteuid() or attribute(path, SHARE) == b"readers"

    def own_folder(self, stem: str, create: bool) -> str:
        """The caller's private ``devN/STEM-UID``, with a suffix if someone has taken that name."""
        for number in itertools.count():
            path = os.path.join(self.top, f"{stem}-{os.geteuid()}{f'.{number}' if number else ''}")
            if create:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(path, 0o700)
            try:
                found = os.lstat(path)
            except FileNotFoundError:
                break
            if found.st_uid == os.geteuid() and found.st_mode & 0o170077 == stat.S_IFDIR:
                break
        return path


def copy_owner(path: str | int, model: os.stat_result) -> bool:
    """Give a file another's owner and group, as far as allowed. True if it has that group."""
    for owner in (model.st_uid, -1):
        try:
            os.chown(path, owner, model.st_gid)
            return True
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.EINVAL):
                raise
    return False
