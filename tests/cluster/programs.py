# SPDX-License-Identifier: Apache-2.0
"""What the containers run, as arguments for ``python3 -c``. Any error ends one."""

# Computes on the model that it is given, uses its own folder, and prints each result.
SERVER = """
import gpumem, itertools, os, pathlib, sys, time
root = pathlib.Path(os.environ["GPUMEM_ROOT"])
weights = gpumem.load_safetensors(root / sys.argv[1], "numpy")
scratch = root / sys.argv[2] / os.uname().nodename
for step in itertools.count():
    scratch.write_text(str(step))
    with gpumem.attach(scratch) as buffer:
        assert int(buffer.read()) == step
    scratch.unlink()
    print(int(weights["w"].sum()), flush=True)
    time.sleep(0.05)
"""

# Knows only CUDA. It rewrites and checks its memory until the file that it is given exists.
WORKER = """
import ctypes, itertools, os, sys, time
cuda, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t(int(sys.argv[1]) << 20)
context, memory = ctypes.c_void_p(), ctypes.c_uint64()
host = ctypes.create_string_buffer(size.value)
assert not cuda.cuInit(0)
assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
assert not cuda.cuCtxSetCurrent(context)
assert not cuda.cuMemAlloc_v2(ctypes.byref(memory), size)
for step in itertools.count():
    assert not cuda.cuMemsetD8_v2(memory, step % 256, size)
    time.sleep(0.4)
    assert not cuda.cuMemcpyDtoH_v2(host, memory, size)
    assert host.raw == bytes([step % 256]) * size.value
    print("right", flush=True)
    if os.path.exists(sys.argv[2]):
        break
"""

MODEL_BYTES = 8 << 20


def write_model(folder):
    """One tensor of ones, so that its sum is MODEL_BYTES."""
    size = MODEL_BYTES
    header = f'{{"w":{{"dtype":"U8","shape":[{size}],"data_offsets":[0,{size}]}}}}'.ljust(248)
    folder.mkdir(parents=True)
    data = len(header).to_bytes(8, "little") + header.encode() + b"\1" * size
    (folder / "model.safetensors").write_bytes(data)
