# SPDX-License-Identifier: Apache-2.0
"""A framework's own allocations as files, and the way from a tensor back to its file."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ._mount import device_dir, mount_of
from ._native import LIBRARY, PATH_MAX, StrPath, call, lib
from ._sources import address_of

_CUDA_ERROR_MEMORY_ALLOCATION = 2


class Location(NamedTuple):
    path: Path
    offset: int


def locate(tensor: object) -> Location:
    """The file that holds a tensor's first element, or a device address, and where in it.

    It knows attached files, the pools' blocks, and allocations made under ``gpumem run``.
    """
    address = address_of(tensor)
    path, offset = ctypes.create_string_buffer(PATH_MAX), ctypes.c_uint64()
    # "gpumem run" preloads a libgpumem of its own, which knows other buffers than ours.
    for library in (lib, ctypes.CDLL(None)):
        function = getattr(library, "gpumem_locate", None)
        arguments = ctypes.c_uint64(address), path, ctypes.c_size_t(PATH_MAX), ctypes.byref(offset)
        if function and not function(*arguments):
            return Location(Path(os.fsdecode(path.value)), offset.value)
    problem = f"{address:#x} is in no file; attach one, or allocate in a pool or under 'gpumem run'"
    raise FileNotFoundError(errno.ENOENT, problem)


def _use(directory: StrPath | None) -> int:
    """Send its GPU's allocations to a directory's device, and return that GPU's ordinal."""
    directory = device_dir() if directory is None else directory
    mount = mount_of(directory)
    device = mount.device_of(directory)
    call(lib.gpumem_pool_use, mount, device, 0, path=directory)
    return call(lib.gpumem_device_ordinal, mount, device, path=directory)


@functools.cache
def _torch_allocator(torch: Any) -> Any:
    """Made once and kept, since tensors may outlive their pool and are freed through it."""
    hooks = "gpumem_torch_alloc", "gpumem_torch_free"
    return torch.cuda.memory.CUDAPluggableAllocator(LIBRARY, *hooks)


@contextlib.contextmanager
def torch_pool(directory: StrPath | None = None) -> Iterator[Any]:
    """Within the block, this thread's new CUDA tensors lie in files under ``devN/COMM-PID/``.

    ``directory`` is the ``devN``, by default the current GPU's. A file is one of PyTorch's
    segments, and may hold many tensors. The block's value is the ``torch.cuda.MemPool``.
    """
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available() or not hasattr(torch.cuda, "use_mem_pool"):
        problem = "a pool needs a GPU and a CUDA build of PyTorch 2.5 or newer; use gpumem.empty()"
        raise OSError(errno.ENOTSUP, problem)
    ordinal = _use(directory)
    with torch.cuda.device(ordinal):
        pool = torch.cuda.MemPool(_torch_allocator(torch).allocator())
    with torch.cuda.use_mem_pool(pool, ordinal):
        yield pool


def cupy_pool(directory: StrPath | None = None) -> Any:
    """A ``cupy.cuda.MemoryPool`` whose blocks are files under ``devN/COMM-PID/``.

    Use it as ``cupy.cuda.set_allocator(gpumem.cupy_pool("/gpumem/dev0").malloc)``.
    """
    cuda = importlib.import_module("cupy").cuda
    _use(directory)
    hooks = lib.gpumem_cupy_malloc, lib.gpumem_cupy_free
    addresses = (ctypes.cast(hook, ctypes.c_void_p).value for hook in hooks)
    allocator = cuda.CFunctionAllocator(0, *addresses, lib)

    def allocate(size: int) -> Any:
        # CuPy does not look for NULL. On this error its pool frees what it caches, and retries.
        memory = allocator.malloc(size)
        if size and not memory.ptr:
            raise cuda.runtime.CUDARuntimeError(_CUDA_ERROR_MEMORY_ALLOCATION)
        return memory

    return cuda.MemoryPool(allocate)
