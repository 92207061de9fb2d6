# SPDX-License-Identifier: Apache-2.0
"""As workload.c, in Numba: a large array and a small one, which are changed through the host."""

import select
import sys

import numpy
from numba import cuda

SIZE, MARK = int(sys.argv[1]) << 20, int(sys.argv[2])

models = [numpy.arange(size // 4, dtype="uint32") * MARK for size in (SIZE, 4000)]
arrays = [cuda.to_device(model) for model in models]
print("ready", flush=True)

while not select.select([sys.stdin], [], [], 0.01)[0]:
    for model, array in zip(models, arrays, strict=True):
        assert numpy.array_equal(array.copy_to_host(), model)
        model[:100] += 1
        array[:100].copy_to_device(model[:100])
print("right")
