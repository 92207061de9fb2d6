# SPDX-License-Identifier: Apache-2.0
"""Files mapped into this process, and typed views of them."""

from __future__ import annotations

import ctypes
import errno
import importlib
import operator
import os
import struct
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable

from . import _native
from ._dtypes import BYTE, MAX_BYTES, DType, ShapeLike, byte_count, to_dtype, to_shape
from ._mount import Mount, mount_of
from ._native import Deadline, Owner, StrPath, call, encode, lib, text
from ._use import FIRM, Group, Terms, Use, terms_of

if TYPE_CHECKING:
    from ._reload import Origin

DL_CPU = 1
DL_CUDA = 2

_live: weakref.WeakValueDictionary[int, Mapping] = weakref.WeakValueDictionary()


class Mapping:
    """One attachment. It ends when this object and every tensor made from it have gone."""

    terms = FIRM
    origin: weakref.ref[Origin] | None = None  # what reloads it, if it is part of a checkpoint

    def __init__(
        self, mount: Mount, make: Callable[..., int], *args: object, path: StrPath | None = None
    ) -> None:
        """``make`` is the library's function, and ``args`` go between its mount and its result."""
        self.mount = mount
        buffer = ctypes.c_void_p()
        call(make, mount, *args, ctypes.byref(buffer), path=path)
        counted = lib.gm_py_mapping_new(buffer)
        if not counted:
            raise MemoryError
        self._adopt(buffer, counted)

    def _adopt(self, buffer: ctypes.c_void_p, counted: int) -> None:
        self._as_parameter_ = buffer
        self._reference = Owner(ctypes.c_void_p(counted), lib.gm_py_mapping_put)
        self._group: weakref.ref[Group] | None = None
        self.measure()
        self.device: int = lib.gpumem_buffer_device(buffer)
        flags = lib.gpumem_buffer_flags(buffer)
        self.writable = bool(flags & _native.BUFFER_WRITABLE)
        self.on_host = bool(flags & _native.BUFFER_HOST)
        _live[counted] = self

    def measure(self) -> None:
        """Note which file this is, and where. A reload changes that."""
        self.ptr: int = lib.gpumem_buffer_pointer(self)
        self.size: int = lib.gpumem_buffer_size(self)
        self.generation: int = lib.gpumem_buffer_generation(self)
        self.handle: int = lib.gpumem_buffer_handle(self)

    @classmethod
    def at(cls, address: int) -> Mapping | None:
        """The mapping that has an address, even if only tensors are left of it."""
        buffer = ctypes.c_void_p()
        if not (counted := lib.gm_py_mapping_find(address, ctypes.byref(buffer))):
            return None
        if (mapping := _live.get(counted)) is not None:
            lib.gm_py_mapping_put(counted)
        else:
            mapping = cls.__new__(cls)
            mapping._adopt(buffer, counted)
        return mapping

    @classmethod
    def attach(
        cls, mount: Mount, path: StrPath, writable: bool, terms: Terms, fd: int | None = None
    ) -> Mapping:
        """Attach a file, through ``fd`` if given. :func:`conclude` must follow."""
        flags = (_native.WRITE if writable else 0) | (_native.SWAPPABLE if terms.leased else 0)
        if fd is not None:
            return cls(mount, lib.gpumem_attach_fd, fd, flags, path=path)
        return cls(mount, lib.gpumem_attach, encode(path), flags, path=path)

    @property
    def group(self) -> Group:
        """A group of this alone. It is held weakly, since a cycle would put off the detach."""
        if self._group is None or (group := self._group()) is None:
            group = Group([self])
            self._group = weakref.ref(group)
        return group

    @property
    def path(self) -> str:
        return text(lib.gpumem_buffer_path, self)

    @property
    def released(self) -> bool:
        return self.has(_native.BUFFER_RELEASED)

    def has(self, flag: int) -> bool:
        return bool(lib.gpumem_buffer_flags(self) & flag)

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


def make_firm(mappings: Sequence[Mapping], deadline: Deadline) -> None:
    call(lib.gpumem_make_firm, _pointers(mappings), len(mappings), deadline)


