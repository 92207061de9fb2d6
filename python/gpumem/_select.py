# SPDX-License-Identifier: Apache-2.0
"""Which files of a repository or a folder a model needs, judged by their names."""

from __future__ import annotations

import errno
import fnmatch
import posixpath
import re
from collections.abc import Collection, Iterable
from typing import Any, Callable, NamedTuple

from ._format import OTHER_FORMATS, WEIGHTS, no_safetensors

_ANY_INDEX = re.compile(r".*\.(safetensors|bin)\.index(\.[^./]+)?\.json")
_SHARD = re.compile(r"(.*)[0-9]{5}-of-([0-9]{5})(\..*)")
_PICKLED = re.compile(r"(.*pytorch_model|adapter_model)([.-].*)?\.bin(\.index(\.[^.]+)?\.json)?")
_SETTINGS = re.compile(
    r"tokenizer.*|.*\.(json|txt|model|jinja|py|ya?ml|spm|tiktoken|vocab|bpe|codes)"
)
_NOT_NEEDED = re.compile(
    r"(?i)\..*|.*\.(md|pdf|ipynb|png|jpe?g|gif|svg|webp|mp[34]|wav|flac|zip|tar|gz|csv|parquet)"
    r"|events\.out\..*"
)
# Each library's name for its weights, in safetensors and in PyTorch's format.
_STEMS = ("model", "pytorch_model"), ("diffusion_pytorch_model",) * 2
_ADAPTER = ("adapter_model",) * 2


class Request(NamedTuple):
    """What to take of a model, and in which type."""

    dtype: str | None = None
    variant: str | None = None
    subfolder: str = ""
    use_safetensors: bool | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()


def is_index(name: str) -> bool:
    return bool(_ANY_INDEX.fullmatch(name))


def is_weights(name: str) -> bool:
    """Whether a file is weights of any format, or their index."""
    ending = posixpath.splitext(name)[1]
    return ending == WEIGHTS or ending in OTHER_FORMATS or is_index(name)


def is_model(name: str) -> bool:
    """Whether a file is weights, and not their index or a trainer's state in the same format."""
    state = "training_args", "optimizer", "scheduler", "scaler", "rng_state"
    return (
        is_weights(name) and not is_index(name) and not posixpath.basename(name).startswith(state)
    )


def is_settings(name: str) -> bool:
    """Whether a file is a config, a tokenizer or the like."""
    return bool(_SETTINGS.fullmatch(posixpath.basename(name))) and not is_weights(name)


def is_pickled(name: str) -> bool:
    """Whether a file is a model's weights in PyTorch's format, or their index."""
    return bool(_PICKLED.fullmatch(posixpath.basename(name)))


def is_leftover(name: str) -> bool:
    """Whether Git or a download left this path, which is relative to the model's folder."""
    return name in (".git", ".cache/huggingface", ".huggingface") or name.endswith(".incomplete")


def safetensors_name(name: str) -> str:
    """The name under which libraries look for the safetensors version of a pickled file."""
    folder, file = posixpath.split(name)
    file = re.sub(r"\.(bin|pt|pth)(?=$|\.index\.)", WEIGHTS, file)
    return posixpath.join(folder, file.replace("pytorch_", "", file.startswith("pytorch_model")))


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, p + "*" * p.endswith("/")) for p in patterns)


def filtered(names: Collection[str], request: Request) -> list[str]:
    for pattern in request.include:
        if not any(_matches(name, [pattern]) for name in names):
            raise FileNotFoundError(errno.ENOENT, "no file matches this pattern", pattern)
    wanted = (name for name in names if not request.include or _matches(name, request.include))
    return [name for name in wanted if not _matches(name, request.exclude)]


def missing_shard(names: Collection[str]) -> str | None:
    """A file that the numbers in the others' names call for, and that is not there."""
    shards = filter(None, map(_SHARD.fullmatch, filter(is_weights, names)))
    for stem, count, ending in sorted({found.groups() for found in shards}):
        first = int(f"{stem}00000-of-{count}{ending}" not in names)  # some count from 0
        for number in range(first, first + int(count)):
            if (shard := f"{stem}{number:05}-of-{count}{ending}") not in names:
                return shard
    return None


class Chooser:
    """Picks a repository's weights as transformers and diffusers would, and what goes with them."""

    def __init__(
        self,
        names: Collection[str],
        request: Request,
        read_json: Callable[[str], dict[str, Any]],
        read_index: Callable[[str], dict[str, str]],
    ) -> None:
        self.names = set(names)
        self.request = request
        self.read_json = read_json
        self.read_index = read_index

    def _usual_names(self, stems: tuple[str, ...]) -> Iterable[str]:
        variant = f".{self.request.variant}" if self.request.variant else ""
        for stem, ending, unless in ((stems[0], WEIGHTS, False), (stems[1], ".bin", True)):
            if self.request.use_safetensors is not unless:
                yield f"{stem}{variant}{ending}"
                yield f"{stem}{ending}.index{variant}.json"

    def _first(self, folder: str, files: Iterable[str]) -> list[str]:
        """The first of the files that exists, with its shards if it is an index."""
        for name in (posixpath.join(folder, file) for file in files):
            if name in self.names:
                shards = set(self.read_index(name).values()) if is_index(name) else set()
                return [name, *(posixpath.join(folder, shard) for shard in sorted(shards))]
        return []

    def _weights_in(self, folder: str) -> list[str]:
        files = [file for stems in _STEMS for file in self._usual_names(stems)]
        if (config := posixpath.join(folder, "config.json")) in self.names:
            named = self.read_json(config).get("transformers_weights")
            files = [named] if isinstance(named, str) else files
        found = self._first(folder, files) + self._first(folder, self._usual_names(_ADAPTER))
        if found or self.request.variant or self.request.use_safetensors is False:
            return found
        here = sorted(name for name in self.names if posixpath.dirname(name) == folder)
        found = [name for name in here if is_weights(name) and WEIGHTS in name]
        return found or [n for n in here if is_pickled(n) and not self.request.use_safetensors]

    def choose(self, source: str) -> list[str]:
        if self.request.include:
            return filtered(self.names, self.request)
        holders = {posixpath.dirname(name) for name in self.names if is_weights(name)}
        if self.request.subfolder:
            folders = {self.request.subfolder}
        elif "model_index.json" in self.names:  # a diffusers pipeline, whose parts have folders
            folders = holders - {""}
        elif "modules.json" in self.names or "" not in holders:  # as sentence-transformers has
            folders = holders
        else:
            folders = {""}
        weights = {folder: self._weights_in(folder) for folder in folders}
        if not any(weights.values()):
            if self.request.variant or self.request.subfolder:
                wanted = posixpath.join(
                    self.request.subfolder, next(iter(self._usual_names(_STEMS[0])))
                )
                raise FileNotFoundError(errno.ENOENT, f"it has no {wanted!r} or the like", source)
            raise no_safetensors(self.names, source)
        unused = tuple(f"{folder}/" for folder in holders if folder and not weights.get(folder))
        others = [
            name
            for name in self.names
            if not is_weights(name)
            and not _NOT_NEEDED.fullmatch(posixpath.basename(name))
            and not name.startswith((".", *unused))
        ]
        return filtered(sorted({*others, *sum(weights.values(), [])}), self.request)
