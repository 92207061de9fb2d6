# SPDX-License-Identifier: Apache-2.0
"""The job that gpumemfs is for, from copying a model in to seeing its memory come back.

The cases are its stages, and each builds on those before. They watch the whole GPU's free memory,
so nothing else may allocate on it meanwhile.
"""

import ctypes
import os
import random
import shutil
from pathlib import Path

import tap
from shared import COMMAND, MIB, Case, gpumem
from worker import together

from fs import mount

LIMIT = 600 * MIB
FILLERS = 4
FILLER_SIZE = 48 * MIB
COSTS = os.environ.get("GPUMEM_EMU_COSTS")


def filler(number):
    # The period is odd, so that a chunk in the wrong place would show.
    return (random.Random(number).randbytes(MIB + 1) * (FILLER_SIZE // MIB))[:FILLER_SIZE]


class MainJob(Case):
    options = f"size={LIMIT},swap=1G"
    if COSTS and not tap.ON_GPU:
        clock = f" on the emulator, modelled with the costs of {COSTS}"

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.source = Path(os.environ.get("GPUMEM_TEST_MODEL") or cls.mount.scratch / "random")
        cls.logits = cls.mount.scratch / "logits"
        cls.folder = cls.dev / "gpt2"
        cls.weights = cls.folder / "model.safetensors"
        cls.workers = [cls.new_worker(), cls.new_worker()]
        print("#", cls().sys_value("info", "name"))  # with costs, it says how much they are slowed
        cls().command(COMMAND, "compact")
        cls.free_at_first = cls().driver_free()
        together(cls.workers, "model_jobs.start")

    def sys_value(self, file, key):
        lines = (self.mount.root / "sys/dev0" / file).read_text().splitlines()
        return dict(line.split(" ", 1) for line in lines)[key]

    def driver_free(self):
        """The GPU's free bytes by the driver's count, which owes nothing to the daemon's."""
        if not tap.ON_GPU:
            # The emulated GPU belongs to the mount, so the daemon asks its driver for us.
            return int(self.sys_value("memory", "free_bytes"))
        nvml, uuid = ctypes.CDLL("libnvidia-ml.so.1"), self.sys_value("info", "uuid")
        device, memory = ctypes.c_void_p(), (ctypes.c_uint64 * 3)()
        self.assertEqual(0, nvml.nvmlInit_v2())
        self.assertEqual(0, nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(device)))
        self.assertEqual(0, nvml.nvmlDeviceGetMemoryInfo(device, memory))
        _total, free, _used = memory
        return free

    def await_free(self, least):
        self.command(COMMAND, "compact")
        mount.eventually(lambda: self.driver_free() >= least)
        free = self.driver_free()
        self.assertGreaterEqual(free, least, f"{(least - free) // MIB} MiB did not come back")
        return free

    def test_1_load_the_model_as_usual(self):
        if not os.environ.get("GPUMEM_TEST_MODEL"):
            print("# GPUMEM_TEST_MODEL is not set, so the weights are random")
            self.workers[0].call("model_jobs.save_random", self.source, {})
        self.workers[0].call("model_jobs.save_usual_logits", self.source, self.logits)

    def test_2_copy_it_in(self):
        before = self.driver_free()
        self.command(COMMAND, "load", "-q", self.source, self.folder)
        size, taken = self.weights.stat().st_size, before - self.driver_free()
        print(f"# {size // MIB} MiB of weights took {taken // MIB} MiB from the driver")
        self.assertGreater(size, 124_000_000 * 4)
        self.assertGreaterEqual(taken, size)

    def test_3_pin_it(self):
        self.command(COMMAND, "pin", self.weights)
        self.assertTrue(gpumem.stat(self.weights).pin)

    def test_4_overflow_into_swap(self):
        for number in range(FILLERS):
            (self.dev / f"filler{number}").write_bytes(filler(number))
        size = self.weights.stat().st_size
        swapped = self.mount.stat("swapped_bytes")
        print(f"# {swapped // MIB} MiB are in swap")
        self.assertGreaterEqual(swapped, size + FILLERS * FILLER_SIZE - LIMIT)
        self.assertLessEqual(self.mount.stat("used_bytes"), LIMIT)
        self.assertEqual("resident", gpumem.stat(self.weights).state)

    def test_5_compare_the_bytes(self):
        self.command("cmp", self.source / self.weights.name, self.weights)
        for number in range(FILLERS):
            path = self.dev / f"filler{number}"
            self.assertTrue(path.read_bytes() == filler(number), f"{path} differs")
            with gpumem.working_set(path):
                self.assertTrue(path.read_bytes() == filler(number), f"{path} differs after swap")
        self.assertGreater(self.mount.stat("swap_in_bytes"), 0)

    def test_6_attach_it_from_two_processes(self):
        before = self.driver_free()
        together(self.workers, "model_jobs.attach", self.folder)
        taken = before - self.driver_free()
        print(f"# both together took {taken // MIB} MiB from the driver")
        self.assertEqual(2, gpumem.stat(self.weights).attaches)
        self.assertLess(taken, self.weights.stat().st_size // 4)

    def test_7_get_the_same_logits(self):
        together(self.workers, "model_jobs.check_logits", self.logits)

    def test_8_delete_it(self):
        together(self.workers, "model_jobs.detach")
        self.assertEqual(0, gpumem.stat(self.weights).attaches)
        # The fillers keep the daemon's context, so what comes back is the weights' own memory.
        self.command(COMMAND, "compact")
        before, size = self.driver_free(), self.weights.stat().st_size
        self.weights.unlink()
        print(f"# the driver got {(self.await_free(before + size) - before) // MIB} MiB back")

    def test_9_leave_the_gpu_as_it_was(self):
        for worker in self.workers:
            worker.close()
        shutil.rmtree(self.folder)
        for path in self.dev.iterdir():
            path.unlink()
        kept = self.free_at_first - self.await_free(self.free_at_first - 16 * MIB)
        print(f"# the driver has {kept // MIB} MiB less than at first")


if __name__ == "__main__":
    tap.main()
