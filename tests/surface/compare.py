#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""The public surface, as the built product shows it, against record/PART.txt.

A part is a set of facts, one to a line, so worded that a compatible change only adds lines. Where
a fact has a value, it follows ": ". With GPUMEM_TEST_RECORD=1, additions go into the record.
"""

from __future__ import annotations

import os
import unittest
from pathlib import Path

import tap
from surface import abi, mounted, package, programs

RECORD = Path(__file__).resolve().parent / "record"
HEAD = (
    "# SPDX-License-Identifier: Apache-2.0\n# Written by 'make record-surface'. Only add lines.\n"
)
PARTS = [
    abi.symbols,
    abi.library,
    abi.ioctls,
    abi.protocol,
    programs.options,
    programs.commands,
    mounted.xattrs,
    mounted.sys,
    mounted.metrics,
    mounted.listings,
    package.python,
]


def breaks(recorded: set[str], found: set[str]) -> list[str]:
    new = {fact.partition(": ")[0]: fact.partition(": ")[2] for fact in found - recorded}
    lines = []
    for fact in sorted(recorded - found):
        subject, _, value = fact.partition(": ")
        if subject in new:
            lines.append(f"  changed: {subject}: was '{value}', is now '{new[subject]}'")
        else:
            lines.append(f"  removed: {fact}")
    return lines


class Surface(unittest.TestCase):
    def compare(self, name: str, found: set[str]) -> None:
        path = RECORD / f"{name}.txt"
        recorded = {line for line in path.read_text().splitlines() if not line.startswith("#")}
        if broken := breaks(recorded, found):
            advice = f"Only additions are allowed: users depend on all of {path}."
            self.fail("\n".join(["the public surface is broken", *broken, advice]))
        added = [f"  added: {fact}" for fact in sorted(found - recorded)]
        if added and os.environ.get("GPUMEM_TEST_RECORD"):
            path.write_text(HEAD + "".join(f"{fact}\n" for fact in sorted(found)))
            print("\n".join(f"#{line}" for line in added))
        elif added:
            advice = "If these are there to stay, run 'make record-surface' and commit the record."
            self.fail("\n".join(["the public surface has grown", *added, advice]))


def add_case(part) -> None:
    def case(self: Surface) -> None:
        self.compare(part.__name__, set(part(self)))

    setattr(Surface, f"test_{part.__name__}", case)


for each in PARTS:
    add_case(each)
tap.main()
