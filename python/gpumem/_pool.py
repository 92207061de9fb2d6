# SPDX-License-Identifier: Apache-2.0
"""A framework's own allocations as files, and the way from a tensor back to its file."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import importlib
import logging
import os
import threading
from collections import defaultdict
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


class _Place(NamedTuple):
    """A device of a mount, and the ordinal of its GPU in this process."""

    root: Path
    device: int
    ordinal: int


def _use(directory: StrPath | None) -> _Place:
    """Send its GPU's allocations to a directory's device."""
    directory = device_dir() if directory is None else directory
    mount = mount_of(directory)
    device = mount.device_of(directory)
    call(lib.gpumem_pool_use, mount, device, 0, path=directory)
    ordinal = call(lib.gpumem_device_ordinal, mount, device, path=directory)
    return _Place(mount.root, device, ordinal)


@functools.cache
def _report_refusal(reason: bytes) -> None:
    """Say why, once, since a framework would blame a GPU that may be nearly empty."""
    logging.getLogger("gpumem").warning("gpumem: the pool got no memory: %r", os.fsdecode(reason))


def _immortal(value: Any) -> Any:
    """Keep an object even through the interpreter's exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@functools.cache
def _torch_allocator(torch: Any) -> Any:
    hooks = "gpumem_torch_alloc", "gpumem_torch_free"
    return _immortal(torch.cuda.memory.CUDAPluggableAllocator(LIBRARY, *hooks))


# PyTorch has two rules for a MemPool. It cannot be entered again before it is left, by any thread.
# And destroying one aborts the process while any other is entered, or a graph is being captured.
# So none is ever destroyed: a thread borrows one for its outermost block, and then puts it here.
_idle_pools: defaultdict[_Place, list[Any]] = defaultdict(list)


def _borrow_pool(torch: Any, place: _Place) -> Any:
    with contextlib.suppress(IndexError):
        return _idle_pools[place].pop()
    with torch.cuda.device(place.ordinal):
        return _immortal(torch.cuda.MemPool(_torch_allocator(torch).allocator()))


class _Blocks:
    """One thread's open blocks. Generators and coroutines may close them in any order."""

    def __init__(self) -> None:
        self._places: list[_Place] = []  # the latest is last
        self._pools: dict[_Place, Any] = {}
        self._entered: dict[_Place, contextlib.ExitStack] = {}

    def _enter_latest(self, torch: Any) -> None:
        """Be in one pool for each GPU: PyTorch's versions differ on which of two would win."""
        latest = {place.ordinal: place for place in self._places}.values()
        for place in self._entered.keys() - latest:
            self._entered.pop(place).close()
        for place in latest - self._entered.keys():
            stack = contextlib.ExitStack()
            stack.enter_context(torch.cuda.use_mem_pool(self._pools[place], place.ordinal))
            self._entered[place] = stack

    @contextlib.contextmanager
    def open(self, torch: Any, place: _Place) -> Iterator[Any]:
        if place not in self._pools:
            self._pools[place] = _borrow_pool(torch, place)
        own = _Place(*place)  # equal to other blocks' places, but not identical
        self._places.append(own)
        try:
            self._enter_latest(torch)
            yield self._pools[place]
        finally:
            self._places = [other for other in self._places if other is not own]
            self._enter_latest(torch)
            if place not in self._places:
                _idle_pools[place].append(self._pools.pop(place))
            if self._places and (outer := self._places[-1]) != place:
                _use(outer.root / f"dev{outer.device}")


_thread = threading.local()


@contextlib.contextmanager
def torch_pool(directory: StrPath | None = None) -> Iterator[Any]:
    """Within the block, this thread's new CUDA tensors lie in files under ``devN/COMM-PID/``.

    ``directory`` is the ``devN``, by default the current GPU's. A file is one of PyTorch's
    segments, and may hold many tensors. The block's value is the ``torch.cuda.MemPool``, which
    later and nested blocks use again. Its files stay until the process ends.
    """
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available() or not hasattr(torch.cuda, "use_mem_pool"):
        problem = "a pool needs a GPU and a CUDA build of PyTorch 2.5 or newer; use gpumem.empty()"
        raise OSError(errno.ENOTSUP, problem)
    blocks = vars(_thread).setdefault("blocks", _Blocks())
    with blocks.open(torch, _use(directory)) as pool:
        earlier = lib.gpumem_error()
        try:
            yield pool
        except torch.cuda.OutOfMemoryError:
            if (reason := lib.gpumem_error()) != earlier:
                _report_refusal(reason)
            raise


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
            _report_refusal(lib.gpumem_error())
            raise cuda.runtime.CUDARuntimeError(_CUDA_ERROR_MEMORY_ALLOCATION)
        return memory

    return cuda.MemoryPool(allocate)
