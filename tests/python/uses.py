# SPDX-License-Identifier: Apache-2.0
"""Swappable buffers and weights, use(), reload() and follow=True, without PyTorch."""

import errno
import gc
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import tap
from rig import MIB, Case, contents, entry, gpumem, pack

warnings.simplefilter("error")


class UseCase(Case):
    options = "size=16M,swap=256M,turn=0.05"

    def setUp(self):
        super().setUp()
        self.threads = ThreadPoolExecutor(4)
        self.addCleanup(self.threads.shutdown)

    def hog(self, size=16 * MIB):
        """A firm buffer that takes all the room."""
        return gpumem.attach(self.put("hog", bytes(size)))

    def publish(self, name, fill, sizes=(("a", 4096), ("b", 4096)), padding=0, dtype="U8"):
        """Replace a safetensors file. Its tensors are filled with ``fill``, ``fill + 1``, ..."""
        header, data = {"__metadata__": {"fill": str(fill)}}, b""
        for number, (tensor, size) in enumerate(sizes):
            header[tensor] = entry(len(data), len(data) + size, dtype=dtype)
            data += bytes([fill + number]) * size
        padding += -len(pack(header)) % 8
        self.put("new", pack(header, data, padding))
        (self.dev / name).parent.mkdir(exist_ok=True)
        return (self.dev / "new").rename(self.dev / name)

    def load(self, path, **options):
        return gpumem.load_safetensors(path, "dlpack", **{"swappable": True, **options})

    def fills(self, weights):
        with gpumem.use(weights):
            return [byte for name in sorted(weights) for byte in set(contents(weights, name))]


