# SPDX-License-Identifier: Apache-2.0
"""Files mapped into this process, and typed views of them."""

from __future__ import annotations

import ctypes
import errno
import importlib
import operator
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable

from . import _native
from ._dtypes import BYTE, MAX_BYTES, DType, ShapeLike, byte_count, to_dtype, to_shape
from ._mount import Mount, mount_of
from ._native import Deadline, Owner, StrPath, call, encode, lib, text

DL_CPU = 1
DL_CUDA = 2


class Mapping:
    """One attachment. It ends when this object and every tensor made from it have gone."""

    def __init__(
        self, mount: Mount, make: Callable[..., int], *args: object, path: StrPath | None = None
    ) -> None:
        """``make`` is the library's function, and ``args`` go between its mount and its result."""
        self.mount = mount
        self._as_parameter_ = buffer = ctypes.c_void_p()
        call(make, mount, *args, ctypes.byref(buffer), path=path)
        counted = lib.gm_py_mapping_new(buffer)
        if not counted:
            raise MemoryError
        self._reference = Owner(ctypes.c_void_p(counted), lib.gm_py_mapping_put)
        self.ptr: int = lib.gpumem_buffer_pointer(buffer)
        self.size: int = lib.gpumem_buffer_size(buffer)
        self.device: int = lib.gpumem_buffer_device(buffer)
        flags = lib.gpumem_buffer_flags(buffer)
        self.writable = bool(flags & _native.BUFFER_WRITABLE)
        self.on_host = bool(flags & _native.BUFFER_HOST)

    @classmethod
    def temporary(cls, mount: Mount, device: int, size: int) -> Mapping:
        return cls(mount, lib.gpumem_alloc, device, size, 0)

    @property
    def path(self) -> str:
        return text(lib.gpumem_buffer_path, self)

    @property
    def released(self) -> bool:
        return bool(lib.gpumem_buffer_flags(self) & _native.BUFFER_RELEASED)

    def capsule(
        self, dtype: DType, shape: Sequence[int], offset: int, versioned: bool = False
    ) -> object:
        """A DLPack capsule for a range that the caller has checked."""
        address = 0 if 0 in shape else self.ptr + offset
        rank = len(shape)
        view = struct.pack(
            f"QBBB?{rank}q", address, dtype.code, dtype.bits, rank, versioned, *shape
        )
        return _native.capsule_new(self._reference, view)

    def check_range(self, offset: int, size: int) -> None:
        if not 0 <= offset <= offset + size <= self.size:
            raise ValueError(
                f"{size} bytes at offset {offset} do not fit in the {self.size} of {self.path!r}"
            )


def _pointers(mappings: Sequence[Mapping]) -> object:
    return (ctypes.c_void_p * len(mappings))(*(mapping._as_parameter_ for mapping in mappings))


def release(mappings: Sequence[Mapping]) -> None:
    call(lib.gpumem_release, _pointers(mappings), len(mappings))


def acquire(mappings: Sequence[Mapping], timeout: float | None, accept_writes: bool) -> None:
    flags = _native.ACCEPT_WRITES if accept_writes else 0
    deadline = Deadline(timeout, _native.MOUNT_WAIT)
    call(lib.gpumem_acquire, _pointers(mappings), len(mappings), flags, deadline)


class View:
    """A row-major tensor inside a file, for any framework's ``from_dlpack``.

    It keeps the file attached, and so does each tensor that is made from it.
    """

    __slots__ = ("_mapping", "_dtype", "shape", "offset")

    def __init__(self, mapping: Mapping, dtype: DType, shape: tuple[int, ...], offset: int) -> None:
        self._mapping = mapping
        self._dtype = dtype
        self.shape = shape
        self.offset = offset

    @property
    def dtype(self) -> str:
        """The element type's name, such as ``"bfloat16"``."""
        return self._dtype.name

    @property
    def ptr(self) -> int:
        """The device address of the first element."""
        return self._mapping.ptr + self.offset

    @property
    def nbytes(self) -> int:
        return byte_count(self._dtype, self.shape)

    def _usable(self) -> Mapping:
        if self._mapping.released:
            raise BufferError(f"{self._mapping.path!r} is released; call acquire() first")
        return self._mapping

    def __dlpack_device__(self) -> tuple[int, int]:
        if self._mapping.on_host:
            return DL_CPU, 0
        return DL_CUDA, lib.gpumem_buffer_ordinal(self._mapping)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        # No work of ours is ever left queued, so the consumer's stream has nothing to wait for.
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("gpumem exports memory only in place; import it, then copy it")
        versioned = max_version is not None and max_version[0] >= 1
        return self._usable().capsule(self._dtype, self.shape, self.offset, versioned)

    def _interface(self, nowhere: int) -> dict[str, Any]:
        if self._dtype.kind == "V":
            raise AttributeError(f"the array interfaces have no {self.dtype}; use DLPack")
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self._dtype.typestr,
            "strides": None,
            "data": (nowhere if 0 in self.shape else self.ptr, not self._usable().writable),
        }

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self._interface(nowhere=0)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if not self._mapping.on_host:
            raise AttributeError("the CPU cannot reach this memory")
        return self._interface(nowhere=256)  # NumPy 1 takes a null address for a scalar

    def __repr__(self) -> str:
        return f"<gpumem.View {self.dtype}{list(self.shape)} at {self.ptr:#x}>"


