# SPDX-License-Identifier: Apache-2.0
"""What a mount shows: attributes, sys/ and metrics, and the JSON that the command makes of them."""

from __future__ import annotations

import contextlib
import json
import os
import re
import stat
import unittest
from collections.abc import Iterator
from pathlib import Path

import tap
from surface import abi, programs

from fs import mount

PREFIX = "user.gpumem."
JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array"}


def start(case: unittest.TestCase) -> Path:
    """A mount on which something of each kind has happened, with files of either size left."""
    root = mount.start(case, "emu_devices=1,size=16M").root
    large = root / "dev0/large"
    for name, size in (("large", 3 << 20), ("small", 1000), ("draft", 1)):
        (root / "dev0" / name).write_bytes(bytes(size))
    for name, value in (("state", b"swapped"), ("pin", b"1"), ("pin", b"0"), ("pin", b"1")):
        os.setxattr(large, PREFIX + name, value)
    os.setxattr(root / "dev0/draft", PREFIX + "pin", b"1")
    with case.assertRaises(OSError):
        os.truncate(root / "dev0/draft", 16 << 20)
    abi.output(tap.BUILDDIR / "examples/counter", root / "dev0/attached")
    (root / "dev0/draft").rename(root / "dev0/final")
    (root / "dev0/final").unlink()
    case.assertTrue(mount.eventually(lambda: '"free"' in (root / "sys/events").read_text()))
    # Spare memory goes by itself after a while, so it would show only at times.
    abi.output(programs.COMMAND, "compact", root / "dev0")
    return root


def members(label: str, value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for key, member in value.items():
            yield from members(f"{label} {key}", member)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for member in value:
            yield from members(f"{label}[]", member)
    elif value is not None:
        yield f"{label}: {JSON_TYPES[type(value)]}"


def xattrs(case: unittest.TestCase) -> Iterator[str]:
    # Not all are listed, so try every word that ends a string in the daemon.
    ends = {re.split("[^a-z_]", text)[-1] for text in abi.strings("fs/gpumemfs")}
    names = {PREFIX + word[i:] for word in ends for i in range(len(word))}
    root = start(case)
    (root / "dev0/folder").mkdir()
    for kind, path in (("file", root / "dev0/small"), ("directory", root / "dev0/folder")):
        listed = os.listxattr(path)
        for name in names | set(listed):
            with contextlib.suppress(OSError):
                value = os.getxattr(path, name)
                yield f"{kind} {name}: {'listed' if name in listed else 'unlisted'}"
                os.setxattr(path, name, value)
                yield f"{kind} {name} can be set"


def contents(name: str, path: Path) -> Iterator[str]:
    for line in path.read_text().splitlines():
        if line.startswith("{"):
            record = json.loads(line)
            kind = record.get("event") or record.get("kind") or ""
            yield from members(f"{name} {kind}".strip(), record)
        elif line.isdigit():
            yield f"{name} is a number"
        else:
            yield f"{name} key {line.split()[0]}"


def sys(case: unittest.TestCase) -> Iterator[str]:
    root = start(case)
    for path in sorted((root / "sys").rglob("*")):
        name = re.sub("GPU-[-0-9a-f]+", "UUID", str(path.relative_to(root)))
        yield f"{name}: {stat.filemode(path.lstat().st_mode)}"
        if path.is_symlink():
            yield f"{name} leads to {os.readlink(path)}"
        elif path.is_file() and path.name not in ("ctl", "metrics"):
            yield from contents(name, path)


def metrics(case: unittest.TestCase) -> Iterator[str]:
    text = (start(case) / "sys/metrics").read_text()
    for name, kind in re.findall(r"^# TYPE (\w+) (\w+)", text, re.MULTILINE):
        yield f"{name}: {kind}"
    for name, labels in re.findall(r"^(\w+)\{(.*)\} ", text, re.MULTILINE):
        for label in re.findall(r'(\w+)="(?:\\.|[^"])*"', labels):
            yield f"{name} label {label}"


def listings(case: unittest.TestCase) -> Iterator[str]:
    root = start(case)
    small = root / "dev0/small"
    with small.open("rb"):
        for command, path in (("ls", root), ("df", root), ("stat", small), ("who", root)):
            text = abi.output(programs.COMMAND, command, "--json", path)
            yield from members(f"gpumem {command} --json", json.loads(text))
