# SPDX-License-Identifier: Apache-2.0
"""Copy-on-write for PyTorch tensors whose memory is mapped read-only.

PyTorch has no read-only tensors, and a write to such memory ends the process. So a shared tensor
gets a subclass whose in-place methods first move it to private memory. Its views get such a class
too, and are listed on the storage that they have in common, so that they all move together.

Parameters have no ``__torch_function__``, which would slow every operator of a forward pass and
turn off PyTorch's fused paths. Their views have one, to see ``out=`` and ``torch._foreach_*_``.

This module imports PyTorch, so import it only where that is wanted.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import sys
import warnings
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from ._buffer import Mapping
from ._dtypes import format_size
from ._format import CopyWarning
from ._use import Use

if TYPE_CHECKING:
    from ._reload import Origin

torch = importlib.import_module("torch")
_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter
_NO_DISPATCH = _Parameter.__torch_function__

# Methods whose names say "in place", but which leave the bytes alone.
_HARMLESS = """as_strided_ detach_ rename_ requires_grad_ set_ squeeze_ swapaxes_ swapdims_ t_
    transpose_ unsqueeze_"""
HARMLESS = set(_HARMLESS.split())
_OPERATORS = """__setitem__ __iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ifloordiv__ __imod__
    __ipow__ __iand__ __ior__ __ixor__ __ilshift__ __irshift__"""
_VIEWING = """__getitem__ adjoint as_strided broadcast_to chunk conj detach diagonal dsplit expand
    expand_as flatten hsplit moveaxis movedim narrow permute ravel reshape reshape_as select
    slice_inverse split split_with_sizes squeeze swapaxes swapdims t tensor_split transpose unbind
    unflatten unfold unsafe_chunk unsafe_split unsafe_split_with_sizes unsqueeze view view_as
    vsplit"""
VIEWING = set(_VIEWING.split())
_WRITING = {
    name
    for name in dir(_Tensor)
    if (name.endswith("_") and not name.startswith("_")) or name in _OPERATORS.split()
} - HARMLESS


class Kinds(NamedTuple):
    """The classes for a checkpoint's tensors."""

    parameter: type
    tensor: type
    view: type


class Notice:
    """The one warning for all the tensors of a checkpoint."""

    def __init__(self, path: str, written: list[str]) -> None:
        self.path = path
        self.written = written  # the names of those that no longer use the file
        self.given = False

    def give(self, name: str, size: int) -> None:
        if not self.given:
            warnings.warn(
                f"{self.path!r}: {name!r} is being written, so this process now has a private copy "
                f"of it, {format_size(size)}. So will it of any other tensor that it writes. The "
                "file does not change. Load with mode='copy' to copy them all at the start.",
                CopyWarning,
                stacklevel=4,
            )
            self.given = True


class _Sharing:
    """Kept on a file's storage: what it is, and the tensors that use it."""

    def __init__(
        self, notice: Notice, kinds: Kinds, origin: Origin | None, name: str, mapping: Mapping
    ) -> None:
        self.kinds = kinds
        self.origin = origin  # if its tensors begin uses by themselves
        self.group = mapping.group
        self.writable = mapping.writable
        self.saved: weakref.ref[Any] | None = None  # a copy on the host, while a saver has it
        self.name = name
        self.notice = notice
        self.users: list[weakref.ref[Any]] = []
        self.limit = 16

    def add(self, tensor: Any) -> Any:
        if len(self.users) > self.limit:
            self.users = [user for user in self.users if user() is not None]
            self.limit = 16 + 2 * len(self.users)
        self.users.append(weakref.ref(tensor))
        return tensor


