# SPDX-License-Identifier: Apache-2.0
"""Runs beside the daemon. Once that has the mount, it makes the folders and loads the models."""

import contextlib
import json
import os
import subprocess
import time
from pathlib import Path

ROOT = Path(os.environ["GPUMEM_ROOT"])
READY = Path("/tmp/ready")
RETRY_SECONDS = 30


def is_served_from_here() -> bool:
    with contextlib.suppress(OSError):
        facts = dict(line.split(" ", 1) for line in (ROOT / "sys/daemon").read_text().splitlines())
        return os.path.samefile(f"/proc/{facts['pid']}/ns/mnt", "/proc/self/ns/mnt")
    return False


def make_folder(path: Path, owner: int) -> None:
    """Anyone can make a name in devN, so one that is there already has to be the owner's."""
    with contextlib.suppress(FileExistsError):
        path.mkdir(0o700)
    folder = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.fstat(folder).st_uid not in (0, owner):
            raise FileExistsError(f"{path} belongs to another user; move it away")
        os.fchown(folder, owner, owner)
    finally:
        os.close(folder)


def prepare() -> None:
    for namespace in json.loads(os.environ["NAMESPACES"]):
        for device in ROOT.glob("dev*") if namespace.get("folder") else ():
            make_folder(device / namespace["name"], namespace["userId"])
    for model in json.loads(os.environ["MODELS"]):
        target = ROOT / model["name"]
        target.parent.mkdir(parents=True, exist_ok=True)
        pin = ["--pin"] if model.get("pin") else []
        load = ["gpumem", "load", "--share", *pin, "-T", "--", model["source"], str(target)]
        subprocess.run(load, check=True)


def main() -> None:
    while not is_served_from_here():
        time.sleep(0.1)
    while not READY.exists():
        try:
            prepare()
            READY.touch()
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"not ready: {error}", flush=True)
            time.sleep(RETRY_SECONDS)


main()
