# SPDX-License-Identifier: Apache-2.0
"""gpumem.load(): putting a model on a device, from a path or by name."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
from pathlib import Path
from typing import Any, Callable, NamedTuple

from . import _convert, _derived, _hub, _place, _room, _select, _upload
from ._format import WEIGHTS, no_safetensors, read_header
from ._mount import Mount, device_dir, mount_of
from ._native import StrPath, call, encode, lib
from ._place import Trust
from ._select import Request
from ._upload import STAMP, Item, Progress, Upload

RECORD = "gpumem-source.json"  # in the folder of a model that was loaded by name
DELETE, PIN, SHARE = 0x100, 0x200, 0x400  # gpumem_replace()'s flags
_CACHE_NAME = re.compile(r"(?:^|/)models--(?:([^/]+?)--)?([^/]+)(?:/|$)")


class Options(NamedTuple):
    """How to load, as opposed to what."""

    force: bool = False  # ask the hub again, and copy even what seems unchanged
    flags: int = 0
    progress: Progress | None = None
    hub: dict[str, Any] | None = None  # for huggingface_hub
    timeout: float | None = None  # how long to wait for room


def _owner_and_name(origin: str) -> tuple[str, str] | None:
    """The model that a folder's stamp names, if it came from the hub or the hub's cache."""
    if origin.startswith(_hub.PREFIX):
        owner, _, name = origin.removeprefix(_hub.PREFIX).partition("@")[0].rpartition("/")
        return owner, name
    found = _CACHE_NAME.search(origin)
    return (found[1] or "", found[2]) if found else None


def _check_target(target: str, origin: str, items: list[Item], options: Options) -> None:
    if not os.path.isdir(os.path.dirname(target)):
        problem = "No such file or directory; make the folder first"
        raise FileNotFoundError(errno.ENOENT, problem, os.path.dirname(target))
    if not os.path.lexists(target):
        return
    if os.path.isdir(target) != bool(items[0].name):
        problem = "a file and a folder cannot replace each other; remove it, or choose another name"
        raise FileExistsError(errno.EEXIST, problem, target)
    if origin == target:
        raise OSError(errno.EINVAL, "it is its own source; choose another name", target)
    if not items[0].name or options.flags & DELETE:
        return
    old = _owner_and_name(os.fsdecode(_place.attribute(target, STAMP) or b""))
    new = _owner_and_name(origin)
    if old and new and old[0].lower() != new[0].lower() and old[1].lower() == new[1].lower():
        problem = f"it holds {'/'.join(old)!r}, another model; remove it, or choose another name"
        raise FileExistsError(errno.EEXIST, problem, target)
    if lost := _lost_weights(target, {item.name for item in items}):
        problem = f"it has {lost!r}, and {origin!r} has nothing in its place; finish the download"
        raise FileExistsError(errno.EEXIST, f"{problem}, or remove this folder first", target)


def _lost_weights(target: str, names: set[str]) -> str | None:
    """A loaded file without which the new version would not be a model, if there is one."""
    holders = {os.path.dirname(name) for name in names if _select.is_model(name)}
    indexed = {os.path.dirname(name) for name in names if _select.is_index(name)}
    sharded = {os.path.dirname(name) for name in names if "-of-" in os.path.basename(name)}
    described = {"", *map(os.path.dirname, names)}
    for name in _upload.walk(target):
        folder = os.path.dirname(name)
        if _select.is_index(name):
            lost = folder in sharded - indexed
        else:
            expected = folder in described or "model_index.json" in names
            lost = _select.is_model(name) and expected and folder not in holders
        if lost and _place.attribute(os.path.join(target, name), STAMP):
            return name
    return None


def _pin_and_share(new: str, old: str, flags: int) -> None:
    for path in map(str, [Path(new), *Path(new).rglob("*")]):
        if not os.path.isdir(path):
            file = old + path.removeprefix(new) if os.path.islink(path) else path  # is it kept?
            if flags & PIN:
                call(lib.gpumem_pin, encode(file), path=old + path.removeprefix(new))
            if flags & SHARE:
                _place.set_attribute(file, _place.SHARE, b"readers")


def _publish(
    target: str,
    origin: str,
    list_items: Callable[[], list[Item]],
    dtype: str | None,
    options: Options,
    mode: Callable[[int], int],
    record: dict[str, Any] | None = None,
) -> None:
    """Build the copy out of sight, and swap it in if its source has stayed the same meanwhile."""
    mount, items = mount_of(target), list_items()
    if not items:
        raise FileNotFoundError(errno.ENOENT, "there is no file to load here", origin)
    _upload.check_whole(origin, items)
    _check_target(target, origin, items, options)
    if dtype and items[0].name and not any(item.name.endswith(WEIGHTS) for item in items):
        raise no_safetensors((item.name for item in items), origin)
    with _room.waiting(options.timeout), _place.scratch(mount, mount.device_of(target)) as scratch:
        new = os.path.join(scratch, "new")
        _place.inherit(os.path.dirname(target), scratch)
        upload = Upload(items, dtype, options.progress)
        upload.fill(new, None if options.force else target, mode)
        if record is not None:
            files = [item.name for item in items]
            upload.add_json(new, RECORD, {**record, "files": files}, mode(0o644))
        _pin_and_share(new, target, options.flags)
        if items[0].name:
            _place.set_attribute(new, STAMP, os.fsencode(origin))
        if [item.version for item in list_items()] != [item.version for item in items]:
            raise _derived.changed(origin)
        call(lib.gpumem_replace, encode(new), encode(target), options.flags, path=target)


def _split_dest(dest: str | None) -> tuple[str, bool]:
    """An absolute path, and whether it is the folder to load into and not the copy's own name."""
    if dest is None:
        return str(device_dir()), True
    path = os.path.realpath(dest) if os.path.isdir(dest) else os.path.abspath(dest)
    path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    is_device = Path(path).parent == mount_of(path).root
    return path, is_device or (dest.endswith("/") and os.path.isdir(path))


