# SPDX-License-Identifier: Apache-2.0
"""Models by name: downloading them through huggingface_hub, and where they go on a device."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import importlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from . import _convert, _format
from ._place import Trust
from ._select import Chooser, Request

PREFIX = "hf:"
_PART = r"\w(?:[\w.-]{0,94}\w)?"
_NAME = re.compile(rf"(?P<id>(?:{_PART}/)?{_PART})(?:@(?P<revision>\S+))?", re.ASCII)


class Name(NamedTuple):
    id: str  # OWNER/NAME
    revision: str | None = None

    def __str__(self) -> str:
        return f"{PREFIX}{self.id}{f'@{self.revision}' if self.revision else ''}"


class Snapshot(NamedTuple):
    """A model's files in huggingface_hub's cache."""

    folder: str
    files: list[str]
    left_out: list[str]
    commit: str
    public: bool


def parse(source: str) -> Name | None:
    """The name in ``hf:OWNER/NAME[@REVISION]``, or None for a path. An existing path wins."""
    if os.path.lexists(source):
        return None
    found = _NAME.fullmatch(source.removeprefix(PREFIX))
    if found and ".." not in source and "--" not in found["id"]:
        if source.startswith(PREFIX) or not source.endswith((_format.WEIGHTS, ".json", ".bin")):
            return Name(found["id"], None if found["revision"] == "main" else found["revision"])
    elif source.startswith(PREFIX):
        raise ValueError(
            f"{source!r} is not a model's name, which is {PREFIX}OWNER/NAME[@REVISION]"
        )
    return None


def relative_path(name: Name, request: Request) -> str:
    """``OWNER/NAME``, with a suffix for each way in which it is not the model's usual weights."""
    owner, _, model = name.id.rpartition("/")
    pickled = "bin" if request.use_safetensors is False else None
    parts = [name.revision, request.subfolder, request.variant, pickled, request.dtype]
    suffix = "".join(f"@{part}" for part in parts if part)
    if not re.fullmatch(r"[\w.@-]{0,100}", suffix, re.ASCII):
        digest = hashlib.sha256(os.fsencode(suffix)).hexdigest()[:8]
        suffix = re.sub(r"[^A-Za-z0-9.@-]", "_", suffix)[:100] + f"-{digest}"
    return f"{owner or '_'}/{model}{suffix}"


def make_folders(trust: Trust, path: str) -> bool:
    """Make the folders above ``devN/models/OWNER/NAME``. False if the caller cannot use them.

    An admin's are sticky and open to all, like devN. Anyone else's could not be trusted by other
    users, who then have ``devN/models-UID``.
    """
    owner = os.path.dirname(path)
    for folder in (os.path.dirname(owner), owner):
        try:
            os.mkdir(folder, 0o755)
            os.chmod(folder, stat.S_ISVTX | 0o777 if trust.is_admin else 0o755)
        except FileExistsError:
            pass
        except PermissionError:
            return False
        if not trust.allows_folder(folder):
            return False
    return os.access(owner, os.W_OK, effective_ids=True)


def _library(name: Name) -> Any:
    try:
        return importlib.import_module("huggingface_hub")
    except ImportError:
        problem = f"{name.id!r} is not a path here, and fetching it by name needs huggingface_hub"
        raise ImportError(f"{problem}; run 'pip install huggingface_hub'") from None


@contextlib.contextmanager
def _explained(name: Name) -> Iterator[None]:
    errors = importlib.import_module("huggingface_hub.errors")
    try:
        yield
    except errors.GatedRepoError as error:
        problem = "this model is gated; accept its terms on the hub, and run 'hf auth login'"
        raise PermissionError(errno.EACCES, problem, str(name)) from error
    except errors.RevisionNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, "it has no such revision", str(name)) from error
    except errors.RepositoryNotFoundError as error:
        problem = "there is no such path, nor a model of that name that you may see on the hub"
        raise FileNotFoundError(errno.ENOENT, f"{problem}; check the name", name.id) from error


def _cached(name: Name, cache_dir: str | None) -> Path | None:
    """The snapshot that huggingface_hub's cache has for a revision, if any."""
    usual = importlib.import_module("huggingface_hub.constants").HF_HUB_CACHE
    top = Path(cache_dir or usual, "models--" + name.id.replace("/", "--"))
    commit = name.revision or "main"
    with contextlib.suppress(OSError):
        commit = (top / "refs" / commit).read_text(errors="replace").strip()
    snapshot = top / "snapshots" / commit
    return snapshot if commit.isalnum() and snapshot.is_dir() else None


def _ask(hub: Any, name: Name, options: dict[str, Any]) -> Any:
    """What the hub says of a model, or None if it is out of reach and the cache has the model."""
    cached = _cached(name, options.get("cache_dir"))
    cause = "local_files_only is set"
    if not options.get("local_files_only"):
        try:
            return hub.model_info(name.id, revision=name.revision, token=options.get("token"))
        except Exception as error:  # each HTTP library has its own
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status is not None and status < 500 and status != 429:
                raise
            cause = f"the hub is out of reach ({error})"
    if cached is None:
        problem = f"there is no such path, no model of that name is in the cache, and {cause}"
        raise FileNotFoundError(errno.ENOENT, problem, name.id)
    return None


def fetch(name: Name, request: Request, options: dict[str, Any]) -> Snapshot:
    """Download what ``request`` needs. ``options`` are huggingface_hub's, such as ``token``."""
    hub = _library(name)
    with _explained(name):
        info = _ask(hub, name, options)
        if info is None:
            top = Path(str(_cached(name, options.get("cache_dir"))))
            names = [str(path.relative_to(top)) for path in top.rglob("*") if not path.is_dir()]
            commit, folder = top.name, str(top)
        else:
            names, commit, folder = [file.rfilename for file in info.siblings], info.sha, ""
        done = set()

        def download(file: str) -> str:
            nonlocal folder
            if file not in names or file.startswith("/") or ".." in file.split("/"):
                problem = f"it lacks {file!r}, which its index names; download it again"
                raise FileNotFoundError(errno.ENOENT, problem, str(name))
            if info is not None and file not in done:
                path = hub.hf_hub_download(name.id, file, revision=name.revision, **options)
                folder = path.removesuffix(f"/{file}")
                if os.path.basename(folder) != commit:
                    problem = "it was updated during the download; try again"
                    raise OSError(errno.ESTALE, problem, str(name))
                done.add(file)
            return os.path.join(folder, file)

        def read_json(file: str) -> dict[str, Any]:
            with open(download(file), "rb") as opened:
                return _convert.read_json(opened.name, opened.fileno())

        def read_index(file: str) -> dict[str, str]:
            with open(download(file), "rb") as opened:
                return _format.read_index(opened.fileno(), opened.name)

        files = Chooser(names, request, read_json, read_index).choose(str(name))
        for file in files:
            download(file)
    # Without the hub's word, a model may be gated.
    public = info is not None and not info.gated and not info.private
    return Snapshot(folder, files, sorted(set(names) - set(files)), commit, public)
