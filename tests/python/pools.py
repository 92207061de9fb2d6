# SPDX-License-Identifier: Apache-2.0
"""torch_pool's blocks, on a stand-in for PyTorch. frameworks.py has the real one, on a GPU."""

import contextlib
import os
import sys
import threading
import unittest.mock
from concurrent.futures import ThreadPoolExecutor

import fake_torch
import tap
from fake_torch import segment
from rig import MIB, Case, gpumem


class Blocks(Case):
    options = "split=16M:16M"

    def setUp(self):
        super().setUp()
        self.other = self.mount.root / "dev1"
        patch = unittest.mock.patch.dict(sys.modules, torch=fake_torch)
        patch.start()
        self.addCleanup(patch.stop)

    def where(self, size=2 * MIB):
        """The devN in which a new tensor lies."""
        with segment(size) as address:
            return address and gpumem.locate(address).path.parents[1]

    def files(self):
        return len(list(self.mount.root.glob("dev*/*/*")))

    def test_the_hooks_make_and_remove_files(self):
        with gpumem.torch_pool(self.dev) as pool, segment(3 * MIB) as address:
            path, offset = gpumem.locate(address + 5)
        self.assertEqual((self.dev, 5, 3 * MIB), (path.parents[1], offset, path.stat().st_size))
        pool.state.hooks.free(address, 3 * MIB, 0, None)
        self.eventually(lambda: not path.exists())

    def test_a_loop_uses_its_files_again(self):
        for directory in (self.dev, self.other, f"{self.dev}/.") * 3:
            with gpumem.torch_pool(directory):
                self.assertEqual(os.path.normpath(directory), str(self.where()))
        self.assertEqual((2, None), (self.files(), self.where()))

    def test_blocks_nest(self):
        with gpumem.torch_pool(self.dev) as outer:
            with gpumem.torch_pool(self.dev) as inner:
                self.assertIs(outer, inner)
            with self.assertRaises(KeyError), gpumem.torch_pool(self.other):
                with gpumem.torch_pool(self.dev):
                    self.assertEqual(self.dev, self.where())
                self.assertEqual(self.other, self.where())
                raise KeyError
            self.assertEqual(self.dev, self.where(4 * MIB))
        self.assertIsNone(self.where())

    def test_blocks_may_end_out_of_order(self):
        first, second, third = stacks = [contextlib.ExitStack() for _ in range(3)]
        for stack, directory in zip(stacks, (self.dev, self.other, self.dev)):
            stack.enter_context(gpumem.torch_pool(directory))
        first.close()
        self.assertEqual(self.dev, self.where())
        third.close()
        self.assertEqual(self.other, self.where())
        second.close()
        self.assertIsNone(self.where())

    def test_threads_borrow_a_pool_each(self):
        together = threading.Barrier(3, timeout=60)

        def work(_):
            with gpumem.torch_pool(self.dev):
                together.wait()
                return self.where()

        for _ in range(3):
            with ThreadPoolExecutor(3) as threads:
                self.assertEqual([self.dev] * 3, list(threads.map(work, range(3))))
        self.assertEqual(3, self.files())

    def test_a_refusal_says_why_once(self):
        with self.assertLogs("gpumem") as logs:
            for _ in range(2):
                with self.assertRaises(fake_torch.OutOfMemoryError), gpumem.torch_pool(self.dev):
                    self.where(18 * MIB)
        (line,) = logs.output
        self.assertIn("raise size=", line)
        self.assertIsNone(self.where())

    def test_no_pool_is_destroyed_at_exit(self):
        code = """
sys.path.insert(0, sys.argv[2])
import fake_torch
sys.modules["torch"] = fake_torch
with gpumem.torch_pool(sys.argv[1]):
    pass
fake_torch.entered["a thread that is still in a block"] = None
gpumem._pool._idle_pools.clear()  # as the interpreter's exit may
print("done")
"""
        self.assertEqual("done", self.python(code, self.dev, os.path.dirname(fake_torch.__file__)))


if __name__ == "__main__":
    tap.main()