def sharing_of(tensor: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        if not isinstance(tensor, _Tensor) or not torch._C._has_storage(tensor):
            return None
        return getattr(tensor.untyped_storage(), "_gpumem_sharing", None)


def make_private(tensor: Any) -> None:
    """If the tensor is on read-only memory, move it and all its views to a copy."""
    sharing = sharing_of(tensor)
    if sharing is None or sharing.writable:
        return
    cannot = f"{sharing.notice.path!r}: cannot write {sharing.name!r}, which is shared"
    if sharing.group.mappings[0].released:
        raise RuntimeError(f"{cannot} and released; call acquire() first, or load with mode='copy'")
    with torch._C.DisableTorchFunctionSubclass():
        shared = tensor.untyped_storage()
    sharing.notice.give(sharing.name, shared.nbytes())
    with torch._C.DisableTorchFunctionSubclass():
        try:
            with Use(sharing.group) if sharing.origin else contextlib.nullcontext():
                private = shared.clone()
        except RuntimeError as error:
            remedy = "free some memory, or load with mode='copy'"
            raise RuntimeError(f"{cannot}, and copying it failed; {remedy}") from error
        sharing.notice.written.append(sharing.name)
        for user in (tensor, *(reference() for reference in sharing.users)):
            if sharing_of(user) is sharing:
                with torch.inference_mode(user.is_inference()):
                    moved = torch.empty(0, dtype=user.dtype, device=user.device)
                    moved.set_(private, user.storage_offset(), user.shape, user.stride())
                    _Tensor.data.__set__(user, moved)


def _tensors(value: Any) -> Iterator[Any]:
    for item in value if isinstance(value, (tuple, list)) else (value,):
        if isinstance(item, _Tensor):
            yield item


def guard_views(result: Any, kind: str) -> Any:
    """Give that one of their :class:`Kinds` to those tensors of a result that are in a file."""
    for tensor in _tensors(result):
        if type(tensor) is _Tensor and (sharing := sharing_of(tensor)):
            tensor.__class__ = getattr(sharing.kinds, kind)
            sharing.add(tensor)
    return result


def _writer(name: str) -> Callable[..., Any]:
    method = getattr(_Tensor, name)

    def write(self: Any, *args: Any, **options: Any) -> Any:
        make_private(self)
        return method(self, *args, **options)

    return write


def _viewer(method: Callable[..., Any]) -> Callable[..., Any]:
    def view(self: Any, *args: Any, **options: Any) -> Any:
        result = method(self, *args, **options)
        return result if torch.compiler.is_compiling() else guard_views(result, "view")

    return view


def _view_property(name: str, traceable: Callable[[Any], Any]) -> property:
    """torch.compile would trace PyTorch's own getter as a read of this property, without end."""
    get = _viewer(getattr(_Tensor, name).__get__)
    return property(lambda self: traceable(self) if torch.compiler.is_compiling() else get(self))


def _set_data(self: Any, value: Any) -> None:
    old = sharing_of(self)
    _Tensor.data.__set__(self, value)
    if sharing := sharing_of(self):
        sharing.add(self)
    if old and sharing is not old and isinstance(self, _Parameter):  # as by model.half()
        old.notice.written.append(old.name)


def _detach(self: Any) -> Any:
    # torch.nn.Parameter(tensor) insists that this keeps the class.
    with torch._C.DisableTorchFunctionSubclass():
        return guard_views(_Tensor.detach(self), "tensor")


def _detach_parameter(self: Any) -> Any:
    # There too, but to any other caller a detached parameter must be no parameter.
    if torch.compiler.is_compiling():
        return _Tensor.detach(self)
    if sys._getframe(1).f_code is _Parameter.__new__.__code__:
        return _copy(self, requires_grad=False)
    return guard_views(_Tensor.detach(self), "view")


def _copy(self: Any, requires_grad: bool | None = None) -> Any:
    """Another tensor of the same class on the same memory."""
    wanted = self.requires_grad if requires_grad is None else requires_grad
    with torch._C.DisableTorchFunctionSubclass():
        twin = _Tensor._make_subclass(type(self), _Tensor.detach(self), wanted)
    if requires_grad is None:
        twin.__dict__.update(self.__dict__)
    return sharing.add(twin) if (sharing := sharing_of(twin)) else twin


def ordinary(self: Any) -> Any:
    """The same memory under PyTorch's own class, to be copied or printed."""
    with torch._C.DisableTorchFunctionSubclass():
        kind = _Parameter if isinstance(self, _Parameter) else _Tensor
        plain = _Tensor._make_subclass(kind, _Tensor.detach(self), self.requires_grad)
    plain.__dict__.update(self.__dict__)
    return plain


def _numpy(self: Any, **options: Any) -> Any:
    array = ordinary(self).numpy(**options)
    if array.ctypes.data == self.data_ptr() and sharing_of(self):
        array.flags.writeable = False
    return array


def dispatch(_: type, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
    options = options or {}
    if torch.compiler.is_compiling():
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **options)
    name = getattr(function, "__name__", "").partition(".")[0]
    written = list(_tensors(options.get("out")))
    if options.get("inplace") or (
        name.endswith("_") and not name.endswith("__") and name not in HARMLESS
    ):
        written += _tensors(args[0] if args else options.get("tensor"))
    for tensor in written:
        make_private(tensor)
    with torch._C.DisableTorchFunctionSubclass():
        return guard_views(function(*args, **options), "view")


_MEMBERS: dict[str, Any] = {
    **{name: _writer(name) for name in _WRITING},
    **{name: _viewer(getattr(_Tensor, name)) for name in VIEWING if name in dir(_Tensor)},
    "T": _view_property("T", lambda self: torch.permute(self, list(range(self.dim()))[::-1])),
    "mT": _view_property("mT", lambda self: torch.transpose(self, -2, -1)),
    "H": _view_property("H", torch.adjoint),
    "mH": _view_property("mH", torch.adjoint),
    "data": _view_property("data", torch.detach).setter(_set_data),
    "numpy": _numpy,
    "__copy__": _copy,
    "__deepcopy__": lambda self, memo: copy.deepcopy(ordinary(self), memo),
    "__reduce_ex__": lambda self, protocol: ordinary(self).__reduce_ex__(protocol),
    "__repr__": lambda self: repr(ordinary(self)),
    "__format__": lambda self, spec: format(ordinary(self), spec),
    "__torch_function__": _NO_DISPATCH,
    "__module__": __name__,
}
# PyTorch tests ``type(x) in (Tensor, Parameter)`` to find tensors that need no special handling,
# and compiled code fails on any other. These need none, so each class compares equal to its base.
Plain = type(
    "Plain",
    (type(_Parameter),),
    {
        "__eq__": lambda cls, other: other is cls or other is cls.__base__,
        "__hash__": type.__hash__,
    },
)
PARAMETER_MEMBERS = {**_MEMBERS, "detach": _detach_parameter}
TENSOR_MEMBERS = {**_MEMBERS, "detach": _detach}
VIEW_MEMBERS = {**_MEMBERS, "__torch_function__": classmethod(dispatch)}
KINDS = Kinds(
    Plain("SharedParameter", (_Parameter,), PARAMETER_MEMBERS),
    Plain("SharedTensor", (_Tensor,), TENSOR_MEMBERS),
    Plain("SharedView", (_Tensor,), VIEW_MEMBERS),
)


def guard(
    notice: Notice, kinds: Kinds, origin: Origin | None, tensor: Any, name: str, mapping: Mapping
) -> None:
    """Make a tensor copy-on-write, unless it is writable. It must have a storage of its own."""
    sharing = _Sharing(notice, kinds, origin, name, mapping)
    tensor.untyped_storage()._gpumem_sharing = sharing
    tensor.__class__ = kinds.tensor
    sharing.add(tensor)


def parameter(tensor: Any, requires_grad: bool) -> Any:
    """A parameter on a tensor's memory, guarded if the tensor is."""
    sharing = sharing_of(tensor)
    kind = sharing.kinds.parameter if sharing else _Parameter
    made = _Tensor._make_subclass(kind, tensor, requires_grad)
    return sharing.add(made) if sharing else made


def _before_step(optimizer: Any, *_: object) -> None:
    """Optimizers' foreach and fused kernels write without calling a tensor's methods."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is not None:
                for tensor in (weight, *optimizer.state.get(weight, {}).values()):
                    if type(tensor) in (_Tensor, _Parameter):  # as after own.data = shared
                        make_private(tensor)


importlib.import_module("torch.optim.optimizer").register_optimizer_step_pre_hook(_before_step)
