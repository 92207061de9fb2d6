# SPDX-License-Identifier: Apache-2.0
"""Ordinary JAX work, on CUDA or else on the CPU. Nothing here knows of gpumem."""

import hashlib
import unittest

import tap

jax, numpy = tap.need("jax"), tap.need("numpy")
if tap.ON_GPU and jax.default_backend() == "cpu":
    raise unittest.SkipTest("this JAX cannot use CUDA")

SIDE = 1024 if tap.ON_GPU else 32
_kept = []


def multiply():
    """Of small whole numbers, which are exact whichever kernel XLA's tuning picks."""
    matrix = numpy.random.default_rng(0).integers(0, 4, (SIDE, SIDE)).astype("float32")
    step = jax.jit(lambda x: (x @ x.T + 1) % 5)
    for _ in range(3):
        matrix = step(matrix)
    return hashlib.sha256(numpy.asarray(matrix).tobytes()).hexdigest()


def keep(size, byte):
    """Fill an array that lasts as long as the process."""
    _kept.append(jax.numpy.full(size, byte, "uint8").block_until_ready())


def kept_range():
    return [int(_kept[-1].min()), int(_kept[-1].max())]
