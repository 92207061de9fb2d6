# SPDX-License-Identifier: Apache-2.0
"""The options, outputs and exit statuses of ``gpumem plan``."""

from __future__ import annotations

import os
import pty
import random
import signal
import subprocess
from xml.etree import ElementTree

import tap
from planning import PLAN, Case, parse

from fs import mount

HEADER = "id,lower,upper,size\n"
SIMPLE = HEADER + "a,0,2,8\nb,1,3,4\nc,2,4,8\n"
# At most 7 bytes are live at once, yet no plan is smaller than 8.
AWKWARD = HEADER + "\n".join(
    [
        "a,3,6,3",
        "b,5,8,1",
        "c,5,9,1",
        "d,5,8,1",
        "e,6,10,2",
        "f,6,7,2",
        "g,7,9,1",
        "h,8,11,3",
        "i,9,13,2",
    ]
)


def large() -> str:
    """A problem that the search does not settle quickly."""
    dice = random.Random(1)
    rows = (f"{n},{n},{n + dice.randint(1, 400)},{dice.randint(1, 99999)}\n" for n in range(2000))
    return HEADER + "".join(rows)


class Algorithms(Case):
    def offsets(self, rows: str, algorithm: str) -> list[int]:
        plan = self.rows(HEADER + rows.replace(" ", "\n"), "--algorithm", algorithm)
        return [int(row["offset"]) for row in plan.values()]

    def test_lazy_best_fit(self) -> None:
        # a waits for its place until it is freed; c then grows b's chunk, which is at the top.
        self.assertEqual([30, 0, 0], self.offsets("a,0,9,5 b,1,2,10 c,2,3,30", "lazy-best-fit"))
        # The chunks of a and c are free, and the smaller that fits is taken.
        rows = "a,0,2,20 b,0,1,1 x,1,9,1 c,0,3,10 d,4,5,10"
        self.assertEqual([1, 0, 0, 21, 1], self.offsets(rows, "lazy-best-fit"))

    def test_decreasing_runs_span_times(self) -> None:
        rows = "a,0,1,30 b,2,9,10 c,3,9,20"
        self.assertEqual([0, 0, 10], self.offsets(rows, "lazy-best-fit"))
        self.assertEqual([0, 20, 0], self.offsets(rows, "decreasing-runs"))

    def test_greedy_takes_the_smallest_gap(self) -> None:
        rows = "a,0,1,9 b,0,2,8 c,0,1,7 d,0,2,6 e,1,2,5"
        self.assertEqual([0, 9, 17, 24, 17], self.offsets(rows, "greedy-by-size"))


class Outcomes(Case):
    def test_summary(self) -> None:
        self.assertEqual(
            "heap 8 bytes, lower bound 7, fragmentation 1 bytes (14.29%), proven optimal\n",
            self.plan(AWKWARD)[1],
        )
        self.assertIn("not proven", self.plan(AWKWARD, "--algorithm=lazy-best-fit")[1])

    def test_a_missed_capacity_still_gives_a_plan(self) -> None:
        for options, why in {
            "--capacity=6": "proven that no plan fits",
            "--capacity=7": "proven that no plan fits",
            "--capacity=7 --timeout=0": "time ran out",
            "--capacity=7 --algorithm=greedy-by-size": "does not search",
        }.items():
            out, err = self.plan(AWKWARD, *options.split(), status=1)
            self.assertIn(why, err)
            self.plan(out, "--validate")

    def test_interrupt_gives_the_best_plan_and_a_terminal_shows_progress(self) -> None:
        (self.scratch / "in.csv").write_text(large())
        ours, theirs = pty.openpty()
        self.addCleanup(os.close, ours)
        command = [*PLAN, "in.csv", "--timeout=inf"]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=theirs, cwd=self.scratch
        ) as process:
            self.addCleanup(os.close, theirs)
            progress = os.read(ours, 1000)
            process.send_signal(signal.SIGINT)
            out = process.communicate()[0]
        self.assertTrue(progress.startswith(b"\r"), progress)
        self.assertEqual(0, process.returncode)
        self.assertEqual(2000, len(parse(out.decode())))
        self.plan(out, "--validate")

    def test_validate(self) -> None:
        plan = "id,lower,upper,size,offset\na,0,2,8,0\nb,1,3,4,{}\n"
        self.assertEqual("", self.plan(plan.format(10), "--validate")[0])
        for offset, option, message in (
            (7, "--alignment=1", ":3: invalid plan: buffers 'a' (line 2) and 'b': they overlap"),
            ("", "--alignment=1", "'b': it has no offset"),
            (10, "--alignment=4", "breaks its alignment"),
            (10, "--capacity=13", "ends at 14, past the capacity"),
            (2**63 - 1, "--alignment=1", "overflow"),
        ):
            self.refuses(plan.format(offset), message, "--validate", option)


