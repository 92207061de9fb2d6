# SPDX-License-Identifier: Apache-2.0
"""PyTorch tensors that begin a use for each operation, and saving them.

These are the classes of :mod:`._guard`, and more. Tensors and views see every operation through
``__torch_function__``. Parameters cannot afford one, so only their methods and operators do.

This module imports PyTorch, so import it only where that is wanted.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import weakref
from collections.abc import Iterator
from typing import Any, Callable

from . import _guard
from ._backward import watch
from ._guard import sharing_of, torch
from ._use import Group, Use

_Tensor = torch.Tensor

# What neither reads nor writes a tensor's bytes.
_DESCRIBING = """__get__ __set__ __delete__ __len__ __hash__ __dir__ __copy__ __dlpack_device__
    __dlpack__ _is_view _typed_storage as_subclass const_data_ptr data_ptr dim dim_order
    element_size empty_like get_device has_names is_complex is_conj is_contiguous is_floating_point
    is_inference is_neg is_pinned is_same_size is_set_to is_shared is_signed ndimension nelement
    new_empty new_full new_ones new_tensor new_zeros numel ones_like rand_like randn_like
    register_hook register_post_accumulate_grad_hook retain_grad size storage storage_offset
    storage_type stride untyped_storage zeros_like _has_compatible_shallow_copy_type backward"""
_MAY_COPY = {"__getitem__", "flatten", "ravel", "reshape", "reshape_as"}
_IDLE = {*_DESCRIBING.split(), *_guard.HARMLESS, *_guard.VIEWING} - _MAY_COPY
_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_SPECIAL = """abs array bool complex contains deepcopy eq float format ge getitem gt index int
    invert le lt ne neg pos repr reversed setitem"""


def _sharings(value: Any) -> Iterator[Any]:
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from _sharings(item)
    elif (sharing := sharing_of(value)) and sharing.origin:
        yield sharing


def _use_of(*values: Any) -> contextlib.AbstractContextManager[Any]:
    groups = {found.group for found in _sharings(values) if not found.origin.group.thread.uses}
    if len(groups) > 1:
        return Use(Group(mapping for group in groups for mapping in group.mappings))
    return Use(groups.pop()) if groups else contextlib.nullcontext()


def _operate(function: Callable[..., Any], args: Any, options: Any) -> Any:
    """Call a function that reads its arguments, as its backward pass may too."""
    values = (*args, *options.values())
    with _use_of(values):
        result = function(*args, **options)
        if torch.is_grad_enabled() and isinstance(result, (_Tensor, tuple)):
            for origin in {sharing.origin for sharing in _sharings(values)}:
                watch(origin, result)
        return result


def _changes_nothing(tensor: Any, *args: Any, **options: Any) -> bool:
    """Whether ``tensor.to()`` would return the tensor, as when a pipeline places its model."""
    if options.get("copy") or any(arg is True or isinstance(arg, _Tensor) for arg in args):
        return False
    options = {key: value for key, value in options.items() if key != "copy"}
    device, dtype, _, layout = torch._C._nn._parse_to(*args[:3], **options)
    if device is not None and device.type == "cuda" and device.index is None and tensor.is_cuda:
        device = torch.device("cuda", torch.cuda.current_device())
    return device in (None, tensor.device) and dtype in (None, tensor.dtype) and layout is None


def _is_idle(name: str, args: Any, options: Any) -> bool:
    return name in _IDLE or (
        name == "to" and isinstance(args[0], _Tensor) and _changes_nothing(*args, **options)
    )


def _using(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def use(*args: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or _is_idle(name, args, options):
            return method(*args, **options)
        return _operate(method, args, options)

    return use


def _reflected(name: str) -> Callable[..., Any]:
    """Python prefers a subclass's reflected operator, but ``x / w`` must round as it always did."""
    forward, backward = getattr(_Tensor, f"__{name}__"), getattr(_Tensor, f"__r{name}__")
    return lambda self, x: forward(x, self) if isinstance(x, _Tensor) else backward(self, x)


