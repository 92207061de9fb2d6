# SPDX-License-Identifier: Apache-2.0
"""Publishing tensors as a safetensors file."""

from __future__ import annotations

import re
from collections import abc
from pathlib import Path

from ._buffer import Mapping
from ._dtypes import byte_count
from ._format import DATA_ALIGNMENT, METADATA, Entry, build_header
from ._mount import mount_of
from ._native import StrPath, call, encode, lib
from ._sources import Source, source_of


def _gather(tensors: abc.Mapping[str, object]) -> tuple[dict[str, Source], dict[str, str]]:
    """The tensors to store, and for each of the rest the name of its stored twin."""
    sources: dict[str, Source] = {}
    tied: dict[str, str] = {}
    first: dict[object, str] = {}
    for name, tensor in tensors.items():
        if not isinstance(name, str) or name == METADATA:
            raise TypeError(f"{name!r} cannot be a tensor's name")
        try:
            source = source_of(tensor)
            if not source.dtype.stored:
                raise TypeError(f"safetensors has no {source.dtype.name}")
        except TypeError as error:
            raise TypeError(f"tensor {name!r}: {error}") from None
        twin = first.setdefault((source.address, source.dtype, source.shape), name)
        if twin == name or 0 in source.shape:
            sources[name] = source
        else:
            tied[name] = twin
    return sources, tied


def _lay_out(sources: dict[str, Source]) -> list[Entry]:
    """The format allows no padding, so tensors whose sizes keep the alignment go first."""
    sizes = {name: byte_count(source.dtype, source.shape) for name, source in sources.items()}

    def alignment(name: str) -> int:
        size = sizes[name] | DATA_ALIGNMENT
        return size & -size

    entries, end = [], 0
    for name in sorted(sources, key=alignment, reverse=True):
        begin, end = end, end + sizes[name]
        entries.append(Entry(begin, end, name, sources[name].dtype, sources[name].shape))
    return entries


def _umask() -> int:
    # os.umask() can only read it by changing it, under the feet of other threads.
    found = re.search(rb"^Umask:\s*([0-7]+)", Path("/proc/self/status").read_bytes(), re.MULTILINE)
    return int(found[1], 8) if found else 0o077


def save_safetensors(
    tensors: abc.Mapping[str, object], path: StrPath, metadata: abc.Mapping[str, str] | None = None
) -> None:
    """Write tensors to a new file, device to device, and then put it at ``path`` in one step.

    Whoever uses an older file there is undisturbed, and a failure leaves nothing. Tied tensors are
    stored once, under their first name; :func:`load_safetensors` restores the other names.
    """
    if not hasattr(tensors, "items"):
        wanted = "a dict of tensors, such as model.state_dict(), and then the path"
        raise TypeError(f"save_safetensors() takes {wanted}; not a {type(tensors).__name__}")
    notes = dict(metadata or {})
    if not all(isinstance(item, str) for pair in notes.items() for item in pair):
        raise TypeError("metadata maps strings to strings")
    mount = mount_of(path)
    device = mount.device_of(path)
    sources, tied = _gather(tensors)
    entries = _lay_out(sources)
    header = build_header(entries, {"format": "pt", **notes}, tied)
    size = len(header) + (entries[-1].end if entries else 0)
    target = Mapping(mount, lib.gpumem_alloc, device, size, 0, path=path)
    try:
        call(lib.gpumem_write, target, 0, header, len(header), path=path)
        for begin, end, name, _, _ in entries:
            source = sources[name]
            copy = lib.gpumem_write if source.on_host else lib.gpumem_copy
            call(copy, target, len(header) + begin, source.address, end - begin, path=path)
        call(lib.gpumem_publish, target, encode(path), 0o666 & ~_umask(), 0, path=path)
    finally:
        del target  # or a traceback would keep the memory
