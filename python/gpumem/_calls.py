# SPDX-License-Identifier: Apache-2.0
"""Making a PyTorch module begin uses by itself.

Each method that may touch the weights is shadowed by an attribute of the instance, which calls it
inside a use. Hooks would not do: they miss ``module.forward()``, and KeyboardInterrupt skips them.
The class stays what it was, and copies and pickles of the module have none of this.

This module imports PyTorch, so import it only where that is wanted.
"""

from __future__ import annotations

import functools
import inspect
import re
import types
import weakref
from collections.abc import Iterator
from typing import Any, Callable

from ._guard import sharing_of, torch
from ._reload import Origin
from ._use import Group, Use

_SHADOWED = "_gpumem_shadowed"  # in a module: what its own attributes of those names were
# Classes whose methods work on any model. Most leave the weights alone, so those named are enough.
_GENERIC = re.compile(
    r"torch\.nn\.modules\.(module|container)$|transformers\.(?!models\.)|huggingface_hub\."
    r"|diffusers\.(loaders|utils|configuration_utils|models\.modeling_utils)"
)
_ALWAYS = {"forward", "generate", "save_pretrained", "push_to_hub", "resize_token_embeddings"}
_NEVER = re.compile(r"_|[gs]et_(?!.*features)|(en|dis)able_|prepare_inputs|(extra_repr|train)$")
_OUTPUT_DEPTH = 4

_is_compiling = torch.compiler.is_compiling
_grad_enabled = torch.is_grad_enabled


class _Call(Use):
    __slots__ = ()
    _follows = True
    _begin = torch.compiler.disable(Use._begin)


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


def _outputs(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and not isinstance(value, (torch.nn.Module, type, types.ModuleType)):
        if not isinstance(value, (tuple, list)):
            value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
        for item in value:
            yield from _outputs(item, depth - 1)


class _Model:
    """What the modules of one model share."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.group = origin.group
        self.passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()

    def _before_backward(self, reloads: int, _: object) -> None:
        task = torch._C._current_graph_task_id()
        if task not in self.passes:
            self.passes[task] = this = _Pass(self.group)
            torch.autograd.Variable._execution_engine.queue_callback(this)
            this.use.__enter__()
            del this  # a traceback must not keep it
        if reloads != self.origin.reloads:
            problem = "the weights were reloaded after the forward pass"
            remedy = "put it and the backward pass in one gpumem.use()"
            raise RuntimeError(f"{self.origin.path!r}: {problem}; {remedy}")

    def watch(self, result: Any, depth: int) -> None:
        """Have a backward pass begin a use when it reaches any of these outputs."""
        for tensor in _outputs(result, depth):
            if tensor.requires_grad:
                hook = functools.partial(self._before_backward, self.origin.reloads)
                # Writing to a view in place takes the view's own node out of the graph.
                for node in (tensor.grad_fn, getattr(tensor._base, "grad_fn", None)):
                    if node is not None:
                        node.register_prehook(hook)


_watch = torch.compiler.disable(_Model.watch)


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _outermost(model: _Model, function: Callable[..., Any], args: Any, options: Any) -> Any:
    with _Call(model.group):
        result = function(*args, **options)
        if _grad_enabled():
            _watch(model, result, _OUTPUT_DEPTH)
        return result


def _using(model: _Model, function: Callable[..., Any]) -> Callable[..., Any]:
    thread = model.group.thread

    @functools.wraps(function)
    def method(*args: Any, **options: Any) -> Any:
        if not thread.uses:
            return _outermost(model, function, args, options)
        if not _grad_enabled() or _is_compiling():
            return function(*args, **options)
        result = function(*args, **options)
        _watch(model, result, _OUTPUT_DEPTH)
        return result

    return method


@functools.cache
def _methods(kind: type) -> dict[str, Callable[..., Any]]:
    found: dict[str, Callable[..., Any]] = {}
    for base in reversed(kind.__mro__):
        own = not _GENERIC.match(base.__module__)
        for name, value in vars(base).items():
            if inspect.isfunction(value) and (name in _ALWAYS or (own and not _NEVER.match(name))):
                found[name] = value
            else:
                found.pop(name, None)
    return found


def _restore(attributes: dict[str, Any]) -> dict[str, Any]:
    """Take the shadowing attributes out of a module's."""
    for name, previous in attributes.pop(_SHADOWED, {}).items():
        attributes.pop(name, None)
        if previous is not None:
            attributes[name] = previous
    return attributes


def _state(module: Any) -> Any:
    state = module.__class__.__getstate__(module)
    return _restore(dict(state)) if isinstance(state, dict) else state


def _unbound(own: Callable[..., Any]) -> Callable[..., Any]:
    """An attribute that another library has put in a method's place, with a method's signature."""

    def function(_: object, /, *args: Any, **options: Any) -> Any:
        return own(*args, **options)

    shown = inspect.signature(own)
    first = inspect.Parameter("_", inspect.Parameter.POSITIONAL_ONLY)
    vars(function)["__signature__"] = shown.replace(parameters=[first, *shown.parameters.values()])
    return function


def _shadow(module: Any, model: _Model, is_root: bool) -> None:
    attributes = vars(module)
    methods = dict(_methods(module.__class__))
    if is_root or module._forward_pre_hooks or module._forward_hooks:  # as weight_norm has
        methods["_call_impl"] = type(module)._call_impl
    previous = {name: attributes.get(name) for name in (*methods, "__getstate__")}
    for name, function in methods.items():
        if (own := previous[name]) is not None:
            function = _unbound(own)
        attributes[name] = types.MethodType(_using(model, function), module)
    attributes["__getstate__"] = types.MethodType(_state, module)
    attributes[_SHADOWED] = previous


def unshadow(root: Any) -> None:
    for module in root.modules():
        _restore(vars(module))


def make_automatic(root: Any, origin: Origin) -> None:
    """Have a model, and each part of it that has shared weights, begin its own uses."""
    model = _Model(origin)
    for module in root.modules():
        if module is root or any(map(sharing_of, (*module.parameters(), *module.buffers()))):
            _shadow(module, model, module is root)
