# SPDX-License-Identifier: Apache-2.0
"""Making a framework's tensors from a mapping. Each is imported only when it is asked for."""

from __future__ import annotations

import contextlib
import errno
import functools
import importlib
from typing import TYPE_CHECKING, Any, Callable

from ._buffer import Mapping, View, create
from ._dtypes import (
    BYTE,
    FLOAT4,
    TORCH_FLOAT4_PAIR,
    DType,
    ShapeLike,
    byte_count,
    to_dtype,
    to_shape,
)
from ._native import StrPath, call, lib
from ._use import Terms

if TYPE_CHECKING:
    from ._reload import Origin

Shape = tuple[int, ...]
Maker = Callable[[Mapping, DType, Shape, int], Any]
Protector = Callable[[Any, str, Mapping], None]


class Framework:
    """How to make a framework's tensors. This base class makes DLPack views, with no import."""

    #: Copies a tensor into the framework's own memory; None if it has no allocator.
    copy: Maker | None = None

    def check(self, dtype: DType, shape: Shape) -> None:
        """Raise TypeError unless the framework can hold such a tensor."""

    def check_reach(self, mapping: Mapping) -> None:
        """Raise OSError unless the framework can use this memory in place."""

    def view(self, mapping: Mapping, dtype: DType, shape: Shape, offset: int) -> Any:
        return View(mapping, dtype, shape, offset)

    def protector(self, path: str, origin: Origin, terms: Terms) -> Protector | None:
        """What to call on each tensor of a file, if the framework ignores the read-only flag."""
        return None

    def from_bytes(self, data: bytes, dtype: DType, shape: Shape, beside: Mapping) -> Any:
        """Like ``copy``, from the host."""
        raise NotImplementedError

    def overwrite(self, tensor: Any, data: bytes) -> None:
        """Give new contents to a tensor from ``copy`` or ``from_bytes``."""
        raise NotImplementedError


class _Torch(Framework):
    def __init__(self) -> None:
        self.torch = importlib.import_module("torch")
        self.copy = self._copy

    def protector(self, path: str, origin: Origin, terms: Terms) -> Protector:
        from . import _guard

        notice = _guard.Notice(path, origin.written)
        if not terms.automatic:
            return functools.partial(_guard.guard, notice, _guard.KINDS, None)
        from . import _swappable

        return functools.partial(_guard.guard, notice, _swappable.KINDS, origin)

    def _host(self, data: bytes) -> Any:
        return self.torch.frombuffer(bytearray(data), dtype=self.torch.uint8)

    def from_bytes(self, data: bytes, dtype: DType, shape: Shape, beside: Mapping) -> Any:
        self.check_reach(beside)
        device = self._bytes(beside, BYTE, (0,), 0).device
        return self._retype(self._host(data).to(device, copy=True), dtype, shape)

    def overwrite(self, tensor: Any, data: bytes) -> None:
        tensor.untyped_storage().copy_(self._host(data).untyped_storage())

    def _dtype(self, dtype: DType) -> Any:
        return getattr(self.torch, TORCH_FLOAT4_PAIR if dtype is FLOAT4 else dtype.name, None)

    def check(self, dtype: DType, shape: Shape) -> None:
        if self._dtype(dtype) is None:
            raise TypeError(f"PyTorch {self.torch.__version__} has no {dtype.name}")
        if dtype is FLOAT4 and shape[-1] % 2:
            raise TypeError(f"PyTorch keeps {dtype.name} in pairs, and the last dimension is odd")

    def check_reach(self, mapping: Mapping) -> None:
        if not mapping.on_host and not self.torch.cuda.is_available():
            problem = "this PyTorch cannot use CUDA; install a CUDA build"
            raise OSError(errno.ENOTSUP, problem, mapping.path)

    def _retype(self, data: Any, dtype: DType, shape: Shape) -> Any:
        shape = torch_shape(dtype, shape)
        if 0 in shape:
            return data.new_empty(shape, dtype=self._dtype(dtype))
        return data.view(self._dtype(dtype)).view(shape)

    def _bytes(self, mapping: Mapping, dtype: DType, shape: Shape, offset: int) -> Any:
        return self.torch.from_dlpack(mapping.capsule(BYTE, [byte_count(dtype, shape)], offset))

    def view(self, mapping: Mapping, dtype: DType, shape: Shape, offset: int) -> Any:
        # Each tensor gets a storage of its own, or torch.save would write the whole file for it.
        if dtype.kind in "if" or dtype.name == "bfloat16":
            return self.torch.from_dlpack(mapping.capsule(dtype, shape, offset))
        # Some versions of PyTorch have the other types, but cannot import them through DLPack.
        return self._retype(self._bytes(mapping, dtype, shape, offset), dtype, shape)

    def _copy(self, mapping: Mapping, dtype: DType, shape: Shape, offset: int) -> Any:
        self.check_reach(mapping)
        return self._retype(self._bytes(mapping, dtype, shape, offset).clone(), dtype, shape)