def conclude(mappings: Sequence[Mapping], terms: Terms) -> None:
    """Have new mappings held as the caller asked. Firm ones wait for room together."""
    if terms.leased:
        call(lib.gpumem_make_swappable, _pointers(mappings), len(mappings))
    if terms.leased and not terms.swappable:
        make_firm(mappings, Deadline(terms.timeout, _native.MOUNT_WAIT))
    for mapping in mappings:
        mapping.terms = terms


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

    __slots__ = ("_mapping", "_dtype", "shape", "_address")

    def __init__(self, mapping: Mapping, dtype: DType, shape: tuple[int, ...], offset: int) -> None:
        self._mapping = mapping
        self._dtype = dtype
        self.shape = shape
        self._address = mapping.ptr + offset

    @property
    def offset(self) -> int:
        """Where it begins in the file."""
        return self._address - self._mapping.ptr

    @property
    def dtype(self) -> str:
        """The element type's name, such as ``"bfloat16"``."""
        return self._dtype.name

    @property
    def ptr(self) -> int:
        """The device address of the first element."""
        return self._address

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
        self._open: Group | None = mapping.group
        self._lent: Mapping | None = None
        self.path = Path(mapping.path)
        self.writable = mapping.writable
        self._last = mapping.size, mapping.generation, mapping.handle

    @property
    def _group(self) -> Group:
        if (group := self._open) is None:
            raise ValueError(f"the buffer of {str(self.path)!r} is closed")
        return group

    @property
    def _mapping(self) -> Mapping:
        return self._group.mappings[0]

    def _file(self) -> tuple[int, int, int]:
        """These outlast close(), and follow a reload."""
        if (group := self._open) is not None:
            mapping = group.mappings[0]
            self._last = mapping.size, mapping.generation, mapping.handle
        return self._last

    @property
    def size(self) -> int:
        return self._file()[0]

    @property
    def generation(self) -> int:
        return self._file()[1]

    @property
    def handle(self) -> int:
        return self._file()[2]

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

    @property
    def swappable(self) -> bool:
        return self._mapping.has(_native.BUFFER_SWAPPABLE)

    @property
    def mapped(self) -> bool:
        """Whether its memory is at its address. Outside a use, a recall can change that at once."""
        return not self._mapping.has(_native.BUFFER_RELEASED | _native.BUFFER_UNMAPPED)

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
        with Use(self._group):
            call(lib.gpumem_read, self._mapping, offset, data, size)
        return data.raw

    def write(self, data: bytes | bytearray | memoryview, offset: int = 0) -> None:
        """Copy bytes from the host, after the work that is already queued on the GPU."""
        raw = data if isinstance(data, bytes) else memoryview(data).tobytes()
        self._mapping.check_range(offset, len(raw))
        with Use(self._group):
            call(lib.gpumem_write, self._mapping, offset, raw, len(raw))

    def release(self) -> None:
        """Let the file be swapped out, but keep its address. Touching it meanwhile is fatal.

        It first waits for the uses under way.
        """
        release([self._mapping])

    def acquire(self, timeout: float | None = None, *, accept_writes: bool = False) -> None:
        """Bring a released file back at the same address.

        It waits ``timeout`` seconds for room, by default the mount's ``wait=``. It fails with
        ESTALE if the file is gone or resized, or was written and ``accept_writes`` is false.
        """
        acquire([self._mapping], timeout, accept_writes)

    def close(self) -> None:
        """Detach: at once, or when the last view or tensor made from this buffer has gone."""
        self._file()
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


def attach(
    path: StrPath, writable: bool = False, *, swappable: bool = False, timeout: float | None = None
) -> Buffer:
    """Map a file, with no copy. It stays resident, and keeps its size, while it is attached.

    It waits ``timeout`` seconds for room, by default the mount's ``wait=``. A ``swappable`` buffer
    needs no room yet, may be touched only inside :func:`use`, and gives its uses the timeout.
    """
    terms = terms_of(swappable, timeout)
    mapping = Mapping.attach(mount_of(path), path, writable, terms)
    conclude([mapping], terms)
    return Buffer(mapping)


def create(path: StrPath, size: int) -> Buffer:
    """Make a file of ``size`` zeros under a name that is not taken, and map it writable."""
    size = operator.index(size)
    if size < 0:
        raise ValueError(f"a size cannot be negative: {size}")
    if size > MAX_BYTES:
        raise OSError(errno.EFBIG, f"{size} bytes overflow 63 bits", os.fsdecode(path))
    arguments = encode(path), size, 0, 0o666
    return Buffer(Mapping(mount_of(path), lib.gpumem_create, *arguments, path=path))
