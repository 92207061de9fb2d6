# SPDX-License-Identifier: Apache-2.0
"""Putting a PyTorch module's parameters on shared weights."""

from __future__ import annotations

import importlib
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from . import _place
from ._checkpoint import Checkpoint
from ._load import Weights, load_with, remember
from ._mount import mount_of
from ._native import StrPath
from ._reload import read_tensor
from ._save import save_safetensors
from ._use import Terms, terms_of

Module = TypeVar("Module")


class Slot(NamedTuple):
    """A place in a module that holds a parameter or a buffer."""

    name: str
    module: Any
    attribute: str

    @property
    def tensor(self) -> Any:
        return (self.module._parameters if self.is_parameter else self.module._buffers)[
            self.attribute
        ]

    @property
    def is_parameter(self) -> bool:
        return self.attribute in self.module._parameters

    @property
    def is_saved(self) -> bool:
        """Whether ``state_dict()`` has it."""
        return self.attribute not in self.module._non_persistent_buffers_set

    def put(self, tensor: Any) -> None:
        setattr(self.module, self.attribute, tensor)


def slots_of(model: Any) -> Iterator[Slot]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                yield Slot(f"{prefix}.{attribute}".lstrip("."), module, attribute)


def tied_groups(slots: Iterable[Slot]) -> list[list[Slot]]:
    """The slots, grouped by the tensor that they hold."""
    groups: dict[int, list[Slot]] = {}
    for slot in slots:
        groups.setdefault(id(slot.tensor), []).append(slot)
    return list(groups.values())


def install(group: list[Slot], tensor: Any) -> None:
    """Put a tensor in tied slots: a parameter in place, and a buffer as a private copy."""
    from . import _guard

    old = group[0].tensor
    if group[0].is_parameter:
        new = _guard.parameter(tensor, old.requires_grad and tensor.is_floating_point())
    else:
        new = tensor if getattr(_guard.sharing_of(tensor), "writable", False) else tensor.clone()
    new.__dict__.update({key: value for key, value in vars(old).items() if key != "_is_param"})
    for slot in group:
        slot.put(new)


def install_stored(group: list[Slot], weights: Weights, checkpoint: Checkpoint, name: str) -> None:
    """Install a checkpoint's tensor. A buffer's copy needs no room, and follows a reload."""
    assert weights._origin is not None
    tensor, shape = weights[name], group[0].tensor.shape
    copied = not group[0].is_parameter and not weights._origin.writable
    if copied:
        tensor = read_tensor(checkpoint, name).to(tensor.device)
    install(group, tensor if tensor.shape == shape else tensor.view(shape))
    if copied:
        weights._origin.copies.append((name, weakref.ref(group[0].tensor)))


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(f"{name!r:.200}" for name in names[:3]) + more


def _match(groups: list[list[Slot]], weights: Weights, checkpoint: Checkpoint) -> list[str | None]:
    """The name in the file for each group, or None where the module's own buffer stays."""
    torch = importlib.import_module("torch")
    chosen: list[str | None] = []

    def same(one: str, other: str) -> bool:
        return weights[one] is weights[other] or torch.equal(
            read_tensor(checkpoint, one), read_tensor(checkpoint, other)
        )

    missing = []
    for group in groups:
        name, own = group[0].name, group[0].tensor
        names = [slot.name for slot in group if slot.name in weights]
        found = [weights[stored] for stored in names]
        if not own.is_meta and not any(slot.is_saved for slot in group):
            chosen.append(None)
        elif not found:
            missing.append(name)
        elif found[0].shape != own.shape:
            raise ValueError(f"{name!r} is {list(found[0].shape)} there, not {list(own.shape)}")
        elif found[0].dtype != own.dtype and not own.is_meta:
            raise ValueError(f"{name!r} is {found[0].dtype} there, not {own.dtype}")
        elif not all(same(names[0], other) for other in names):
            raise ValueError(f"{_listed([slot.name for slot in group])} are tied, but differ there")
        else:
            chosen.append(names[0])
    if missing:
        raise ValueError(f"it lacks {_listed(missing)}")
    if extra := sorted(weights.keys() - {slot.name for group in groups for slot in group}):
        raise ValueError(f"the module has no {_listed(extra)}")
    return chosen


def _check_module(module: Any) -> list[list[Slot]]:
    torch = importlib.import_module("torch")
    if not isinstance(module, torch.nn.Module):
        problem = f"bind() takes a torch.nn.Module, not a {type(module).__name__}"
        raise TypeError(f"{problem}; of a pipeline, bind its model or each of its components")
    groups = tied_groups(slots_of(module))
    for slot, *_ in groups:
        if type(slot.tensor) not in (torch.nn.Parameter, torch.Tensor):
            kind = type(slot.tensor).__name__
            raise TypeError(f"{slot.name!r} is a {kind}, and only plain tensors can be shared")
    return groups


def _save_if_new(groups: list[list[Slot]], path: str, terms: Terms) -> None:
    if os.path.lexists(path):
        return
    if empty := [group[0].name for group in groups if group[0].tensor.is_meta]:
        problem = (
            f"there is no {path!r} yet, and {_listed(empty)} on the meta device cannot be saved"
        )
        raise ValueError(f"{problem}; first bind a module that has its weights")
    mount_of(path)
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with _place.making(path):
        if not os.path.lexists(path):
            # Buffers that state_dict() leaves out go in too, for a module on the meta device.
            tensors = {slot.name: slot.tensor for group in groups for slot in group}
            save_safetensors(tensors, path, timeout=terms.timeout)


def bind(
    module: Module,
    path: StrPath,
    swappable: bool = False,
    *,
    timeout: float | None = None,
    follow: bool = False,
) -> Module:
    """Put a ``torch.nn.Module`` on the shared weights at ``path``, and return it.

    If the path is new, the module's weights are saved there first. Otherwise the file's replace the
    module's, which may be on the meta device. If the two do not match, ValueError is raised and the
    module stays as it was. Buffers are private, and so is a parameter once it is written.

    ``swappable``, ``timeout`` and ``follow`` are as for :func:`from_pretrained`.
    """
    terms = terms_of(swappable, timeout, follow)
    name, groups = os.fsdecode(path), _check_module(module)
    _save_if_new(groups, name, terms)

    def fill(weights: Weights, checkpoint: Checkpoint) -> Weights:
        try:
            chosen = _match(groups, weights, checkpoint)
        except ValueError as error:
            weights.close()
            remedy = "bind to a new path, or remove that one"
            raise ValueError(f"{name!r} is not of this module: {error}; {remedy}") from None
        device = next((tensor.device for tensor in weights.values()), None)
        for group, stored in zip(groups, chosen):
            if stored is None:
                install(group, group[0].tensor.to(device))
            else:
                install_stored(group, weights, checkpoint, stored)
        return weights

    with importlib.import_module("torch").inference_mode(False):
        remember(module, load_with(name, "torch", "read", terms, fill), terms)
    return module
