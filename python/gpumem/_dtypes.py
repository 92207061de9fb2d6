# SPDX-License-Identifier: Apache-2.0
"""Element types, as safetensors, DLPack and the frameworks name them, and the sizes of shapes."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, SupportsIndex, Union

MAX_DIMENSIONS = 64
MAX_BYTES = 2**63 - 1

ShapeLike = Union[SupportsIndex, Iterable[SupportsIndex]]


class DType(NamedTuple):
    name: str  # in NumPy, ml_dtypes and PyTorch
    stored: str  # in safetensors
    code: int  # in DLPack
    bits: int
    kind: str = "V"  # in the array interfaces, where V stands for what they cannot name

    @property
    def typestr(self) -> str:
        size = self.bits // 8
        return f"{'<' if size > 1 and self.kind != 'V' else '|'}{self.kind}{size}"


DTYPES = (
    DType("bool", "BOOL", 6, 8, "b"),
    *(DType(f"int{bits}", f"I{bits}", 0, bits, "i") for bits in (8, 16, 32, 64)),
    *(DType(f"uint{bits}", f"U{bits}", 1, bits, "u") for bits in (8, 16, 32, 64)),
    *(DType(f"float{bits}", f"F{bits}", 2, bits, "f") for bits in (16, 32, 64)),
    DType("bfloat16", "BF16", 4, 16),
    DType("complex64", "C64", 5, 64, "c"),
    DType("complex128", "", 5, 128, "c"),
    DType("float8_e4m3fn", "F8_E4M3", 10, 8),
    DType("float8_e4m3fnuz", "F8_E4M3FNUZ", 11, 8),
    DType("float8_e5m2", "F8_E5M2", 12, 8),
    DType("float8_e5m2fnuz", "F8_E5M2FNUZ", 13, 8),
    DType("float8_e8m0fnu", "F8_E8M0", 14, 8),
    DType("float6_e2m3fn", "F6_E2M3", 15, 6),
    DType("float6_e3m2fn", "F6_E3M2", 16, 6),
    DType("float4_e2m1fn", "F4", 17, 4),
)
BY_NAME = {dtype.name: dtype for dtype in DTYPES}
BY_STORED = {dtype.stored: dtype for dtype in DTYPES if dtype.stored}
BY_DLPACK = {(dtype.code, dtype.bits): dtype for dtype in DTYPES}
BYTE = BY_NAME["uint8"]
FLOAT4 = BY_NAME["float4_e2m1fn"]
TORCH_FLOAT4_PAIR = "float4_e2m1fn_x2"


def to_dtype(spec: Any) -> DType:
    """Read ``"float32"``, ``"F32"``, or a dtype of PyTorch, NumPy or CuPy."""
    name = spec.__name__ if isinstance(spec, type) else str(spec).removeprefix("torch.")
    dtype = BY_NAME.get("bool" if name == "bool_" else name) or BY_STORED.get(name)
    if dtype is None:
        raise TypeError(f"the dtype {spec!r} is not one of {', '.join(BY_NAME)}")
    return dtype


def to_shape(shape: ShapeLike) -> tuple[int, ...]:
    return tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))


def byte_count(dtype: DType, shape: Sequence[int]) -> int:
    """The size of a tensor. Raises ValueError for a shape that no framework could hold."""
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"the shape has {len(shape)} dimensions; the limit is {MAX_DIMENSIONS}")
    for length in shape:
        if type(length) is not int or length < 0:
            raise ValueError(f"the shape has the dimension {length!r:.40}, which is not a count")
    bits = math.prod(shape) * dtype.bits
    # An empty tensor still has strides, and they must fit too.
    if (bits or math.prod(filter(None, shape)) * dtype.bits) > MAX_BYTES * 8:
        raise ValueError("the shape overflows 63 bits")
    if bits % 8:
        raise ValueError(f"the shape {list(shape)} of {dtype.name} does not end on a byte")
    return bits // 8


def format_size(size: int) -> str:
    """``"12 bytes"``, or ``"1572864 bytes (1.5 MiB)"``."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size} bytes ({size / scale:.1f} {unit})"
    return f"{size} bytes"
