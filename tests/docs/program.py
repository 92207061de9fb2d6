# SPDX-License-Identifier: Apache-2.0
"""The reader's own CUDA program. Named train.py it runs on, and named solver it crashes."""

import ctypes
import os
import signal
import sys
from pathlib import Path

name = os.path.basename(sys.argv[0])
if name == "train.py" and "LD_PRELOAD" not in os.environ:
    sys.exit()  # only "gpumem run" gives it a driver
if name == "train.py":
    Path("/proc/self/comm").write_text("python")  # whatever the interpreter's file is called

cuda = ctypes.CDLL("libcuda.so.1")
context, address = ctypes.c_void_p(), ctypes.c_uint64()
assert not cuda.cuInit(0)
assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
assert not cuda.cuCtxSetCurrent(context)
assert not cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(64 << 20))
Path(f"/tmp/started.{os.getpid()}").touch()

if name == "train.py":
    signal.pause()
if name == "solver":
    os.kill(os.getpid(), signal.SIGKILL)
