# SPDX-License-Identifier: Apache-2.0
"""Making a backward pass begin a use, when it reaches what was computed from swappable weights.

This module imports PyTorch, so import it only where that is wanted.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Iterator
from typing import Any

from ._guard import torch
from ._reload import Origin
from ._use import Group, Use

_OUTPUT_DEPTH = 4


class _Backward(Use):
    """On a GPU, checkpointing calls the model again in autograd's own threads."""

    __slots__ = ()
    _has_helpers = True


class _Pass:
    """The use of one backward pass. Autograd calls it at the end, and drops it after an error."""

    def __init__(self, group: Group) -> None:
        self.use = _Backward(group)

    def __call__(self) -> None:
        self.use.__exit__()

    __del__ = __call__


_passes: weakref.WeakValueDictionary[tuple[Group, int], _Pass] = weakref.WeakValueDictionary()


def _before_backward(origin: Origin, reloads: int, _: object) -> None:
    key = origin.group, torch._C._current_graph_task_id()
    if key not in _passes:
        _passes[key] = this = _Pass(origin.group)
        torch.autograd.Variable._execution_engine.queue_callback(this)
        this.use.__enter__()
        del this  # a traceback must not keep it
    if reloads != origin.reloads:
        problem = "the weights were reloaded after the forward pass"
        remedy = "put it and the backward pass in one gpumem.use()"
        raise RuntimeError(f"{origin.path!r}: {problem}; {remedy}")


def _outputs(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and not isinstance(value, (torch.nn.Module, type, types.ModuleType)):
        if not isinstance(value, (tuple, list)):
            value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
        for item in value:
            yield from _outputs(item, depth - 1)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def watch(origin: Origin, result: Any) -> None:
    """Have a backward pass begin a use when it reaches any tensor of a result."""
    for tensor in _outputs(result, _OUTPUT_DEPTH):
        if tensor.requires_grad:
            hook = functools.partial(_before_backward, origin, origin.reloads)
            # Writing to a view in place takes the view's own node out of the graph.
            for node in (tensor.grad_fn, getattr(tensor._base, "grad_fn", None)):
                if node is not None:
                    node.register_prehook(hook)
