# SPDX-License-Identifier: Apache-2.0
"""Benchmarks of load_safetensors, from_pretrained and gpumem load."""

import functools
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "python"))

import tap
from hub import Hub
from rig import COMMAND, MIB, Case, entry, gpumem, pack

LINK = 512 * MIB  # bytes a second
missed = False

# In a build tree the command is libtool's shell script, which takes 10 ms to start the program.
PROGRAM, LIBRARIES = COMMAND, {}
if (tap.BUILDDIR / "tools/.libs/gpumem").exists():
    PROGRAM = tap.BUILDDIR / "tools/.libs/gpumem"
    LIBRARIES = {"LD_LIBRARY_PATH": str(tap.BUILDDIR / "lib/.libs")}


def verdict(what, figure, bound, target):
    global missed
    met = figure >= target if bound == ">=" else figure <= target
    missed |= not met
    print(f"{what:52} {figure:10.3f}  target {bound} {target:<6g} {'met' if met else 'MISSED'}")


def medians(*actions, runs=5, before=gc.collect):
    """Each action's median time. They take turns, and freeing their results is not timed."""
    times = [[] for _ in actions]
    for _ in range(runs):
        for action, samples in zip(actions, times):
            before()
            began = time.perf_counter()
            result = action()
            samples.append(time.perf_counter() - began)
            del result
    return [statistics.median(samples) for samples in times]


def run(*command, **variables):
    subprocess.run(command, check=True, env={**os.environ, **variables})


