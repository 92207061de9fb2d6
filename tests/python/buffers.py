# SPDX-License-Identifier: Apache-2.0
"""Buffers, their lifetimes, and the calls on files."""

import copy
import errno
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import unittest.mock
from ctypes import CFUNCTYPE, c_int, c_size_t, c_void_p
from types import SimpleNamespace

import tap
from rig import COMMAND, MIB, Case, gpumem

DATA = bytes(range(256)) * 16


class Buffers(Case):
    def test_attach_shows_the_file(self):
        path = self.put("a", DATA)
        with gpumem.attach(path) as buffer:
            self.assertEqual((len(DATA), DATA), (buffer.size, buffer.read()))
            self.assertEqual(int(os.getxattr(path, "user.gpumem.generation")), buffer.generation)
            self.assertEqual((path, False, 0), (buffer.path, buffer.writable, buffer.ptr % 256))
            with self.fails(errno.EBADF, path):
                buffer.write(b"x")
        self.assertEqual(0, gpumem.stat(path).attaches)
        buffer.close()
        with self.assertRaisesRegex(ValueError, "closed"):
            buffer.view()

    def test_create_is_seen_by_cat_and_by_another_process(self):
        path = self.dev / "new"
        with gpumem.create(path, 3 * MIB) as buffer:
            buffer.write(bytearray(b"hello"), 2 * MIB - 2)
            expected = bytes(2 * MIB - 2) + b"hello" + bytes(MIB - 3)
            self.assertEqual(expected, path.read_bytes())
            code = "print(gpumem.attach(sys.argv[1]).read(5, 2 * 2**20 - 2))"
            self.assertEqual("b'hello'", self.python(code, path))

    def test_errors_name_the_path(self):
        taken, outside = self.put("taken", b"kept"), self.mount.log
        for code, path, action in (
            (errno.EEXIST, taken, lambda path: gpumem.create(path, 1)),
            (errno.EFBIG, self.dev / "big", lambda path: gpumem.create(path, 65 * MIB)),
            (errno.EFBIG, self.dev / "big", lambda path: gpumem.create(path, 2**64 + 1)),
            (errno.ENOENT, self.dev / "absent", gpumem.attach),
            (errno.ENODEV, outside, gpumem.attach),
            (errno.ENODEV, outside, gpumem.stat),
            (errno.ENODEV, outside.parent, gpumem.pin),
        ):
            with self.subTest(path), self.fails(code, path):
                action(path)
        self.assertEqual((["taken"], b"kept"), (os.listdir(self.dev), taken.read_bytes()))
        self.assertRaises(ValueError, gpumem.create, self.dev / "x", -1)
        self.assertRaises(ValueError, gpumem.attach, f"{taken}\0x")

    def test_odd_names_stay_text(self):
        path = os.fsencode(self.dev) + b"/\xff\n\x1b[2J"
        with self.assertRaises(FileNotFoundError) as caught:
            gpumem.attach(path)
        self.assertTrue(str(caught.exception).isprintable())
        self.assertEqual(path, os.fsencode(gpumem.create(path, 1).path))

    def test_a_view_never_leaves_the_file(self):
        buffer = gpumem.attach(self.put("a", DATA[:30]))
        self.assertEqual((7,), buffer.view("F32", 7).shape)
        self.assertEqual((13,), buffer.view("bfloat16", offset=4).shape)
        for view in (
            ("float32", 8),
            ("float32", None),
            ("float32", 1, 2),
            ("uint8", 1, 30),
            ("uint8", 0, 31),
            ("uint8", 1, -1),
            ("uint8", (-1, -1)),
            ("uint8", (2**32, 2**32)),
            ("uint8", (0, 2**63)),
            ("uint8", (1,) * 65),
        ):
            with self.subTest(view), self.assertRaises(ValueError):
                buffer.view(*view)
        self.assertRaises(TypeError, buffer.view, "float31")
        self.assertRaises(ValueError, buffer.read, 31)
        self.assertRaises(ValueError, buffer.read, offset=31)

    def test_cannot_be_duplicated(self):
        buffer = gpumem.attach(self.put("a", DATA))
        for duplicate in (copy.deepcopy, pickle.dumps):
            self.assertRaises((TypeError, ValueError), duplicate, buffer)

    def test_cuda_array_interface_holds_the_mapping(self):
        path = self.put("a", DATA)
        buffer = gpumem.attach(path, writable=True)
        expected = {"version": 3, "shape": (4096,), "typestr": "|u1", "strides": None}
        self.assertEqual({**expected, "data": (buffer.ptr, False)}, buffer.__cuda_array_interface__)
        self.assertEqual("<f2", buffer.view("float16").__cuda_array_interface__["typestr"])
        self.assertFalse(hasattr(buffer.view("bfloat16"), "__cuda_array_interface__"))
        buffer.close()
        self.assertEqual(1, gpumem.stat(path).attaches)
        del buffer
        self.assertEqual(0, gpumem.stat(path).attaches)

    def test_an_unused_capsule_holds_the_mapping_until_it_goes(self):
        path = self.put("a", DATA)
        for version, name in ((None, '"dltensor"'), ((1, 0), '"dltensor_versioned"')):
            with gpumem.attach(path) as buffer:
                capsule = buffer.__dlpack__(max_version=version)
                self.assertRaises(BufferError, buffer.__dlpack__, copy=True)
                self.assertRaises(BufferError, buffer.__dlpack__, dl_device=(2, 99))
            self.assertIn(name, repr(capsule))
            self.assertEqual(1, gpumem.stat(path).attaches)
            del capsule
            self.assertEqual(0, gpumem.stat(path).attaches)

    def test_numpy_takes_a_buffer_as_its_bytes(self):
        numpy = self.need_host_memory()
        with gpumem.attach(self.put("a", DATA)) as buffer:
            shared, copied = numpy.asarray(buffer), numpy.array(buffer)
            self.assertEqual(buffer.ptr, shared.ctypes.data)
            self.assertNotEqual(buffer.ptr, copied.ctypes.data)
        self.assertEqual((DATA, DATA), (shared.tobytes(), copied.tobytes()))

    def test_a_tensor_outlives_close_and_rm(self):
        numpy = self.need_host_memory()
        path = self.put("a", DATA)
        with gpumem.attach(path) as buffer:
            array = numpy.from_dlpack(buffer.view("uint16", (2, 3), 8))
            self.assertEqual(buffer.ptr + 8, array.ctypes.data)
        path.unlink()
        self.assertEqual((DATA[8:20], False), (array.tobytes(), array.flags.writeable))
        self.assertGreater(self.mount.stat("deleted_bytes"), 0)
        del array
        self.eventually(lambda: self.mount.stat("deleted_bytes") == 0)

    def test_tensors_and_working_sets_take_no_descriptor_each(self):
        path = self.put("a", DATA)
        for make in (lambda: gpumem.attach(path).__dlpack__(), lambda: gpumem.working_set(path)):
            kept = [make()]
            before = len(os.listdir("/proc/self/fd"))
            kept += [make() for _ in range(20)]
            self.assertEqual(before, len(os.listdir("/proc/self/fd")))
            del kept

    def test_a_tensor_is_valid_through_interpreter_exit(self):
        self.need_host_memory()
        code = """
import numpy, os
class Late:
    def __del__(self, write=os.write):
        write(1, b"%d" % self.view[255])
with gpumem.attach(sys.argv[1]) as buffer:
    sys.late = Late()
    sys.late.view = memoryview(numpy.from_dlpack(buffer))
"""
        self.assertEqual("255", self.python(code, self.put("a", DATA)))

    def test_the_context_outlives_a_block(self):
        code = """
import ctypes
flags, active = ctypes.c_uint(), ctypes.c_int()
for _ in range(5):
    with gpumem.attach(sys.argv[1]):
        pass
    cuda = ctypes.CDLL("libcuda.so.1")
    assert not cuda.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active))
    print(active.value, end="")
"""
        self.assertEqual("11111", self.python(code, self.put("a", DATA)))

    def test_a_forked_child_leaves_the_parent_attached(self):
        code = """
import os
buffer = gpumem.attach(sys.argv[1])
if not os.fork():
    buffer.close()
    os._exit(0)
print(os.wait()[1], gpumem.stat(sys.argv[1]).attaches, buffer.read(1, 7))
"""
        self.assertEqual(r"0 1 b'\x07'", self.python(code, self.put("a", DATA)))

    def test_release_and_acquire_keep_the_address(self):
        path = self.put("a", DATA)
        buffer = gpumem.attach(path)
        address = buffer.ptr
        buffer.release()
        self.assertRaisesRegex(BufferError, "acquire", buffer.__dlpack__)
        gpumem.evict(path)
        self.assertEqual("swapped", gpumem.stat(path).state)
        buffer.acquire()
        self.assertEqual((address, DATA), (buffer.ptr, buffer.read()))

        buffer.release()
        with path.open("r+b") as file:
            file.write(b"new")
        with self.fails(errno.ESTALE, path):
            buffer.acquire()
        buffer.acquire(accept_writes=True)
        self.assertEqual(b"new", buffer.read(3))

    def test_waiting_for_room_lets_other_threads_run(self):
        sleeper = gpumem.create(self.dev / "a", 40 * MIB)
        sleeper.release()
        other = gpumem.create(self.dev / "b", 40 * MIB)
        with self.fails(errno.ENOSPC):
            sleeper.acquire(0)
        timer = threading.Timer(0.05, other.close)
        timer.start()
        sleeper.acquire(timeout=30)
        timer.join()
        self.assertFalse(sleeper.released)

    def test_threads_share_a_mount_and_leak_nothing(self):
        path = self.put("a", DATA)
        gpumem.attach(path).close()
        before, seen = len(os.listdir("/proc/self/fd")), []

        def work():
            seen.extend(gpumem.attach(path).read() for _ in range(20))

        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        self.assertEqual([DATA] * 80, seen)
        self.assertEqual(before, len(os.listdir("/proc/self/fd")))

    def test_empty_is_a_file(self):
        numpy = self.need_host_memory()
        array = gpumem.empty(self.dev / "t", (2, 3), numpy.int16)
        array[1, 2] = 0x4142
        self.assertEqual(bytes(10) + b"BA", (self.dev / "t").read_bytes())
        self.assertEqual((0, 4), gpumem.empty(self.dev / "none", (0, 4), numpy.dtype("f4")).shape)
        self.assertEqual((), gpumem.empty(self.dev / "one", (), "float64", "dlpack").shape)
        self.assertRaises(TypeError, gpumem.empty, self.dev / "bad", 4, "F6_E2M3", "numpy")
        self.assertFalse((self.dev / "bad").exists())


