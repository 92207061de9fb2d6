# SPDX-License-Identifier: Apache-2.0
"""A kernel that Triton launches through the driver, with no CUDA runtime between."""

import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def _double(pointer, SIZE: tl.constexpr):
    places = pointer + tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(places, tl.load(places) * 2)


def double(tensor):
    _double[(tensor.numel() // BLOCK,)](tensor, SIZE=BLOCK)
    return tensor
