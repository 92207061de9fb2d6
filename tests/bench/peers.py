# SPDX-License-Identifier: Apache-2.0
"""Moving one model's weights to and from the GPU: with gpumemfs, and as a user would otherwise.

Usage: peers.py [MIB]. With no GPU the same code runs on CPU tensors, which only checks it.
"""

import ctypes
import statistics
import subprocess
import sys
import time
import unittest

import tap
from python.rig import COMMAND, MIB, Case, gpumem

SIZE = int(sys.argv[1] if sys.argv[1:] else 2048 if tap.ON_GPU else 256) * MIB
DEVICE = "cuda" if tap.ON_GPU else "cpu"
TENSORS = 128
ROUNDS = 3

HOLDER = f"""
import ctypes, sys
cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
assert not cuda.cuCtxSetCurrent(context)
assert not cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t({SIZE}))
print(flush=True)
sys.stdin.read()
"""


class Race:
    def __init__(self, case):
        self.torch, self.stock = tap.need("torch"), tap.need("safetensors.torch")
        self.source, self.path = case.mount.scratch / "w.safetensors", case.dev / "w.safetensors"
        tensors = {f"t{i}": self.torch.rand(SIZE // TENSORS // 4) for i in range(TENSORS)}
        self.stock.save_file(tensors, self.source)
        self.model = self.torch.nn.ParameterDict(tensors).requires_grad_(False).to(DEVICE)
        self.pinned = {}

    def seconds(self, action):
        began = time.perf_counter()
        result = action()
        self.torch.get_device_module(DEVICE).synchronize()
        return time.perf_counter() - began, result

    def cycle(self, *rows, rounds=ROUNDS):
        """Run the rows' actions in turn, and print each one's median beside a pinned copy's."""
        times = [[self.seconds(action)[0] for _, _, action in rows] for _ in range(rounds)]
        for (way, what, _), samples in zip(rows, zip(*times)):
            if what:
                median = statistics.median(samples)
                ratio = median / self.pinned.setdefault(way, median)
                print(f"{way:4} {what:58} {median * 1e3:9.1f} ms {ratio:7.2f} x", flush=True)

    def pinned_copy(self):
        host = self.torch.ones(SIZE, dtype=self.torch.uint8, pin_memory=tap.ON_GPU)
        device = host.to(DEVICE, copy=True)
        self.cycle(
            ("out", "a copy to pinned memory", lambda: host.copy_(device)),
            ("in", "a copy from pinned memory", lambda: device.copy_(host)),
        )

    def pytorch(self):
        self.cycle(
            ("out", "PyTorch's model.cpu()", self.model.cpu),
            ("in", "PyTorch's model.cuda()", lambda: self.model.to(DEVICE)),
        )

    def loading(self):
        def stock():
            return self.stock.load_file(self.source, device=DEVICE)

        def load():
            subprocess.run([COMMAND, "load", "-q", self.source, self.path], check=True)

        self.cycle(
            ("in", "stock safetensors, from the page cache", stock),
            ("", "", lambda: self.path.unlink(missing_ok=True)),
            ("in", "gpumem load, from the page cache (once for everybody)", load),
            ("in", "gpumem.load_safetensors, first after that load", self.attach),
        )
        self.cycle(("in", "gpumem.load_safetensors, resident", self.attach))

    def attach(self):
        return gpumem.load_safetensors(self.path)

    def swapping(self):
        weights = self.attach()

        def put_away():
            weights.release()
            gpumem.evict(self.path)

        def change():
            with gpumem.attach(self.path, writable=True) as buffer:
                buffer.write(buffer.read(1))

        def acquire():
            weights.acquire(accept_writes=True)

        first = "gpumem release and evict, the first time"
        self.cycle(("out", first, put_away), ("", "", acquire), rounds=1)
        self.cycle(
            ("out", "gpumem release and evict, unchanged weights", put_away),
            ("in", "gpumem acquire, from swap", acquire),
        )
        self.cycle(
            ("", "", change),
            ("out", "gpumem release and evict, changed weights", put_away),
            ("", "", acquire),
        )
        for name, tensor in self.model.items():
            assert self.torch.equal(tensor, weights[name]), f"{name} came back changed"

    def checkpoint(self):
        cuda = ctypes.CDLL("libcuda.so.1") if tap.ON_GPU else None
        if not hasattr(cuda, "cuCheckpointProcessLock"):
            print("This driver has no checkpoint calls.")
            return
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as holder:

            def call(*names):
                for name in names:
                    function = getattr(cuda, f"cuCheckpointProcess{name}")
                    if code := function(holder.pid, ctypes.create_string_buffer(64)):
                        raise OSError(f"cuCheckpointProcess{name} gave {code}")

            assert holder.stdout.readline(), "the process to checkpoint did not start"
            try:
                self.cycle(
                    ("out", "the driver's checkpoint", lambda: call("Lock", "Checkpoint")),
                    ("in", "the driver's restore", lambda: call("Restore", "Unlock")),
                    rounds=1,
                )
            except OSError as refusal:
                print(f"The driver does not checkpoint here: {refusal}")
            finally:
                holder.kill()


def main():
    case = Case()
    case.options = f"size={2 * SIZE},swap={4 * SIZE}"
    try:
        case.setUp()
        race = Race(case)
        where = "a GPU" if tap.ON_GPU else "the emulator and the CPU, which says nothing of a GPU"
        print(f"{SIZE // MIB} MiB in {TENSORS} tensors, on {where}; x is times a pinned copy")
        for part in race.pinned_copy, race.pytorch, race.loading, race.swapping, race.checkpoint:
            part()
    except unittest.SkipTest as reason:
        tap.skip_all(str(reason))
    finally:
        case.doCleanups()


if __name__ == "__main__":
    main()
