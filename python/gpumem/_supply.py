# SPDX-License-Identifier: Apache-2.0
"""Giving a transformers model its tensors, and converting them once if transformers must.

transformers first loads stand-ins on the meta device, which have shapes and no data. A stand-in
that reaches the model untouched shows where the file's tensor goes. Any other was cast, fused or
split. If more than a few bytes are, the conversion runs on the host, and the result is saved as a
model folder that this process and all later ones attach instead of the original.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import hashlib
import importlib
import os
import weakref
from collections.abc import Iterator
from typing import Any, Callable

from . import _convert, _derived, _room, _select
from ._align import is_few
from ._buffer import Mapping
from ._checkpoint import Checkpoint, Folder, Replaced, Shard
from ._convert import Piece
from ._format import Entry
from ._frameworks import torch_dtype, torch_shape
from ._load import Mode, Weights, attach_checkpoint, check_dtypes
from ._modules import Slot, install, install_stored, slots_of, tied_groups
from ._mount import Mount
from ._place import attribute
from ._reload import Converted, Origin
from ._use import Terms, Use

_CONVERTED_FILE = "model.safetensors"
_CONVERTED = "gpumem.converted"  # in the metadata of a file whose tensors are as the model has them
_NO_RELOAD = "transformers works on these weights as it loads them, so load it anew instead"

# transformers' loader. It takes the tensors by name, and its settings.
Loader = Callable[[dict[str, Any], Any], Any]


@functools.cache
def _anchored_class() -> type:
    """Tensors that stay on their device. With no device_map, transformers moves all to the CPU."""
    from . import _guard

    torch = importlib.import_module("torch")

    def index(self: Any, key: object) -> Any:
        return self if key is Ellipsis else torch.Tensor.__getitem__(self, key)

    def to(self: Any, *args: object, dtype: object = None, **_: object) -> Any:
        dtype = next((arg for arg in args if isinstance(arg, torch.dtype)), dtype)
        return _guard.guard_views(self.as_subclass(torch.Tensor).to(dtype=dtype), "tensor")

    plain_results = torch.nn.Parameter.__torch_function__
    members = {"__torch_function__": plain_results, "__getitem__": index, "to": to}
    return type("Anchored", (torch.Tensor,), members)


class _Stored:
    """A tensor in an open file. Indexing reads it into host memory, as with a safetensors slice."""

    def __init__(self, shard: Shard, entry: Entry) -> None:
        self.shard = shard
        self.entry = entry

    def __getitem__(self, key: object) -> Any:
        return _convert.read_tensor(self.shard.path, self.shard.fd, self.entry)[key]

    def stand_in(self) -> Any:
        _, _, _, dtype, shape = self.entry
        empty = importlib.import_module("torch").empty
        tensor = empty(torch_shape(dtype, shape), dtype=torch_dtype(dtype), device="meta")
        return tensor.as_subclass(_anchored_class())

    def copy_to(self, fd: int, offset: int) -> None:
        _convert.copy_bytes(
            self.shard.path, self.shard.fd, self.entry.begin, fd, offset, self.entry.size
        )


def _settings_files(top: str, prefix: str = "", depth: int = 2) -> Iterator[str]:
    """A model's config, tokenizer and the like, including those in folders with no weights."""
    with os.scandir(os.path.join(top, prefix)) as found:
        entries = sorted(found, key=lambda entry: entry.name)
    if prefix and any(_select.is_weights(entry.name) for entry in entries):
        return
    for entry in entries:
        if entry.name.startswith((".", "adapter_", "gpumem-")) or not os.access(entry, os.R_OK):
            continue
        if entry.is_file():
            if _select.is_settings(entry.name) and attribute(entry.path, "user.gpumem.handle"):
                yield prefix + entry.name
        elif _derived.is_copy_beside(entry.path):
            continue
        elif depth and entry.is_dir(follow_symlinks=False):
            yield from _settings_files(top, f"{prefix}{entry.name}/", depth - 1)