class Options(Case):
    def test_minimalloc_flags(self) -> None:
        (self.scratch / "in.csv").write_text(SIMPLE)
        flags = "--input=in.csv -output=out.csv --capacity 12 --timeout=1m30s --validate=true"
        out, err = self.plan("", *flags.split())
        self.assertEqual("", out)
        self.assertIn("PASS", err)
        self.assertEqual(self.plan(SIMPLE)[0], (self.scratch / "out.csv").read_text())

    def test_usage_errors(self) -> None:
        for options, message in {
            "--algorithm=worst": "greedy-by-size",
            "--capacity=-1": "expected a size",
            "--alignment=0": "at least 1",
            "--timeout=soon": "expected a time",
            "--timeout=3d": "the units are",
            "--threads=0": "1 to 256",
            "--threads=-18446744073709551615": "1 to 256",
            "--validate=maybe": "true or false",
            "a.csv b.csv": "two inputs",
            "--frobnicate": "--help",
        }.items():
            self.refuses(SIMPLE, message, *options.split(), status=2)

    def test_files(self) -> None:
        path = self.scratch / "in.csv"
        path.write_text(SIMPLE)
        path.chmod(0o640)
        self.refuses("bad", "header", "--output=in.csv")
        self.plan("", "in.csv", "--output=in.csv")
        self.assertEqual(self.plan(SIMPLE)[0], path.read_text())
        self.assertEqual(0o640, path.stat().st_mode & 0o777)
        self.assertEqual([path], list(self.scratch.iterdir()))
        self.refuses("", "none.csv: cannot open it", "none.csv")
        self.refuses(SIMPLE, "No space left", "--output=/dev/full")

    def test_trace(self) -> None:
        trace = self.plan(SIMPLE + "d,1,1,2\n", "--output=/dev/null", "--trace=-")[0]
        events = " ".join(row["time"] + row["event"][0] + row["id"] for row in parse(trace))
        self.assertEqual("0aa 1ab 1ad 1fd 2fa 2ac 3fb 4fc", events)

    def test_svg_keeps_names_as_text(self) -> None:
        rows = b"id,lower,upper,size,gaps\n<b>&\xc3\xa9\xff\x01,-5,9,8,2-4@0:2\nb,2,4,6,\n"
        for text, boxes in (rows, 4), (b"", 0):
            svg = self.plan(text, "--output=/dev/null", "--svg=-")[0]
            self.assertEqual(boxes, len(ElementTree.fromstring(svg).findall(".//{*}rect")))
            self.assertEqual(bool(text), "&#60;b&#62;&#38;é\\xff\\x01" in svg)


class Arena(Case):
    def test_needs_a_mount(self) -> None:
        self.refuses(SIMPLE, "not on a gpumemfs device", "--create=arena")
        self.assertEqual([], list(self.scratch.iterdir()))

    def test_is_created_whole_or_not_at_all(self) -> None:
        device = mount.start(self, "size=8M,swap=0").root / "dev0"
        self.plan(SIMPLE, f"--create={device}/arena")
        self.refuses(SIMPLE, "not on a gpumemfs device", f"--create={device.parent}/arena")
        self.refuses(SIMPLE, "make its folder first", f"--create={device}/absent/arena")
        self.refuses(AWKWARD, "exists already", f"--create={device}/arena")
        self.plan(SIMPLE, f"--create={device}/missed", "--capacity=1", status=1)
        err = self.plan(HEADER + "a,0,1,9M", f"--create={device}/large", status=1)[1]
        self.assertIn("cannot allocate 9437184 bytes", err)
        sizes = {path.name: path.stat().st_size for path in device.iterdir()}
        self.assertEqual({"arena": 12}, sizes)


class Examples(Case):
    def test_a_recorded_run_gives_the_same_result_in_its_arena(self) -> None:
        arena = mount.start(self, "size=128M").root / "dev0/arena"
        command = [tap.BUILDDIR / "examples/plan_arena", arena]
        done = subprocess.run(command, capture_output=True, text=True)
        self.assertEqual((0, ""), (done.returncode, done.stderr))
        self.assertRegex(done.stdout, r"34 allocations.* (\w{16})\n.*optimal.* \1\n")

    def test_events_of_a_mount_can_be_planned(self) -> None:
        device = mount.start(self, "size=8M").root / "dev0"
        for name, size in ("a", 4096), ("b", 8192):
            (device / name).touch()
            os.truncate(device / name, size)
        command = [PLAN[0], "events", "--csv", "--no-follow", str(device)]
        events = subprocess.run(command, capture_output=True, check=True).stdout
        self.assertIn("heap 12288 bytes", self.plan(events)[1])

    def test_schedule(self) -> None:
        err = self.plan("", str(tap.SRCDIR / "examples/schedule.json"))[1]
        self.assertIn(f"heap {30 << 20} bytes", err)


if __name__ == "__main__":
    tap.main()