def make(path, count, size):
    """A resident file of ``count`` tensors of ``size`` bytes."""
    spans = {f"t{i}": entry(i * size, (i + 1) * size, [size // 4], "F32") for i in range(count)}
    header = pack(spans)
    path.write_bytes(header)
    os.truncate(path, len(header) + count * size)
    return lambda: gpumem.load_safetensors(path)


def bench_tensors(case):
    torch, stock = tap.need("torch"), tap.need("safetensors.torch")
    small, large = medians(make(case.dev / "s", 256, 2**14), make(case.dev / "l", 256, 2**22))
    print(f"256 tensors: {small * 1e3:.1f} ms for 4 MiB, {large * 1e3:.1f} ms for 1 GiB")
    verdict("time for 256 times the bytes, as a ratio", large / small, "<=", 2)
    (case.dev / "l").unlink()
    verdict("seconds for 20,000 tensors", *medians(make(case.dev / "m", 20_000, 1024)), "<=", 0.5)

    if not os.environ.get("GPUMEM_TEST_MODEL"):
        print("GPT-2: skipped, since GPUMEM_TEST_MODEL is not set")
        return
    source = Path(os.environ["GPUMEM_TEST_MODEL"], "model.safetensors")
    run("cp", source, case.dev / "gpt2")

    def usual():
        if not tap.ON_GPU:  # where load_file alone would only map the file
            return {name: tensor.clone() for name, tensor in stock.load_file(source).items()}
        return stock.load_file(source, device="cuda"), torch.cuda.synchronize()

    theirs, ours = medians(usual, lambda: gpumem.load_safetensors(case.dev / "gpt2"))
    print(f"GPT-2: {ours * 1e3:.1f} ms, against {theirs * 1e3:.0f} ms for stock safetensors")
    verdict("load_safetensors of GPT-2, times as fast as stock", theirs / ours, ">=", 30)


def bench_copies(case):
    """Nothing is attached between runs, so each does what a second process would."""
    size = 2**21
    spans = {f"t{i}": entry(8 + i * size, 8 + (i + 1) * size) for i in range(255)}
    header = pack({"first": entry(0, 8), **spans})
    (case.dev / "shifted").write_bytes(header)
    os.truncate(case.dev / "shifted", len(header) + 8 + 255 * size)
    make(case.dev / "plain", 256, size)
    actions = [
        functools.partial(gpumem.load_safetensors, case.dev / name) for name in ("plain", "shifted")
    ]
    tap.need("torch")
    medians(*actions, runs=1)
    plain, aligned = medians(*actions, runs=25)
    print(f"256 tensors: {plain * 1e3:.1f} ms as stored, {aligned * 1e3:.1f} ms aligned")
    verdict("attaching an aligned copy, times an original", aligned / plain, "<=", 1.25)


def bench_models(case):
    home = tempfile.TemporaryDirectory(prefix="gpumem-hub.")
    case.addCleanup(home.cleanup)
    hub = Hub(home.name)
    os.environ.update(GPUMEM_ROOT=str(case.mount.root), TRANSFORMERS_VERBOSITY="error")
    transformers = tap.need("transformers")
    auto, source = transformers.AutoModelForCausalLM, case.mount.scratch / "llama"
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 8000}
    config = transformers.LlamaConfig(num_hidden_layers=12, num_attention_heads=4, **sizes)
    auto.from_config(config).save_pretrained(source)
    hub.publish("owner/llama", source)
    path, other = gpumem.load("owner/llama"), gpumem.load(source)
    actions = (
        lambda: gpumem.from_pretrained(auto, path),
        lambda: gpumem.from_pretrained(auto, "owner/llama"),
        lambda: gpumem.from_pretrained(auto, other, dtype="bfloat16"),
    )
    medians(*actions, runs=1)
    plain, named, converted = (1e3 * seconds for seconds in medians(*actions, runs=15))
    print(f"from_pretrained: {plain:.1f} ms, {named:.1f} by name, {converted:.1f} converted")
    verdict("attaching a converted copy, times an original", converted / plain, "<=", 1.25)
    verdict("milliseconds more for a cached name than its path", named - plain, "<=", 10)


def bench_load(case):
    target = case.dev / "model"

    def remove():
        run("rm", "-rf", target)

    def load(source, **variables):
        run(PROGRAM, "load", "-q", source, target, **LIBRARIES, **variables)

    def race(what, source, runs=9):
        actions = lambda: load(source), lambda: run("cp", "-rL", source, target)
        ours, theirs = medians(*actions, runs=runs, before=remove)
        print(f"{what}: load {ours * 1e3:.0f} ms, cp {theirs * 1e3:.0f} ms")
        verdict("gpumem load, times as fast as cp", theirs / ours, ">=", 1)

    def folder(count, data):
        source = case.mount.scratch / f"{count}"
        source.mkdir()
        for shard in range(count):
            (source / f"{shard}").write_bytes(data)
        return source

    shards = folder(4, os.urandom(MIB) * 256)
    race("4 files of 256 MiB", shards)
    race("200 files of 100 KiB", folder(200, os.urandom(100 * 1024)), runs=25)
    if os.environ.get("GPUMEM_TEST_MODEL"):
        race("GPT-2's folder", os.environ["GPUMEM_TEST_MODEL"])
    # This slows only a load that attaches its files, which with a GPU's costs this one would not.
    if not tap.ON_GPU and not os.environ.get("GPUMEM_EMU_COSTS"):
        slowed = {"GPUMEM_EMU_BANDWIDTH": str(LINK)}
        (slow,) = medians(lambda: load(shards, **slowed), runs=3, before=remove)
        verdict("gpumem load, % of a link of 512 MiB/s", 100 * 1024 * MIB / slow / LINK, ">=", 90)


def main(*benches):
    costs = os.environ.get("GPUMEM_EMU_COSTS")
    emulator = f"the emulator; every figure is modelled ({costs})" if costs else "the emulator"
    print(f"Driver: {'CUDA' if tap.ON_GPU else emulator}")
    ran = False
    for bench in benches:
        case = Case()
        case.options = "size=2G"
        try:
            case.setUp()
            bench(case)
            ran = True
        except unittest.SkipTest as reason:
            print(f"{bench.__name__}: skipped: {reason}")
        finally:
            case.doCleanups()
    sys.exit(1 if missed else 0 if ran else tap.EXIT_SKIP)


if __name__ == "__main__":
    main(bench_load, bench_tensors, bench_copies, bench_models)
