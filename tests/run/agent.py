# SPDX-License-Identifier: Apache-2.0
"""A CUDA program that runs each line of its input as Python, and prints the result."""

import ctypes as c
import io
import os
import select
import socket
import sys
import threading

MIB = 1 << 20
U64 = c.c_uint64
driver = c.CDLL("libcuda.so.1")


class Prop(c.Structure):
    _fields_ = [(name, c.c_int) for name in ("type", "handles", "location", "gpu")]
    _fields_ += [("rest", c.c_char * 72)]


class IpcHandle(c.Structure):
    _fields_ = [("bytes", c.c_ubyte * 64)]


def call(function, *arguments):
    function = driver[function] if isinstance(function, str) else function
    return function(*(U64(each) if isinstance(each, int) else each for each in arguments))


def ok(function, *arguments):
    code = call(function, *arguments)
    assert code == 0, f"{function} gave {code}"


def get(function, *arguments):
    """The result of a function whose first argument is where to put it."""
    result = U64()
    ok(function, c.byref(result), *arguments)
    return result.value


def fails(function, *arguments):
    return call(function, c.byref(U64()), *arguments)


def unhooked(library, name):
    """The function that libc's own dlsym() finds."""
    find = c.CDLL("libc.so.6").dlsym
    find.restype = c.c_void_p
    return c.CFUNCTYPE(c.c_int)(find(U64(library._handle), name.encode()))


def linked(name):
    """What the dynamic linker would bind a program to."""
    return unhooked(c.CDLL(None), name)


def by_version(name, version, flags=0):
    function = c.c_void_p()
    ok("cuGetProcAddress_v2", name.encode(), c.byref(function), version, flags, 0)
    return c.CFUNCTYPE(c.c_int)(function.value) if function.value else None


def address_of(function):
    return c.cast(function, c.c_void_p).value


def use(gpu):
    context = get("cuDevicePrimaryCtxRetain", gpu)
    ok("cuCtxSetCurrent", context)
    return context


def fill(address, size, value):
    ok("cuMemsetD8Async", address, value, size, 0)
    return address


def alloc(size, value=0):
    return fill(get("cuMemAlloc_v2", size), size, value)


def values(address, size):
    """The different bytes there."""
    data = c.create_string_buffer(size)
    ok("cuMemcpyDtoH_v2", data, address, size)
    raw = data.raw
    return [raw[0]] if raw == raw[:1] * size else sorted(set(raw))


def touch(function, address, value):
    """Have the emulator write a byte as the work of a call."""
    call("gpumem_emu_touch", address, value)
    ok(function, *[0] * 16)


def create(size, handles=0, gpu=0):
    return get("cuMemCreate", size, c.byref(Prop(1, handles, 1, gpu)), 0)


def grant(address, size, flags=3, gpu=0):
    ok("cuMemSetAccess", address, size, (c.c_int * 3)(1, gpu, flags), 1)


def access(address, gpu=0):
    return get("cuMemGetAccess", (c.c_int * 2)(1, gpu), address)


def mapped(handle, size):
    address = get("cuMemAddressReserve", size, 0, 0, 0)
    ok("cuMemMap", address, size, 0, handle, 0)
    grant(address, size)
    return address


def extent(address):
    base, size = U64(), U64()
    ok("cuMemGetAddressRange_v2", c.byref(base), c.byref(size), address)
    return base.value, size.value


def info():
    free, total = U64(), U64()
    ok("cuMemGetInfo_v2", c.byref(free), c.byref(total))
    return free.value, total.value


def nvml_info():
    device, first, second = U64(), (U64 * 3)(), (U64 * 5)(2 << 24 | 40)
    ok("nvmlInit_v2")
    ok("nvmlDeviceGetHandleByIndex_v2", 0, c.byref(device))
    ok("nvmlDeviceGetMemoryInfo", device, first)
    ok("nvmlDeviceGetMemoryInfo_v2", device, second)
    assert (first[0], first[1]) == (second[1], second[3]) and first[0] == first[1] + first[2]
    return first[1], first[0]


def pool_figure(pool, attribute):
    value = U64()
    ok("cuMemPoolGetAttribute", pool, attribute, c.byref(value))
    return value.value


def ipc_get(address):
    handle = IpcHandle()
    ok("cuIpcGetMemHandle", c.byref(handle), address)
    return bytes(handle)


def ipc_open(handle):
    return get("cuIpcOpenMemHandle_v2", IpcHandle.from_buffer_copy(handle), 1)


def send(handle, channel):
    fd = get("cuMemExportToShareableHandle", handle, 1, 0)
    socket.send_fds(socket.socket(fileno=channel), [b"x"], [fd])
    os.close(fd)


def receive(channel):
    (fd,) = socket.recv_fds(socket.socket(fileno=channel), 1, 1)[1]
    handle = get("cuMemImportFromShareableHandle", fd, 1)
    os.close(fd)
    return handle


def stall(stream=0):
    """Hold a stream up until the function that this returns is called."""
    libc, semaphore = c.CDLL(None), c.create_string_buffer(64)
    libc.sem_init(semaphore, 0, 0)
    ok("cuLaunchHostFunc", stream, libc.sem_wait, semaphore)
    return lambda: libc.sem_post(semaphore)


def beside(work):
    """Start work in another thread, and give it time to finish or block."""
    thread = threading.Thread(target=lambda: use(0) and work())
    thread.start()
    thread.join(0.2)
    return thread


def is_told():
    """Whether the next line has come."""
    return bool(select.select([sys.stdin], [], [], 0)[0])


def main():
    if sys.argv[1:] != ["bare"]:
        ok("cuInit", 0)
        use(0)
    # A buffer would hide the next line from is_told().
    for line in io.FileIO(0):
        try:
            code = compile(line, "line", "eval")
        except SyntaxError:
            code = compile(line, "line", "exec")
        print(repr(eval(code, globals())), flush=True)


if __name__ == "__main__":
    main()
