# SPDX-License-Identifier: Apache-2.0
"""Ordinary CuPy work, or with no GPU the same in NumPy. Nothing here knows of gpumem."""

import hashlib

import tap

cupy = tap.need("cupy" if tap.ON_GPU else "numpy")
SIDE = 1024 if tap.ON_GPU else 32
_kept = []


def multiply():
    matrix = (cupy.arange(SIDE * SIDE) % 7).astype("float32").reshape(SIDE, SIDE)
    return hashlib.sha256((matrix @ matrix.T + 1).tobytes()).hexdigest()


def keep(size, byte):
    """Fill an array that lasts as long as the process."""
    _kept.append(cupy.full(size, byte, "uint8"))
    assert int(_kept[-1][-1]) == byte


def kept_range():
    return [int(_kept[-1].min()), int(_kept[-1].max())]
