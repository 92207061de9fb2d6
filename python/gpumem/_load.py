# SPDX-License-Identifier: Apache-2.0
"""Tensors straight from a safetensors checkpoint."""

from __future__ import annotations

import os
import sys
import warnings
import weakref
from typing import Any, Literal

from . import _align, _buffer, _frameworks
from ._buffer import Buffer, Mapping
from ._checkpoint import Checkpoint, Shard, in_one_version, split
from ._dtypes import format_size
from ._format import CopyWarning, Entry
from ._mount import Mount, mount_of
from ._native import StrPath

Mode = Literal["read", "write", "copy"]

_weights: weakref.WeakKeyDictionary[object, Weights] = weakref.WeakKeyDictionary()


class Weights(dict[str, Any]):
    """The tensors of a checkpoint by name, and control over the memory behind them."""

    def __init__(self) -> None:
        super().__init__()
        #: What the files' headers carry besides tensors.
        self.metadata: dict[str, str] = {}
        self._mappings: list[Mapping] = []

    @property
    def buffers(self) -> list[Buffer]:
        """The attached files, followed by any copies of their misaligned tensors."""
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
        # A copy or a pickle is a plain dict, since its tensors are no longer in the files.
        return dict, (), None, None, iter(self.items())


def warn(message: str, category: type[Warning] = CopyWarning) -> None:
    """Warn, and point at the line that called this package."""
    frame, level = sys._getframe(), 1
    outermost = level
    while frame.f_back is not None:
        if frame.f_globals.get("__package__") == __package__:
            outermost = level
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=outermost + 1)


def check_mode(mode: str) -> None:
    if mode not in ("read", "write", "copy"):
        raise ValueError(f"the mode is 'read', 'write' or 'copy', not {mode!r}")


def check_dtypes(shard: Shard, name: str) -> None:
    framework = _frameworks.find(name)
    for entry in shard.header.entries:
        if entry.dtype.kind in "Vu":
            try:
                framework.check(entry.dtype, entry.shape)
            except TypeError as error:
                raise TypeError(f"tensor {entry.name!r} of {shard.path!r}: {error}") from None


class _Loader:
    """Makes the tensors of one checkpoint, a shard at a time."""

    def __init__(self, mount: Mount, path: str, framework: _frameworks.Framework, mode: Mode):
        self.mount = mount
        self.framework = framework
        self.mode = mode
        self.protect = framework.protector(path)
        self.files: list[Mapping] = []
        self.copies: list[Mapping] = []
        self.copied: list[Entry] = []
        self.obstacle = ""

    def _place(self, shard: Shard) -> _align.Placement:
        if self.mode == "copy":
            file = _align.attach_file(self.mount, shard)
            return _align.Placement(file, None, {}, shard.header.entries)
        placement = _align.place(self.mount, shard, self.mode == "write")
        if placement.obstacle and placement.left:
            self.copied += placement.left
            self.obstacle = placement.obstacle
        return placement

    def tensors(self, shard: Shard) -> dict[str, Any]:
        framework = self.framework
        file, copy, offsets, left, obstacle = self._place(shard)
        private = {}
        if file and left:
            # A temporary takes a whole granule, but can be released with the file.
            if framework.copy and not obstacle:
                private = {e.name: framework.copy(file, e.dtype, e.shape, e.begin) for e in left}
            else:
                copy, offsets = _align.private_copy(file, left)
        if file and self.mode != "copy":
            framework.check_reach(file)
            self.files.append(file)
        if copy:
            framework.check_reach(copy)
            (self.copies if file else self.files).append(copy)
        tensors = {}
        for begin, _, name, dtype, shape in shard.header.entries:
            home = copy if name in offsets else file
            if name in private:
                tensors[name] = private[name]
            elif home:
                tensors[name] = framework.view(home, dtype, shape, offsets.get(name, begin))
                if self.protect and not home.writable:
                    self.protect(tensors[name], name, home)
        return {**tensors, **{alias: tensors[name] for alias, name in shard.header.tied.items()}}


def attach_checkpoint(
    mount: Mount, path: str, checkpoint: Checkpoint, framework: str, mode: Mode
) -> Weights:
    loader = _Loader(mount, path, _frameworks.find(framework), mode)
    weights = Weights()
    for shard in checkpoint.shards:
        check_dtypes(shard, framework)
        for name, tensor in loader.tensors(shard).items():
            if checkpoint.homes[name] is shard:
                weights[name] = tensor
        weights.metadata.update(shard.header.metadata)
    weights._mappings = loader.files + loader.copies
    if copied := loader.copied:
        warn(
            f"{path!r}: copied {len(copied)} misaligned tensor(s), "
            f"{format_size(sum(entry.size for entry in copied))} in all, starting with "
            f"{copied[0].name!r}: kernels need {_align.KERNEL_ALIGNMENT}-byte alignment. "
            f"{loader.obstacle} gpumem.save_safetensors() writes an order that aligns as many as "
            "it can."
        )
    return weights


def load_safetensors(
    path: StrPath, framework: str = "torch", mode: Literal["read", "write", "copy"] = "read"
) -> Weights:
    """The tensors of a safetensors file, a shard index or a model's folder, with no copy.

    ``framework`` is ``"torch"``, ``"numpy"``, or ``"dlpack"`` for :class:`View` objects.

    With ``mode="read"`` the memory is mapped read-only, and a PyTorch tensor that is written first
    becomes a private copy. With ``"write"``, writes change the file. With ``"copy"`` all tensors
    are private, and the files are detached on return.
    """
    check_mode(mode)
    _frameworks.find(framework)
    name = os.fsdecode(path)
    mount = mount_of(name)
    where, file = split(name)
    return in_one_version(
        where,
        mode == "write",
        lambda folder: attach_checkpoint(
            mount, name, folder.checkpoint(file or folder.choose()), framework, mode
        ),
    )


def remember(model: object, weights: Weights) -> None:
    _weights[model] = weights


def weights_of(model: object) -> Weights:
    """The weights under a model from :func:`from_pretrained` or :func:`bind`."""
    try:
        return _weights[model]
    except (KeyError, TypeError):
        problem = "this model did not come from gpumem.from_pretrained() or gpumem.bind()"
        raise ValueError(problem) from None
