# SPDX-License-Identifier: Apache-2.0
"""Copying a list of files onto a device, converted where asked, to appear there in one step.

The files are stamped as ``gpumem load`` stamps them, so that either of the two can tell which
files an earlier load made, and skip those whose source has not changed.
"""

from __future__ import annotations

import errno
import os
import posixpath
import re
import stat
from collections import Counter
from collections.abc import Iterator
from typing import Callable, NamedTuple

from . import _convert, _derived, _place, _room, _select
from ._align import KERNEL_ALIGNMENT
from ._format import DATA_ALIGNMENT, WEIGHTS, Header, read_header, read_index
from ._native import encode

STAMP = "user.gpumem-load"
_MAX_DEPTH = 64

Progress = Callable[[int, int], None]  # takes the bytes of the source that are done, and the total


class Item(NamedTuple):
    source: str
    name: str  # of the copy, within its folder; empty for a single file
    stat: os.stat_result
    unpickle: bool

    @property
    def version(self) -> tuple[object, ...]:
        return self.source, *_version(self.stat)


def _version(found: os.stat_result) -> tuple[int, ...]:
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def stat_source(path: str) -> os.stat_result:
    try:
        found = os.stat(path)
    except FileNotFoundError:
        problem = "it is a link to nothing; download it again"
        problem = problem if os.path.islink(path) else "No such file or directory; check the path"
        raise FileNotFoundError(errno.ENOENT, problem, path) from None
    if not stat.S_ISREG(found.st_mode) and not stat.S_ISDIR(found.st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file; use cp for it", path)
    return found


def walk(top: str, prefix: str = "", above: tuple[tuple[int, int], ...] = ()) -> Iterator[str]:
    """The files under a folder, links followed, but for download leftovers and derived copies."""
    folder = os.path.join(top, prefix)
    found = os.stat(folder)
    if (found.st_dev, found.st_ino) in above or len(above) > _MAX_DEPTH:
        problem = f"it links to a folder that contains it, or is over {_MAX_DEPTH} folders deep"
        raise OSError(errno.ELOOP, problem, folder)
    for file in sorted(os.listdir(folder)):
        name, path = prefix + file, folder + file
        if _select.is_leftover(name) or _derived.is_copy_beside(path) or _place.is_lock(file):
            continue
        if os.path.isdir(path):
            yield from walk(top, f"{name}/", (*above, (found.st_dev, found.st_ino)))
        else:
            yield name


def items_of(top: str, names: list[str]) -> list[Item]:
    """What to make of a folder's files. Pickled weights are left out if they have a safe twin."""
    safe = {posixpath.dirname(name) for name in names if _is_safe_twin(name)}
    items = []
    for name in names:
        pickled = _select.is_pickled(name)
        copy = _select.safetensors_name(name) if pickled else name
        twin = copy in names or (posixpath.dirname(name) in safe and _is_usual(copy))
        if not (pickled and twin):
            source = os.path.join(top, name)
            items.append(Item(source, copy, stat_source(source), pickled))
    return items


def _is_usual(name: str) -> bool:
    usual = r"(diffusion_pytorch_)?model(-[0-9]+-of-[0-9]+)?\.safetensors(\.index\.json)?"
    return bool(re.fullmatch(usual, posixpath.basename(name)))


def _is_safe_twin(name: str) -> bool:
    return _is_usual(name) and "-of-" not in posixpath.basename(name)


def check_whole(source: str, items: list[Item]) -> None:
    """Refuse a model that lacks a shard, as one does whose download was cut short."""
    names = {item.name for item in items}
    holders = {posixpath.dirname(name) for name in names if _select.is_model(name)}
    missing = _select.missing_shard(names)
    for item in items:
        if _select.is_index(item.name):
            with open(item.source, "rb") as file:
                named = set(read_index(file.fileno(), item.source).values())
            folder = posixpath.dirname(item.name)
            shards = {
                posixpath.normpath(posixpath.join(folder, shard))
                for shard in (map(_select.safetensors_name, named) if item.unpickle else named)
            }
            # A download often has the index of a format or a variant that it skipped.
            if shards & names or folder not in holders:
                missing = min(shards - names, default=missing)
    if missing:
        problem = (
            f"it lacks the shard {missing!r}; finish the download, or exclude the other shards"
        )
        raise FileNotFoundError(errno.ENOENT, f"{problem} and their index too", source)


def _time(nanoseconds: int) -> str:
    return "{}.{:09}".format(*divmod(nanoseconds, 10**9))


def _contents_stamp(found: os.stat_result, name: str) -> bytes:
    digest = 0xCBF29CE484222325  # FNV-1a
    for byte in os.fsencode(name and f"/{name}"):
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    return f"{found.st_size} {_time(found.st_mtime_ns)} {digest:016x}".encode()


def is_untouched(path: str, found: os.stat_result, name: str) -> bool:
    """Whether a load made this file under this name, and nobody has written it since."""
    return (_place.attribute(path, STAMP) or b"").startswith(_contents_stamp(found, name))


def _best_start(header: Header) -> int:
    """How far past an aligned address a file must begin, to align the most bytes of tensors."""
    coarse: Counter[int] = Counter()
    fine: Counter[int] = Counter()
    for entry in header.entries:
        coarse[-entry.begin % KERNEL_ALIGNMENT] += entry.size
        fine[-entry.begin % DATA_ALIGNMENT] += entry.size
    return max(fine, key=lambda start: (coarse[start % KERNEL_ALIGNMENT], fine[start]), default=0)


class Upload:
    """Fills a file or a folder that nobody else can see yet."""

    def __init__(
        self, items: list[Item], dtype: str | None, progress: Progress | None = None
    ) -> None:
        self.items = items
        self.dtype = dtype
        self.progress = progress
        self.total = sum(item.stat.st_size for item in items)
        self.done = 0

    def _advance(self, size: int) -> None:
        self.done += size
        if self.progress:
            self.progress(self.done, self.total)

    def _copy(self, item: Item, fd: int, path: str, start: int) -> None:
        size = item.stat.st_size
        _room.create(path, size, start, item.source)
        with open(path, "r+b", buffering=0) as file:
            for offset in range(0, size, _convert.CHUNK):
                part = min(_convert.CHUNK, size - offset)
                _convert.copy_bytes(item.source, fd, offset, file.fileno(), offset, part)
                self._advance(part)

    def _write(self, item: Item, fd: int, path: str) -> None:
        source, dtype = item.source, self.dtype
        if item.unpickle and _select.is_index(item.name):
            shards = {k: _select.safetensors_name(v) for k, v in read_index(fd, source).items()}
            index = {"metadata": {}, **_convert.read_json(source, fd), "weight_map": shards}
            _convert.write_json(path, index)
        elif item.unpickle:
            _convert.unpickle(source, fd, dtype, path)
        elif dtype and posixpath.basename(item.name) == "config.json":
            config = _convert.read_json(source, fd)
            if config.get("quantization_config"):
                raise ValueError(f"{source!r}: the model is quantized, so it takes no dtype")
            _convert.write_json(path, _convert.with_dtype(config, dtype))
        elif source.endswith(WEIGHTS) or (dtype and not item.name):
            header = read_header(fd, item.stat.st_size, source)
            if not (dtype and _convert.needs_cast(header, dtype)):
                return self._copy(item, fd, path, _best_start(header))
            _convert.cast(source, fd, header, dtype, path)
        else:
            return self._copy(item, fd, path, 0)
        return self._advance(item.stat.st_size)

    def write(self, item: Item, path: str) -> None:
        with open(item.source, "rb", buffering=0) as file:
            if _version(os.fstat(file.fileno())) != _version(item.stat):
                raise _derived.changed(item.source)
            self._write(item, file.fileno(), path)

    def _source_stamp(self, item: Item) -> bytes:
        cast = f" {self.dtype}" if self.dtype else ""
        return f" {item.stat.st_ino} {_time(item.stat.st_ctime_ns)}{cast}".encode()

    def _unchanged(self, item: Item, old: str) -> bytes | None:
        """The stamp of the old copy, if that is still what loading the item would make."""
        try:
            stamp = _contents_stamp(os.lstat(old), item.name) + self._source_stamp(item)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return stamp if _place.attribute(old, STAMP) == stamp else None

    def fill(self, top: str, old: str | None, mode: Callable[[int], int]) -> None:
        """Write each item under ``top``, unless ``old`` has it. ``mode`` maps its source's mode."""
        for item in self.items:
            path = inside(top, item.name)
            for depth in range(item.name.count("/") + bool(item.name)):
                folder = os.path.join(top, *item.name.split("/")[:depth])
                if not os.path.isdir(folder):
                    above = item.source.rsplit("/", item.name.count("/") + 1 - depth)[0]
                    os.mkdir(folder)
                    os.chmod(folder, mode(os.stat(above).st_mode) | 0o700)
            if stamp := old and self._unchanged(item, inside(old, item.name)):
                os.symlink(stamp, encode(path))  # tells gpumem_replace() to keep the old file
                self._advance(item.stat.st_size)
                continue
            self.write(item, path)
            os.utime(path, ns=(item.stat.st_atime_ns, item.stat.st_mtime_ns))
            stamp = _contents_stamp(os.stat(path), item.name) + self._source_stamp(item)
            _place.set_attribute(path, STAMP, stamp)
            os.chmod(path, mode(item.stat.st_mode))

    def add_json(self, top: str, name: str, value: object, mode: int) -> None:
        path = inside(top, name)
        _convert.write_json(path, value)
        _place.set_attribute(path, STAMP, _contents_stamp(os.stat(path), name))
        os.chmod(path, mode)


def inside(top: str, name: str) -> str:
    return os.path.join(top, name) if name else top
