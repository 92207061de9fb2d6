# SPDX-License-Identifier: Apache-2.0
"""As workload.c, in NVIDIA's bindings: data goes round three allocators' blocks, by a graph."""

import select
import sys

from cuda.bindings import driver as cu

THIRD, MARK = (int(sys.argv[1]) // 6 * 2) << 20, int(sys.argv[2])


def ok(result):
    assert not result[0], result[0]
    return result[-1]


def mapped(size):
    prop, access = cu.CUmemAllocationProp(), cu.CUmemAccessDesc()
    prop.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    prop.location.type = access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    address = ok(cu.cuMemAddressReserve(size, 0, 0, 0))
    handle = ok(cu.cuMemCreate(size, prop, 0))
    ok(cu.cuMemMap(address, size, 0, handle, 0))
    ok(cu.cuMemRelease(handle))
    ok(cu.cuMemSetAccess(address, size, [access], 1))
    return address


ok(cu.cuInit(0))
ok(cu.cuCtxSetCurrent(ok(cu.cuDevicePrimaryCtxRetain(0))))
stream = ok(cu.cuStreamCreate(1))
blocks = [ok(cu.cuMemAlloc(THIRD)), ok(cu.cuMemAllocAsync(THIRD, stream)), mapped(THIRD)]
model = [MARK, MARK + 10, MARK + 20]
for block, value in zip(blocks, model, strict=True):
    ok(cu.cuMemsetD8Async(block, value, THIRD, stream))
ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
for to, source in [(0, 1), (1, 2), (2, 0)]:
    ok(cu.cuMemcpyDtoDAsync(blocks[to], blocks[source], THIRD, stream))
graph = ok(cu.cuGraphInstantiate(ok(cu.cuStreamEndCapture(stream)), 0))
print("ready", flush=True)

host = bytearray(THIRD)
while not select.select([sys.stdin], [], [], 0.01)[0]:
    ok(cu.cuGraphLaunch(graph, stream))
    model = [model[1], model[2], model[1]]
    for block, value in zip(blocks, model, strict=True):
        ok(cu.cuMemcpyDtoHAsync(host, block, THIRD, stream))
        ok(cu.cuStreamSynchronize(stream))
        assert host == bytes([value]) * THIRD
print("right")