class Buffer:
    """A file at one contiguous device address, from :func:`attach` or :func:`create`.

    Frameworks import it as bytes, and :meth:`view` gives it a type and a shape.
    """

    def __init__(self, mapping: Mapping) -> None:
        self._open: Mapping | None = mapping
        self._lent: Mapping | None = None
        self.path = Path(mapping.path)
        self.size = mapping.size
        self.writable = mapping.writable
        self.generation: int = lib.gpumem_buffer_generation(mapping)
        self.handle: int = lib.gpumem_buffer_handle(mapping)

    @property
    def _mapping(self) -> Mapping:
        if (mapping := self._open) is None:
            raise ValueError(f"the buffer of {str(self.path)!r} is closed")
        return mapping

    @property
    def ptr(self) -> int:
        """The device address of the first byte, or 0 for an empty file."""
        return self._mapping.ptr

    @property
    def closed(self) -> bool:
        return self._open is None

    @property
    def released(self) -> bool:
        return self._mapping.released

    def view(
        self, dtype: object = "uint8", shape: ShapeLike | None = None, offset: int = 0
    ) -> View:
        """A tensor ``offset`` bytes into the file. With no shape it is a vector up to the end."""
        element, offset = to_dtype(dtype), operator.index(offset)
        self._mapping.check_range(offset, 0)
        if offset % max(1, element.bits // 8):
            raise ValueError(f"offset {offset} is not aligned for {element.name}")
        if shape is None:
            shape, rest = divmod((self.size - offset) * 8, element.bits)
            if rest:
                raise ValueError(f"the file ends inside a {element.name}; give a shape")
        lengths = to_shape(shape)
        self._mapping.check_range(offset, byte_count(element, lengths))
        return View(self._mapping, element, lengths, offset)

    def read(self, size: int | None = None, offset: int = 0) -> bytes:
        """Copy bytes to the host, after the work that is already queued on the GPU."""
        size = max(0, self.size - offset) if size is None else size
        self._mapping.check_range(offset, size)
        data = ctypes.create_string_buffer(size)
        call(lib.gpumem_read, self._mapping, offset, data, size)
        return data.raw

    def write(self, data: bytes | bytearray | memoryview, offset: int = 0) -> None:
        """Copy bytes from the host, after the work that is already queued on the GPU."""
        raw = data if isinstance(data, bytes) else memoryview(data).tobytes()
        self._mapping.check_range(offset, len(raw))
        call(lib.gpumem_write, self._mapping, offset, raw, len(raw))

    def release(self) -> None:
        """Let the file be swapped out, but keep its address. Touching it meanwhile is fatal."""
        release([self._mapping])

    def acquire(self, timeout: float | None = None, *, accept_writes: bool = False) -> None:
        """Bring a released file back at the same address.

        It waits ``timeout`` seconds for room, by default the mount's ``wait=``. It fails with
        ESTALE if the file is gone or resized, or was written and ``accept_writes`` is false.
        """
        acquire([self._mapping], timeout, accept_writes)

    def close(self) -> None:
        """Detach: at once, or when the last view or tensor made from this buffer has gone."""
        self._open = None

    def __enter__(self) -> Buffer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _bytes(self) -> View:
        return View(self._mapping, BYTE, (self.size,), 0)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._bytes().__dlpack_device__()

    def __dlpack__(self, **options: Any) -> object:
        return self._bytes().__dlpack__(**options)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # The consumer holds only this object, which must then hold the mapping past close().
        self._lent = self._mapping
        return self._bytes().__cuda_array_interface__

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Any:
        # Without this, numpy.asarray() would quietly make an array of one object.
        if not self._mapping.on_host:
            raise TypeError("NumPy cannot use GPU memory in place; copy it with read()")
        numpy = importlib.import_module("numpy")
        return (numpy.array if copy else numpy.asarray)(self._bytes(), dtype)

    def __repr__(self) -> str:
        state = "closed" if self.closed else "released" if self.released else f"at {self.ptr:#x}"
        return f"<gpumem.Buffer {str(self.path)!r}, {self.size} bytes, {state}>"


def attach(path: StrPath, writable: bool = False) -> Buffer:
    """Map a file, with no copy. It stays resident, and keeps its size, while it is attached."""
    flags = _native.WRITE if writable else 0
    return Buffer(Mapping(mount_of(path), lib.gpumem_attach, encode(path), flags, path=path))


def create(path: StrPath, size: int) -> Buffer:
    """Make a file of ``size`` zeros under a name that is not taken, and map it writable."""
    size = operator.index(size)
    if size < 0:
        raise ValueError(f"a size cannot be negative: {size}")
    if size > MAX_BYTES:
        raise OSError(errno.EFBIG, f"{size} bytes overflow 63 bits", os.fsdecode(path))
    arguments = encode(path), size, 0, 0o666
    return Buffer(Mapping(mount_of(path), lib.gpumem_create, *arguments, path=path))