def _dispatch(kind: type, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
    options = options or {}
    if torch.compiler.is_compiling() or _is_idle(getattr(function, "__name__", ""), args, options):
        return _guard.dispatch(kind, function, types, args, options)
    return _operate(lambda *a, **o: _guard.dispatch(kind, function, types, a, o), args, options)


class Loading(torch.overrides.TorchFunctionMode):  # type: ignore[misc, name-defined]
    """Sees every operation while a library finishes loading a model, whatever it does then.

    ``read`` gives a stored tensor by name. That spares transformers' comparison of tied weights
    the room that a use would need.
    """

    def __init__(self, read: Callable[[str], Any]) -> None:
        super().__init__()
        self.read = read

    def _stored(self, tensor: Any) -> Any:
        if (sharing := sharing_of(tensor)) and sharing.origin and tensor.is_contiguous():
            stored = self.read(sharing.name)
            if (stored.dtype, stored.numel()) == (tensor.dtype, tensor.numel()):
                return stored.view(tensor.shape)
        return None

    def __torch_function__(self, function: Any, _: Any, args: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function is torch.equal and len(args) == 2 and all(map(sharing_of, args)):
            one, other = map(self._stored, args)
            if one is not None and other is not None:
                return torch.equal(one, other)
        return _using(getattr(function, "__name__", ""), function)(*args, **options)


def _on_host(tensor: Any) -> Any:
    """An ordinary copy, for a saver that reads the bytes later. Tied tensors stay tied."""
    plain, sharing = _guard.ordinary(tensor), sharing_of(tensor)
    if sharing is None or sharing.origin is None:
        return plain
    shared = plain.untyped_storage()
    if (storage := sharing.saved and sharing.saved()) is None:
        storage = torch.UntypedStorage(shared.nbytes(), device="cpu")
        storage._gpumem_location = str(plain.device)
        sharing.saved = weakref.ref(storage)
    with _use_of(tensor):
        storage.copy_(shared)
    moved = torch.empty(0, dtype=plain.dtype, device="cpu")
    moved.set_(storage, plain.storage_offset(), plain.shape, plain.stride())
    copy = _Tensor._make_subclass(type(plain), moved, plain.requires_grad)
    copy.__dict__.update(plain.__dict__)
    return copy


def _numpy(self: Any, **options: Any) -> Any:
    """A copy, since an array cannot begin a use."""
    with _use_of(self):
        array = _guard.ordinary(self).numpy(**options)
        if array.ctypes.data == self.data_ptr() and sharing_of(self):
            array = array.copy()
            array.flags.writeable = False
    return array


def _members(inherited: dict[str, Any]) -> dict[str, Any]:
    members = {**inherited, "numpy": _numpy}
    members["__reduce_ex__"] = lambda self, protocol: _on_host(self).__reduce_ex__(protocol)
    for name in ("__deepcopy__", "__repr__", "__format__"):
        members[name] = _using(name, members[name])
    return members


def _parameter_members() -> dict[str, Any]:
    members = dict(_guard.PARAMETER_MEMBERS)
    names = {name for name in dir(_Tensor) if not name.startswith("_")} - {"numpy"}
    names |= {f"__{name}__" for name in _SPECIAL.split()}
    names |= {f"__{kind}{name}__" for name in _BINARY.split() for kind in ("", "i")}
    for name in names - _IDLE - {"__deepcopy__", "__repr__", "__format__"}:
        method = members.get(name) or inspect.getattr_static(_Tensor, name, None)
        if inspect.isfunction(method) or (inspect.ismethoddescriptor(method) and callable(method)):
            members[name] = _using(name, method)
    for name in _BINARY.split():
        members[f"__r{name}__"] = _using(name, _reflected(name))
    return {**_members(members), "__hash__": _Tensor.__hash__}


_DISPATCH: dict[str, Any] = {"__torch_function__": classmethod(_dispatch)}
KINDS = _guard.Kinds(
    _guard.Plain("SwappableParameter", (torch.nn.Parameter,), _parameter_members()),
    _guard.Plain("SwappableTensor", (_Tensor,), {**_members(_guard.TENSOR_MEMBERS), **_DISPATCH}),
    _guard.Plain("SwappableView", (_Tensor,), {**_members(_guard.VIEW_MEMBERS), **_DISPATCH}),
)


class _Step(tuple[Any, ...]):
    """An optimizer's arguments, with a use that lasts as long as ``step()`` keeps them."""

    use: contextlib.AbstractContextManager[Any]

    def __del__(self) -> None:
        self.use.__exit__(None, None, None)


def _before_step(optimizer: Any, args: Any, options: Any) -> Any:
    """Read-only weights have become private by now. No hook would run after a step that fails."""
    if torch.compiler.is_compiling():
        return None
    weights = [w for group in optimizer.param_groups for w in group["params"] if w.grad is not None]
    if isinstance(use := _use_of(weights), contextlib.nullcontext):
        return None
    step = _Step(args)
    step.use = use
    use.__enter__()
    return step, options


importlib.import_module("torch.optim.optimizer").register_optimizer_step_pre_hook(_before_step)


def _saving(flatten: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(flatten)
    def wrapped(tensors: Any, *args: Any, **options: Any) -> Any:
        if isinstance(tensors, dict):
            with _use_of(*tensors.values()):
                tensors = {k: _on_host(t) if sharing_of(t) else t for k, t in tensors.items()}
        return flatten(tensors, *args, **options)

    return wrapped


def _prepare_savers() -> None:
    # torch.save() records for a copy the device that the tensor is on.
    torch.serialization.register_package(
        -1, lambda storage: getattr(storage, "_gpumem_location", None), lambda *_: None
    )
    # safetensors reads memory by its address. Its public functions may have been imported by name.
    with contextlib.suppress(ImportError):
        saver = importlib.import_module("safetensors.torch")
        for name in ("_flatten", "_flatten_as_ptr"):
            if hasattr(saver, name):
                setattr(saver, name, _saving(getattr(saver, name)))


_prepare_savers()
