# SPDX-License-Identifier: Apache-2.0
"""The safetensors format: a 64-bit length, that much JSON, then the tensors end to end.

Nothing in a header or a shard index is trusted until it has been checked here.
"""

from __future__ import annotations

import errno
import json
import operator
import os
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from ._dtypes import BY_STORED, DType, byte_count

MAX_JSON = 100_000_000  # the format's own limit on a header; an index gets the same
METADATA = "__metadata__"
TIED = "gpumem.tied"  # in the metadata: a JSON object, {name left out: name stored}
DATA_ALIGNMENT = 256

_PREFIX = 8
_AGAIN = "copy or download it again"
_IMPOSTORS = {
    b"version ": "this is a Git LFS pointer, not the weights; run 'git lfs pull' and copy it again",
    b"PK\x03\x04": "this is a zip archive, as torch.save writes; convert it to safetensors",
    b"GGUF": "this is a GGUF file; use the model's safetensors weights",
    b"\x93NUMPY": "this is a NumPy file; convert it to safetensors",
    b"<!doctyp": f"this is a web page, not the weights; {_AGAIN}",
    b"<html": f"this is a web page, not the weights; {_AGAIN}",
}


class FormatError(OSError, ValueError):
    """A safetensors file or a shard index is malformed. Its errno is EINVAL."""


class Entry(NamedTuple):
    begin: int  # from the start of the file
    end: int
    name: str
    dtype: DType
    shape: tuple[int, ...]


class Header(NamedTuple):
    entries: list[Entry]  # in the order of their bytes
    metadata: dict[str, str]
    tied: dict[str, str]


def malformed(path: str, problem: object) -> FormatError:
    return FormatError(errno.EINVAL, str(problem), path)


def _parse_json(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{what} is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"{what} is not a JSON object")
    return value


def _strings(value: object, what: str) -> dict[str, str]:
    if not isinstance(value, dict) or not all(isinstance(item, str) for item in value.values()):
        raise ValueError(f"{what} is not an object of strings")
    return value


def _parse_entry(name: str, fields: Any, base: int) -> Entry:
    try:
        stored, shape, (begin, end) = fields["dtype"], fields["shape"], fields["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise ValueError("it needs a dtype, a shape and two data_offsets") from None
    dtype = BY_STORED.get(stored) if type(stored) is str else None
    if dtype is None:
        raise ValueError(f"the dtype {stored!r:.40} is unknown")
    if type(shape) is not list:
        raise ValueError("the shape is not a list")
    if type(begin) is not int or type(end) is not int or not 0 <= begin <= end:
        raise ValueError(f"the offsets {[begin, end]!r:.60} are not a range")
    size = byte_count(dtype, shape)
    if end - begin != size:
        raise ValueError(f"its shape takes {size} bytes, but its offsets span {end - begin}")
    return Entry(base + begin, base + end, name, dtype, tuple(shape))


def _check_layout(entries: list[Entry], position: int, size: int) -> None:
    """The tensors must tile the data exactly. That also exposes a name that is given twice."""
    previous = ""
    for begin, end, name, _, _ in entries:
        if end > size:
            raise ValueError(
                f"tensor {name!r:.200} is out of range: it ends at byte {end} of {size}, "
                "so the file is truncated or still being written"
            )
        if begin < position:
            raise ValueError(f"tensors {previous!r:.200} and {name!r:.200} overlap")
        if begin > position:
            raise ValueError(f"{begin - position} bytes before {name!r:.200} belong to no tensor")
        position, previous = end, name
    if position < size:
        raise ValueError(f"the last {size - position} bytes belong to no tensor")


def _parse_header(raw: bytes, size: int) -> Header:
    try:
        fields = _parse_json(raw.decode(), "the header")
    except UnicodeDecodeError:
        raise ValueError("the header is not UTF-8") from None
    found = fields.pop(METADATA, None)
    metadata = {} if found is None else _strings(found, METADATA)
    tied = _strings(_parse_json(metadata.pop(TIED, "{}"), TIED), TIED)
    # Another tool may have rewritten the tensors and carried the metadata over.
    tied = {alias: name for alias, name in tied.items() if alias not in fields and name in fields}
    base = _PREFIX + len(raw)
    entries = []
    try:
        for name, value in fields.items():
            entries.append(_parse_entry(name, value, base))
    except ValueError as error:
        raise ValueError(f"tensor {name!r:.200}: {error}") from None
    entries.sort(key=operator.itemgetter(0, 1))
    _check_layout(entries, base, size)
    return Header(entries, metadata, tied)


def _read(fd: int, size: int, offset: int) -> bytes:
    parts = []
    while size and (part := os.pread(fd, size, offset)):
        parts.append(part)
        size, offset = size - len(part), offset + len(part)
    return b"".join(parts)


def _refuse_impostor(start: bytes, path: str) -> None:
    for magic, problem in _IMPOSTORS.items():
        if start.lower().startswith(magic.lower()):
            raise malformed(path, problem)


def read_header(fd: int, size: int, path: str) -> Header:
    """Read and check the header of an open file of ``size`` bytes."""
    prefix = _read(fd, _PREFIX, 0)
    length = int.from_bytes(prefix, "little")
    if length > MAX_JSON:
        _refuse_impostor(prefix, path)
        raise malformed(
            path,
            f"the header claims {length} bytes, over the limit of 100 MB; "
            "check that this is a safetensors file",
        )
    try:
        if _PREFIX + length > size:
            raise ValueError(f"the file is truncated: its {size} bytes do not hold a header")
        return _parse_header(_read(fd, length, _PREFIX), size)
    except ValueError as error:
        raise malformed(path, f"{error}; {_AGAIN}") from None


def read_index(fd: int, path: str) -> dict[str, str]:
    """Read a shard index: each tensor's file, relative to the index and never above it."""
    size = os.fstat(fd).st_size
    if size > MAX_JSON:
        raise malformed(path, f"the index has {size} bytes, over the limit of 100 MB")
    raw = _read(fd, size, 0)
    _refuse_impostor(raw[:_PREFIX], path)
    try:
        index = _parse_json(raw, "the index")
    except ValueError as error:
        raise malformed(path, f"{error}; {_AGAIN}") from None
    if "weight_map" not in index:
        raise malformed(
            path, "with no weight_map, it is not a shard index; name the model's folder"
        )
    try:
        shards = _strings(index["weight_map"], "its weight_map")
        if not shards:
            raise ValueError("its weight_map is empty")
        for name in set(shards.values()):
            parts = PurePosixPath(name).parts
            if not parts or name.startswith("/") or ".." in parts or not name.isprintable():
                raise ValueError(f"the shard {name!r:.200} is not a file inside the folder")
    except ValueError as error:
        raise malformed(path, f"{error}; {_AGAIN}") from None
    return shards


def build_header(
    entries: Iterable[Entry], metadata: Mapping[str, str], tied: Mapping[str, str]
) -> bytes:
    """All that precedes the data, padded to align it. Offsets count from the data's start."""
    notes = {**metadata, TIED: json.dumps(tied)} if tied else dict(metadata)
    fields: dict[str, object] = {METADATA: notes} if notes else {}
    for begin, end, name, dtype, shape in entries:
        fields[name] = {"dtype": dtype.stored, "shape": shape, "data_offsets": [begin, end]}
    raw = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    raw += b" " * (-(_PREFIX + len(raw)) % DATA_ALIGNMENT)
    if len(raw) > MAX_JSON:
        raise ValueError(f"the header would take {len(raw)} bytes, over the limit of 100 MB")
    return len(raw).to_bytes(_PREFIX, "little") + raw
