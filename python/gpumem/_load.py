# SPDX-License-Identifier: Apache-2.0
"""Tensors straight from a safetensors checkpoint."""

from __future__ import annotations

import os
import warnings
from typing import Any, Literal

from . import _buffer, _frameworks
from ._buffer import Buffer, Mapping
from ._checkpoint import Shard, attach_checkpoint
from ._dtypes import format_size
from ._format import DATA_ALIGNMENT, Entry
from ._native import StrPath, call, lib

KERNEL_ALIGNMENT = 16


class CopyWarning(UserWarning):
    """Some weights could not be used in place, and were copied."""


class Weights(dict[str, Any]):
    """The tensors of a checkpoint by name, and control over the memory behind them."""

    def __init__(self) -> None:
        super().__init__()
        #: What the files' headers carry besides tensors.
        self.metadata: dict[str, str] = {}
        self._mappings: list[Mapping] = []

    @property
    def buffers(self) -> list[Buffer]:
        """The attached files, followed by any temporaries that hold copies."""
        return [Buffer(mapping) for mapping in self._mappings]

    def release(self) -> None:
        """Let the weights be swapped out, but keep their addresses. Using them is then fatal."""
        _buffer.release(self._mappings)

    def acquire(self, timeout: float | None = None, *, accept_writes: bool = False) -> None:
        """Bring all the files back, or none. See :meth:`Buffer.acquire`."""
        _buffer.acquire(self._mappings, timeout, accept_writes)

    def close(self) -> None:
        """Forget the tensors. Each file is detached once none of its tensors is left in use."""
        self.clear()
        self._mappings = []

    def __enter__(self) -> Weights:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies of the tensors have no files behind them.
        return dict, (), None, None, iter(self.items())


def _misaligned(shard: Shard) -> list[Entry]:
    base = shard.mapping.ptr
    return [
        entry
        for entry in shard.header.entries
        if (base + entry.begin) % KERNEL_ALIGNMENT and entry.end > entry.begin
    ]


def _realign(source: Mapping, entries: list[Entry]) -> tuple[Mapping, list[int]]:
    """Copy tensors to aligned offsets in one temporary, which sleeps and wakes with the file."""
    offsets, size = [], 0
    for entry in entries:
        offsets.append(size + -size % DATA_ALIGNMENT)
        size = offsets[-1] + entry.end - entry.begin
    target = Mapping.temporary(source.mount, source.device, size)
    for entry, offset in zip(entries, offsets):
        call(lib.gpumem_copy, target, offset, source.ptr + entry.begin, entry.end - entry.begin)
    return target, offsets


def _check_dtypes(shard: Shard, framework: _frameworks.Framework) -> None:
    for entry in shard.header.entries:
        if entry.dtype.kind in "Vu":
            try:
                framework.check(entry.dtype, entry.shape)
            except TypeError as error:
                raise TypeError(f"tensor {entry.name!r} of {shard.path!r}: {error}") from None


def _add_views(
    weights: Weights, shard: Shard, framework: _frameworks.Framework, moved: list[Entry]
) -> None:
    mapping, view = shard.mapping, framework.view
    framework.check_reach(mapping)
    places = {}
    if moved:
        copy, offsets = _realign(mapping, moved)
        weights._mappings.append(copy)
        places = {entry.name: (copy, offset) for entry, offset in zip(moved, offsets)}
    for begin, _, name, dtype, shape in shard.header.entries:
        home, offset = places.get(name) or (mapping, begin)
        weights[name] = view(home, dtype, shape, offset)


def _warn_of_copies(path: str, copied: list[Entry], mode: str) -> None:
    size = sum(entry.end - entry.begin for entry in copied)
    lost = " Writes to them do not reach the file." if mode == "write" else ""
    warnings.warn(
        f"{path!r}: copied {len(copied)} misaligned tensor(s), {format_size(size)} in "
        f"all, starting with {copied[0].name!r}: kernels need {KERNEL_ALIGNMENT}-byte alignment."
        f"{lost} gpumem.save_safetensors() writes an order that aligns as many as it can.",
        CopyWarning,
        stacklevel=3,
    )


def load_safetensors(
    path: StrPath, framework: str = "torch", mode: Literal["read", "write", "copy"] = "read"
) -> Weights:
    """The tensors of a safetensors file, a shard index or a model's folder, with no copy.

    ``framework`` is ``"torch"``, ``"numpy"``, or ``"dlpack"`` for :class:`View` objects.

    With ``mode="read"`` the memory is mapped read-only. PyTorch does not know that, and a write to
    such a tensor is fatal. With ``"write"``, writes change the file. With ``"copy"`` the tensors
    are private, and the files are detached on return.
    """
    if mode not in ("read", "write", "copy"):
        raise ValueError(f"the mode is 'read', 'write' or 'copy', not {mode!r}")
    target = _frameworks.find(framework)
    path = os.fsdecode(path)
    shards = attach_checkpoint(path, writable=mode == "write")
    weights = Weights()
    if mode != "copy":
        weights._mappings += (shard.mapping for shard in shards)
    copied: list[Entry] = []
    for shard in shards:
        _check_dtypes(shard, target)
        entries, metadata, tied = shard.header
        if mode != "copy":
            moved = _misaligned(shard)
            _add_views(weights, shard, target, moved)
            copied += moved
        elif target.copy:
            for begin, _, name, dtype, shape in entries:
                weights[name] = target.copy(shard.mapping, dtype, shape, begin)
        else:
            _add_views(weights, shard, target, entries)
        weights.update({alias: weights[name] for alias, name in tied.items()})
        weights.metadata.update(metadata)
    if copied:
        _warn_of_copies(path, copied, mode)
    return weights