def _numbers(config: dict[str, Any]) -> list[object]:
    """What a conversion may read of a config, such as the number of heads."""
    return [
        (key, _numbers(value) if isinstance(value, dict) else value)
        for key, value in sorted(config.items(), key=repr)
        if (type(value) is int and not str(key).endswith("_id")) or str(key).endswith("_config")
    ]


def _open_converted(derived: _derived.Derived, path: str, closer: Folder) -> Checkpoint:
    try:
        checkpoint = closer.enter_context(Folder(path)).checkpoint(_CONVERTED_FILE)
    except FileNotFoundError:
        raise Replaced(path) from None
    derived.check_copy(checkpoint.shards[0].fd)
    return checkpoint


class Rehearsed(BaseException):
    """Ends a load that was run only to convert a new version. transformers must not catch it."""

    def __init__(self, converted: Converted) -> None:
        self.converted = converted


class Supply:
    """The tensors of one checkpoint, on their way into one model."""

    def __init__(
        self,
        mount: Mount,
        folder: Folder,
        checkpoint: Checkpoint,
        mode: Mode,
        terms: Terms,
        rehearsal: str,
    ) -> None:
        """``rehearsal`` is empty, or the :attr:`conversion` of the model that is being reloaded."""
        self.mount = mount
        self.folder = folder
        self.checkpoint = self.attached = checkpoint
        self.mode = mode
        self.terms = terms
        self.rehearsal = rehearsal
        self.conversion = ""  # "shared" or "private", if transformers changed any tensor
        self.private: list[Slot] = []  # what it changed, if there is no converted copy
        self.weights: Weights | None = None
        self.placed: set[str] = set()  # the model's tensors that call for no warning
        self.obstacle = "The checkpoint lacks them."  # why others are not shared
        self.stored: dict[str, _Stored] = {}
        for shard in checkpoint.shards:
            check_dtypes(shard, "torch")
            entries = {entry.name: entry for entry in shard.header.entries}
            for name in shard.names:
                self.stored[name] = _Stored(shard, entries[shard.header.tied.get(name, name)])

    def _attach(self, path: str, checkpoint: Checkpoint) -> Weights:
        if self.rehearsal:
            raise OSError(errno.ENOTSUP, _NO_RELOAD, path)
        self.attached = checkpoint
        self.weights = attach_checkpoint(
            self.mount, path, checkpoint, "torch", self.mode, self.terms
        )
        return self.weights

    def fill(self, model: Any, settings: Any, load: Loader, renames: bool) -> Any:
        """Do what transformers' loader would, and return what it returns.

        ``renames`` says that the caller gave a ``key_mapping``, which a converted file obeys too.
        """
        if not renames and all(_CONVERTED in s.header.metadata for s in self.checkpoint.shards):
            settings = dataclasses.replace(settings, weight_mapping=[])
        if self.mode != "read":
            self.obstacle = "Writes to them do not reach the file."
        if self.mode == "copy" or (self.mode == "write" and not self.terms.automatic):
            pass
        elif settings.hf_quantizer or any(name.endswith("_extra_state") for name in self.stored):
            self.obstacle = "Save the model once with gpumem.bind(), to share what it became."
        elif (result := self._fill_by_stand_ins(model, settings, load)) is not None:
            return result
        weights = self._attach(self.folder.path, self.checkpoint)
        with Use(weights._group) if self.terms.automatic else contextlib.nullcontext():
            result = load(
                {k: t.as_subclass(_anchored_class()) for k, t in weights.items()}, settings
            )
            if weights._origin:
                self._guard(model, weights._origin)
        return result

    def _guard(self, model: Any, origin: Origin) -> None:
        """After transformers has had the real tensors."""
        from . import _guard

        for group in tied_groups(slots_of(model)):
            tensor = group[0].tensor
            if (sharing := _guard.sharing_of(tensor)) and type(tensor) is sharing.kinds.tensor:
                install(group, tensor)
            if group[0].is_saved and not Mapping.at(group[0].tensor.data_ptr()):
                origin.refusal = _NO_RELOAD
        if origin.refusal and self.terms.follow:
            raise ValueError(f"{self.folder.path!r}: follow=True is not possible: {_NO_RELOAD}")

    def _fill_by_stand_ins(self, model: Any, settings: Any, load: Loader) -> Any:
        stand_ins = {name: stored.stand_in() for name, stored in self.stored.items()}
        before = {slot.name: slot.tensor for slot in slots_of(model)}
        try:
            result = load(stand_ins, settings)
        except (RuntimeError, NotImplementedError):
            result = None
        if result is None or result[0].conversion_errors:
            self.obstacle = "The conversion depends on the weights' values."
            return None
        origins = {tensor.untyped_storage()._cdata: name for name, tensor in stand_ins.items()}
        groups = tied_groups(s for s in slots_of(model) if s.tensor is not before.get(s.name))
        sources: dict[str, str] = {}  # for each tensor of the model that is the file's as it is
        for slot, *_ in groups:
            tensor = slot.tensor
            if (name := origins.get(tensor.untyped_storage()._cdata)) is not None:
                given = stand_ins[name]
                same = (given.dtype, given.numel(), given._version) == (
                    tensor.dtype,
                    tensor.numel(),
                    0,
                )
                if same and tensor.is_contiguous():
                    sources[slot.name] = name
        _Filling(self, model, settings, load, groups, sources).run()
        return result

    def finish(self, model: Any) -> None:
        """Move what was made on the CPU, such as rotary tables, to the weights' device."""
        device = next((tensor.device for tensor in (self.weights or {}).values()), None)
        if device is not None and device.type != "cpu":
            for group in tied_groups(slots_of(model)):
                if group[0].tensor.device != device:
                    install(group, group[0].tensor.detach().to(device))
        if self.weights is not None and self.weights._origin:
            self.weights._origin.converted = {s.name: weakref.ref(s.tensor) for s in self.private}


