# SPDX-License-Identifier: Apache-2.0
"""What the tests of ``gpumem plan`` share."""

from __future__ import annotations

import csv
import io
import subprocess
import tempfile
import unittest
from pathlib import Path

import tap

PLAN = [str(tap.BUILDDIR / "tools/gpumem"), "plan"]


def parse(text: str) -> list[dict[str, str]]:
    return list(csv.DictReader(io.StringIO(text, newline="")))


class Case(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory(prefix="gpumem-test.")
        self.addCleanup(scratch.cleanup)
        self.scratch = Path(scratch.name)

    def plan(self, text: str | bytes, *options: str, status: int = 0) -> tuple[str, str]:
        """Run the command on ``text``, check its status, and return both of its outputs."""
        data = text.encode() if isinstance(text, str) else text
        done = subprocess.run([*PLAN, *options], input=data, capture_output=True, cwd=self.scratch)
        out, err = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
        self.assertEqual(status, done.returncode, err)
        self.assertNotRegex(err, "Sanitizer|runtime error:")
        return out, err

    def rows(self, text: str | bytes, *options: str) -> dict[str, dict[str, str]]:
        return {row["id"]: row for row in parse(self.plan(text, *options)[0])}

    def refuses(self, text: str | bytes, message: str, *options: str, status: int = 1) -> None:
        with self.subTest(message):
            out, err = self.plan(text, *options, status=status)
            self.assertIn(message, err)
            self.assertEqual("", out)
