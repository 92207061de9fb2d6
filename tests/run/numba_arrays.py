# SPDX-License-Identifier: Apache-2.0
"""For `gpumem run` to run: Numba's arrays are files, and on a GPU its kernels write to them."""

import gc
import os
from pathlib import Path

import numpy
from numba import cuda


def contents():
    files = Path(os.environ["GPUMEM_ROOT"]).glob(f"dev0/*-{os.getpid()}/*")
    return [file.read_bytes() for file in files]


def double(array):
    index = cuda.grid(1)
    if index < array.size:
        array[index] *= 2


host = numpy.arange(1 << 20, dtype="float32")
array = cuda.to_device(host)
cuda.synchronize()
assert contents() == [host.tobytes()]

if os.environ.get("GPUMEM_TEST_DRIVER") == "cuda":
    cuda.jit(double)[host.size // 256, 256](array)
else:  # the emulator runs no kernels
    array.copy_to_device(host * 2)
cuda.synchronize()
assert contents() == [(host * 2).tobytes()]
assert numpy.array_equal(array.copy_to_host(), host * 2)

del array
gc.collect()
cuda.current_context().memory_manager.deallocations.clear()
assert contents() == []
