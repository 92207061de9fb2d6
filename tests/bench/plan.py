# SPDX-License-Identifier: Apache-2.0
"""The planner's targets.

$TRACES is a folder of instances with an expected.csv, and $MINIMALLOC is minimalloc's program.
The parts that need them are skipped without them.
"""

from __future__ import annotations

import csv
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import tap

HEURISTICS = "lazy-best-fit", "decreasing-runs", "greedy-by-size"
CAPACITY = 1 << 20


class Run(NamedTuple):
    fits: bool
    heap: int
    cpu: float
    wall: float
    mebibytes: float


def measure(*command: str | Path) -> Run:
    start = time.monotonic()
    with subprocess.Popen([*command, f"--output={os.devnull}"], stderr=subprocess.PIPE) as process:
        assert process.stderr
        heap = re.search(rb"heap (\d+)", process.stderr.read())
        _, status, usage = os.wait4(process.pid, 0)
    cpu, wall = usage.ru_utime + usage.ru_stime, time.monotonic() - start
    return Run(status == 0, int(heap[1]) if heap else 0, cpu, wall, usage.ru_maxrss / 1024)


def plan(path: Path, *options: str) -> Run:
    run = measure(tap.BUILDDIR / "tools/gpumem", "plan", path, *options)
    if not run.heap:
        sys.exit(f"{path}: no plan")
    return run


def at_most(what: str, figure: float, target: float) -> bool:
    met = figure <= target
    print(f"{what:52} {figure:10.3f}  target <= {target:<6g} {'met' if met else 'MISSED'}")
    return met


def heuristics(traces: Path, rows: list[dict[str, str]]) -> list[bool]:
    wrong = sum(
        plan(traces / row["file"], f"--algorithm={name}").heap != int(row[name.replace("-", "_")])
        for row in rows
        for name in HEURISTICS
    )
    return [at_most(f"heuristic heaps that differ, of {3 * len(rows)}", wrong, 0)]


def challenging(paths: list[Path], minimalloc: str | None) -> list[bool]:
    ours = [plan(path, f"--capacity={CAPACITY}") for path in paths]
    total = sum(run.cpu for run in ours)
    print(f"the challenging set takes {total:.3f} CPU seconds")
    verdicts = [at_most("challenging: not fitted", sum(not run.fits for run in ours), 0)]
    if not minimalloc:
        print("skipped the comparison: set MINIMALLOC to its program")
        return verdicts
    theirs = [measure(minimalloc, f"--input={path}", f"--capacity={CAPACITY}") for path in paths]
    if not all(run.fits for run in theirs):
        sys.exit(f"{minimalloc} failed")
    their_total = sum(run.cpu for run in theirs)
    print(f"minimalloc takes {their_total:.3f} CPU seconds")
    worst = max(a.cpu / b.cpu for a, b in zip(ours, theirs))
    return [
        *verdicts,
        at_most("challenging: CPU time over minimalloc's", total / their_total, 0.25),
        at_most("challenging: the same, worst instance", worst, 1),
    ]


def best(traces: Path, row: dict[str, str]) -> bool:
    run, known = plan(traces / row["file"]), int(row["best_known"])
    exact = row["file"].startswith("minimalloc/") and row["best_known"] == row["peak_live"]
    least = min(int(row[name.replace("-", "_")]) for name in HEURISTICS)
    what = f"{Path(row['file']).stem}: % over best known ({run.wall:.1f} s)"
    target = 0 if exact else 100 * (min(known * 1.005, least) / known - 1)
    return at_most(what, 100 * (run.heap / known - 1), round(target, 3))


def scaling(folder: Path) -> list[bool]:
    dice = random.Random(1)
    small, large = folder / "small.csv", folder / "large.csv"
    for path, count in (small, 100_000), (large, 1_000_000):
        with path.open("w") as out:
            out.write("id,lower,upper,size\n")
            for n in range(count):
                out.write(f"{n},{n},{n + dice.randint(1, 40)},{dice.randint(1, 65536)}\n")
    run = plan(large)
    verdicts = [
        at_most("a million buffers: seconds", run.wall, 10),
        at_most("a million buffers: MiB", run.mebibytes, 1024),
    ]
    for name in HEURISTICS:
        few, many = (
            min(plan(path, f"--algorithm={name}").cpu for _ in range(3)) for path in (small, large)
        )
        verdicts.append(at_most(f"{name}: time for ten times the buffers", many / few, 15))
    return verdicts


def main() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        verdicts = scaling(Path(folder))
    if not os.environ.get("TRACES"):
        print("skipped the instances: set TRACES to their folder")
        return all(verdicts)
    traces = Path(os.environ["TRACES"])
    rows = list(csv.DictReader((traces / "expected.csv").read_text().splitlines()))
    paths = [traces / row["file"] for row in rows if row["file"].startswith("minimalloc/")]
    verdicts += heuristics(traces, rows) + challenging(paths, os.environ.get("MINIMALLOC"))
    return all(verdicts + [best(traces, row) for row in rows])


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