def torch_dtype(dtype: DType) -> Any:
    return _Torch()._dtype(dtype)


def torch_shape(dtype: DType, shape: Shape) -> Shape:
    """PyTorch counts float4 in pairs."""
    return (*shape[:-1], shape[-1] // 2) if dtype is FLOAT4 else shape


class _NumPy(Framework):
    def __init__(self) -> None:
        self.numpy = importlib.import_module("numpy")
        self.copy = self._copy

    def _dtype(self, dtype: DType) -> Any:
        if dtype.kind != "V":
            return dtype.typestr
        if dtype.bits >= 8:  # ml_dtypes does not pack the narrower ones
            with contextlib.suppress(ImportError, AttributeError):
                return getattr(importlib.import_module("ml_dtypes"), dtype.name)
        cure = "install ml_dtypes, or " if dtype.bits >= 8 else ""
        raise TypeError(f"NumPy has no {dtype.name}; {cure}use framework='torch' or 'dlpack'")

    def check(self, dtype: DType, shape: Shape) -> None:
        self._dtype(dtype)

    def check_reach(self, mapping: Mapping) -> None:
        if not mapping.on_host:
            problem = "NumPy cannot use GPU memory in place; use another framework, or mode='copy'"
            raise OSError(errno.ENOTSUP, problem, mapping.path)

    def view(self, mapping: Mapping, dtype: DType, shape: Shape, offset: int) -> Any:
        # Before 2.1, NumPy's DLPack importer makes every array read-only.
        data = self.numpy.asarray(View(mapping, BYTE, (byte_count(dtype, shape),), offset))
        return self.numpy.ndarray(shape, self._dtype(dtype), data)

    def _copy(self, mapping: Mapping, dtype: DType, shape: Shape, offset: int) -> Any:
        array = self.numpy.empty(shape, self._dtype(dtype))
        call(lib.gpumem_read, mapping, offset, array.ctypes.data, array.nbytes)
        return array

    def from_bytes(self, data: bytes, dtype: DType, shape: Shape, beside: Mapping) -> Any:
        return self.numpy.frombuffer(data, self._dtype(dtype)).reshape(shape).copy()

    def overwrite(self, tensor: Any, data: bytes) -> None:
        tensor[...] = self.numpy.frombuffer(data, tensor.dtype).reshape(tensor.shape)


_FRAMEWORKS = {"torch": _Torch, "pt": _Torch, "numpy": _NumPy, "np": _NumPy, "dlpack": Framework}


def find(name: str) -> Framework:
    if name not in _FRAMEWORKS:
        raise ValueError(f"the framework is 'torch', 'numpy' or 'dlpack', not {name!r}")
    return _FRAMEWORKS[name]()


def empty(path: StrPath, shape: ShapeLike, dtype: object, framework: str | None = None) -> Any:
    """Make a file of zeros, and return a writable tensor whose bytes are that file.

    The framework is by default NumPy for one of its dtypes, and otherwise PyTorch.
    """
    if framework is None:
        module = (dtype if isinstance(dtype, type) else type(dtype)).__module__
        framework = "numpy" if module.startswith(("numpy", "ml_dtypes")) else "torch"
    element, lengths, target = to_dtype(dtype), to_shape(shape), find(framework)
    size = byte_count(element, lengths)
    target.check(element, lengths)
    with create(path, size) as buffer:
        try:
            target.check_reach(buffer._mapping)
            return target.view(buffer._mapping, element, lengths, 0)
        except BaseException:
            buffer.path.unlink(missing_ok=True)
            raise
