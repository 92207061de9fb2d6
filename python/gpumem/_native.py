# SPDX-License-Identifier: Apache-2.0
"""libgpumem through ctypes, which releases the GIL for the length of each call."""

from __future__ import annotations

import ctypes
import errno
import math
import os
import time
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint32, c_uint64, c_void_p, py_object
from pathlib import Path
from typing import Any, Callable, Union

StrPath = Union[str, bytes, "os.PathLike[str]", "os.PathLike[bytes]"]

PATH_MAX = 4096
FOREVER = -1
MOUNT_WAIT = -2
WRITE = 0x1
ACCEPT_WRITES = 0x2
SWAPPABLE = 0x10
NESTED = 0x20
BUFFER_WRITABLE = 0x1
BUFFER_HOST = 0x2
BUFFER_RELEASED = 0x4
BUFFER_SWAPPABLE = 0x10
BUFFER_UNMAPPED = 0x20

_INT_MAX = 2**31 - 1

# Each function's result, then its parameters.
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "gpumem_version": (c_char_p,),
    "gpumem_error": (c_char_p,),
    "gpumem_explain": (c_int, c_int, c_char_p),
    "gpumem_open_primary": (c_int, c_char_p, c_void_p),
    "gpumem_root": (c_char_p, c_void_p),
    "gpumem_close": (None, c_void_p),
    "gpumem_driver_path": (c_int, c_void_p, c_char_p, c_size_t),
    "gpumem_device_of_path": (c_int, c_void_p, c_char_p),
    "gpumem_device_of_uuid": (c_int, c_void_p, c_char_p),
    "gpumem_device_of_ordinal": (c_int, c_void_p, c_int),
    "gpumem_device_ordinal": (c_int, c_void_p, c_uint),
    "gpumem_stat": (c_int, c_char_p, c_void_p),
    "gpumem_stat_fd": (c_int, c_int, c_void_p),
    "gpumem_pin": (c_int, c_char_p),
    "gpumem_unpin": (c_int, c_char_p),
    "gpumem_prefetch": (c_int, c_char_p),
    "gpumem_evict": (c_int, c_char_p),
    "gpumem_wait": (c_int, c_char_p, c_uint64, c_int, c_void_p),
    "gpumem_attach": (c_int, c_void_p, c_char_p, c_uint, c_void_p),
    "gpumem_attach_fd": (c_int, c_void_p, c_int, c_uint, c_void_p),
    "gpumem_create": (c_int, c_void_p, c_char_p, c_uint64, c_uint32, c_uint, c_void_p),
    "gpumem_alloc": (c_int, c_void_p, c_uint, c_uint64, c_uint32, c_void_p),
    "gpumem_alloc_wait": (c_int, c_void_p, c_uint, c_uint64, c_uint32, c_int, c_void_p),
    "gpumem_replace": (c_int, c_char_p, c_char_p, c_uint),
    "gpumem_buffer_pointer": (c_uint64, c_void_p),
    "gpumem_buffer_size": (c_uint64, c_void_p),
    "gpumem_buffer_handle": (c_uint64, c_void_p),
    "gpumem_buffer_generation": (c_uint64, c_void_p),
    "gpumem_buffer_device": (c_uint, c_void_p),
    "gpumem_buffer_ordinal": (c_int, c_void_p),
    "gpumem_buffer_flags": (c_uint, c_void_p),
    "gpumem_buffer_path": (c_int, c_void_p, c_char_p, c_size_t),
    "gpumem_release": (c_int, c_void_p, c_size_t),
    "gpumem_acquire": (c_int, c_void_p, c_size_t, c_uint, c_int),
    "gpumem_make_swappable": (c_int, c_void_p, c_size_t),
    "gpumem_make_firm": (c_int, c_void_p, c_size_t, c_int),
    "gpumem_rebind": (c_int, c_void_p, c_size_t, c_int),
    "gpumem_read": (c_int, c_void_p, c_uint64, c_void_p, c_size_t),
    "gpumem_write": (c_int, c_void_p, c_uint64, c_void_p, c_size_t),
    "gpumem_copy": (c_int, c_void_p, c_uint64, c_uint64, c_size_t),
    "gpumem_set_pin": (c_int, c_void_p, c_void_p, c_void_p, c_size_t, c_int, c_void_p),
    "gpumem_set_unpin": (None, c_void_p),
    "gpumem_pool_use": (c_int, c_void_p, c_int, c_uint),
    "gm_py_mapping_new": (c_void_p, c_void_p),
    "gm_py_mapping_find": (c_void_p, c_uint64, c_void_p),
    "gm_py_mapping_put": (None, c_void_p),
    "gm_py_use_begin": (c_int, py_object, c_void_p, c_size_t, c_uint, c_int),
}

