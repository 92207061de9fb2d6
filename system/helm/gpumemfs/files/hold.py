# SPDX-License-Identifier: Apache-2.0
"""The first process of the daemon's container. It runs the supervisor, and decides when to stop it.

Kubernetes does not know which pod holds the mount. A rollback, or a second upgrade, deletes a pod
that has taken over but is not ready yet. So a pod that is told to stop first waits for another to
take the mount, and one that has been taken over stands by to take it back.
"""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(os.environ["GPUMEM_ROOT"])
OPTIONS: dict[str, str] = json.loads(os.environ["OPTIONS"])  # each name, with its word for -o
RECORD = Path("/run/gpumemfs-private", os.environ["RELEASE"] + ".json")
LEAVING = RECORD.with_suffix(".leaving")

# A takeover keeps the options that it does not name, so one that was removed has to be set back.
DEFAULTS = {
    "copy_streams": "1",
    "delete": "keep",
    "linger": "60",
    "max_crashes": "20",
    "max_open": "262144",
    "nr_inodes": "8388608",
    "policy": "adaptive",
    "recall": "5",
    "swap_warm": "0",
    "turn": "auto",
    "user_hold": "none",
    "user_size": "none",
    "wait": "0",
}

stop_signals: list[int] = []


def holder() -> int | None:
    """The process ID of the mount's supervisor."""
    with contextlib.suppress(OSError):
        facts = dict(line.split(" ", 1) for line in (ROOT / "sys/daemon").read_text().splitlines())
        return int(facts["supervisor"])
    return None


def needs_a_holder() -> bool:
    pid = holder()
    with contextlib.suppress(FileNotFoundError):
        return pid is None or LEAVING.read_text() == str(pid)
    return False


def options_in_force() -> list[str]:
    """The names of those that this release's running supervisor has."""
    try:
        record = json.loads(RECORD.read_text())
        command = Path(f"/proc/{record['pid']}/cmdline").read_text(errors="replace").split("\0")
    except (OSError, ValueError):
        return []
    if record["root"] not in command:
        return []
    if record["root"] != str(ROOT):
        sys.exit(f"hostPath cannot change while {record['root']} is mounted; uninstall first")
    return list(record["options"])


def choose_options() -> tuple[list[str], list[str]]:
    """The words for -o, and the removed options that cannot be set back."""
    words, kept = list(OPTIONS.values()), []
    for name in options_in_force():
        if name in OPTIONS:
            continue
        default = "default" if "." in name else DEFAULTS.get(name)
        if default:
            words.append(f"{name}={default}")
        else:
            kept.append(name)
    if kept:
        problem = f"only a new mount can do without {', '.join(kept)}; put that back in options"
        if not needs_a_holder():
            sys.exit(problem)
        print(problem, flush=True)  # refusing now would cost every file
    return words, kept


def wait_for(condition: Callable[[], object], supervisor: subprocess.Popen[bytes]) -> None:
    while not condition():
        if supervisor.poll() is not None:
            sys.exit(supervisor.returncode)
        time.sleep(0.25)


def keep(supervisor: subprocess.Popen[bytes]) -> None:
    """Returns once another pod has the mount, or none has come for it in time."""

    def is_taken_over() -> bool:
        return holder() not in (None, supervisor.pid)

    prepare = subprocess.Popen([sys.executable, "-c", os.environ["PREPARE"]], process_group=0)
    wait_for(lambda: stop_signals or is_taken_over(), supervisor)
    os.killpg(prepare.pid, signal.SIGKILL)
    prepare.wait()
    if not is_taken_over():
        print("waiting for another pod to take the mount over", flush=True)
        LEAVING.write_text(str(supervisor.pid))
        deadline = time.monotonic() + int(os.environ["HANDOVER_SECONDS"])
        wait_for(lambda: time.monotonic() > deadline or is_taken_over(), supervisor)


def hold(only_if_needed: bool) -> None:
    # One pod takes over at a time, or it could lose the mount before it had seen that it had it.
    with RECORD.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stop_signals or (only_if_needed and not needs_a_holder()):
            return
        words, kept = choose_options()
        with contextlib.suppress(OSError):  # a dead mount may be there, which gpumemfs removes
            ROOT.mkdir()
        supervisor = subprocess.Popen(["gpumemfs", "-f", ROOT, "-o", ",".join(words)])
        wait_for(lambda: holder() == supervisor.pid, supervisor)
        try:
            record = {"root": str(ROOT), "pid": supervisor.pid, "options": [*OPTIONS, *kept]}
            RECORD.write_text(json.dumps(record))
            lock.close()
            keep(supervisor)
        except OSError as error:  # the container ends with this process, and every file with it
            lock.close()
            print(f"serving, but unable to hand over: {error}", flush=True)
            wait_for(lambda: stop_signals, supervisor)
    supervisor.terminate()
    supervisor.wait()


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: stop_signals.append(number))
    hold(only_if_needed=False)
    while not stop_signals:
        if needs_a_holder():
            hold(only_if_needed=True)
        time.sleep(0.25)


main()
