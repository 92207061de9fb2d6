#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""sys/metrics."""

from __future__ import annotations

import re
import shutil
import subprocess

import tap
from tools.rig import MIB, Case

SAMPLE = re.compile(r'gpumem_(\w+)\{device="dev(\d)",uuid="GPU-[-\w]+"(?:,le="(.+)")?\} (\S+)')


class Metrics(Case):
    def setUp(self) -> None:
        super().setUp()
        self.mount("split=32M:32M")
        path = self.make("secret", 2 * MIB)
        self.out("evict", path)
        self.out("pin", path)

    def text(self) -> str:
        return (self.fs.root / "sys/metrics").read_text()

    def samples(self, device: int) -> dict[tuple[str, str | None], float]:
        found = {}
        for line in self.text().splitlines():
            match = SAMPLE.fullmatch(line)
            self.assertTrue(match or line.startswith("# "), line)
            if match and int(match[2]) == device:
                found[match[1], match[3]] = float(match[4])
        return found

    def test_cover_every_counter(self) -> None:
        self.out("compact")
        for device in 0, 1:
            samples = self.samples(device)
            for line in (self.fs.root / f"sys/dev{device}/stats").read_text().splitlines():
                key, value = line.split()
                name = key if (key, None) in samples else f"{key}_total"
                self.assertEqual(int(value), samples[name, None], key)
        self.assertNotIn("secret", self.text())

    def test_histograms(self) -> None:
        samples = self.samples(0)
        for kind in "allocation", "swap_in", "swap_out":
            name = f"{kind}_duration_seconds"
            buckets = [(float(le), n) for (key, le), n in samples.items() if le and name in key]
            self.assertEqual(1, samples[f"{name}_count", None])
            took = samples[f"{name}_sum", None]
            self.assertEqual([(le, float(took <= le)) for le, _ in sorted(buckets)], buckets)
            self.assertEqual(0, self.samples(1)[f"{name}_count", None])

    def test_attaches_are_timed(self) -> None:
        self.assertEqual(0, self.samples(0)["attach_duration_seconds_count", None])
        source = self.scratch / "source"
        source.write_bytes(bytes(16 * MIB))
        self.out("load", source, self.dev)
        self.assertEqual(1, self.samples(0)["attach_duration_seconds_count", None])

    def test_promtool(self) -> None:
        if not shutil.which("promtool"):
            self.skipTest("no promtool")
        command = ["promtool", "check", "metrics"]
        done = subprocess.run(command, input=self.text(), capture_output=True, text=True)
        self.assertEqual((0, ""), (done.returncode, done.stdout + done.stderr))


tap.main()
