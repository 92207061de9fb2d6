# SPDX-License-Identifier: Apache-2.0
"""Writing safetensors files from the host: casts, PyTorch's pickles, and the JSON beside them.

Everything is written through the file system, so no file has to be attached or even resident.
"""

from __future__ import annotations

import ctypes
import errno
import importlib
import json
import os
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

from . import _room
from ._derived import changed
from ._dtypes import BY_NAME, DType, to_dtype
from ._format import (
    MAX_JSON,
    Entry,
    Header,
    build_header,
    lay_out,
    malformed,
    parse_json,
    read_bytes,
)
from ._frameworks import torch_dtype, torch_shape
from ._native import refusal
from ._sources import gather, source_of

CHUNK = 8 << 20
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_NICKNAMES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}


class Piece(NamedTuple):
    """A tensor to be written."""

    dtype: DType
    shape: tuple[int, ...]
    write: Callable[[int, int], None]  # takes the open file and the offset


def float_name(dtype: object) -> str:
    """The name of a type that weights can be cast to."""
    try:
        name = to_dtype(_NICKNAMES.get(dtype, dtype) if isinstance(dtype, str) else dtype).name
    except TypeError:
        name = ""
    if name not in _FLOATS:
        raise ValueError(f"the dtype is one of {', '.join(_FLOATS)}, not {dtype!r}")
    return name


def _torch(path: str) -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError:
        raise ImportError(f"converting {path!r} needs PyTorch; run 'pip install torch'") from None


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def write_all(fd: int, data: bytes | memoryview, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        try:
            done = os.pwrite(fd, rest, offset)
        except OSError as error:
            raise refusal(error.errno or errno.EIO, fd) from None
        rest, offset = rest[done:], offset + done


def copy_bytes(path: str, source: int, begin: int, target: int, offset: int, size: int) -> None:
    for done in range(0, size, CHUNK):
        data = read_bytes(source, min(CHUNK, size - done), begin + done)
        if len(data) < min(CHUNK, size - done):
            raise changed(path)
        write_all(target, data, offset + done)


def read_tensor(path: str, fd: int, entry: Entry) -> Any:
    """A tensor of an open file, in host memory."""
    shape, dtype = torch_shape(entry.dtype, entry.shape), torch_dtype(entry.dtype)
    tensor = _torch(path).empty(shape, dtype=dtype, device="cpu")
    rest, offset = _memory(tensor.data_ptr(), entry.size), entry.begin
    while rest:
        if not (done := os.preadv(fd, [rest], offset)):
            raise changed(path)
        rest, offset = rest[done:], offset + done
    return tensor


def _write_tensor(tensor: Any, fd: int, offset: int) -> None:
    source = source_of(tensor)
    write_all(fd, _memory(source.address, tensor.nbytes), offset)


def piece_of(tensor: Any, dtype: str | None = None) -> Piece:
    """A PyTorch tensor in host memory. If it is floating, it is cast to ``dtype`` when written."""
    source = source_of(tensor)
    if dtype is None or source.dtype.name not in _FLOATS:
        return Piece(source.dtype, source.shape, lambda *place: _write_tensor(tensor, *place))
    kind = BY_NAME[dtype]
    return Piece(kind, source.shape, lambda *at: _write_tensor(tensor.to(torch_dtype(kind)), *at))


def write_safetensors(
    path: str, pieces: Mapping[str, Piece], metadata: Mapping[str, str], tied: Mapping[str, str]
) -> None:
    entries = lay_out({name: (piece.dtype, piece.shape) for name, piece in pieces.items()})
    header = build_header(entries, {"format": "pt", **metadata}, tied)
    _room.create(path, len(header) + (entries[-1].end if entries else 0))
    with open(path, "r+b", buffering=0) as file:
        write_all(file.fileno(), header, 0)
        for entry in entries:
            if entry.size:
                pieces[entry.name].write(file.fileno(), len(header) + entry.begin)


def needs_cast(header: Header, dtype: str | None) -> bool:
    return dtype is not None and any(dtype != e.dtype.name in _FLOATS for e in header.entries)


def cast(source: str, fd: int, header: Header, dtype: str, target: str) -> None:
    """Write an open safetensors file again, with its floating tensors in another type."""
    _torch(source)

    def piece(entry: Entry) -> Piece:
        if entry.dtype.name not in _FLOATS:
            return Piece(
                entry.dtype,
                entry.shape,
                lambda *at: copy_bytes(source, fd, entry.begin, at[0], at[1], entry.size),
            )
        return Piece(
            BY_NAME[dtype],
            entry.shape,
            lambda *at: piece_of(read_tensor(source, fd, entry), dtype).write(*at),
        )

    pieces = {entry.name: piece(entry) for entry in header.entries}
    write_safetensors(target, pieces, header.metadata, header.tied)


def unpickle(source: str, fd: int, dtype: str | None, target: str) -> None:
    """Convert what torch.save wrote. Only tensors are accepted, so no code in the file runs."""
    torch = _torch(source)
    if torch.__version__ < "2.6":  # where weights_only could be got around
        problem = "reading it safely needs PyTorch 2.6 or newer; upgrade, or use safetensors"
        raise OSError(errno.ENOTSUP, problem, source)
    try:
        with open(fd, "rb", closefd=False) as file:
            state = torch.load(file, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:
        problem = "it is damaged, or holds more than tensors, which is not safe to load"
        raise malformed(source, f"{problem}; use the model's safetensors weights") from error
    try:
        if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
            raise TypeError("it is not a dict of tensors")
        sources, tied = gather(state)
    except TypeError as error:
        raise malformed(source, f"{error}; save only the model's state_dict()") from None
    pieces = {name: piece_of(found.owner, dtype) for name, found in sources.items()}
    write_safetensors(target, pieces, {}, tied)


def read_json(path: str, fd: int) -> dict[str, Any]:
    size = os.fstat(fd).st_size
    if size > MAX_JSON:
        raise malformed(path, f"it has {size} bytes, over the limit of 100 MB")
    try:
        return parse_json(read_bytes(fd, size, 0), "it")
    except ValueError as error:
        raise malformed(path, f"{error}; copy or download it again") from None


def write_json(path: str, value: object) -> None:
    data = json.dumps(value, indent=2).encode() + b"\n"
    _room.create(path, len(data))
    with open(path, "r+b", buffering=0) as file:
        write_all(file.fileno(), data, 0)


def with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """A model's config that names another type, as do the configs of its parts."""

    def retyped(part: dict[str, Any]) -> dict[str, Any]:
        named = (key for key in ("dtype", "torch_dtype") if part.get(key) in _FLOATS)
        return {**part, **dict.fromkeys(named, dtype)}

    return {k: retyped(v) if isinstance(v, dict) else v for k, v in retyped(config).items()}
