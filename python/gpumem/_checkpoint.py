# SPDX-License-Identifier: Apache-2.0
"""Finding, checking and attaching the files of a checkpoint."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from . import _native
from ._buffer import Mapping
from ._format import Header, malformed, read_header, read_index
from ._mount import Mount, mount_of
from ._native import lib

_WEIGHTS = ".safetensors"
_INDEX = ".safetensors.index.json"
_LOAD_IT = "check the path, or copy it there with 'gpumem load'"
_CHECK_IT = "check the path and its permissions"


class Shard(NamedTuple):
    path: str
    header: Header
    mapping: Mapping


class _Folder:
    """Opens files through one descriptor, so that they all come from one version of the folder."""

    def __init__(self, mount: Mount, path: str, fd: int, writable: bool) -> None:
        self.mount = mount
        self.path = path
        self.fd = fd
        self.writable = writable

    def name(self, file: str) -> str:
        return os.path.join(self.path, file)

    def was_replaced(self) -> bool:
        return not os.path.samestat(os.fstat(self.fd), os.stat(self.path or "."))

    def _remedy(self, error: OSError, file: str, missing: str) -> str:
        if error.errno == errno.EACCES and self.writable:
            return "mode='write' needs permission to write the file"
        if error.errno != errno.ENOENT:
            return _CHECK_IT
        if os.path.islink(self.name(file)):
            return "it is a link to nothing; copy the model with 'cp -rL' or 'gpumem load'"
        return missing

    @contextlib.contextmanager
    def open(self, file: str, flags: int, missing: str) -> Iterator[int]:
        try:
            fd = os.open(file, flags | os.O_NONBLOCK, dir_fd=self.fd)
        except OSError as error:
            problem = f"{error.strerror}; {self._remedy(error, file, missing)}"
            raise OSError(error.errno, problem, self.name(file)) from None
        try:
            if not stat.S_ISREG(os.fstat(fd).st_mode):
                raise malformed(self.name(file), "this is not a regular file")
            yield fd
        finally:
            os.close(fd)

    def choose(self) -> str:
        """The folder's weights or index, with the precedence that transformers gives them."""
        fd = os.open(".", os.O_RDONLY, dir_fd=self.fd)
        try:
            files = sorted(file for file in os.listdir(fd) if not file.startswith("."))
        finally:
            os.close(fd)
        for usual in ("model" + _WEIGHTS, "model" + _INDEX):
            if usual in files:
                return usual
        for suffix in (_INDEX, _WEIGHTS):
            found = [file for file in files if file.endswith(suffix)]
            if len(found) > 1 or (found and "-of-0" in found[0]):
                problem = f"no model{_INDEX} ties {found!r:.300} together; add it, or name one file"
                raise malformed(self.path, problem)
            if found:
                return found[0]
        problem = f"there is no {_WEIGHTS} file or shard index here; name the folder that has them"
        raise FileNotFoundError(errno.ENOENT, problem, self.path)

    def attach(self, file: str, missing: str) -> Shard:
        path = self.name(file)
        with self.open(file, os.O_RDWR if self.writable else os.O_RDONLY, missing) as fd:
            size = os.fstat(fd).st_size
            header = read_header(fd, size, path)
            flags = _native.WRITE if self.writable else 0
            mapping = Mapping(self.mount, lib.gpumem_attach_fd, fd, flags, path=path)
        if mapping.size != size:
            raise OSError(errno.ESTALE, "its size has just changed; wait for its writer", path)
        return Shard(path, header, mapping)

    def attach_all(self, file: str) -> list[Shard]:
        if not file.endswith(".json"):
            return [self.attach(file, _LOAD_IT)]
        with self.open(file, os.O_RDONLY, _LOAD_IT) as fd:
            index = read_index(fd, self.name(file))
        missing = f"{file!r} names this missing shard, so copy the whole folder again"
        shards = {name: self.attach(name, missing) for name in sorted(set(index.values()))}
        _check_index(index, shards)
        return list(shards.values())


def _check_index(index: dict[str, str], shards: dict[str, Shard]) -> None:
    mixed = "the files may be from different versions, so copy the whole folder again"
    homes: dict[str, str] = {}
    for file, (path, header, _) in shards.items():
        for name in (*(entry.name for entry in header.entries), *header.tied):
            if homes.setdefault(name, file) != file:
                raise malformed(path, f"tensor {name!r:.200} is also in {homes[name]!r}; {mixed}")
    for name, file in index.items():
        if homes.get(name) != file:
            problem = f"the index puts tensor {name!r:.200} here, but it is missing; {mixed}"
            raise malformed(shards[file].path, problem)


def attach_checkpoint(path: str, writable: bool) -> list[Shard]:
    """Attach a file, the shards of an index, or whichever of the two a folder has."""
    mount = mount_of(path)
    where, file = (path, "") if os.path.isdir(path) else os.path.split(path)
    while True:
        try:
            fd = os.open(where or ".", os.O_PATH | os.O_DIRECTORY)
        except OSError as error:
            remedy = _LOAD_IT if error.errno == errno.ENOENT else _CHECK_IT
            raise OSError(error.errno, f"{error.strerror}; {remedy}", where) from None
        folder = _Folder(mount, where, fd, writable)
        try:
            return folder.attach_all(file or folder.choose())
        except OSError:
            # "gpumem load" swaps in a new folder, and then empties the one that we hold.
            if not folder.was_replaced():
                raise
        finally:
            os.close(fd)
