# SPDX-License-Identifier: Apache-2.0
"""The work of torch_jobs.py on attached weights, and PyTorch's allocations in a pool."""

import gc
from pathlib import Path

import gpumem
import tap
import torch_jobs
from torch_jobs import digest, new_weights, torch

SEGMENT = 32 << 20  # a tensor this large gets a segment of its own


def _expect(expected, seen):
    assert expected == seen, f"expected {expected}, got {seen}"


def _attach(path, dtype, mode="read"):
    """A new file of weights, in place."""
    gpumem.save_safetensors(new_weights(dtype), path)
    weights = gpumem.load_safetensors(path, mode=mode)
    _expect([mode == "write"], [buffer.writable for buffer in weights.buffers])
    _expect({Path(path)}, {gpumem.locate(tensor).path for tensor in weights.values()})
    return weights


def compare(path, dtype, work, *args):
    work = getattr(torch_jobs, work)
    _expect(work(new_weights(dtype), dtype, *args), work(_attach(path, dtype), dtype, *args))


def compare_compiled(dev, dtypes):
    for dtype in dtypes:
        compare(f"{dev}/compiled.{dtype}", dtype, "compiled")


def train_in_place(path, dtype):
    usual, weights = new_weights(dtype), _attach(path, dtype, "write")
    in_order = {name: weights[name] for name in usual}
    _expect(torch_jobs.train(usual, dtype), torch_jobs.train(in_order, dtype))
    stored = tap.need("safetensors.torch").load(Path(path).read_bytes())
    for name, tensor in usual.items():
        _expect(digest(tensor), digest(stored[name]))


def replay_after_swapping(path, dtype):
    expected = torch_jobs.replay(new_weights(dtype), dtype)
    weights = _attach(path, dtype)
    graph = torch_jobs.Graph(weights, dtype)
    seen = [graph.replay(1)]
    weights.release()
    gpumem.evict(path)
    _expect(0, gpumem.stat(path).resident_bytes)
    # Another file takes the memory that they had, so a stale mapping would read its bytes.
    Path(f"{path}.other").write_bytes(b"\1" * gpumem.stat(path).size)
    weights.acquire()
    _expect(expected, [*seen, graph.replay(2)])


def _fill(byte):
    return torch.full((SEGMENT,), byte, dtype=torch.uint8, device="cuda")


def _check_file(tensor, byte):
    _expect(byte, tensor[-1].item())
    path, offset = gpumem.locate(tensor)
    assert path.read_bytes()[offset : offset + SEGMENT] == bytes([byte]) * SEGMENT, path
    return path


def nested_pools(dev):
    with gpumem.torch_pool(dev):
        tensors = [_fill(1)]
        with gpumem.torch_pool(dev):
            tensors.append(_fill(2))
        gc.collect()
        tensors.append(_fill(3))
    for byte, tensor in enumerate(tensors, 1):
        _check_file(tensor, byte)
    outside = _fill(4)
    try:
        location = gpumem.locate(outside)
    except FileNotFoundError:
        return
    raise AssertionError(f"a tensor made after the block is in {location}")


def pool_in_a_loop(dev):
    """How many files there are after each turn."""
    counts = []
    for byte in range(1, 9):
        with gpumem.torch_pool(dev):
            tensor = _fill(byte)
        counts.append(len(list(_check_file(tensor, byte).parent.iterdir())))
        del tensor
    return counts
