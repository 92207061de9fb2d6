# SPDX-License-Identifier: Apache-2.0
"""Finding, opening and checking the files of a checkpoint. Nothing is attached here."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Sequence
from typing import Callable, NamedTuple, TypeVar

from ._format import INDEX, WEIGHTS, Header, malformed, no_safetensors, read_header, read_index

_USUAL_INDEX = "model.safetensors.index.json"
_LOAD_IT = "check the path, or copy it there with 'gpumem load'"
_CHECK_IT = "check the path and its permissions"
_TRIES = 4  # a writer that replaces a file again and again may always be faster than we are

T = TypeVar("T")


class Replaced(OSError):
    """A file was deleted or lost its name during a load, which can begin again."""

    def __init__(self, path: str) -> None:
        super().__init__(errno.ESTALE, "it was replaced while it was being read; try again", path)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Replaced, (self.filename,)


class Shard(NamedTuple):
    """An open safetensors file."""

    path: str
    fd: int
    stat: os.stat_result  # from before the header was read
    header: Header

    @property
    def names(self) -> list[str]:
        return [*(entry.name for entry in self.header.entries), *self.header.tied]


class Checkpoint(NamedTuple):
    shards: list[Shard]
    homes: dict[str, Shard]  # the shard to take each tensor from
    index_file: tuple[str, os.stat_result] | None = None


class Folder(contextlib.ExitStack):
    """Opens files through one descriptor, so that they all come from one version of the folder.

    They stay open until the end of its ``with`` block.
    """

    def __init__(self, path: str, writable: bool = False) -> None:
        super().__init__()
        self.path = path
        self.writable = writable
        self.indexes: dict[str, tuple[str, os.stat_result]] = {}  # those that have been read
        try:
            self.fd = os.open(path or ".", os.O_PATH | os.O_DIRECTORY)
        except OSError as error:
            remedy = _LOAD_IT if error.errno == errno.ENOENT else _CHECK_IT
            raise OSError(error.errno, f"{error.strerror}; {remedy}", path) from None
        self.callback(os.close, self.fd)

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

    def open(self, file: str, flags: int = os.O_RDONLY, missing: str = _LOAD_IT) -> int:
        try:
            fd = os.open(file, flags | os.O_NONBLOCK, dir_fd=self.fd)
        except OSError as error:
            problem = f"{error.strerror}; {self._remedy(error, file, missing)}"
            raise OSError(error.errno, problem, self.name(file)) from None
        self.callback(os.close, fd)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise malformed(self.name(file), "this is not a regular file")
        return fd

    def files(self) -> list[str]:
        fd = os.open(".", os.O_RDONLY, dir_fd=self.fd)
        try:
            return sorted(file for file in os.listdir(fd) if not file.startswith("."))
        finally:
            os.close(fd)

    def choose(self) -> str:
        """The folder's weights or index: those with the usual name, or else the only ones."""
        files = self.files()
        for usual in ("model" + WEIGHTS, _USUAL_INDEX):
            if usual in files:
                return usual
        indexes = [file for file in files if INDEX.fullmatch(file)]
        plain = [file for file in indexes if file.endswith(".index.json")]
        whole = [file for file in files if file.endswith(WEIGHTS) and "-of-0" not in file]
        shards = [file for file in files if file.endswith(WEIGHTS)]
        # A variant's index is no better a guess than a whole file beside it.
        for found in (plain, indexes and indexes + whole, shards):
            if len(found) > 1 or (found and "-of-0" in found[0]):
                problem = f"no {_USUAL_INDEX} ties {found!r:.300} together"
                raise malformed(self.path, f"{problem}; add it, or name one file")
            if found:
                return found[0]
        raise no_safetensors(files, self.path)

    def shard(self, file: str, missing: str = _LOAD_IT) -> Shard:
        fd = self.open(file, os.O_RDWR if self.writable else os.O_RDONLY, missing)
        found = os.fstat(fd)
        return Shard(self.name(file), fd, found, read_header(fd, found.st_size, self.name(file)))

    def index(self, file: str) -> dict[str, str]:
        fd = self.open(file)
        self.indexes[file] = self.name(file), os.fstat(fd)
        return read_index(fd, self.name(file))

    def checkpoint(self, file: str) -> Checkpoint:
        """Open one file, or the shards of an index, which decides if a tensor is in several."""
        if not file.endswith(".json"):
            return merge([self.shard(file)])
        index = self.index(file)
        missing = f"{file!r} names this missing shard, so copy the whole folder again"
        shards = {name: self.shard(name, missing) for name in sorted(set(index.values()))}
        checkpoint = merge(list(shards.values()))
        contents = {name: set(shard.names) for name, shard in shards.items()}
        for name, home in index.items():
            if name in contents[home]:
                checkpoint.homes[name] = shards[home]
            elif name not in checkpoint.homes:
                problem = (
                    f"the index puts tensor {name!r:.200} here, but it is missing; the files may "
                    "be from different versions, so copy the whole folder again"
                )
                raise malformed(shards[home].path, problem)
        return checkpoint._replace(index_file=self.indexes[file])


def merge(shards: Sequence[Shard]) -> Checkpoint:
    """A checkpoint in which a tensor comes from the last shard that has it."""
    return Checkpoint(list(shards), {name: shard for shard in shards for name in shard.names})


def split(path: str) -> tuple[str, str]:
    """A checkpoint's folder, and the file in it that the path names, if it names one."""
    return (path, "") if os.path.isdir(path) else os.path.split(path)


def in_one_version(path: str, writable: bool, use: Callable[[Folder], T]) -> T:
    """Call ``use`` on a folder, and again if it failed because that or a file was replaced."""
    tries = _TRIES
    while True:
        with Folder(path, writable) as folder:
            try:
                return use(folder)
            except OSError as error:
                # "gpumem load" swaps in a new folder, and then empties the one that we hold.
                if not folder.was_replaced():
                    tries -= 1
                    if not tries or not isinstance(error, Replaced):
                        raise
