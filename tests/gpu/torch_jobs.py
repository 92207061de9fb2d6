# SPDX-License-Identifier: Apache-2.0
"""Ordinary PyTorch work, on CUDA or else on the CPU. Nothing here knows of gpumem."""

import gc
import hashlib
import os
import unittest

import tap

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # makes cuBLAS repeat its results exactly
torch = tap.need("torch")
if tap.ON_GPU and not torch.cuda.is_available():
    raise unittest.SkipTest("this PyTorch cannot use CUDA")

DEVICE = "cuda" if tap.ON_GPU else "cpu"
# At this width cuBLAS picks kernels that read through the tensor memory accelerator (TMA).
WIDTH = 2048 if tap.ON_GPU else 64


def noise(seed, dtype, *shape):
    generator = torch.Generator(DEVICE).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=DEVICE).to(getattr(torch, dtype))


def batch(seed, dtype):
    return noise(seed, dtype, WIDTH, WIDTH)


def new_weights(dtype):
    scale = WIDTH**-0.5
    return {
        "up": batch(100, dtype) * scale,
        "down": batch(101, dtype) * scale,
        "bias": noise(102, dtype, WIDTH),
    }


def forward(weights, x):
    """Weights go to cuBLASLt, to cuBLAS on both sides, and to an elementwise kernel."""
    hidden = torch.nn.functional.linear(x, weights["up"], weights["bias"]).relu()
    return weights["down"] @ (hidden @ weights["down"]) + weights["bias"]


def digest(tensor):
    """Equal only for equal bytes. The sum shows how far apart two results are."""
    host = tensor.detach().cpu().contiguous()
    assert host.isfinite().all() and host.any(), host
    raw = host.view(torch.uint8).numpy()
    return f"{hashlib.sha256(raw).hexdigest()[:16]} sum {host.double().sum().item()}"


def infer(weights, dtype):
    results = []
    for precision in ("high", "highest"):  # float32 reaches the tensor cores only with the first
        torch.set_float32_matmul_precision(precision)
        results.append(digest(forward(weights, batch(0, dtype))))
    return results


def train(weights, dtype, frozen=False):
    """Train the weights in place, or if they are frozen only a layer in front of them."""
    adapter = torch.eye(WIDTH, device=DEVICE, dtype=getattr(torch, dtype))
    trained = [t.requires_grad_() for t in ([adapter] if frozen else weights.values())]
    before = [digest(tensor) for tensor in trained]
    optimizer = torch.optim.Adam(trained, lr=1e-3)
    x, losses = batch(0, dtype), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = forward(weights, x @ adapter).float().square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    after = [digest(tensor) for tensor in trained]
    assert before != after, "training changed nothing"
    return [losses, after]


class Graph:
    """The forward pass as a CUDA graph. The CPU has no graphs, so there it is run again."""

    def __init__(self, weights, dtype):
        self.weights, self.dtype, self.x = weights, dtype, batch(0, dtype)
        self.step()  # cuBLAS cannot start up inside a capture
        self.run = self.step
        if tap.ON_GPU:
            gc.collect()  # freeing an earlier graph or mapping would spoil the capture
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.step()
            self.run = graph.replay

    def step(self):
        self.y = forward(self.weights, self.x)

    def replay(self, seed):
        self.x.copy_(batch(seed, self.dtype))
        self.run()
        return digest(self.y)


def replay(weights, dtype):
    graph = Graph(weights, dtype)
    results = [graph.replay(seed) for seed in (1, 2)]
    assert results[0] != results[1], "the graph ignored its input"
    return results


def compiled(weights, dtype):
    backend = "inductor" if tap.ON_GPU else "aot_eager"
    function = torch.compile(forward, fullgraph=True, backend=backend)
    return digest(function(dict(weights), batch(0, dtype)))


def convolve():
    """Forward and backward through cuDNN."""
    side = WIDTH // 32
    image = noise(1, "float32", 8, 32, side, side).requires_grad_()
    kernel = noise(2, "float32", 32, 32, 3, 3).requires_grad_()
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True):
        assert not tap.ON_GPU or torch.backends.cudnn.is_acceptable(image)
        result = torch.nn.functional.conv2d(image, kernel, padding=1)
        result.square().mean().backward()
    return [digest(tensor) for tensor in (result, image.grad, kernel.grad)]


def with_triton():
    x = batch(0, "float32")
    wanted = x * 2
    doubled = tap.need("triton_kernel").double(x) if tap.ON_GPU else x + x
    assert doubled.equal(wanted)
    return digest(doubled)


def on_new_weights(work, *dtypes):
    return [globals()[work](new_weights(dtype), dtype) for dtype in dtypes]


_kept = []


def keep(size, byte):
    """Fill a tensor that lasts as long as the process."""
    _kept.append(torch.full((size,), byte, dtype=torch.uint8, device=DEVICE))
    assert _kept[-1][-1].item() == byte


def kept_range():
    return [_kept[-1].min().item(), _kept[-1].max().item()]
