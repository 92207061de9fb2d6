# SPDX-License-Identifier: Apache-2.0
"""The reader's own CUDA program. Named train.py it runs on, and named solver it crashes."""

import ctypes
import os
import signal
import sys

name = os.path.basename(sys.argv[0])
if name == "train.py" and "LD_PRELOAD" not in os.environ:
    sys.exit()  # only "gpumem run" gives it a driver

cuda = ctypes.CDLL("libcuda.so.1")
context, address = ctypes.c_void_p(), ctypes.c_uint64()
assert not cuda.cuInit(0)
assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
assert not cuda.cuCtxSetCurrent(context)
assert not cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(64 << 20))
open(f"/tmp/started.{os.getpid()}", "w").close()

if name == "train.py":
    signal.pause()
if name == "solver":
    os.kill(os.getpid(), signal.SIGKILL)
