# SPDX-License-Identifier: Apache-2.0
"""Publishing tensors as a safetensors file."""

from __future__ import annotations

import ctypes
import errno
import os
from collections import abc

from . import _native, _room
from ._buffer import Mapping
from ._dtypes import byte_count
from ._format import build_header, lay_out
from ._mount import mount_of
from ._native import StrPath, call, encode, lib
from ._place import umask
from ._sources import Source, gather
from ._use import Group, Use
from ._using import group_of


def _staged(source: Source) -> Source:
    """Swappable tensors go by way of the host, so that they need not fit beside the new file."""
    mapping = Mapping.at(source.address)
    if mapping is None or not mapping.has(_native.BUFFER_SWAPPABLE):
        return source
    data = ctypes.create_string_buffer(byte_count(source.dtype, source.shape))
    call(lib.gpumem_read, mapping, source.address - mapping.ptr, data, len(data))
    return source._replace(address=ctypes.addressof(data), on_host=True, owner=data)


def _swappable_under(tensors: abc.Mapping[str, object]) -> Group:
    found = group_of(*(tensor for tensor in tensors.values() if hasattr(tensor, "__dlpack__")))
    return Group(mapping for mapping in found.mappings if mapping.has(_native.BUFFER_SWAPPABLE))


def save_safetensors(
    tensors: abc.Mapping[str, object],
    path: StrPath,
    metadata: abc.Mapping[str, str] | None = None,
    *,
    timeout: float | None = None,
) -> None:
    """Write tensors to a new file, device to device, and then put it at ``path`` in one step.

    It keeps the pin, sharing, priority and mode of an older file there, whose users are
    undisturbed. A failure leaves nothing. Tied tensors are stored once, under their first name;
    :func:`load_safetensors` restores the other names.

    It waits ``timeout`` seconds for room. By default that is the mount's ``wait=``, or as long as
    only swappable files are in the way.
    """
    if not hasattr(tensors, "items"):
        wanted = "a dict of tensors, such as model.state_dict(), and then the path"
        raise TypeError(f"save_safetensors() takes {wanted}; not a {type(tensors).__name__}")
    notes = dict(metadata or {})
    if not all(isinstance(item, str) for pair in notes.items() for item in pair):
        raise TypeError("metadata maps strings to strings")
    mount = mount_of(path)
    device = mount.device_of(path)
    if os.path.isdir(path):
        raise IsADirectoryError(
            errno.EISDIR, "Is a directory; name a file in it", os.fsdecode(path)
        )
    with Use(_swappable_under(tensors)):
        sources, tied = gather(tensors)
        sources = {name: _staged(source) for name, source in sources.items()}
    entries = lay_out({name: (source.dtype, source.shape) for name, source in sources.items()})
    header = build_header(entries, {"format": "pt", **notes}, tied)
    size = len(header) + (entries[-1].end if entries else 0)
    target = _room.allocate(mount, device, size, timeout, path)
    try:
        call(lib.gpumem_write, target, 0, header, len(header), path=path)
        for begin, end, name, _, _ in entries:
            source = sources[name]
            copy = lib.gpumem_write if source.on_host else lib.gpumem_copy
            call(copy, target, len(header) + begin, source.address, end - begin, path=path)
        os.chmod(target.path, 0o666 & ~umask())
        call(lib.gpumem_replace, encode(target.path), encode(path), 0, path=path)
    finally:
        del target  # a traceback would otherwise keep this frame, and so the memory
