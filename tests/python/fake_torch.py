# SPDX-License-Identifier: Apache-2.0
"""A stand-in for torch.cuda's memory pools, which need a GPU. It has their rules:

- A pool belongs to the device that was current when it was made.
- A pool that is entered cannot be entered again, by any thread.
- Destroying a pool while any is entered aborts the process.
- A pool keeps freed segments for its later allocations.

Versions differ on which of a thread's two pools on one device gets an allocation, so that fails.
"""

import contextlib
import os
import threading
from ctypes import CDLL, CFUNCTYPE, c_int, c_size_t, c_void_p
from types import SimpleNamespace

entered = {}  # a pool's id, to the pool's state and the thread
current = threading.local()


class OutOfMemoryError(RuntimeError):
    pass


class CUDAPluggableAllocator:
    def __init__(self, library, allocate, free):
        self.allocate = CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)((allocate, CDLL(library)))
        self.free = CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)((free, CDLL(library)))

    def allocator(self):
        return self


class MemPool:
    def __init__(self, allocator):
        self.state = SimpleNamespace(hooks=allocator, device=getattr(current, "device", 0), free=[])

    def __del__(self, entered=entered, abort=os.abort):
        if entered:
            abort()


@contextlib.contextmanager
def device(ordinal):
    before, current.device = getattr(current, "device", 0), ordinal
    try:
        yield
    finally:
        current.device = before


@contextlib.contextmanager
def use_mem_pool(pool, ordinal):
    assert pool.state.device == ordinal
    if id(pool) in entered:
        raise RuntimeError("already recording to mempool_id")
    entered[id(pool)] = pool.state, threading.get_ident()
    try:
        yield
    finally:
        del entered[id(pool)]


@contextlib.contextmanager
def segment(size, ordinal=0):
    """The address of a tensor that fills a segment, or None if it came from no pool."""
    mine = [state for state, thread in list(entered.values()) if thread == threading.get_ident()]
    mine = [state for state in mine if state.device == ordinal]
    if not mine:
        yield None
        return
    (pool,) = mine
    if cached := [block for block in pool.free if block[1] == size]:
        block = cached[0]
        pool.free.remove(block)
    else:
        block = pool.hooks.allocate(size, ordinal, None), size
    if not block[0]:
        raise OutOfMemoryError
    yield block[0]
    pool.free.append(block)


cuda = SimpleNamespace(
    is_available=lambda: True,
    memory=SimpleNamespace(CUDAPluggableAllocator=CUDAPluggableAllocator),
    OutOfMemoryError=OutOfMemoryError,
    MemPool=MemPool,
    device=device,
    use_mem_pool=use_mem_pool,
)
