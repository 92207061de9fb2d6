# SPDX-License-Identifier: Apache-2.0
"""The product's sources and what was built from them, as facts that a test can ask about."""

from __future__ import annotations

import functools
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import tap

LAYERS = (
    "common",
    "include",
    "core",
    "plan",
    "cuda",
    "cuda/emu",
    "fs",
    "lib",
    "tools",
    "preload",
    "python",
)

_COMMENT_OR_LITERAL = re.compile(
    r"""/\*.*?\*/|//[^\n]*|("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')""", re.S
)


class Symbols(NamedTuple):
    defined: frozenset[str]
    needed: frozenset[str]


def require() -> None:
    """Skip the script where there is no tree to look at, as in the selftest bundle."""
    if not (tap.SRCDIR / "core/core.h").exists():
        tap.skip_all("no source tree")
    if not shutil.which("nm") or not shutil.which("readelf"):
        tap.skip_all("no binutils")


def layer_of(file: str) -> str:
    """The innermost layer that holds a file, or else its folder."""
    holding = [layer for layer in LAYERS if file.startswith(f"{layer}/")]
    return max(holding, key=len, default=file.rpartition("/")[0])


def files(*layers: str, pattern: str = "*.[ch]") -> list[str]:
    """Paths from the top of the tree, in the layers named or else in all."""
    return sorted(
        file
        for layer in layers or LAYERS
        for file in (str(p.relative_to(tap.SRCDIR)) for p in (tap.SRCDIR / layer).rglob(pattern))
        if "/build" not in file and layer_of(file) == layer_of(f"{layer}/")
    )


@functools.cache
def code(file: str) -> str:
    """A file's text, and for C without its comments."""
    text = (tap.SRCDIR / file).read_text()
    if file.endswith(".py"):
        return text
    return _COMMENT_OR_LITERAL.sub(lambda match: match[1] or " ", text)


def words(file: str) -> list[str]:
    return re.findall(r"\b[A-Za-z_]\w*", code(file))


def includes(file: str) -> list[str]:
    return re.findall(r'^\s*#\s*include\s*["<](.*?)[">]', code(file), re.M)


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _object(source: str) -> Path:
    """Automake may put a target's name in front, and libtool a folder. Old ones may lie about."""
    folder, stem = (tap.BUILDDIR / source).parent, Path(source).stem
    found = [
        path
        for pattern in (f"{stem}.o", f"*-{stem}.o", f".libs/{stem}.o", f".libs/*-{stem}.o")
        for path in folder.glob(pattern)
        if not path.name.startswith("tests_")
    ]
    if not found:
        raise AssertionError(f"{source} is built into nothing")
    return max(found, key=lambda path: path.stat().st_mtime)


@functools.cache
def symbols(source: str) -> Symbols:
    """The global symbols of a C file's object, with libc's variants under their plain names."""
    defined, needed = set(), set()
    for line in _output("nm", "-gP", _object(source)).splitlines():
        name, kind = line.split()[:2]
        if kind in "Uw":
            needed.add(re.sub(r"^__(\w+)_(?:chk|2)$", r"\1", name).removesuffix("64"))
        # Leave out a sanitizer's, the compiler's, and the weak one of common/lock.h.
        elif kind not in "VW" and not name.startswith(("__", ".")):
            defined.add(name)
    return Symbols(frozenset(defined), frozenset(needed))


def binary(path: str) -> Path:
    """A program or library of the build tree, past libtool's wrapper."""
    plain = tap.BUILDDIR / path
    hidden = plain.parent / ".libs" / plain.name
    return hidden if hidden.exists() else plain


def libraries(path: str) -> set[str]:
    """What the dynamic linker loads for a binary, such as ``libc``."""
    return set(re.findall(r"\(NEEDED\).*\[(.*?)\.so", _output("readelf", "-dW", binary(path))))


def dynamic_symbols(path: str) -> dict[str, str]:
    """Each name that a binary exports or imports, with nm's letter for it."""
    lines = map(str.split, _output("nm", "-DP", binary(path)).splitlines())
    return {name.partition("@")[0]: kind for name, kind, *_ in lines}
