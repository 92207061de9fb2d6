# SPDX-License-Identifier: Apache-2.0
"""For `gpumem run` to run: NVIDIA's bindings allocate, in threads, and the files appear."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cuda.bindings import driver as cu

SIZE = 3 << 20


def ok(result):
    assert not result[0], result[0]
    return result[-1]


def allocate(mark):
    ok(cu.cuCtxSetCurrent(context))
    address = ok(cu.cuMemAlloc(SIZE))
    ok(cu.cuMemsetD8(address, mark, SIZE))
    ok(cu.cuStreamSynchronize(0))
    return address


def contents():
    files = Path(os.environ["GPUMEM_ROOT"]).glob(f"dev0/*-{os.getpid()}/*")
    return sorted(file.read_bytes() for file in files)


ok(cu.cuInit(0))
context = ok(cu.cuDevicePrimaryCtxRetain(0))
ok(cu.cuCtxSetCurrent(context))
with ThreadPoolExecutor(4) as pool:
    addresses = list(pool.map(allocate, range(4)))
assert contents() == [bytes([mark]) * SIZE for mark in range(4)]

if not os.fork():
    os.execvp("true", ["true"])
assert os.wait()[1] == 0

assert ok(cu.cuMemGetAddressRange(addresses[0])) == SIZE
assert cu.cuMemAlloc(1 << 40)[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
for address in addresses:
    ok(cu.cuMemFree(address))
assert contents() == []
