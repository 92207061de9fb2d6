# SPDX-License-Identifier: Apache-2.0
"""Finding the bytes of any framework's tensor."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Mapping
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64
from typing import Any, NamedTuple

from ._buffer import DL_CPU, DL_CUDA
from ._dtypes import BY_DLPACK, FLOAT4, TORCH_FLOAT4_PAIR, DType, to_dtype
from ._format import METADATA
from ._native import capsule_pointer

_DL_CUDA_HOST = 3
_DL_CUDA_MANAGED = 13


class Source(NamedTuple):
    """A row-major tensor's bytes, which stay valid as long as ``owner``."""

    address: int
    on_host: bool
    dtype: DType
    shape: tuple[int, ...]
    owner: object


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


def _is_a(value: object, module: str, *classes: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, c) for c in classes))


def _from_torch(tensor: Any) -> Source:
    if tensor.device.type not in ("cpu", "cuda") or str(tensor.layout) != "torch.strided":
        raise TypeError(f"it must be dense and hold data, not {tensor.layout} on {tensor.device}")
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    shape = tuple(tensor.shape)
    if str(tensor.dtype).endswith(TORCH_FLOAT4_PAIR):
        dtype, shape = FLOAT4, (*shape[:-1], 2 * (shape[-1] if shape else 1))
    else:
        dtype = to_dtype(tensor.dtype)
    return Source(tensor.data_ptr(), not tensor.is_cuda, dtype, shape, tensor)


def _from_numpy(array: Any) -> Source:
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    dtype = to_dtype(native)
    if dtype.bits < 8:
        raise TypeError(f"NumPy does not pack {dtype.name}")
    array = sys.modules["numpy"].asarray(array, native, order="C")
    return Source(array.ctypes.data, True, dtype, array.shape, array)


def _open_capsule(tensor: Any) -> tuple[_DLTensor, object]:
    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(f"a {type(tensor).__name__} is not a tensor: it has no __dlpack__")
    # We never mark the capsule as consumed, so collecting it releases the tensor.
    capsule = tensor.__dlpack__()
    return _DLTensor.from_address(capsule_pointer(capsule, b"dltensor")), capsule


def _is_row_major(shape: tuple[int, ...], strides: Any) -> bool:
    if not strides or 0 in shape:
        return True
    expected = 1
    for axis in reversed(range(len(shape))):
        if shape[axis] > 1 and strides[axis] != expected:
            return False
        expected *= shape[axis]
    return True


def _from_dlpack(tensor: Any) -> Source:
    found, capsule = _open_capsule(tensor)
    shape = tuple(found.shape[axis] for axis in range(found.ndim))
    dtype = BY_DLPACK.get((found.code, found.bits))
    if dtype is None or found.lanes != 1:
        raise TypeError(f"DLPack type {found.code} of {found.lanes} x {found.bits} bits is unknown")
    if found.device_type not in (DL_CPU, _DL_CUDA_HOST, DL_CUDA, _DL_CUDA_MANAGED):
        raise TypeError("it is neither on the host nor on a CUDA device")
    if not _is_row_major(shape, found.strides):
        raise TypeError("it is not row-major; make it contiguous first")
    on_host = found.device_type in (DL_CPU, _DL_CUDA_HOST)
    return Source(found.data + found.byte_offset, on_host, dtype, shape, capsule)


def source_of(tensor: object) -> Source:
    """A tensor's bytes. A strided tensor of PyTorch or NumPy is copied to make them contiguous."""
    if _is_a(tensor, "torch", "Tensor"):
        return _from_torch(tensor)
    if _is_a(tensor, "numpy", "ndarray", "generic"):
        return _from_numpy(tensor)
    return _from_dlpack(tensor)


def gather(tensors: Mapping[str, object]) -> tuple[dict[str, Source], dict[str, str]]:
    """The tensors to store, and for each tensor that is tied to one of those, that one's name."""
    sources: dict[str, Source] = {}
    tied: dict[str, str] = {}
    first: dict[object, str] = {}
    for name, tensor in tensors.items():
        if not isinstance(name, str) or name == METADATA:
            raise TypeError(f"{name!r} cannot be a tensor's name")
        try:
            source = source_of(tensor)
            if not source.dtype.stored:
                raise TypeError(f"safetensors has no {source.dtype.name}")
        except TypeError as error:
            raise TypeError(f"tensor {name!r}: {error}") from None
        twin = first.setdefault((source.address, source.dtype, source.shape), name)
        if twin == name or 0 in source.shape:
            sources[name] = source
        else:
            tied[name] = twin
    return sources, tied


def address_of(tensor: Any) -> int:
    """The address of a tensor's first element, whatever its strides."""
    if isinstance(tensor, int):
        return tensor
    if _is_a(tensor, "torch", "Tensor"):
        return int(tensor.data_ptr())
    if _is_a(tensor, "numpy", "ndarray"):
        return int(tensor.ctypes.data)
    found, _capsule = _open_capsule(tensor)
    return int(found.data + found.byte_offset)
