# SPDX-License-Identifier: Apache-2.0
"""Mounts and their devices."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from pathlib import Path
from typing import Any

from ._native import PATH_MAX, Owner, StrPath, call, encode, lib


class Mount(Owner):
    """The process's client of one mount. It lasts only while used, so it never blocks umount.

    The library keeps the count, since a tensor uses the client after our objects have gone.
    """

    def __init__(self, pointer: ctypes.c_void_p) -> None:
        super().__init__(pointer, lib.gpumem_close)

    @property
    def root(self) -> Path:
        return Path(os.fsdecode(lib.gpumem_root(self)))

    def device_of(self, path: StrPath) -> int:
        return call(lib.gpumem_device_of_path, self, encode(path), path=path)

    def is_emulated(self) -> bool:
        unused = ctypes.create_string_buffer(PATH_MAX)
        return bool(call(lib.gpumem_driver_path, self, unused, PATH_MAX))


def mount_of(path: StrPath | None) -> Mount:
    """The mount that holds ``path``, or for None the one at $GPUMEM_ROOT or /gpumem."""
    pointer = ctypes.c_void_p()
    where = None if path is None else encode(path)
    call(lib.gpumem_open_primary, where, ctypes.byref(pointer), path=path)
    return Mount(pointer)


def _current_ordinal() -> int:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return int(cupy.cuda.Device().id) if cupy else 0


def _device_number(mount: Mount, device: Any) -> int:
    device = getattr(device, "device", device)  # of a tensor
    name = str(getattr(device, "id", "cuda" if device is None else device))
    if name == "cpu" and mount.is_emulated():
        return 0
    if name == "cuda":
        name = str(_current_ordinal())
    if ordinal := re.fullmatch(r"(?:cuda:)?([0-9]{1,9})", name):
        return call(lib.gpumem_device_of_ordinal, mount, int(ordinal[1]))
    if re.fullmatch(r"(GPU-|MIG-)?[0-9a-fA-F-]{32,36}", name):
        return call(lib.gpumem_device_of_uuid, mount, name.encode())
    raise ValueError(f"{device!r} is not a GPU; give an ordinal, 'cuda:N', a UUID or a tensor")


def device_dir(device: object = None, root: StrPath | None = None) -> Path:
    """The ``devN`` directory of a GPU, matched by UUID whatever CUDA_VISIBLE_DEVICES says.

    ``device`` is an ordinal, ``"cuda:1"``, a UUID, a device or tensor of PyTorch or CuPy, or None
    for the current device. ``root`` is the mount: by default $GPUMEM_ROOT, else /gpumem.
    """
    mount = mount_of(root)
    return mount.root / f"dev{_device_number(mount, device)}"
