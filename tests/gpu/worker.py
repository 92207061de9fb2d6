# SPDX-License-Identifier: Apache-2.0
"""A process that runs this folder's ``*_jobs`` functions, so that a GPU fault ends only it.

Each line of its input is a call, and each line of its output the answer, both in JSON.
"""

import faulthandler
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import unittest


class Worker:
    """Starts at its first call, and again after one that failed."""

    def __init__(self, *wrapper):
        self.command = [*map(str, wrapper), sys.executable, __file__]
        self.process = None
        self.job = None

    def begin(self, job, *args):
        """Start ``module.function(*args)``. Paths arrive as strings."""
        if self.job:  # its case failed before it asked for the answer
            self.stop()
        if not self.process:
            self.log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
            self.process = subprocess.Popen(self.command, text=True, **pipes)
        self.job = job
        print(json.dumps([job, args], default=str), file=self.process.stdin, flush=True)

    def finish(self):
        """The job's result. Its skip or its failure becomes the running case's."""
        try:
            line = self.process.stdout.readline()
        except TimeoutError:
            self.process.send_signal(signal.SIGABRT)  # it prints where it was
            line = ""
        job, self.job = self.job, None
        if not line:
            status, log = self.stop()
            raise AssertionError(f"{job} did not answer (status {status}):\n{log}")
        answer = json.loads(line)
        if "skip" in answer:
            raise unittest.SkipTest(answer["skip"])
        return answer["result"]

    def call(self, job, *args):
        self.begin(job, *args)
        return self.finish()

    def stop(self):
        """End the process, and return its status and the end of its standard error."""
        process, self.process, self.job = self.process, None, None
        if not process:
            return 0, ""
        try:
            process.communicate(timeout=30)
        except subprocess.TimeoutExpired:
            process.kill()
        with self.log:
            self.log.seek(0)
            return process.wait(), self.log.read()[-10000:]

    def close(self):
        """End the process, and fail unless it ends cleanly."""
        status, log = self.stop()
        print(log, end="")
        if status:
            raise AssertionError(f"the worker ended with status {status}:\n{log}")


def together(workers, job, *args):
    """Run one job in several workers at once, and return their results."""
    for worker in workers:
        worker.begin(job, *args)
    return finish_all(workers)


def finish_all(workers):
    """The results of the jobs that they have begun. A failure reports all that failed."""
    results, failures, skips = [], [], []
    for worker in workers:
        try:
            results.append(worker.finish())
        except AssertionError as failure:
            failures.append(f"{' '.join(worker.command)}: {failure}")
        except unittest.SkipTest as skip:
            skips.append(skip)
    if failures:
        raise AssertionError("\n".join(failures))
    if skips:
        raise skips[0]
    return results


def serve():
    faulthandler.enable()
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        for line in sys.stdin:
            job, args = json.loads(line)
            module, function = job.split(".")
            try:
                answer = {"result": getattr(importlib.import_module(module), function)(*args)}
            except unittest.SkipTest as skip:
                answer = {"skip": str(skip)}
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve()
