# SPDX-License-Identifier: Apache-2.0
"""The probe's last question: does a library reach the GPU around the driver's public entry points?

Each workload's kernels, copies and fills are counted twice: by the profiler, which sees all that
the GPU ran, and by a preloaded library, which sees only public calls. With no GPU the workloads
run on the CPU, and both counts are zero.
"""

import ctypes
import os
import sys
import unittest

import tap

COUNTER = str(tap.BUILDDIR / "tests/cuda/.libs/libprobe-counter.so")


def workloads(torch, device):
    functional = torch.nn.functional
    side = 1024 if tap.ON_GPU else 32
    matrix = torch.randn(side, side, device=device)
    half = matrix.bfloat16()
    sparse = matrix.relu().to_sparse_csr()
    image = torch.randn(8, 16, 32, 32, device=device, requires_grad=True)
    kernel = torch.randn(16, 16, 3, 3, device=device, requires_grad=True)
    heads = torch.randn(2, 4, 128, 64, device=device, dtype=torch.bfloat16)
    lstm = torch.nn.LSTM(side, 64, device=device)
    return {
        "PyTorch's own kernels": lambda: matrix.sin().sum(),
        "cuBLAS, float32": lambda: matrix @ matrix,
        "cuBLAS, bfloat16": lambda: half @ half,
        "cuBLASLt": lambda: functional.linear(half, half, half[0]),
        "cuDNN, convolution": lambda: functional.conv2d(image, kernel).sum().backward(),
        "cuDNN, LSTM": lambda: lstm(matrix[:16]),
        "attention": lambda: functional.scaled_dot_product_attention(heads, heads, heads),
        "cuFFT": lambda: torch.fft.fft2(matrix),
        "cuSOLVER": lambda: torch.linalg.inv(matrix),
        "cuSPARSE": lambda: sparse @ matrix,
    }


def main():
    if os.environ.get("LD_PRELOAD") != COUNTER:
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | {"LD_PRELOAD": COUNTER})
    try:
        torch = tap.need("torch")
    except unittest.SkipTest as reason:
        tap.skip_all(str(reason))
    device = "cuda" if tap.ON_GPU else "cpu"
    calls = ctypes.c_long.in_dll(ctypes.CDLL(COUNTER), "probe_calls")
    hidden = []
    for name, work in workloads(torch, device).items():
        work()
        torch.get_device_module(device).synchronize()
        with torch.profiler.profile() as profile:
            before = calls.value
            work()
            torch.get_device_module(device).synchronize()
            public = calls.value - before
        ran = sum(event.device_type == torch.profiler.DeviceType.CUDA for event in profile.events())
        print(f"# {name}: the GPU ran {ran} operations, from {public} public calls", flush=True)
        if tap.ON_GPU and not ran:
            sys.exit("the profiler saw nothing, so the question has no answer")
        if ran > public:
            hidden.append(name)
    verdict = "; ".join(hidden) or "none" if tap.ON_GPU else "not tried, since there is no GPU"
    print(f"# libraries that go around the public entry points: {verdict}")


if __name__ == "__main__":
    main()
