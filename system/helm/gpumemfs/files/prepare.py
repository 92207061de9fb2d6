# SPDX-License-Identifier: Apache-2.0
"""Makes the folders and loads the models, once this pod has the mount. The pod is then ready.

Any user can make a name in devN, so a name that is there already is checked before root uses it.
"""

import contextlib
import functools
import json
import os
import stat
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(os.environ["GPUMEM_ROOT"])
READY = Path("/tmp/ready")
RETRY_SECONDS = 30


def make_folder(path: Path, owner: int) -> None:
    with contextlib.suppress(FileExistsError):
        path.mkdir(0o700)
    folder = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        uid = os.fstat(folder).st_uid
        if uid != owner and (uid or os.listdir(folder)):
            raise FileExistsError(f"{path} belongs to user {uid}; chown it or move it away")
        os.fchmod(folder, 0o700)
        os.fchown(folder, owner, owner)
    finally:
        os.close(folder)


def check_is_roots(path: Path) -> None:
    """Its owner could replace the model that other namespaces run."""
    with contextlib.suppress(FileNotFoundError):
        found = path.lstat()
        if found.st_uid or stat.S_ISLNK(found.st_mode):
            raise FileExistsError(f"{path} is a link, or is not root's; move it away")


def load_model(source: str, name: str, pin: bool | None = None) -> None:
    device, *folders, last = Path(name).parts
    path = ROOT / device
    for folder in folders:
        path /= folder
        with contextlib.suppress(FileExistsError):
            path.mkdir(0o755)
        check_is_roots(path)
    path /= last
    check_is_roots(path)
    flags = ["--pin"] if pin else []
    subprocess.run(["gpumem", "load", "--share", *flags, "-T", "--", source, path], check=True)
    if pin is False:
        subprocess.run(["gpumem", "unpin", "-r", path], check=True)


def fails(step: Callable[[], None]) -> bool:
    try:
        step()
        return False
    except OSError as error:
        print(f"not ready: {error}", flush=True)
    except subprocess.CalledProcessError as error:
        print(f"not ready: cannot {error.cmd[1]} {error.cmd[-1]}", flush=True)
    return True


def main() -> None:
    steps = [
        functools.partial(make_folder, device / namespace["name"], namespace["userId"])
        for namespace in json.loads(os.environ["NAMESPACES"])
        if namespace.get("folder")
        for device in ROOT.glob("dev*")
    ]
    steps += [functools.partial(load_model, **model) for model in json.loads(os.environ["MODELS"])]
    while steps := [step for step in steps if fails(step)]:
        time.sleep(RETRY_SECONDS)
    READY.touch()


main()
