# SPDX-License-Identifier: Apache-2.0
"""The Python package: its names, and how each may be called."""

from __future__ import annotations

import dis
import importlib
import inspect
import unittest
from collections.abc import Iterator

import tap

PROTOCOLS = [
    "__enter__",
    "__exit__",
    "__len__",
    "__iter__",
    "__getitem__",
    "__fspath__",
    "__dlpack__",
    "__dlpack_device__",
    "__cuda_array_interface__",
    "__array_interface__",
    "__array__",
]


def signature(name: str, function: object) -> Iterator[str]:
    """A line for each parameter, so that a new optional one is an addition and no other is."""
    parameters = list(inspect.signature(function).parameters.values())
    if "." in name:
        del parameters[0]  # self
    plain = [
        each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    yield f"{name} needs: ({', '.join(each.name for each in plain if each.default is each.empty)})"
    for position, each in enumerate(parameters):
        place = f" {position}" if each.kind <= each.POSITIONAL_OR_KEYWORD else ""
        default = "" if each.default is each.empty else f", default {each.default!r}"
        label = each.name if each in plain else each.kind.description
        yield f"{name}({label}): {each.kind.description}{place}{default}"


def members(kind: type) -> set[str]:
    """With those that an instance gets only once it is made."""
    made = vars(kind).get("__init__")
    steps = dis.get_instructions(made) if made else ()
    assigned = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return {*vars(kind), *getattr(kind, "__annotations__", ()), *assigned}


def class_facts(name: str, kind: type) -> Iterator[str]:
    for base in kind.__mro__[1:]:
        if base.__name__ not in ("object", "Generic") and not base.__name__.startswith("_"):
            yield f"{name} is a {base.__name__}"
    for position, field in enumerate(getattr(kind, "_fields", ())):
        yield f"{name} field {field}: {position}"
    for base in kind.__mro__:
        if not base.__module__.startswith("gpumem"):
            continue
        for member in members(base):
            if member.startswith("_") and member not in PROTOCOLS:
                continue
            value = getattr(kind, member, None)
            if inspect.isfunction(value):
                yield from signature(f"{name}.{member}", value)
            else:
                yield f"{name}.{member}: attribute"


def python(_case: unittest.TestCase) -> Iterator[str]:
    if tap.SANITIZER:
        raise unittest.SkipTest("the interpreter cannot load a library built with a sanitizer")
    gpumem = importlib.import_module("python.rig").gpumem
    for name in gpumem.__all__:
        value = getattr(gpumem, name)
        yield f"{name}: {'class' if inspect.isclass(value) else 'function'}"
        yield from class_facts(name, value) if inspect.isclass(value) else signature(name, value)