class Using(UseCase):
    def test_attaching_needs_no_room_and_a_use_waits_for_it(self):
        path = self.put("file", b"x" * (10 * MIB))
        hog = self.hog()
        buffer = gpumem.attach(path, swappable=True, timeout=0.01)
        self.assertEqual((True, False), (buffer.swappable, buffer.mapped))
        with self.fails(errno.ENOSPC), gpumem.use(buffer):
            pass

        def read():
            with gpumem.use(buffer, timeout=60):
                return buffer.mapped, buffer.read(2)

        reader = self.threads.submit(read)
        hog.close()
        self.assertEqual((True, b"xx"), reader.result())

    def test_a_firm_attach_waits_for_its_timeout_and_stays_firm(self):
        path = self.publish("w", 1, (("a", 10 * MIB),))
        hog = self.hog()
        for attach in (gpumem.attach, lambda *at, **how: self.load(*at, swappable=False, **how)):
            with self.fails(errno.ENOSPC):
                attach(path, timeout=0.01)
        waiter = self.threads.submit(gpumem.attach, path, timeout=60)
        hog.close()
        self.assertEqual((False, True), (waiter.result().swappable, waiter.result().mapped))
        with self.fails(errno.EBUSY):
            gpumem.evict(path)

    def test_what_can_never_fit_fails_at_once_with_the_sizes(self):
        one, two = (gpumem.attach(self.put(n, bytes(10 * MIB)), swappable=True) for n in "ab")
        with self.fails(errno.ENOSPC, "20", "16"), gpumem.use(one, two):
            pass
        with gpumem.use(one), self.fails(errno.ENOSPC), gpumem.use(two):
            pass
        with gpumem.use([{"two": two.view()}]):
            self.assertEqual((False, True), (one.mapped, two.mapped))

    def test_ctrl_c_ends_a_wait_and_leaves_no_use(self):
        buffer = gpumem.attach(self.put("file", bytes(MIB)), swappable=True)
        with self.hog(), self.assertRaises(KeyboardInterrupt):
            threading.Timer(
                0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)
            ).start()
            with gpumem.use(buffer):
                self.fail("there was no room")
        buffer.release()

    def test_interrupts_at_any_moment_leak_no_use(self):
        buffer, armed, count = gpumem.attach(self.put("file", b"x"), swappable=True), [], 0

        def interrupt(*_):
            if armed:
                raise armed.pop()

        self.addCleanup(signal.signal, signal.SIGPROF, signal.signal(signal.SIGPROF, interrupt))
        self.addCleanup(signal.setitimer, signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
        while count < 50:
            try:
                armed.append(KeyboardInterrupt())
                while True:
                    with gpumem.use(buffer):
                        pass
            except KeyboardInterrupt:
                count += 1
        buffer.release()  # EDEADLK inside a use

    def test_release_waits_for_a_use_and_then_keeps_uses_out(self):
        weights = self.load(self.publish("w", 1))
        with gpumem.use(weights):
            with self.fails(errno.EDEADLK):
                weights.release()
            releasing = self.threads.submit(weights.release)
            time.sleep(0.1)
            self.assertEqual((False, [1, 2]), (releasing.done(), self.fills(weights)))
        releasing.result()
        with self.fails(errno.ENXIO, "acquire"):
            self.fills(weights)
        weights.acquire()
        self.assertEqual(([1, 2], True), (self.fills(weights), weights.buffers[0].swappable))

    def test_an_array_can_be_used_after_its_weights_have_gone(self):
        self.need_host_memory()
        array = gpumem.load_safetensors(self.publish("w", 7), "numpy", swappable=True)["b"][10:]
        gc.collect()
        with gpumem.use(array):
            self.assertEqual(8, array[0])

    def test_a_helper_thread_is_not_held_back_by_a_recall(self):
        one, two = (gpumem.attach(self.put(n, bytes(10 * MIB)), swappable=True) for n in "ab")

        def helper():
            with gpumem.use(one, nested=True):
                return one.mapped

        with gpumem.use(one):
            before = self.mount.stat("recalls")
            rival = self.threads.submit(two.read, 1)
            self.eventually(lambda: self.mount.stat("recalls") > before)
            self.assertTrue(self.threads.submit(helper).result())
            self.assertEqual(b"\0", self.threads.submit(one.read, 1).result())
        self.assertEqual(b"\0", rival.result())

    def test_a_forked_child_gets_an_error_even_inside_a_use(self):
        code = """import errno, os
buffer = gpumem.attach(sys.argv[1], swappable=True)
with gpumem.use(buffer):
    if child := os.fork():
        os.waitpid(child, 0)
    else:
        try:
            gpumem.use(buffer).__enter__()
        except OSError as error:
            print(errno.errorcode[error.errno], flush=True)
print(buffer.read() if child else "left")"""
        self.assertEqual("EBADF\nleft\nb'x'", self.python(code, self.put("file", b"x")))

    def test_bad_arguments(self):
        path, loop = self.publish("w", 1), []
        loop.append(loop)
        self.assertRaisesRegex(TypeError, "not a str", gpumem.use, str(path))
        self.assertRaisesRegex(ValueError, "deep", gpumem.use, loop)
        self.assertRaisesRegex(ValueError, "timeout", gpumem.use, timeout=-1)
        self.assertRaisesRegex(ValueError, "timeout", gpumem.attach, path, timeout=-1)
        self.assertRaisesRegex(ValueError, "swappable", self.load, path, mode="copy")
        copied = self.load(path, mode="copy", swappable=False, timeout=1)
        self.assertEqual([1, 2], self.fills(copied))
        self.assertRaisesRegex(ValueError, "no file", copied.reload)
        with gpumem.use(self.load(path)) as use:
            self.assertRaisesRegex(RuntimeError, "already", use.__enter__)


class Reloading(UseCase):
    def shards(self, folder, fill):
        for number, name in enumerate("ab"):
            self.publish(f"{folder}/{name}.safetensors", fill + number, ((name, 4096),))
        index = b'{"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}'
        return self.put(f"{folder}/model.safetensors.index.json", index).parent

    def test_every_placement_keeps_its_addresses_whatever_the_headers_length(self):
        layouts = {
            "aligned": (("a", 4096), ("b", 4096)),
            "a few bytes off": (("a", 4100), ("b", 8)),
            "an aligned copy": (("a", 8), ("b", MIB)),
        }
        for name, sizes in layouts.items():
            for swappable in (True, False):
                with self.subTest(name, swappable=swappable):
                    weights = self.load(self.publish(name, 1, sizes), swappable=swappable)
                    places = [view.ptr for view in weights.values()]
                    self.assertFalse(weights.reload())
                    for fill, padding in ((3, 8), (5, 3 * MIB + 24), (7, 0)):
                        self.publish(name, fill, sizes, padding)
                        self.assertTrue(weights.reload())
                        self.assertEqual([fill, fill + 1], self.fills(weights))
                        self.assertEqual({"fill": str(fill)}, weights.metadata)
                    self.assertEqual(places, [view.ptr for view in weights.values()])
                    weights.close()

    def test_firm_weights_stay_firm_though_a_waiter_takes_their_room_meanwhile(self):
        rival = gpumem.attach(self.put("rival", bytes(10 * MIB)), swappable=True)
        sizes, waiters = (("a", 10 * MIB),), []
        weights = self.load(self.publish("w", 1, sizes), swappable=False)

        def compete():
            with gpumem.use(rival, timeout=60):
                time.sleep(0.2)

        for fill in 3, 5, 7:
            self.publish("w", fill, sizes)
            waiters.append(self.threads.submit(compete))
            self.eventually(lambda: self.mount.stat("waiters"))
            self.assertTrue(weights.reload())
            (buffer,) = weights.buffers
            self.assertEqual((True, False), (buffer.mapped, buffer.swappable))
            self.assertEqual([fill], self.fills(weights))
        weights.release()
        for waiter in waiters:
            waiter.result()

    def test_firm_weights_are_reloaded_though_a_waiter_came_and_went_meanwhile(self):
        weights = self.load(self.publish("w", 1), swappable=False)
        self.publish("w", 3)
        real, refusals = gpumem._reload.call, [OSError(errno.ENOSPC, "the waiter has the room")]

        def call(function, *arguments):
            if function is gpumem._native.lib.gpumem_rebind and refusals:
                raise refusals.pop()
            return real(function, *arguments)

        with mock.patch.object(gpumem._reload, "call", call):
            self.assertTrue(weights.reload())
        self.assertEqual(([], 3), (refusals, self.fills(weights)[0]))

    def test_workers_that_began_with_other_headers_all_take_each_version(self):
        for swappable in True, False:
            for sizes in (("a", MIB // 2), ("b", MIB // 2 + 4096)), (("a", 4096), ("b", 4096)):
                workers = []
                for fill, padding in (1, 0), (3, 5000), (5, 20000), (7, 0):
                    path = self.publish("w", fill, sizes, padding)
                    workers.insert(0, self.load(path, swappable=swappable))
                    for weights in workers:
                        weights.reload()
                        self.assertEqual([fill, fill + 1], self.fills(weights))
                self.assertEqual(workers[0].buffers[0].handle, workers[3].buffers[0].handle)
                del workers, weights

    def test_private_arrays_change_with_the_file(self):
        self.need_host_memory()
        sizes = ("a", 4100), ("b", 8)
        weights = gpumem.load_safetensors(self.publish("w", 1, sizes), "numpy", swappable=True)
        self.publish("w", 5, sizes)
        weights.reload()
        with gpumem.use(weights):
            self.assertEqual([5, 6], [weights["a"][-1], weights["b"][-1]])

    def test_a_difference_is_named_and_the_old_weights_stay(self):
        weights = self.load(self.publish("w", 1))
        for how, words in (
            ({"sizes": (("a", 4096), ("c", 4096))}, "lacks tensor 'b', and has 'c'"),
            ({"sizes": (("a", 4096), ("b", 4096), ("c", 1))}, "'c' is only in the new"),
            ({"dtype": "I8"}, "'a' has type int8, not uint8"),
            ({"sizes": (("a", 16), ("b", 4096))}, "'a' has shape [16], not [4096]"),
            ({"sizes": (("b", 4096), ("a", 4096))}, "'a' is in another place"),
        ):
            self.publish("w", 9, **how)
            with self.fails(errno.EINVAL, words):
                weights.reload()
            self.assertEqual([1, 2], self.fills(weights))
        self.publish("w", 9)
        with gpumem.use(weights), self.fails(errno.EDEADLK):
            weights.reload()

    def test_following_warns_once_of_a_bad_version_and_takes_the_next(self):
        weights = self.load(self.publish("w", 1), follow=True)
        self.publish("w", 3, dtype="I8")
        with self.warns(RuntimeWarning, "'a' has type int8"):
            self.assertEqual([1, 2], self.fills(weights))
        self.assertEqual([1, 2], self.fills(weights))
        with gpumem.use(weights):
            self.publish("w", 5)
            self.assertEqual([1, 2], self.fills(weights))
        self.assertEqual([5, 6], self.fills(weights))

    def test_following_goes_on_as_soon_as_a_deleted_file_is_back(self):
        weights = self.load(self.publish("w", 1), follow=True)
        (self.dev / "w").unlink()
        with self.warns(RuntimeWarning, "No such file"), self.fails(errno.ESTALE):
            self.fills(weights)
        self.publish("w", 3)
        self.assertEqual([3, 4], self.fills(weights))

    def test_shards_of_different_versions_are_never_mixed(self):
        weights = self.load(self.shards("m", 1), follow=True)
        self.publish("m/a.safetensors", 3, (("a", 4096),))
        self.assertEqual([1, 2], self.fills(weights))
        with self.fails(errno.EBUSY, "1 of its 2 shards"):
            weights.reload()
        self.publish("m/b.safetensors", 4, (("b", 4096),))
        self.publish("m/a.safetensors", 5, (("a", 4096),))  # the next version has begun
        self.assertEqual([1, 2], self.fills(weights))
        self.publish("m/b.safetensors", 6, (("b", 4096),))
        self.assertEqual([5, 6], self.fills(weights))
        self.publish("m/a.safetensors", 7, (("a", 4096),))
        (self.dev / "m/model.safetensors.index.json").touch()
        self.assertEqual([7, 6], self.fills(weights))
        gpumem.load(self.shards("next", 8), self.dev / "m")
        self.assertEqual([8, 9], self.fills(weights))

    def test_waiting_for_a_folder(self):
        waiting = self.threads.submit(gpumem.wait, self.dev / "m")
        self.shards("made", 1).rename(self.dev / "m")
        first = waiting.result()
        self.load(self.dev / "m")
        self.assertRaises(TimeoutError, gpumem.wait, self.dev / "m", first, timeout=0.06)
        waiting = self.threads.submit(gpumem.wait, self.dev / "m", first)
        gpumem.load(self.shards("next", 8), self.dev / "m")
        self.assertNotIn(waiting.result(), (0, first))


class Serving(UseCase):
    options = "size=100M,swap=512M,turn=0.05"

    def test_a_policy_of_over_half_the_device_is_replaced_while_it_is_served(self):
        numpy, path, stop = self.need_host_memory(), self.dev / "policy", threading.Event()

        def publish(version):
            sizes = {"a": 30 * MIB, "b": 30 * MIB + 1, "odd": 3}
            tensors = {name: numpy.full(size, version, "u1") for name, size in sizes.items()}
            gpumem.save_safetensors(tensors, path, {"note": "x" * 300 * version})

        def serve(seen):
            while not stop.is_set():
                with gpumem.use(weights):
                    (version,) = {int(array[at]) for array in weights.values() for at in (0, -1)}
                    time.sleep(0.001)
                seen.append(version)

        publish(1)
        weights = gpumem.load_safetensors(path, "numpy", swappable=True, follow=True)
        logs = [[], []]
        servers = [self.threads.submit(serve, log) for log in logs]
        try:
            for version in (2, 3, 4):
                self.eventually(lambda now=version - 1: all(log[-1:] == [now] for log in logs))
                publish(version)
        finally:
            stop.set()
            for server in servers:
                server.result()
        self.assertEqual(logs, [sorted(log) for log in logs])
        with gpumem.use(weights):
            self.assertEqual(4, weights["a"][0])
        self.assertEqual(path.stat().st_size, weights.buffers[0].size)


if __name__ == "__main__":
    tap.main()
