# SPDX-License-Identifier: Apache-2.0
"""mount.h for Python. In a ``unittest`` case: ``root = mount.start(self, "size=8M").root``."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
import time
import unittest
from collections.abc import Callable
from pathlib import Path

import tap

_COMPLAINTS = re.compile("Sanitizer|runtime error:|gpumem-emu:")
_PATIENCE = 10 * tap.TIME_SCALE


def eventually(condition: Callable[[], object]) -> bool:
    """Whether the condition comes true within ten seconds or so."""
    end = time.monotonic() + _PATIENCE
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(0.005)
    return True


class Mount:
    """A daemon on the strict emulator, or on a GPU if ``tap.ON_GPU``, that serves ``root``."""

    def __init__(self, scratch: Path, options: str, strict: bool) -> None:
        self.scratch = scratch
        self.root = scratch / "mount"
        self.root.mkdir()
        self.log = scratch / "mount.log"
        self.killed = False
        driver = "cuda" if tap.ON_GPU else "emu,emu_strict" if strict else "emu"
        if "supervise" in options.split(","):
            options += f",private_socket={scratch}/private/socket"
            options += f",socket={scratch}/public/socket"
        else:
            options = f"socket={self.root}.socket,{options}"
        options = f"driver={driver},chardev=none,{options}"
        with self.log.open("w") as log:
            command = [str(tap.BUILDDIR / "fs/gpumemfs"), str(self.root), "-f", "-o", options]
            self.daemon = subprocess.Popen(command, stdout=log, stderr=log)

    def stat(self, key: str, device: int = 0) -> int:
        """A figure from sys/devN/stats."""
        lines = (self.root / f"sys/dev{device}/stats").read_text().splitlines()
        return int(dict(line.split(" ", 1) for line in lines)[key])

    def fact(self, key: str) -> int:
        """A number from sys/daemon."""
        lines = (self.root / "sys/daemon").read_text().splitlines()
        return int(dict(line.split(" ", 1) for line in lines)[key])

    def kill(self) -> None:
        """Kill the daemon, which then need not end cleanly."""
        self.killed = True
        self.daemon.kill()
        self.daemon.wait()

    def stop(self) -> None:
        """End the daemon, and fail unless it ends cleanly."""
        self.daemon.terminate()
        try:
            status = self.daemon.wait(_PATIENCE)
        finally:
            self.daemon.kill()
            left = f" {self.root} " in Path("/proc/self/mounts").read_text()
            if left:
                subprocess.run(["fusermount3", "-uzq", self.root], check=False)
        log = self.log.read_text(errors="replace")
        if ((status or left) and not self.killed) or _COMPLAINTS.search(log):
            raise AssertionError(f"the daemon did not end cleanly (status {status}):\n{log}")


def start(case: unittest.TestCase, options: str, strict: bool = True) -> Mount:
    """Mount until the end of ``case``. Without ``strict`` the CPU can use device pointers."""
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        case.skipTest("no FUSE: cannot open /dev/fuse")
    if tap.ON_GPU and "emu_" in options:
        case.skipTest("only for the emulator")
    scratch = tempfile.TemporaryDirectory(prefix="gpumem-test.")
    case.addCleanup(scratch.cleanup)
    mount = Mount(Path(scratch.name).resolve(), options, strict)
    case.addCleanup(mount.stop)
    ready = mount.root / "sys"
    eventually(lambda: ready.exists() or mount.daemon.poll() is not None)
    case.assertTrue(ready.exists(), "the daemon did not mount")
    return mount
