#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""The manual and the shell's completion keep up with --help."""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path

import tap
from tools.rig import GPUMEM, Case

COMPLETE = """. "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _gpumem
printf '%s\\n' "${COMPREPLY[@]}"
"""


class Manual(Case):
    def source(self, name: str) -> Path:
        if not (tap.SRCDIR / name).exists():
            self.skipTest(f"{name} is not in this bundle")
        return tap.SRCDIR / name

    def commands(self) -> list[str]:
        names = re.findall(r"^  (\w+) ", self.out("--help"), re.MULTILINE)
        self.assertLess(15, len(names))
        return names

    def complete(self, *words: str) -> list[str]:
        command = ["bash", "-c", COMPLETE, str(self.source("tools/gpumem.bash")), GPUMEM, *words]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()

    def test_covers_every_command_and_option(self) -> None:
        manual = self.source("man/gpumem.1").read_text()
        for command in self.commands():
            self.assertRegex(manual, rf"\n\.Ss .*\b{command}\b")
            text = self.out(command, "--help")
            self.assertIn(f"\n  gpumem {command} ", text)
            self.assertEqual(text, self.out("help", command))
            if f".Xr gpumem-{command} 1" in manual:
                continue
            for option in re.findall(r"^ +(?:-\w, )?--([-\w]+)", text, re.MULTILINE):
                self.assertIn(f"Fl -{option}", manual)
            for column in re.findall(r"^  ([A-Z%]+) ", text, re.MULTILINE):
                self.assertRegex(manual, rf"\n\.It .*Li {column}")

    def test_a_mistake_is_one_line_of_text(self) -> None:
        mistakes = [[command, "--\x1b[1m\n"] for command in self.commands()]
        for words in (*mistakes, ["plan", "--timeout", "\x1b[1m\n"], ["plan", "a", "\x1b[1m\n"]):
            done = subprocess.run([GPUMEM, *words], capture_output=True, text=True, check=False)
            self.assertEqual(2, done.returncode)
            self.assertRegex(done.stderr, r"\Agpumem: .*\\x1b\[1m\\x0a.*--help'\n\Z")

    def test_completion(self) -> None:
        self.assertEqual(sorted(self.commands()), sorted(self.complete("")))
        self.assertEqual(["--free"], self.complete("evict", "--f"))
        self.assertEqual(["NAME,GENERATION"], self.complete("ls", "-o", "NAME,g"))
        self.assertEqual(["MAXHELD"], self.complete("df", "--users", "-s", "maxh"))
        self.assertIn("root", self.complete("who", "--user", "roo"))
        self.mount()
        self.assertEqual(["dev0"], self.complete("map", "de"))
        os.environ["GPUMEM_ROOT"] = str(self.scratch)
        self.assertEqual([], self.complete("map", "de"))


tap.main()
