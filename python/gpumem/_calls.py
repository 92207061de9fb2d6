# SPDX-License-Identifier: Apache-2.0
"""Making a PyTorch module begin uses by itself.

Each method that may touch the weights is shadowed by an attribute of the instance, which calls it
inside a use. Hooks would not do: they miss ``module.forward()``, and KeyboardInterrupt skips them.
The class stays what it was, and copies and pickles of the module have none of this.

This module imports PyTorch, so import it only where that is wanted.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import types
from collections.abc import Generator
from typing import Any, Callable

from ._backward import watch
from ._guard import guard_views, sharing_of, torch
from ._reload import Origin
from ._use import Use

_SHADOWED = "_gpumem_shadowed"  # in a module: what its own attributes of those names were
# Classes whose methods work on any model. Most leave the weights alone, so those named are enough.
_GENERIC = re.compile(
    r"torch\.nn\.modules\.(module|container)$|transformers\.(?!models\.)|huggingface_hub\."
    r"|diffusers\.(loaders|utils|configuration_utils|models\.modeling_utils)"
)
_ALWAYS = {"forward", "generate", "save_pretrained", "push_to_hub", "resize_token_embeddings"}
_NEVER = re.compile(r"_|[gs]et_(?!.*features)|(en|dis)able_|prepare_inputs|(extra_repr|train)$")

_is_compiling = torch.compiler.is_compiling
_grad_enabled = torch.is_grad_enabled


class _Call(Use):
    __slots__ = ()
    _follows = True
    _begin = torch.compiler.disable(Use._begin)


_guard_views = torch.compiler.disable(guard_views)


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _outermost(origin: Origin, function: Callable[..., Any], args: Any, options: Any) -> Any:
    with _Call(origin.group):
        result = function(*args, **options)
        if _grad_enabled():
            watch(origin, result)
        return _guard_views(result, "view")


def _using(origin: Origin, function: Callable[..., Any]) -> Callable[..., Any]:
    thread = origin.group.thread

    @functools.wraps(function)
    def method(*args: Any, **options: Any) -> Any:
        if not thread.uses:
            return _outermost(origin, function, args, options)
        if not _grad_enabled() or _is_compiling():
            return function(*args, **options)
        result = function(*args, **options)
        watch(origin, result)
        return result

    return method


def _using_each_step(origin: Origin, function: Callable[..., Any]) -> Callable[..., Any]:
    """For a generator. It holds nothing while it is suspended, which may be for good."""
    step = _using(origin, lambda resume, value: resume(value))

    @functools.wraps(function)
    def method(*args: Any, **options: Any) -> Generator[Any, Any, Any]:
        with contextlib.closing(function(*args, **options)) as inner:
            resume, value = inner.send, None
            while True:
                try:
                    item = step(resume, value)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, value = inner.send, (yield item)
                except Exception as error:
                    resume, value = inner.throw, error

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


def _shadow(module: Any, origin: Origin) -> None:
    attributes = vars(module)
    methods = {**_methods(module.__class__), "_call_impl": type(module)._call_impl}  # runs hooks
    previous = {name: attributes.get(name) for name in (*methods, "__getstate__")}
    for name, function in methods.items():
        wrap = _using_each_step if inspect.isgeneratorfunction(function) else _using
        if (own := previous[name]) is not None:
            function = _unbound(own)
        attributes[name] = types.MethodType(wrap(origin, function), module)
    attributes["__getstate__"] = types.MethodType(_state, module)
    attributes[_SHADOWED] = previous


def unshadow(root: Any) -> None:
    for module in root.modules():
        _restore(vars(module))


def make_automatic(root: Any, origin: Origin) -> None:
    """Have a model, and each part of it that has shared weights, begin its own uses."""
    for module in root.modules():
        if module is root or any(map(sharing_of, (*module.parameters(), *module.buffers()))):
            _shadow(module, origin)
