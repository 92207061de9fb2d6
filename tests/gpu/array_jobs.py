# SPDX-License-Identifier: Apache-2.0
"""JAX and CuPy on attached files. With no GPU, JAX uses the CPU and NumPy stands in for CuPy."""

import gc
import unittest
from pathlib import Path

import gpumem
import tap

numpy = tap.need("numpy")
assert_equal = numpy.testing.assert_array_equal
SIDE = 512 if tap.ON_GPU else 32


def _matrix(dtype="float32"):
    """Small whole numbers, whose products are exact in any order and precision."""
    return numpy.random.default_rng(0).integers(0, 4, (SIDE, SIDE)).astype(dtype)


def _jax():
    jax = tap.need("jax")
    if tap.ON_GPU and jax.default_backend() == "cpu":
        raise unittest.SkipTest("this JAX cannot use CUDA")
    return jax


def jax_in_place(path, dtype, writable):
    jax = _jax()
    host = _matrix(jax.numpy.dtype(dtype))
    Path(path).write_bytes(host.tobytes())
    with gpumem.attach(path, writable) as buffer:
        array = jax.dlpack.from_dlpack(buffer.view(dtype, host.shape))
        assert_equal(array.unsafe_buffer_pointer(), buffer.ptr, "it was copied")
    del buffer
    gc.collect()
    assert_equal(gpumem.stat(path).attaches, 1, "the array must keep its file attached")
    assert array.dtype == host.dtype, array.dtype
    square = jax.jit(lambda a: jax.numpy.matmul(a, a, preferred_element_type="float32"))
    assert_equal(square(array), _matrix() @ _matrix())


def jax_checkpoint(path):
    jax = _jax()
    host = {"odd": numpy.arange(4, dtype="int32"), "even": numpy.arange(64, dtype="int32")}
    gpumem.save_safetensors({name: jax.numpy.asarray(a) for name, a in host.items()}, path)
    for name, view in gpumem.load_safetensors(path, "dlpack").items():
        assert_equal(jax.dlpack.from_dlpack(view) + 1, host.pop(name) + 1)
    assert not host, host


def _cupy():
    return tap.need("cupy") if tap.ON_GPU else numpy


def _address(array):
    return array.data.ptr if tap.ON_GPU else array.ctypes.data


def cupy_in_place(path, importer):
    """``importer`` is from_dlpack, or asarray for the array interface."""
    cupy, host, offset = _cupy(), _matrix(), 4096
    Path(path).write_bytes(bytes(offset) + host.tobytes())
    with gpumem.attach(path) as buffer:
        array = getattr(cupy, importer)(buffer.view("float32", host.shape, offset))
        assert_equal(_address(array), buffer.ptr + offset, "it was copied")
    del buffer
    gc.collect()
    assert_equal(gpumem.stat(path).attaches, 1, "the array must keep its file attached")
    assert_equal((array @ array).tolist(), host @ host)
    del array
    gc.collect()
    assert_equal(gpumem.stat(path).attaches, 0, "the file must be detached with its last array")


def cupy_pool(dev):
    """How many files a pool has after each turn of a loop, and the last one, now freed."""
    cupy, pool, counts = _cupy(), gpumem.cupy_pool(dev), []
    for byte in range(1, 5):
        with cupy.cuda.using_allocator(pool.malloc):
            array = cupy.full(4 << 20, byte, "uint8")
        cupy.cuda.Device().synchronize()
        path, offset = gpumem.locate(array)
        assert path.read_bytes()[offset : offset + array.size] == bytes([byte]) * array.size
        counts.append(len(list(path.parent.glob("*"))))
        del array
    pool.free_all_blocks()
    return counts, str(path)