class Files(Case):
    def test_pin_and_evict_take_folders(self):
        paths = [self.put("model/a", DATA), self.put("model/b", DATA)]
        for action, expected in (
            (gpumem.evict, ("swapped", False)),
            (gpumem.pin, ("resident", True)),
            (gpumem.unpin, ("resident", False)),
            (gpumem.evict, ("swapped", False)),
            (gpumem.prefetch, ("resident", False)),
        ):
            action(self.dev / "model")
            self.assertEqual([expected] * 2, [(s.state, s.pin) for s in map(gpumem.stat, paths)])

    def test_no_room_names_what_is_in_the_way(self):
        wanted = self.put("wanted", bytes(34 * MIB))
        cause = rf"dev0/held \(40 MiB, attached by process {os.getpid()}\)"
        with gpumem.create(self.dev / "held", 40 * MIB), self.assertRaisesRegex(OSError, cause):
            gpumem.attach(wanted)

    def test_pinning_a_folder_is_all_or_none(self):
        paths = [self.put(f"model/{name}", bytes(34 * MIB)) for name in "ab"]
        with self.fails(errno.ENOSPC):
            gpumem.pin(self.dev / "model")
        self.assertEqual([0, 0], [gpumem.stat(path).pins for path in paths])

    def test_whoever_may_write_can_pin_all_or_none(self):
        if os.geteuid():
            self.skipTest("needs root")
        self.mount.scratch.chmod(0o755)
        paths = [self.put(f"model/{name}", DATA) for name in "abc"]
        for path, mode in zip(paths, (0o666, 0o666, 0o644)):
            path.chmod(mode)
        os.seteuid(4242)
        try:
            gpumem.pin(paths[0])
            with self.fails(errno.EACCES, paths[2]):
                gpumem.pin(self.dev / "model")
        finally:
            os.seteuid(0)
        self.assertEqual([1, 0, 0], [gpumem.stat(path).pins for path in paths])

    def test_a_folder_too_large_for_a_working_set_can_be_pinned(self):
        last = [self.put(f"many/{number}", b"") for number in range(16385)][-1]
        gpumem.pin(self.dev / "many")
        self.assertTrue(gpumem.stat(last).pin)

    def test_a_working_set_holds_until_it_is_closed(self):
        path = self.put("a", DATA)
        generation = gpumem.stat(path).generation
        with gpumem.working_set({path: generation}), self.fails(errno.EBUSY, path):
            gpumem.evict(path)
        gpumem.evict(path)
        with self.fails(errno.ESTALE):
            gpumem.working_set({path: generation + 1})

    def test_wait_sees_the_next_generation(self):
        path = self.put("a", DATA)
        first = gpumem.wait(path)
        self.assertRaises(TimeoutError, gpumem.wait, path, first, 0.01)
        self.assertRaises(ValueError, gpumem.wait, path, first, -1)
        timer = threading.Timer(0.05, os.rename, (self.put("b", b"new"), path))
        timer.start()
        self.assertEqual(gpumem.wait(path, first, 30), gpumem.stat(path).generation)
        timer.join()
        self.assertEqual(b"new", path.read_bytes())

    def test_a_signal_ends_a_wait_only_if_its_handler_raises(self):
        def wait(handler, timeout):
            self.addCleanup(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, handler))
            arguments = threading.get_ident(), signal.SIGUSR1
            timer = threading.Timer(0.05, signal.pthread_kill, arguments)
            timer.start()
            try:
                gpumem.wait(self.dev / "never", timeout=timeout)
            finally:
                timer.join()

        began = time.monotonic()
        self.assertRaises(TimeoutError, wait, lambda *_: None, 0.2)
        self.assertGreater(time.monotonic() - began, 0.19)
        self.assertRaises(KeyboardInterrupt, wait, signal.default_int_handler, 20)


