# SPDX-License-Identifier: Apache-2.0
"""gpumem.use(), and finding the memory under whatever it is given."""

from __future__ import annotations

import sys
from collections import abc
from collections.abc import Iterator
from typing import Any

from ._buffer import Buffer, Mapping, View
from ._load import Weights, models, under_models
from ._sources import address_of
from ._use import Group, Use

_MAX_DEPTH = 8


def _is_module(thing: object) -> bool:
    return "torch" in sys.modules and isinstance(thing, sys.modules["torch"].nn.Module)


def _under_module(model: Any) -> Iterator[Mapping]:
    for module in model.modules():
        if (weights := models.get(id(module))) is not None:
            yield from weights._group.mappings
    for tensor in (*model.parameters(), *model.buffers()):
        yield from _under_tensor(tensor)


def _under_tensor(tensor: Any) -> Iterator[Mapping]:
    try:
        address = address_of(tensor)
    except (BufferError, RuntimeError, ValueError):  # sparse or lazy, and so in no file
        return
    if (mapping := Mapping.at(address)) is not None:
        yield mapping


def _under(thing: Any, depth: int = 0) -> Iterator[Mapping]:
    if depth > _MAX_DEPTH:
        raise ValueError(f"gpumem.use() looks at most {_MAX_DEPTH} containers deep")
    if isinstance(thing, Weights) and thing._closed:
        raise ValueError("these weights are closed; give gpumem.use() their tensors or their model")
    if isinstance(thing, (Buffer, Weights)):
        yield from thing._group.mappings
    elif isinstance(thing, View):
        yield thing._mapping
    elif _is_module(thing):
        yield from _under_module(thing)
    elif hasattr(thing, "__dlpack__"):
        yield from _under_tensor(thing)
    elif isinstance(thing, (abc.Mapping, list, tuple, set, abc.ValuesView, Iterator)):
        for item in thing.values() if isinstance(thing, abc.Mapping) else thing:
            yield from _under(item, depth + 1)
    elif parts := list(filter(_is_module, getattr(thing, "__dict__", {}).values())):
        for part in parts:  # of a pipeline
            yield from _under_module(part)
    else:
        wanted = "buffers, weights, tensors, models, pipelines and collections of them"
        raise TypeError(f"gpumem.use() takes {wanted}; not a {type(thing).__name__}")


def group_of(*things: object) -> Group:
    return Group(mapping for thing in things for mapping in _under(thing))


def _group_of_model(model: object) -> Group:
    """Its weights' own group if that is all, since the model's calls then begin no more uses."""
    group, own = group_of(model), models[id(model)]._group
    return under_models.setdefault(id(model), own if group.mappings == own.mappings else group)


class use(Use):
    """A ``with`` block in which swappable memory is mapped: all of it, or none.

    It takes buffers, views, weights, tensors, models, pipelines, and lists or dicts of these. It
    waits ``timeout`` seconds for room and then raises ENOSPC; by default for the timeout that they
    were loaded with, or else without limit. What could never fit fails at once.

    Pass ``nested=True`` in a thread for which another thread waits inside its own use.
    """

    __slots__ = ("_given", "_nested")
    _follows = _has_helpers = True

    def __init__(self, *things: object, timeout: float | None = None, nested: bool = False) -> None:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"a timeout is None or at least 0 seconds, not {timeout!r}")
        self._given = timeout
        self._nested = nested
        if len(things) == 1:
            thing = things[0]
            if isinstance(thing, Buffer) or (isinstance(thing, Weights) and not thing._closed):
                self._group = thing._group
                return
            if id(thing) in models:
                self._group = under_models.get(id(thing)) or _group_of_model(thing)
                return
        self._group = group_of(*things)

    def _timeout(self) -> float | None:
        return self._group.timeout if self._given is None else self._given

    def _is_helper(self) -> bool:
        return self._nested
