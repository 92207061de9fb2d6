# SPDX-License-Identifier: Apache-2.0
"""One mount for all the cases of a class, since a GPU's context is slow to make."""

import os
import subprocess
import time
import unittest

import tap
from python.rig import COMMAND, MIB, gpumem
from worker import Worker

from fs import mount

__all__ = ["COMMAND", "MIB", "Case", "gpumem"]

os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    OMP_NUM_THREADS="1",
    TORCHINDUCTOR_COMPILE_THREADS="1",
    XLA_PYTHON_CLIENT_PREALLOCATE="false",
)


class Case(unittest.TestCase):
    """Has a mount, whose first device is ``dev``, and prints how long each case took."""

    options = "size=1G"
    clock = "" if tap.ON_GPU else " on the emulator"

    @classmethod
    def setUpClass(cls):
        owner = cls()
        owner.addCleanup = cls.addClassCleanup
        cls.mount = mount.start(owner, cls.options, strict=False)
        cls.dev = cls.mount.root / "dev0"

    @classmethod
    def new_worker(cls, *wrapper):
        worker = Worker(*wrapper)
        cls.addClassCleanup(worker.close)
        return worker

    def setUp(self):
        self.began = time.monotonic()

    def tearDown(self):
        name = self.id().rpartition(".test_")[2].replace("_", " ")
        print(f"# {name}: {time.monotonic() - self.began:.2f} s{self.clock}", flush=True)

    def need_gpu(self, what):
        if not tap.ON_GPU:
            self.skipTest(f"no GPU, and {what} does not run on the emulator")

    def command(self, *words):
        """What a command prints. It must succeed."""
        environment = {**os.environ, "GPUMEM_ROOT": str(self.mount.root)}
        done = subprocess.run(words, capture_output=True, text=True, check=False, env=environment)
        self.assertEqual(0, done.returncode, f"{words}:\n{done.stdout}{done.stderr}")
        return done.stdout