@dataclasses.dataclass
class _Filling:
    """Replaces the stand-ins in a model with real tensors."""

    supply: Supply
    model: Any
    settings: Any
    load: Loader
    groups: list[list[Slot]]
    sources: dict[str, str]

    def _converted(self) -> list[Slot]:
        return [group[0] for group in self.groups if group[0].name not in self.sources]

    def _convert_on_host(self) -> None:
        used, stored = set(self.sources.values()), self.supply.stored
        conversions = getattr(self.model, "_weight_conversions", None)
        # A tensor may be used both as it is and in a conversion, which takes the second try.
        for tensors in ({k: v for k, v in stored.items() if k not in used}, stored):
            if any(slot.tensor.is_meta for slot in self._converted()):
                errors = self.load(tensors, self.settings)[0].conversion_errors
        self.model._weight_conversions = conversions  # save_pretrained() undoes these
        if left := [slot.name for slot in self._converted() if slot.tensor.is_meta]:
            raise RuntimeError(f"transformers could not convert {left[0]!r}: {errors}")

    def _recipe(self) -> str:
        """All that decides the converted tensors, besides the files."""
        transformers = importlib.import_module("transformers")
        tensors = [(s.name, s.tensor.dtype, s.tensor.shape) for s, *_ in self.groups]
        steps = [
            (type(step).__name__, step.source_patterns, step.target_patterns)
            for step in getattr(self.model, "_weight_conversions", None) or ()
        ]
        computes = any(kind == "WeightConverter" for kind, _, _ in steps)
        how = computes and (transformers.__version__, _numbers(self.model.config.to_dict()))
        return repr((tensors, self.sources, steps, how))

    def _write(self, path: str, settings_files: dict[str, int]) -> None:
        supply, dtype = self.supply, str(self.settings.dtype).removeprefix("torch.")
        self._convert_on_host()
        for shard in supply.checkpoint.shards:
            _derived.swap_out(shard.fd)  # so that other files need not make room for the copy
        pieces = {}
        for slot, *_ in self.groups:
            if (source := self.sources.get(slot.name)) is None:
                pieces[slot.name] = _convert.piece_of(slot.tensor)
                continue
            stored = supply.stored[source]
            reshaped = slot.tensor.shape != torch_shape(stored.entry.dtype, stored.entry.shape)
            shape = tuple(slot.tensor.shape) if reshaped else stored.entry.shape
            pieces[slot.name] = Piece(stored.entry.dtype, shape, stored.copy_to)
        os.mkdir(path)
        tied = {slot.name: group[0].name for group in self.groups for slot in group[1:]}
        _convert.write_safetensors(
            os.path.join(path, _CONVERTED_FILE), pieces, {_CONVERTED: "1"}, tied
        )
        for name, fd in settings_files.items():
            target = os.path.join(path, name)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            if name == "config.json":
                config = _convert.with_dtype(_convert.read_json(name, fd), dtype)
                config.pop("transformers_weights", None)
                _convert.write_json(target, config)
            else:
                _room.create(target, size := os.fstat(fd).st_size)
                with open(target, "r+b", buffering=0) as file:
                    _convert.copy_bytes(name, fd, 0, file.fileno(), 0, size)

    def _attach_converted(self) -> tuple[Weights, Checkpoint]:
        supply, shards = self.supply, self.supply.checkpoint.shards
        base = os.path.dirname(shards[0].path)
        top = os.path.realpath(base)
        is_device = os.path.dirname(top) == str(supply.mount.root)
        names = _settings_files(top, depth=0 if is_device else 2)
        inner = os.path.relpath(base, supply.folder.path)
        others = {name: supply.folder.open(os.path.join(inner, name)) for name in names}
        recipe = self._recipe()
        files = [os.path.basename(shard.path) for shard in shards]
        digest = hashlib.sha256(repr((files, recipe)).encode()).hexdigest()[:8]
        name = f"converted-{str(self.settings.dtype).removeprefix('torch.')}-{digest}"
        fds = [*(shard.fd for shard in shards), *others.values()]
        derived = _derived.Derived(supply.mount, fds, top, name, repr((recipe, list(others))))
        for shard, now in zip(shards, derived.stats):
            if now.st_mtime_ns != shard.stat.st_mtime_ns:
                raise _derived.changed(shard.path)
        with _room.waiting(supply.terms.timeout):
            path = derived.get(lambda new: self._write(new, others))
        for shard, status in zip(shards, derived.statuses):
            if status.resident_bytes:
                _derived.swap_out(shard.fd)
        if supply.rehearsal:
            raise Rehearsed(Converted(functools.partial(_open_converted, derived, path), {}))
        checkpoint = _open_converted(derived, path, supply.folder)
        weights = supply._attach(path, checkpoint)
        derived.check_sources()
        return weights, checkpoint

    def run(self) -> None:
        supply, converted = self.supply, self._converted()
        total = sum(slot.tensor.nbytes for slot, *_ in self.groups)
        quiet = is_few(sum(slot.tensor.nbytes for slot in converted), total)
        weights, checkpoint, sources = None, supply.checkpoint, self.sources
        if not quiet and supply.mode == "read" and supply.rehearsal != "private":
            try:
                weights, checkpoint = self._attach_converted()
                sources = {slot.name: slot.name for slot, *_ in self.groups}
                supply.conversion = "shared"
            except OSError as error:
                if supply.rehearsal or error.errno not in (*_derived.CANNOT_MAKE, errno.EBUSY):
                    raise
                supply.obstacle = f"Converting once for all processes failed: {error.strerror}."
        if weights is None:
            self._convert_on_host()
            if supply.rehearsal == "private":
                raise Rehearsed(Converted(None, {s.name: s.tensor.detach() for s in converted}))
            weights = supply._attach(supply.folder.path, supply.checkpoint)
            supply.private = converted
            supply.conversion = "private" if converted else ""
        for group in self.groups:
            if (source := sources.get(group[0].name)) is not None:
                install_stored(group, weights, checkpoint, source)
            if quiet or source is not None:
                supply.placed.update(slot.name for slot in group)
