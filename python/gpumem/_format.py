# SPDX-License-Identifier: Apache-2.0
"""The safetensors format: a 64-bit length, that much JSON, then the tensors end to end.

Nothing in a header or a shard index is trusted until it has been checked here.
"""

from __future__ import annotations

import errno
import json
import operator
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from ._dtypes import BY_STORED, DType, byte_count

MAX_JSON = 100_000_000  # the format's own limit on a header; an index gets the same
METADATA = "__metadata__"
TIED = "gpumem.tied"  # in the metadata: a JSON object, {name left out: name stored}
DATA_ALIGNMENT = 256
WEIGHTS = ".safetensors"
INDEX = re.compile(r".*\.safetensors\.index(\.[^./]+)?\.json")  # the group is a variant

_PREFIX = 8
_AGAIN = "copy or download it again"
_USE_OTHER = "not safetensors; use the model's safetensors weights"
_CONVERT = "gpumem.load() converts a model's .bin files to safetensors"
# How files that are taken for safetensors begin.
_IMPOSTORS = {
    rb"version ": (
        "this is a Git LFS pointer, not the weights; run 'git lfs pull' and copy it again"
    ),
    rb"PK\x03\x04": f"this is a zip archive, as torch.save writes; {_CONVERT}",
    rb"\x80[\x02-\x05]": f"this is a pickle, as an old torch.save wrote; {_CONVERT}",
    rb"GGUF": f"this is a GGUF file, {_USE_OTHER}",
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": f"this is an ONNX file, {_USE_OTHER}",
    rb"\x89HDF": f"this is an HDF5 file, as Keras writes, {_USE_OTHER}",
    rb"(?s)....TFL3": f"this is a TensorFlow Lite file, {_USE_OTHER}",
    rb"\x93NUMPY": "this is a NumPy file; convert it to safetensors",
    rb"(?i)<!doctyp|<html": f"this is a web page, not the weights; {_AGAIN}",
}
#: Other formats of weights, by the ending of a file's name.
OTHER_FORMATS = {
    **dict.fromkeys((".bin", ".pt", ".pth", ".ckpt"), "PyTorch"),
    **dict.fromkeys((".onnx", ".onnx_data", ".ort"), "ONNX"),
    **dict.fromkeys((".h5", ".keras", ".pb", ".tflite"), "TensorFlow"),
    **dict.fromkeys((".mlmodel", ".mlpackage"), "Core ML"),
    ".gguf": "GGUF",
    ".msgpack": "Flax",
    ".nemo": "NeMo",
    ".ot": "rust-bert",
}


class CopyWarning(UserWarning):
    """Some weights could not be used in place, so this process has its own copy of them."""


class FormatError(OSError, ValueError):
    """A safetensors file or a shard index is malformed. Its errno is EINVAL."""


class Entry(NamedTuple):
    begin: int  # from the start of the file
    end: int
    name: str
    dtype: DType
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.end - self.begin


class Header(NamedTuple):
    entries: list[Entry]  # in the order of their bytes
    metadata: dict[str, str]
    tied: dict[str, str]

    @property
    def data_start(self) -> int:
        return self.entries[0].begin if self.entries else 0


def malformed(path: str, problem: object) -> FormatError:
    return FormatError(errno.EINVAL, str(problem), path)


def parse_json(text: str | bytes, what: str) -> dict[str, Any]:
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
    """The tensors must cover the data exactly. A name that is given twice leaves a gap."""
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
        fields = parse_json(raw.decode(), "the header")
    except UnicodeDecodeError:
        raise ValueError("the header is not UTF-8") from None
    found = fields.pop(METADATA, None)
    metadata = {} if found is None else _strings(found, METADATA)
    tied = _strings(parse_json(metadata.pop(TIED, "{}"), TIED), TIED)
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


def read_bytes(fd: int, size: int, offset: int) -> bytes:
    parts = []
    while size and (part := os.pread(fd, size, offset)):
        parts.append(part)
        size, offset = size - len(part), offset + len(part)
    return b"".join(parts)


def _refuse_impostor(start: bytes, path: str) -> None:
    for magic, problem in _IMPOSTORS.items():
        if re.match(magic, start):
            raise malformed(path, problem)


def no_safetensors(files: Iterable[str], path: str) -> FileNotFoundError:
    """The error for a folder without safetensors weights, which names what it has instead."""
    problem = f"there is no {WEIGHTS} file or shard index here; name the folder that has them"
    for file in sorted(files):
        if kind := OTHER_FORMATS.get(os.path.splitext(file)[1]):
            remedy = _CONVERT if kind == "PyTorch" else "use the model's safetensors weights"
            problem = f"there is no {WEIGHTS} file here, and {file!r} is in {kind} format; {remedy}"
            break
    return FileNotFoundError(errno.ENOENT, problem, path)


def read_header(fd: int, size: int, path: str) -> Header:
    """Read and check the header of an open file of ``size`` bytes."""
    prefix = read_bytes(fd, _PREFIX, 0)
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
        return _parse_header(read_bytes(fd, length, _PREFIX), size)
    except ValueError as error:
        raise malformed(path, f"{error}; {_AGAIN}") from None


def read_index(fd: int, path: str) -> dict[str, str]:
    """Read a shard index: each tensor's file, relative to the index and never above it."""
    size = os.fstat(fd).st_size
    if size > MAX_JSON:
        raise malformed(path, f"the index has {size} bytes, over the limit of 100 MB")
    raw = read_bytes(fd, size, 0)
    _refuse_impostor(raw[:_PREFIX], path)
    try:
        index = parse_json(raw, "the index")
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


def lay_out(tensors: Mapping[str, tuple[DType, tuple[int, ...]]]) -> list[Entry]:
    """Place tensors end to end. The format allows no gaps, so those of odd sizes go last."""
    sizes = {name: byte_count(*described) for name, described in tensors.items()}

    def alignment(name: str) -> int:
        size = sizes[name] | DATA_ALIGNMENT
        return size & -size

    entries, end = [], 0
    for name in sorted(tensors, key=alignment, reverse=True):
        begin, end = end, end + sizes[name]
        entries.append(Entry(begin, end, name, *tensors[name]))
    return entries


def build_header(
    entries: Iterable[Entry], metadata: Mapping[str, str], tied: Mapping[str, str]
) -> bytes:
    """The length and the JSON, padded so that the data is aligned. Offsets start at the data."""
    notes = {**metadata, TIED: json.dumps(tied)} if tied else dict(metadata)
    fields: dict[str, object] = {METADATA: notes} if notes else {}
    for begin, end, name, dtype, shape in entries:
        fields[name] = {"dtype": dtype.stored, "shape": shape, "data_offsets": [begin, end]}
    raw = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    raw += b" " * (-(_PREFIX + len(raw)) % DATA_ALIGNMENT)
    if len(raw) > MAX_JSON:
        raise ValueError(f"the header would take {len(raw)} bytes, over the limit of 100 MB")
    return len(raw).to_bytes(_PREFIX, "little") + raw
