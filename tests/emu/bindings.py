# SPDX-License-Identifier: Apache-2.0
"""NVIDIA's cuda-bindings drives the strict emulator: a check of its ABI that we did not write."""

from __future__ import annotations

import ctypes
import os
import unittest
from typing import Any

import tap

MIB = 1 << 20
GRANULE = 2 * MIB


def ok(result: tuple[Any, ...]) -> Any:
    """The values of a call that must succeed."""
    error, *values = result
    if error:
        raise AssertionError(error)
    return values[0] if len(values) == 1 else values


class Bindings(unittest.TestCase):
    cu: Any
    context: Any

    @classmethod
    def setUpClass(cls) -> None:
        if tap.SANITIZER:
            raise unittest.SkipTest("Python cannot load a library built with a sanitizer")
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update(
            GPUMEM_EMU_STRICT="1", GPUMEM_EMU_DEVICES="2", GPUMEM_EMU_MEMORY=str(64 * MIB)
        )
        # Once loaded, it answers to its soname, even beside a real driver.
        ctypes.CDLL(str(tap.BUILDDIR / "cuda/emu/.libs/libcuda.so.1"))
        cls.cu = cu = tap.need("cuda.bindings.driver")
        ok(cu.cuInit(0))
        cls.context = ok(cu.cuDevicePrimaryCtxRetain(0))
        cls.addClassCleanup(cu.cuDevicePrimaryCtxRelease, 0)
        ok(cu.cuCtxSetCurrent(cls.context))

    def map(self, handle: Any) -> Any:
        cu = self.cu
        address = ok(cu.cuMemAddressReserve(GRANULE, 0, 0, 0))
        ok(cu.cuMemMap(address, GRANULE, 0, handle, 0))
        self.addCleanup(lambda: ok(cu.cuMemAddressFree(address, GRANULE)))
        self.addCleanup(lambda: ok(cu.cuMemUnmap(address, GRANULE)))
        grant = cu.CUmemAccessDesc()
        grant.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        grant.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        ok(cu.cuMemSetAccess(address, GRANULE, [grant], 1))
        ok(cu.cuMemRelease(handle))
        return address

    def test_devices(self) -> None:
        cu = self.cu
        vmm = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
        self.assertEqual(2, ok(cu.cuDeviceGetCount()))
        self.assertTrue(ok(cu.cuDeviceGetName(64, 0)).startswith(b"Emulated GPU\0"))
        self.assertEqual(b"\xa1gpumem-emulator", ok(cu.cuDeviceGetUuid(1)).bytes)
        self.assertEqual(64 * MIB, ok(cu.cuDeviceTotalMem(1)))
        self.assertEqual(1, ok(cu.cuDeviceGetAttribute(vmm, 0)))
        self.assertEqual(1, ok(cu.cuDeviceCanAccessPeer(0, 1)))
        self.assertEqual(0, int(ok(cu.cuCtxGetDevice())))

    def test_error_names(self) -> None:
        known = {code: self.cu.cuGetErrorName(code) for code in self.cu.CUresult}
        names = {code.name: name.decode() for code, (error, name) in known.items() if not error}
        self.assertIn("CUDA_ERROR_ILLEGAL_ADDRESS", names)
        self.assertEqual(list(names), list(names.values()))

    def test_virtual_memory_is_shared(self) -> None:
        cu = self.cu
        posix = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        prop = cu.CUmemAllocationProp()
        prop.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        prop.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        prop.location.id = 1
        prop.requestedHandleTypes = posix
        prop.allocFlags.gpuDirectRDMACapable = 1
        handle = ok(cu.cuMemCreate(GRANULE, prop, 0))
        fd = ok(cu.cuMemExportToShareableHandle(handle, posix, 0))
        self.addCleanup(os.close, fd)
        first, second = self.map(handle), self.map(ok(cu.cuMemImportFromShareableHandle(fd, posix)))
        seen = bytearray(5)
        ok(cu.cuMemcpyHtoD(first, b"hello", 5))
        ok(cu.cuMemcpyDtoH(seen, second, 5))
        self.assertEqual(b"hello", seen)
        ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        self.assertEqual(1, ok(cu.cuPointerGetAttribute(ordinal, second)))

    def test_streams_and_events(self) -> None:
        cu = self.cu
        address = ok(cu.cuMemAlloc(MIB))
        host = ok(cu.cuMemHostAlloc(MIB, cu.CU_MEMHOSTALLOC_PORTABLE))
        stream = ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        event = ok(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self.assertEqual(int(self.context), int(ok(cu.cuStreamGetCtx(stream))))
        self.assertEqual([63 * MIB, 64 * MIB], ok(cu.cuMemGetInfo()))
        ok(cu.cuMemsetD8Async(address, 7, MIB, stream))
        ok(cu.cuMemcpyDtoHAsync(host, address, MIB, stream))
        ok(cu.cuEventRecord(event, stream))
        self.assertEqual((cu.CUresult.CUDA_ERROR_NOT_READY,), cu.cuEventQuery(event))
        ok(cu.cuEventSynchronize(event))
        self.assertEqual(b"\7" * MIB, ctypes.string_at(host, MIB))
        ok(cu.cuEventDestroy(event))
        ok(cu.cuStreamDestroy(stream))
        ok(cu.cuMemFreeHost(host))
        ok(cu.cuMemFree(address))
        ok(cu.cuCtxSynchronize())


if __name__ == "__main__":
    tap.main()