# By name


def _asked(name: _hub.Name, request: Request) -> dict[str, Any]:
    asked = {"name": name.id, "revision": name.revision or "main", **request._asdict()}
    asked["use_safetensors"] = request.use_safetensors is not False
    return dict(json.loads(json.dumps(asked)))


def read_record(folder: str) -> dict[str, Any]:
    with open(os.path.join(folder, RECORD), "rb") as file:
        return _convert.read_json(file.name, file.fileno())


def _is_closed(trust: Trust, folder: str) -> bool:
    """Sticky is not enough for a model's own folder: an adapter put there would be applied."""
    return trust.allows_folder(folder) and not os.lstat(folder).st_mode & 0o022


def _is_loaded(trust: Trust, folder: str, asked: dict[str, Any]) -> bool:
    """Whether a folder has this model as it was loaded, from someone whom the caller trusts."""
    try:
        if not _is_closed(trust, folder) or not trust.allows(os.lstat(f"{folder}/{RECORD}")):
            return False
        record = read_record(folder)
        if record["include"] == ["*"] and not record["exclude"] and not asked["include"]:
            record["include"] = []  # all of a repository serves for its usual files
        if {key: record.get(key) for key in asked} != asked:
            return False
        for name in record["files"]:
            path = os.path.join(folder, name)
            found = os.lstat(path)
            if not trust.allows(found) or not _upload.is_untouched(path, found, name):
                return False
            if "/" in name and not trust.allows_folder(os.path.dirname(path)):
                return False
            if name.endswith(WEIGHTS) and not trust.can_attach(path, found):
                return False
    except (FileNotFoundError, PermissionError, ValueError, KeyError):
        return False
    return True


def _may_replace(trust: Trust, path: str) -> bool:
    """Whether the caller can load here, and then trust the result."""
    if not os.path.lexists(path):
        return True
    return (
        _is_closed(trust, path)
        and (trust.is_admin or os.lstat(path).st_uid == os.geteuid())
        and all(trust.allows(os.lstat(file)) for file in Path(path).rglob("*"))
    )


def load_named(name: _hub.Name, dest: str | None, request: Request, options: Options) -> str:
    where, is_parent = _split_dest(dest)
    mount = mount_of(where)
    trust, asked = Trust(mount, mount.device_of(os.path.join(where, "x"))), _asked(name, request)
    relative = _hub.relative_path(name, request)
    if where == trust.top:
        places = [f"{where}/models/{relative}", f"{trust.own_folder('models', False)}/{relative}"]
    else:
        places = [os.path.join(where, os.path.basename(relative)) if is_parent else where]

    def loaded() -> str | None:
        if options.force or options.flags:
            return None
        return next((place for place in places if _is_loaded(trust, place, asked)), None)

    if found := loaded():
        return found
    with _place.making(os.path.join(trust.top, relative.replace("/", "--"))):
        if found := loaded():
            return found
        snapshot = _hub.fetch(name, request, options.hub or {})
        target = places[0]
        if where == trust.top and not (
            _hub.make_folders(trust, target) and _may_replace(trust, target)
        ):
            target = f"{trust.own_folder('models', True)}/{relative}"
            os.makedirs(os.path.dirname(target), 0o700, exist_ok=True)
        allowed = (0o755 if snapshot.public else 0o700) & ~_place.umask()
        if not snapshot.public and os.path.isdir(target):
            os.chmod(target, os.stat(target).st_mode & 0o7700)  # a replaced folder keeps its mode
        _publish(
            target,
            str(name),
            lambda: _upload.items_of(snapshot.folder, snapshot.files),
            request.dtype,
            options,
            lambda mode: allowed & (0o777 if mode & 0o040000 else 0o666),
            {**asked, "commit": snapshot.commit, "left_out": snapshot.left_out},
        )
    return target