LIBRARY = os.environ.get("GPUMEM_PYTHON_LIBRARY") or str(Path(__file__).with_name("_libgpumem.so"))


def _load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise ImportError(f"{error}; build gpumem with 'pip install ./python'") from None
    for name, (result, *parameters) in _PROTOTYPES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


lib = _load()

# These keep the GIL.
use_type = ctypes.PYFUNCTYPE(py_object, c_size_t, py_object, py_object)(("gm_py_use_type", lib))
capsule_new = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p)(("gm_py_capsule_new", lib))
capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def encode(path: StrPath) -> bytes:
    """A path for C, which would take a NUL for its end."""
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise ValueError(f"{path!r} has a NUL in it")
    return encoded


def _failure(code: int, path: StrPath | None) -> OSError:
    message = os.fsdecode(lib.gpumem_error())
    name = None if path is None else os.fsdecode(path)
    message = message.removeprefix(f"{name}: ") if name else message
    if not message.isprintable():
        message = repr(message)[1:-1]
    return OSError(code, message) if name is None else OSError(code, message, name)


def call(function: Callable[..., int], *args: object, path: StrPath | None = None) -> int:
    """Call the library, again if a signal's handler lets us go on, and raise its errors."""
    while (result := function(*args)) == -errno.EINTR:
        pass
    if result < 0:
        raise _failure(-result, path)
    return result


def refusal(code: int, fd: int) -> OSError:
    """The error of a write to an open file of a mount, with the daemon's reason for it."""
    path = os.readlink(f"/proc/self/fd/{fd}")
    lib.gpumem_explain(-code, encode(path))
    return _failure(code, path)


def text(function: Callable[..., int], *args: object, path: StrPath | None = None) -> str:
    """Call a function whose last two parameters receive a path."""
    result = ctypes.create_string_buffer(PATH_MAX)
    call(function, *args, result, PATH_MAX, path=path)
    return os.fsdecode(result.value)


class Deadline:
    """A timeout for the library. It counts down, so that a signal does not start it afresh."""

    def __init__(self, seconds: float | None, default: int) -> None:
        if seconds is not None and not seconds >= 0:
            raise ValueError(f"a timeout is None or at least 0 seconds, not {seconds!r}")
        self._end = None if seconds is None else time.monotonic() + seconds
        self._default = default

    @property
    def _as_parameter_(self) -> int:
        if self._end is None:
            return self._default
        left = max(0.0, self._end - time.monotonic()) * 1000
        return FOREVER if left > _INT_MAX else math.ceil(left)


class Owner:
    """Owns one of the library's objects, and frees it when the last reference goes.

    A call that is given an Owner keeps it alive, so no thread can free what another is using.
    """

    def __init__(self, pointer: c_void_p, free: Callable[[c_void_p], None]) -> None:
        self._as_parameter_ = pointer
        self._free = free

    def __del__(self) -> None:
        self._free(self._as_parameter_)

    def __reduce__(self) -> str:
        raise TypeError("an attachment cannot be copied or pickled; pass its path instead")
