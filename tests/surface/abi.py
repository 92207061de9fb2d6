# SPDX-License-Identifier: Apache-2.0
"""The binary interface: what the libraries export, and what a compiler makes of the headers."""

from __future__ import annotations

import dataclasses
import os
import platform
import re
import shlex
import subprocess
import tempfile
import unittest
from collections.abc import Iterator
from pathlib import Path

import tap

LIBRARY = "lib/.libs/libgpumem.so"
PRELOAD = "preload/.libs/libgpumem-run.so"


def output(*command: object, text: str = "") -> str:
    words = [str(word) for word in command]
    env = {**os.environ, "LC_ALL": "C"}
    done = subprocess.run(
        words, input=text, capture_output=True, errors="replace", env=env, check=False
    )
    assert not done.returncode, f"{shlex.join(words)} failed:\n{done.stderr}"
    return done.stdout


def need_toolchain() -> None:
    if not (tap.SRCDIR / "include/gpumem.h").exists():
        raise unittest.SkipTest("the headers are not in this bundle")


def strings(binary: str) -> list[str]:
    """The constant strings in something that was built."""
    need_toolchain()
    dump = output("readelf", "-p", ".rodata", tap.BUILDDIR / binary)
    return re.findall(r"^ *\[ *\w+\]  (.*)", dump, re.MULTILINE)


def exported(library: str) -> list[str]:
    """Each function and variable, with its version if it has one."""
    need_toolchain()
    listing = output("nm", "-D", "--defined-only", "--with-symbol-versions", tap.BUILDDIR / library)
    symbols = re.findall(r"^\w+ [^A] ([a-zA-Z]\S*)$", listing, re.MULTILINE)
    return [symbol for symbol in symbols if not symbol.endswith("@GPUMEM_PRIVATE")]


def compiler(*arguments: object, text: str) -> str:
    return output(*shlex.split(os.environ.get("CC", "cc")), "-xc", "-", *arguments, text=text)


@dataclasses.dataclass
class Entry:
    """One of DWARF's descriptions."""

    tag: str
    attributes: dict[str, str] = dataclasses.field(default_factory=dict)
    children: list[Entry] = dataclasses.field(default_factory=list)
    type: Entry | None = None

    @property
    def name(self) -> str:
        return self.attributes.get("name", "")

    def number(self, attribute: str) -> int:
        return int(self.attributes[attribute].split()[0], 0)


def read_dwarf(program: Path) -> list[Entry]:
    entries: dict[int, Entry] = {}
    parents: list[Entry] = []
    for line in output("readelf", "--debug-dump=info", program).splitlines():
        if start := re.match(r" *<(\d+)><(\w+)>: .*\(DW_TAG_(\w+)\)", line):
            depth, entry = int(start[1]), Entry(start[3])
            entries[int(start[2], 16)] = entry
            if depth:
                parents[depth - 1].children.append(entry)
            parents[depth:] = [entry]
        elif attribute := re.match(r" *<\w+> +DW_AT_(\w+) *: (?:\(.*\): )?(.*)", line):
            parents[-1].attributes[attribute[1]] = attribute[2].strip()
    for entry in entries.values():
        if "type" in entry.attributes:
            entry.type = entries[int(entry.attributes["type"].strip("<>"), 16)]
    return list(entries.values())


def declare(kind: Entry | None, name: str = "") -> str:
    """The C declaration of ``name``, with no names for parameters."""
    if kind is None:
        return f"void {name}".strip()
    if kind.tag == "pointer_type":
        wrap = kind.type and kind.type.tag in ("subroutine_type", "array_type")
        return declare(kind.type, f"(*{name})" if wrap else f"*{name}")
    if kind.tag in ("const_type", "volatile_type"):
        word = kind.tag.removesuffix("_type")
        if kind.type and kind.type.tag == "pointer_type":
            return declare(kind.type, f"{word} {name}")
        return f"{word} {declare(kind.type, name)}"
    if kind.tag == "array_type":
        for size in kind.children:
            has_count = "count" in size.attributes
            name += f"[{size.number('count') if has_count else size.number('upper_bound') + 1}]"
        return declare(kind.type, name)
    if kind.tag == "subroutine_type":
        parameters = [declare(each.type) if each.type else "..." for each in kind.children]
        return declare(kind.type, f"{name}({', '.join(parameters) or 'void'})")
    keywords = {"structure_type": "struct ", "union_type": "union ", "enumeration_type": "enum "}
    return f"{keywords.get(kind.tag, '')}{kind.name} {name}".strip()


def types(entries: list[Entry], prefix: str) -> Iterator[str]:
    for entry in entries:
        if entry.tag == "enumerator" and entry.name.lower().startswith(prefix):
            yield f"{entry.name}: {entry.number('const_value')}"
        if not entry.name.startswith(prefix):
            continue
        if entry.tag == "typedef":
            yield f"typedef {entry.name}: {declare(entry.type)}"
        if entry.tag in ("structure_type", "union_type") and entry.children:
            yield f"{declare(entry)}: {entry.number('byte_size')} bytes"
            for member in entry.children:
                # So that a reserved word can be given a use.
                if member.name != "reserved":
                    at = member.number("data_member_location") if entry.tag[0] == "s" else 0
                    yield f"{declare(entry)}.{member.name}: {declare(member.type)} at {at}"


def header_facts(headers: list[str], prefix: str, functions: list[str]) -> Iterator[str]:
    """Build and run a program that uses all that the headers have, and read its types back."""
    need_toolchain()
    if platform.machine() not in ("x86_64", "aarch64"):
        raise unittest.SkipTest("the record is of x86-64 and AArch64")
    source = "".join(f'#include "{tap.SRCDIR / "include" / header}"\n' for header in headers)
    defined = compiler("-E", "-dM", text=source)
    constants = re.findall(rf"^#define ({prefix.upper()}\w+) +\S", defined, re.MULTILINE)
    source += "#include <stdio.h>\n"
    source += "".join(f"__typeof__({name}) *probe_{name};\n" for name in functions)
    source += "int main(void) {\n"
    for name in constants:
        source += f'printf({name} < 0 ? "%s: %lld\\n" : "%s: 0x%llx\\n", '
        source += f'"{name}", (long long){name});\n'
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "probe")
        flags = ["-w", "-gdwarf-4", "-fno-eliminate-unused-debug-types"]
        compiler(*flags, "-o", program, text=source + "}\n")
        yield from output(program).splitlines()
        entries = read_dwarf(program)
    yield from types(entries, prefix)
    for entry in entries:
        if entry.tag == "variable" and entry.name.startswith("probe_") and entry.type:
            yield f"{entry.name.removeprefix('probe_')}: {declare(entry.type.type)}"


def symbols(_case: unittest.TestCase) -> Iterator[str]:
    for library in (LIBRARY, PRELOAD):
        name = Path(library).name
        for symbol in exported(library):
            yield f"{name} exports {symbol}"
        dynamic = output("readelf", "-d", tap.BUILDDIR / library)
        yield f"{name} soname: " + re.findall(r"soname: \[(.*)\]", dynamic)[0]


def library(_case: unittest.TestCase) -> Iterator[str]:
    functions = sorted({symbol.split("@")[0] for symbol in exported(LIBRARY)})
    return header_facts(["gpumem.h", "gpumem_plan.h"], "gpumem_", functions)


def ioctls(_case: unittest.TestCase) -> Iterator[str]:
    return header_facts(["gpumem_ioctl.h"], "gpumem_", [])


def protocol(_case: unittest.TestCase) -> Iterator[str]:
    return header_facts(["protocol.h"], "gm_wire_", [])
