# SPDX-License-Identifier: Apache-2.0
"""What the daemon and the command take on their command lines."""

from __future__ import annotations

import re
import subprocess
import unittest
from collections.abc import Iterator

import tap
from surface.abi import output

DAEMON = tap.BUILDDIR / "fs/gpumemfs"
COMMAND = tap.BUILDDIR / "tools/gpumem"

# The help names neither these options nor every form of a value, so each is tried.
WORDS = """
    ro rw suid nosuid dev nodev exec noexec sync async dirsync noatime relatime allow_other
    allow_root auto_unmount debug context=c fsname=n max_read=4096 subtype=t default_permissions
    defaults auto noauto nofail _netdev user users x-systemd.automount comment=c
    driver=auto driver=cuda driver=emu driver=/a/path devices=0:GPU-1 split=1G:2G/50% chardev=none
    share=writers share=readers size=4096 size=512m size=512MiB size=1.5G size=2GB size=80% swap=0
    wait=0.5 wait=30s
"""
FLAG = re.compile(r"^ +(?:(-\w), )?(--[-\w]+)( [A-Z]\S*)?", re.MULTILINE)


def attempt(*words: object) -> subprocess.CompletedProcess[str]:
    """With --help at the end, a program reads its options and does nothing."""
    command = [*map(str, words), "--help"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def flags(name: str, words: list[object], text: str) -> Iterator[str]:
    """Those in the help that the program really knows."""
    for brief, full, value in FLAG.findall(text):
        for flag in filter(None, (brief, full)):
            complaint = attempt(*words, flag, *(["1"] if value else [])).stderr
            if not re.search("unknown (option|flag)", complaint):
                yield f"{name} {flag}: {'takes a value' if value else 'a switch'}"


def options(_case: unittest.TestCase) -> Iterator[str]:
    text = output(DAEMON, "--help")
    yield from flags("gpumemfs", [DAEMON], text)
    for name, value in re.findall(r"^  (\w+)(=?)", text, re.MULTILINE):
        yield f"-o {name}: {'takes a value' if value else 'a switch'}"
    for word in WORDS.split():
        if not attempt(DAEMON, "-o", word).returncode:
            yield f"accepts {word}"


def commands(_case: unittest.TestCase) -> Iterator[str]:
    for command in re.findall(r"^  (\w+) ", output(COMMAND, "--help"), re.MULTILINE):
        text = output(COMMAND, command, "--help")
        yield f"gpumem {command}"
        yield from flags(f"gpumem {command}", [COMMAND, command], text)
        for column in re.findall(r"^  ([A-Z][-_A-Z%]*) ", text.partition("Columns:")[2], re.M):
            yield f"gpumem {command} column {column}"