# From a path


def _resolve(source: str) -> tuple[str, str]:
    """What to read, and its default name. A model's folder in the hub's cache means its main."""
    source = os.path.abspath(source)
    name = os.path.basename(source)
    if not name.startswith("models--") or not os.path.isdir(f"{source}/snapshots"):
        return source, name
    ref = Path(source, "refs/main")
    commit = ref.read_text(errors="replace").strip() if ref.is_file() else ""
    if not commit.isalnum():
        problem = "it names no snapshot; name one of the folders under snapshots/"
        raise FileNotFoundError(errno.ENOENT, problem, str(ref))
    return f"{source}/snapshots/{commit}", name.rpartition("--")[2]


def _needs_converting(item: Item, dtype: str | None) -> bool:
    if item.unpickle or not dtype or not (item.source.endswith(WEIGHTS) or not item.name):
        return item.unpickle
    with open(item.source, "rb") as file:
        header = read_header(file.fileno(), item.stat.st_size, item.source)
    return _convert.needs_cast(header, dtype)


def _convert_in_place(mount: Mount, source: str, items: list[Item], request: Request) -> str:
    """A derived copy of what is on the mount already, or the source if it needs no converting."""
    if not any(_needs_converting(item, request.dtype) for item in items):
        return source
    _upload.check_whole(source, items)
    for item in items:
        if not _place.attribute(item.source, "user.gpumem.handle"):
            problem = "it is unreadable, or a link out of the mount; name a destination for a copy"
            raise OSError(errno.EXDEV, problem, item.source)
    real, label = os.path.realpath(source), f"converted-{request.dtype or 'safetensors'}"
    if items[0].name:
        folder, name = real, label
    else:
        folder, name = os.path.dirname(real), _derived.name_for(Path(real).name, f".{label}")
    with contextlib.ExitStack() as stack:
        fds = [stack.enter_context(open(item.source, "rb")).fileno() for item in items]

        def make(top: str) -> None:
            upload = Upload(items, request.dtype)
            for item, fd in zip(items, fds):
                path = _upload.inside(top, item.name)
                os.makedirs(os.path.dirname(path), exist_ok=True)
                if _select.is_weights(item.source):
                    _derived.swap_out(fd)
                upload.write(item, path)

        recipe = repr(("load", request, [item.name for item in items]))
        return _derived.Derived(mount, fds, folder, name, recipe).get(make)


def load_path(given: str, dest: str | None, request: Request, options: Options) -> str:
    source, name = _resolve(given)

    def list_items() -> list[Item]:
        found = _upload.stat_source(source)
        if os.path.isdir(source):
            return _upload.items_of(source, _select.filtered(list(_upload.walk(source)), request))
        if request.include or request.exclude:
            raise NotADirectoryError(errno.ENOTDIR, "patterns choose among a folder's files", given)
        return [Item(source, "", found, source.endswith((".bin", ".pt", ".pth")))]

    if dest is None and (items := list_items()) and _place.is_on_mount(source):
        if options.flags or request.include or request.exclude:
            raise ValueError(f"{given!r} is on the mount already; name a destination for its copy")
        return _convert_in_place(mount_of(source), source, items, request)
    target, is_parent = _split_dest(dest)
    if is_parent:
        suffix = f"@{request.dtype}" if request.dtype else ""
        if not os.path.isdir(source):
            name, ending = os.path.splitext(_select.safetensors_name(name))
            suffix += ending
        target = os.path.join(target, name + suffix)
    allowed = 0o777 & ~_place.umask()
    with _place.making(target):
        origin = os.path.realpath(given)
        _publish(target, origin, list_items, request.dtype, options, lambda mode: mode & allowed)
    return target


def load_any(source: str, dest: str | None, request: Request, options: Options) -> Path:
    if name := _hub.parse(source):
        return Path(load_named(name, dest, request, options))
    return Path(load_path(source, dest, request, options))


def load(source: StrPath, dest: StrPath | None = None, dtype: object = None) -> Path:
    """Put a model on a device, unless it is there already, and return its path.

    ``source`` is a file, a folder, or a name on the Hugging Face hub, ``OWNER/NAME[@REVISION]``.
    ``dest`` is the copy's path, or a ``devN`` to load into; the default is the current GPU's.
    ``dtype`` casts all floating tensors. PyTorch's ``.bin`` weights become safetensors.
    """
    request = Request(dtype=None if dtype is None else _convert.float_name(dtype))
    where = None if dest is None else os.fsdecode(dest)
    return load_any(os.fsdecode(source), where, request, Options())
