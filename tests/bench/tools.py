#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""gpumem ls and top on many files, and what a stalled reader of events costs."""

from __future__ import annotations

import os
import pty
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import tap

from fs import mount

GPUMEM = str(tap.BUILDDIR / "tools/gpumem")
RUNS = 5
TOP_SECONDS = 20
RENAMES = 100_000


def verdict(what: str, figure: float, most: float) -> bool:
    print(f"{what:52} {figure:10.3f}  target <= {most:<6g} {'met' if figure <= most else 'MISSED'}")
    return figure <= most


def make_files(device: Path, numbers: range) -> None:
    for number in numbers:
        folder = device / f"layer-{number // 1000}"
        if not number % 1000:
            folder.mkdir()
        (folder / f"tensor-{number}").write_bytes(bytes(1024))


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def anonymous_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0]) / 1024


def discard(descriptor: int) -> None:
    try:
        while os.read(descriptor, 65536):
            pass
    except OSError:
        os.close(descriptor)


def measure_top(fs: mount.Mount) -> bool:
    master, slave = pty.openpty()
    threading.Thread(target=discard, args=[master]).start()
    env = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen([GPUMEM, "top", fs.root], stdin=slave, stdout=slave, env=env) as top:
        os.close(slave)
        time.sleep(1)
        before = [cpu_seconds(pid) for pid in (top.pid, fs.daemon.pid)]
        time.sleep(TOP_SECONDS)
        own, daemon = (cpu_seconds(top.pid) - before[0], cpu_seconds(fs.daemon.pid) - before[1])
        top.terminate()
    assert not top.returncode
    print(f"top by itself takes {100 * own / TOP_SECONDS:.2f}% of a core")
    share = 100 * (own + daemon) / TOP_SECONDS
    return verdict("top on 10,000 files, with the daemon: % of a core", share, 2)


def time_ls(fs: mount.Mount, *options: str) -> float:
    began = time.monotonic()
    out = subprocess.run([GPUMEM, "ls", *options, fs.root], capture_output=True, check=True).stdout
    took = time.monotonic() - began
    assert out.count(b"tensor-") >= 100_000
    return took


def longest_stall(fs: mount.Mount) -> float:
    """The slowest of the requests made during one ls. Each needs the locks that ls does."""
    path, longest = fs.root / "dev0/layer-0/tensor-0", 0.0
    with subprocess.Popen([GPUMEM, "ls", fs.root], stdout=subprocess.DEVNULL) as ls:
        while ls.poll() is None:
            began = time.monotonic()
            os.getxattr(path, "user.gpumem.state")
            longest = max(longest, time.monotonic() - began)
            time.sleep(0.0005)
    return 1000 * longest


def measure_ls(fs: mount.Mount) -> bool:
    met = True
    for options in [], ["--json"], ["--sort=size"]:
        took = statistics.median(time_ls(fs, *options) for _ in range(RUNS))
        met &= verdict(f"{' '.join(['ls', *options])} of 100,000 files: seconds", took, 1)
    print(f"ls --tree takes {time_ls(fs, '--tree'):.3f} seconds, and has no target")
    stall = statistics.median(longest_stall(fs) for _ in range(RUNS))
    return verdict("slowest other request during that ls: ms", stall, 10) and met


def rename_often(device: Path) -> None:
    names = [device / (letter * 200) for letter in "ab"]
    names[0].touch()
    for number in range(RENAMES):
        names[number % 2].rename(names[1 - number % 2])


def measure_stalled_reader(fs: mount.Mount) -> bool:
    with subprocess.Popen([GPUMEM, "events", fs.root], stdout=subprocess.PIPE) as reader:
        time.sleep(0.5)
        before = anonymous_mib(reader.pid) + anonymous_mib(fs.daemon.pid)
        rename_often(fs.root / "dev0")
        grown = anonymous_mib(reader.pid) + anonymous_mib(fs.daemon.pid) - before
        reader.kill()
    return verdict("growth over 100,000 unread events (35 MB): MiB", grown, 4)


def main() -> int:
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        print("skipped: cannot open /dev/fuse")
        return tap.EXIT_SKIP
    with tempfile.TemporaryDirectory(prefix="gpumem-bench.") as scratch:
        fs = mount.Mount(Path(scratch).resolve(), "size=1G", strict=False)
        try:
            assert mount.eventually((fs.root / "sys").exists), fs.log.read_text()
            print("gpumemfs on", "a GPU" if tap.ON_GPU else "the emulator")
            make_files(fs.root / "dev0", range(10_000))
            met = measure_top(fs)
            make_files(fs.root / "dev0", range(10_000, 100_000))
            met &= measure_ls(fs)
            met &= measure_stalled_reader(fs)
        finally:
            fs.stop()
    return not met


sys.exit(main())
