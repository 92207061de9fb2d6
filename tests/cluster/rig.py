# SPDX-License-Identifier: Apache-2.0
"""For suites that run real containers. Importing this starts the suite again inside the sandbox."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import tap

IMAGE = "localhost/gpumemfs:test"
ARCHIVE = tap.BUILDDIR / "tests/cluster/image.tar"
WORK = Path("/var/lib/test")
PATIENCE = 60 * tap.TIME_SCALE


def enter(*tools):
    if os.environ.get("GPUMEM_TEST_SANDBOX"):
        WORK.mkdir()
        os.environ["HOME"] = str(WORK)
        return
    missing = [tool for tool in tools if not shutil.which(tool)]
    if missing:
        tap.skip_all(f"no {missing[0]}")
    if os.geteuid() or not os.access("/dev/fuse", os.W_OK):
        tap.skip_all("containers take root and /dev/fuse")
    if not Path("/sys/fs/cgroup/memory").is_dir():
        tap.skip_all("the sandbox needs cgroup v1")
    sandbox = tap.SRCDIR / "tests/cluster/sandbox"
    os.execv(sandbox, [sandbox, sys.executable, *sys.argv])


def run(*command, check=True, **settings):
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=2 * PATIENCE, check=False, **settings
    )
    if check and done.returncode:
        raise AssertionError(f"{command} failed: {done.stdout}{done.stderr}")
    return done.stdout.strip() if check else done


def start(name, *command):
    """A server, which ends with the sandbox."""
    with (tap.BUILDDIR / f"tests/cluster/{name}.out").open("w") as log:
        return subprocess.Popen(command, stdout=log, stderr=log)


def until(attempt):
    """Its first true result."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            result = attempt()
            assert result, "it did not happen in time"
            return result
        except (AssertionError, OSError):
            if time.monotonic() > deadline:
                raise
        time.sleep(0.2)


def fact(root, name):
    return int(dict(line.split(" ", 1) for line in (root / "sys/daemon").open())[name])


def count(root, name):
    return int(dict(line.split(" ", 1) for line in (root / "sys/dev0/stats").open())[name])