class Pools(Case):
    """The frameworks' pools need a GPU, so here stand-ins call the hooks as they would."""

    def test_locate_finds_attached_memory(self):
        path = self.put("a", DATA)
        buffer = gpumem.attach(path)
        self.assertEqual((path, 0), gpumem.locate(buffer))
        self.assertEqual((path, 12), gpumem.locate(buffer.view("int32", 1, 12)))
        with self.fails(errno.ENOENT, "in no file"):
            gpumem.locate(buffer.ptr + buffer.size + 4 * MIB)
        if not tap.ON_GPU:
            array = tap.need("numpy").from_dlpack(buffer)
            self.assertEqual((path, 100), gpumem.locate(array[100::2]))

    def check_block(self, address, free):
        path, offset = gpumem.locate(address + 5)
        self.assertEqual((self.dev, 5, 3 * MIB), (path.parents[1], offset, path.stat().st_size))
        free()
        self.eventually(lambda: not path.exists())

    def test_cupy_pool_hands_over_working_hooks(self):
        cupy = unittest.mock.MagicMock()
        cupy.cuda.runtime.CUDARuntimeError = MemoryError
        with unittest.mock.patch.dict(sys.modules, cupy=cupy):
            gpumem.cupy_pool(self.dev)
        data, malloc, free, _ = cupy.cuda.CFunctionAllocator.call_args.args
        malloc = CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_int)(malloc)
        free = CFUNCTYPE(None, c_void_p, c_void_p, c_int)(free)
        cupy.cuda.CFunctionAllocator().malloc = lambda n: SimpleNamespace(ptr=malloc(data, n, 0))
        (allocate,) = cupy.cuda.MemoryPool.call_args.args
        address = allocate(3 * MIB).ptr
        self.check_block(address, lambda: free(data, address, 0))
        with self.assertLogs("gpumem") as logs:
            for _ in range(2):
                self.assertRaises(MemoryError, allocate, 65 * MIB)
        (line,) = logs.output
        self.assertIn("raise size=", line)

    def test_locate_finds_what_gpumem_run_allocated(self):
        code = """
import ctypes, gpumem
cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
assert not cuda.cuCtxSetCurrent(context)
assert not cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(3 << 20))
path, offset = gpumem.locate(address.value + 5)
print(path.stat().st_size, offset)
"""
        command = [COMMAND, "run", "--", sys.executable, "-c", code]
        seen = subprocess.check_output(command, env={**os.environ, "GPUMEM_ROOT": self.mount.root})
        self.assertEqual(b"%d 5\n" % (3 * MIB), seen)


class Devices(Case):
    options = "size=16M,emu_devices=2,devices=1:0"

    def test_device_dir_goes_by_uuid(self):
        code = """
import os
os.environ["GPUMEM_ROOT"] = sys.argv[1]
print(*(gpumem.device_dir(device).name for device in (0, "cuda:1", None, sys.argv[2])))
for wrong in (2, "mps"):
    try:
        gpumem.device_dir(wrong)
    except (OSError, ValueError) as error:
        print(type(error).__name__)
"""
        info = (self.mount.root / "sys/dev0/info").read_text().splitlines()
        uuid = dict(line.partition(" ")[::2] for line in info)["uuid"]
        seen = self.python(code, self.mount.root, uuid).split()
        self.assertEqual(["dev1", "dev0", "dev1", "dev0", "OSError", "ValueError"], seen)


if __name__ == "__main__":
    tap.main()
