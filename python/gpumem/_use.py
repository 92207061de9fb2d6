# SPDX-License-Identifier: Apache-2.0
"""Uses: the spans of time in which swappable memory is certain to be mapped.

The library counts them. This adds what only Python knows: which thread may be waiting for which,
and the private tensors that have to change together with a reloaded file.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _native
from ._native import Deadline, call, lib

if TYPE_CHECKING:
    from ._buffer import Mapping
    from ._reload import Change


class Terms(NamedTuple):
    """How the caller asked for files to be held."""

    swappable: bool = False
    timeout: float | None = None
    follow: bool = False

    @property
    def leased(self) -> bool:
        """Whether to attach without room. A firm attach with a timeout is a lease at first."""
        return self.swappable or self.timeout is not None

    @property
    def automatic(self) -> bool:
        """Whether models and tensors have to begin uses by themselves."""
        return self.swappable or self.follow


FIRM = Terms()


def terms_of(swappable: bool, timeout: float | None, follow: bool = False, mode: str = "") -> Terms:
    Deadline(timeout, 0)
    if mode == "copy" and (swappable or follow):
        option = "swappable" if swappable else "follow"
        raise ValueError(f"mode='copy' keeps no file attached, so it cannot have {option}=True")
    return Terms(bool(swappable), timeout, bool(follow))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.uses: list[None] = []


class Group:
    """Mappings that are used together."""

    def __init__(self, mappings: Iterable[Mapping]) -> None:
        self.mappings = tuple(dict.fromkeys(mappings))
        pointers = [mapping._as_parameter_ for mapping in self.mappings]
        self.pointers = bytes((ctypes.c_void_p * len(pointers))(*pointers))
        self.follows = any(mapping.terms.follow for mapping in self.mappings)
        self.quick = None if self.follows else self.pointers
        self.thread = _Thread()

    @property
    def timeout(self) -> float | None:
        given = (mapping.terms.timeout for mapping in self.mappings)
        return min((timeout for timeout in given if timeout is not None), default=None)

    def meets(self, other: Group) -> bool:
        return not set(self.mappings).isdisjoint(other.mappings)


#: The uses under way. Each value is ``thread.uses`` of its group, in the thread that began it.
_open: dict[Use, list[None]] = {}
#: Reloads whose private tensors may still be the old ones.
unsettled: set[Change] = set()

if TYPE_CHECKING:

    class _Base:
        def __enter__(self) -> Any: ...
        def __exit__(self, *_: object) -> None: ...

else:
    _Base = _native.use_type(object.__basicsize__, _open, unsettled)


def _forget_uses() -> None:
    """A forked child has none of the memory, so its calls must begin a use, and fail."""
    for uses in _open.values():
        uses.clear()


os.register_at_fork(after_in_child=_forget_uses)


def uses_of(group: Group) -> list[Use]:
    """The uses under way, in any thread, of any of a group's mappings."""
    return [use for use in _open.copy() if use._group.meets(group)]


def is_inside() -> bool:
    """Whether this thread is inside any use."""
    return any(use._group.thread.uses for use in _open.copy())


class Use(_Base):
    """A use that the package begins by itself, for one operation on the weights as they are."""

    __slots__ = ("_group",)

    #: Whether a new version is taken first, if the weights follow their path.
    _follows = False
    #: Whether its thread may be waiting for other threads' automatic uses, as with a streamer.
    _has_helpers = False

    def __init__(self, group: Group) -> None:
        self._group = group

    def _timeout(self) -> float | None:
        return self._group.timeout

    def _is_helper(self) -> bool:
        return any(use._has_helpers for use in uses_of(self._group))

    def _begin(self) -> None:
        group = self._group
        deadline = Deadline(self._timeout(), _native.FOREVER)
        helper = self._is_helper()
        if group.follows and self._follows and not helper:
            for reference in {mapping.origin for mapping in group.mappings if mapping.terms.follow}:
                if reference is not None and (origin := reference()) is not None:
                    origin.follow()
        flags = _native.NESTED if helper else 0
        call(lib.gm_py_use_begin, self, group.pointers, len(group.mappings), flags, deadline)
        for change in unsettled.copy():
            if change.group.meets(group):
                change.settle()

    def __reduce__(self) -> str:
        raise TypeError("a use cannot be copied or pickled")
