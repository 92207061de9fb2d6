# SPDX-License-Identifier: Apache-2.0
"""The harness for Python: write unittest cases, and end the script with ``tap.main()``."""

from __future__ import annotations

import argparse
import fnmatch
import importlib
import os
import signal
import sys
import unittest
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NoReturn, TextIO

SRCDIR = Path(__file__).resolve().parent.parent
BUILDDIR = Path(os.environ.get("GPUMEM_TEST_BUILDDIR", ".")).resolve()
ON_GPU = os.environ.get("GPUMEM_TEST_DRIVER") == "cuda"
SANITIZER = os.environ.get("GPUMEM_TEST_SANITIZER", "")
TIME_SCALE = int(os.environ.get("GPUMEM_TEST_TIME_SCALE", "1"))

EXIT_SKIP = 4


def need(module: str) -> ModuleType:
    """Import a module, or skip the running case for want of it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise unittest.SkipTest(f"no Python module {module}") from None


def skip_all(reason: str) -> NoReturn:
    """Skip the whole script."""
    print(f"1..0 # SKIP {reason}")
    sys.exit(EXIT_SKIP)


def _name(test: unittest.TestCase) -> str:
    return test.id().removeprefix("__main__.").replace(".test_", ".")


def _cases(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for test in suite:
        if isinstance(test, unittest.TestSuite):
            yield from _cases(test)
        else:
            yield test


def _on_timeout(_signal: int, _frame: FrameType | None) -> None:
    raise TimeoutError("the case ran out of time")


class _Result(unittest.TestResult):
    """Prints a line for each case, and for each class or module whose set-up failed."""

    def __init__(self, out: TextIO, seconds: int, cases: list[unittest.TestCase]) -> None:
        super().__init__()
        self.cases = cases
        self.out = out
        self.seconds = seconds
        self.totals = {"pass": 0, "fail": 0, "skip": 0}
        self.running = False
        self.problems: list[str] = []
        self.reason = ""

    def startTest(self, test: unittest.TestCase) -> None:
        self.running = True
        signal.alarm(self.seconds)

    def stopTest(self, test: unittest.TestCase) -> None:
        signal.alarm(0)
        self.running = False
        self.report(test)

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        super().addError(test, err)
        self.problems += [_name(test), *self.errors[-1][1].splitlines()]
        self.report(test)

    addFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err:
            self.addError(subtest, err)

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        # When a set-up skips, the test is a stand-in named "setUpClass (module.Class)".
        scope = test.id().partition("(")[2].rstrip(")") + "."
        for case in [test] if self.running else [c for c in self.cases if c.id().startswith(scope)]:
            self.reason = reason.partition("\n")[0] or "no reason given"
            self.report(case)

    def report(self, test: unittest.TestCase) -> None:
        if self.running:
            return
        verdict = "fail" if self.problems else "skip" if self.reason else "pass"
        self.totals[verdict] += 1
        line = f"ok {sum(self.totals.values())} {_name(test)}"
        for problem in self.problems:
            print(f"# {problem}", file=self.out)
        lines = {"pass": line, "fail": f"not {line}", "skip": f"{line} # SKIP {self.reason}"}
        print(lines[verdict], file=self.out, flush=True)
        self.problems, self.reason = [], ""


def main(timeout: int = 120) -> NoReturn:
    """Run the script's cases, giving each ``timeout`` seconds, and exit."""
    parser = argparse.ArgumentParser()
    parser.add_argument("-l", action="store_true", help="list the cases")
    parser.add_argument("-r", metavar="NAME", default="*", help="run one case, or a pattern's")
    args = parser.parse_args()

    found = _cases(unittest.defaultTestLoader.loadTestsFromModule(sys.modules["__main__"]))
    cases = [test for test in found if fnmatch.fnmatchcase(_name(test), args.r)]
    if not cases:
        parser.error(f"no case matches {args.r!r}")
    if args.l:
        print(*map(_name, cases), sep="\n")
        sys.exit(0)

    with os.fdopen(os.dup(1), "w") as out:
        os.dup2(2, 1)  # nothing that a case prints is TAP
        signal.signal(signal.SIGALRM, _on_timeout)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        print("TAP version 13", file=out, flush=True)
        result = _Result(out, timeout * TIME_SCALE, cases)
        unittest.TestSuite(cases).run(result)
        passed, failed, skipped = result.totals.values()
        print(f"1..{passed + failed + skipped}", file=out)
        print(
            f"# Totals: pass:{passed} fail:{failed} xfail:0 xpass:0 skip:{skipped} error:0",
            file=out,
        )
    sys.exit(1 if failed else 0 if passed else EXIT_SKIP)
