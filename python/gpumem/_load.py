# SPDX-License-Identifier: Apache-2.0
"""Tensors straight from a safetensors checkpoint."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import weakref
from typing import Any, Callable, Literal, TypeVar

from . import _align, _buffer, _frameworks
from ._buffer import Buffer, Mapping
from ._checkpoint import Checkpoint, Folder, Shard, in_one_version, split
from ._dtypes import format_size
from ._format import Entry
from ._mount import Mount, mount_of
from ._native import StrPath
from ._reload import Held, Origin
from ._use import Group, Terms, terms_of
from ._warn import warn

Mode = Literal["read", "write", "copy"]
T = TypeVar("T")

#: The weights under each model, by its id. That is faster than a WeakKeyDictionary.
models: dict[int, Weights] = {}
#: For some of those, all the memory under the model, which may have parts from other files.
under_models: dict[int, Group] = {}


class Weights(dict[str, Any]):
    """The tensors of a checkpoint by name, and control over the memory behind them."""

    def __init__(self) -> None:
        super().__init__()
        #: What the files' headers carry besides tensors.
        self.metadata: dict[str, str] = {}
        self._group = Group([])
        self._origin: Origin | None = None
        self._closed = False

    @property
    def buffers(self) -> list[Buffer]:
        """The attached files, followed by any copies of their misaligned tensors."""
        return [Buffer(mapping) for mapping in self._group.mappings]

    def release(self) -> None:
        """Let the weights be swapped out, but keep their addresses. Using them is then fatal.

        It first waits for the uses under way.
        """
        _buffer.release(self._group.mappings)

    def acquire(self, timeout: float | None = None, *, accept_writes: bool = False) -> None:
        """Bring all the files back, or none. See :meth:`Buffer.acquire`."""
        _buffer.acquire(self._group.mappings, timeout, accept_writes)

    def reload(self) -> bool:
        """Put the path's new version at the same addresses, between uses. False if there is none.

        If a tensor's name, type, shape or place differs, FormatError says which, and the old
        weights stay.
        """
        if self._origin is None:
            raise ValueError("these weights are closed or copied, so they have no file to reload")
        return self._origin.reload()

    def close(self) -> None:
        """Forget the tensors. Each file is detached once none of its tensors is left in use."""
        self.clear()
        self._group, self._origin, self._closed = Group([]), None, True
        under_models.clear()

    def __enter__(self) -> Weights:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy or a pickle is a plain dict, since its tensors are no longer in the files.
        return dict, (), None, None, iter(self.items())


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

    def __init__(
        self, mount: Mount, path: str, framework: _frameworks.Framework, mode: Mode, terms: Terms
    ):
        self.mount = mount
        self.framework = framework
        self.mode = mode
        self.terms = terms
        self.origin = Origin(framework, mode == "write")
        self.protect = framework.protector(path, self.origin, terms)
        self.files: list[Mapping] = []
        self.copies: list[Mapping] = []
        self.copied: list[Entry] = []
        self.obstacle = ""

    def _place(self, shard: Shard) -> _align.Placement:
        if self.mode == "copy":
            file = _align.attach_file(self.mount, shard, False, self.terms)
            return _align.Placement(shard.header.data_start, file, None, {}, shard.header.entries)
        placement = _align.place(self.mount, shard, self.mode == "write", self.terms)
        if placement.obstacle and placement.left:
            self.copied += placement.left
            self.obstacle = placement.obstacle
        return placement

    def tensors(self, shard: Shard) -> dict[str, Any]:
        framework = self.framework
        _, file, copy, offsets, left, obstacle = placement = self._place(shard)
        private, temporary = {}, None
        if file and left and framework.copy and self.terms.swappable:  # which takes no room
            for entry in left:
                data = _align.read(shard, entry)
                private[entry.name] = framework.from_bytes(data, entry.dtype, entry.shape, file)
        elif file and left:
            # A temporary takes a whole granule, but can be released with the file.
            if framework.copy and not obstacle:
                _buffer.conclude([file], self.terms)
                private = {e.name: framework.copy(file, e.dtype, e.shape, e.begin) for e in left}
            else:
                temporary, offsets = _align.private_copy(file, shard, left, self.terms)
                copy = temporary
        if self.mode != "copy":
            self.origin.held.append(Held(placement, private, temporary, offsets))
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
                if self.protect and (self.terms.automatic or not home.writable):
                    self.protect(tensors[name], name, home)
        return {**tensors, **{alias: tensors[name] for alias, name in shard.header.tied.items()}}


def attach_checkpoint(
    mount: Mount, path: str, checkpoint: Checkpoint, framework: str, mode: Mode, terms: Terms
) -> Weights:
    loader = _Loader(mount, path, _frameworks.find(framework), mode, terms)
    weights = Weights()
    for shard in checkpoint.shards:
        check_dtypes(shard, framework)
        for name, tensor in loader.tensors(shard).items():
            if checkpoint.homes[name] is shard:
                weights[name] = tensor
        weights.metadata.update(shard.header.metadata)
    _buffer.conclude(loader.files + loader.copies, terms)
    weights._group = Group(loader.files + loader.copies)
    if mode != "copy":
        weights._origin = loader.origin
        loader.origin.metadata = weights.metadata
        loader.origin.record(weights._group, checkpoint)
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
    path: StrPath,
    framework: str = "torch",
    mode: Literal["read", "write", "copy"] = "read",
    *,
    swappable: bool = False,
    timeout: float | None = None,
    follow: bool = False,
) -> Weights:
    """The tensors of a safetensors file, a shard index or a model's folder, with no copy.

    ``framework`` is ``"torch"``, ``"numpy"``, or ``"dlpack"`` for :class:`View` objects.

    With ``mode="read"`` the memory is mapped read-only, and a PyTorch tensor that is written first
    becomes a private copy. With ``"write"``, writes change the file. With ``"copy"`` all tensors
    are private, and the files are detached on return.

    ``swappable`` and ``timeout`` are as for :func:`attach`. With ``follow``, each :func:`use` first
    takes the path's new version, as :meth:`Weights.reload` does.
    """
    check_mode(mode)
    _frameworks.find(framework)
    terms = terms_of(swappable, timeout, follow, mode)
    return load_with(os.fsdecode(path), framework, mode, terms, lambda weights, _: weights)


def load_with(
    path: str, framework: str, mode: Mode, terms: Terms, then: Callable[[Weights, Checkpoint], T]
) -> T:
    """Load a checkpoint, and call ``then`` while its files are still open."""
    mount = mount_of(path)
    where, file = split(path)

    def reopen(folder: Folder) -> Checkpoint:
        return folder.checkpoint(file or folder.choose())

    def load(folder: Folder) -> T:
        checkpoint = reopen(folder)
        weights = attach_checkpoint(mount, path, checkpoint, framework, mode, terms)
        if weights._origin:
            weights._origin.watch(folder, checkpoint, reopen)
        return then(weights, checkpoint)

    return in_one_version(where, mode == "write", load)


def _forget(key: int) -> None:
    models.pop(key, None)
    under_models.pop(key, None)


@functools.cache
def _watch_modules() -> None:
    module = importlib.import_module("torch.nn.modules.module")
    module.register_module_module_registration_hook(lambda *_: under_models.clear())
    module.register_module_parameter_registration_hook(lambda *_: under_models.clear())


def remember(model: Any, weights: Weights, terms: Terms) -> None:
    """Note a model's weights, and have it begin uses by itself if they call for that."""
    if calls := sys.modules.get(f"{__package__}._calls"):
        calls.unshadow(model)
    if id(model) not in models:
        weakref.finalize(model, _forget, id(model)).atexit = False
    for part in model.modules():  # which may have been bound to files of their own before
        _forget(id(part))
    _watch_modules()
    models[id(model)] = weights
    if terms.automatic and weights._origin:
        from . import _calls

        _calls.make_automatic(model, weights._origin)


def weights_of(model: object) -> Weights:
    """The weights under a model from :func:`from_pretrained` or :func:`bind`."""
    if (weights := models.get(id(model))) is None:
        raise ValueError("this model did not come from gpumem.from_pretrained() or gpumem.bind()")
    return weights
