# SPDX-License-Identifier: Apache-2.0
"""from_pretrained(): transformers loads the model, and we supply the tensors.

Only transformers knows which files a folder and its options mean, and how their tensors map onto a
model. So its own ``from_pretrained`` runs, with four of its functions wrapped. A wrapper acts only
for a call that comes from here, and passes any other straight through.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import importlib
import os
import re
import threading
from collections import Counter
from contextvars import ContextVar
from typing import Any, Callable, Literal, NamedTuple

from . import _convert, _hub, _models
from ._checkpoint import Checkpoint, Folder, in_one_version, merge, split
from ._dtypes import format_size
from ._format import WEIGHTS, FormatError, no_safetensors
from ._frameworks import torch_dtype
from ._load import Mode, Weights, check_mode, remember
from ._mount import Mount, mount_of
from ._native import StrPath
from ._reload import Converted, read_tensor
from ._select import Request
from ._supply import Rehearsed, Supply
from ._use import Terms, terms_of
from ._warn import warn

_REFUSED = {
    "device_map": "the model runs where its files are",
    "output_loading_info": "transformers logs what it could not load",
    "state_dict": "the weights are the files'",
    "gguf_file": "GGUF weights cannot be used in place",
    **dict.fromkeys(
        ("distributed_config", "device_mesh", "tp_plan", "tp_size"), "it loads onto one GPU"
    ),
}
_HUB_OPTIONS = "cache_dir", "force_download", "local_files_only", "token"
# What a trainer may change in config.json, and leave a loaded model's outputs as they should be.
_HARMLESS_SETTING = re.compile(
    r"^_|dtype$|_token_id$|drop|version$|^(architectures|use_cache|gradient_checkpointing)$"
)

_current: ContextVar[_Call | None] = ContextVar("gpumem_from_pretrained", default=None)
_wrapping = threading.Lock()


def _main_dtype(checkpoint: Checkpoint) -> Any:
    """The checkpoint's own floating type. Its config may name another, which would mean a copy."""
    counts: Counter[Any] = Counter()
    for shard in checkpoint.shards:
        for entry in shard.header.entries:
            if "float" in entry.dtype.name and entry.dtype.bits > 8:
                counts[entry.dtype] += entry.size // (entry.dtype.bits // 8)
    return torch_dtype(counts.most_common(1)[0][0]) if counts else "auto"


class _How(NamedTuple):
    """What the caller asked for."""

    model_class: Any
    options: dict[str, Any]
    mount: Mount
    file: str  # if the caller named one
    mode: Mode
    terms: Terms
    named: bool


class _Call:
    """One call of from_pretrained(). Its public methods stand in for transformers' functions.

    A model may load another while it is built, or an adapter afterwards. Those are left alone.
    """

    def __init__(self, how: _How, folder: Folder, rehearsal: str = "") -> None:
        self.how = how
        self.folder = folder
        self.rehearsal = rehearsal
        self.file = how.file
        self.index: dict[str, str] = {}
        self.guessed = False
        self.renames = False
        self.files: list[str] | None = None
        self.supply: Supply | None = None

    def _relative(self, path: str) -> str:
        return os.path.relpath(path, self.folder.path)

    def read(self, name: str) -> Any:
        assert self.supply is not None
        return read_tensor(self.supply.attached, name)

    def shard_files(self, original: Any, top: Any, index: str, *args: Any, **options: Any) -> Any:
        if self.files is not None:
            return original(top, index, *args, **options)
        shards = self.folder.index(self._relative(index))
        base = os.path.join(top, options.get("subfolder") or "")
        self.index = {name: os.path.join(base, shard) for name, shard in shards.items()}
        described = {"all_checkpoint_keys": list(shards), "weight_map": shards}
        return sorted(set(self.index.values())), described

    def _files_of(self, file: str) -> Any:
        path = self.folder.name(file)
        if file.endswith(".json"):
            return self.shard_files(None, self.folder.path, path)
        return [path], None

    def _only_file(self, options: dict[str, Any], error: OSError) -> str:
        """The folder's only weights, when transformers finds none under its own names."""
        wanted = options.get("variant") or options["download_kwargs"].get("subfolder")
        if wanted or options.get("use_safetensors") is False or error.errno is not None:
            raise error
        file = self.folder.choose()
        if file.startswith("adapter_"):
            problem = "it has only an adapter; load the base model, and add this with peft"
            raise FileNotFoundError(errno.ENOENT, problem, self.folder.path)
        if found := re.fullmatch(r"model\.(?:safetensors\.index\.)?([^.]+)\.\w+", file):
            problem = f"it has only a variant of the weights; pass variant={found[1]!r}"
            raise FileNotFoundError(errno.ENOENT, problem, self.folder.path)
        self.guessed = True
        return file

    def resolve(self, original: Any, **options: Any) -> Any:
        top = options["pretrained_model_name_or_path"]
        if self.files is not None or top is None or self._relative(top).startswith(".."):
            return original(**options)
        try:
            files, described = self._files_of(self.file) if self.file else original(**options)
        except OSError as error:
            files, described = self._files_of(self._only_file(options, error))
        if files[0].endswith(".bin") and not self.file:
            if any(file.endswith(WEIGHTS) for file in self.folder.files()):
                problem = "transformers chose this, and only safetensors can be used in place"
                raise OSError(errno.ENOTSUP, f"{problem}; convert it with gpumem.load()", files[0])
            raise no_safetensors([self._relative(files[0])], self.folder.path)
        self.files = files
        return files, described

    def _open(self, files: list[str], config: Any) -> Checkpoint:
        if self.how.named and (extra := getattr(type(config), "extra_files", None)):
            left_out = _models.read_record(self.folder.path)["left_out"]
            if missing := [file for file in left_out if os.path.basename(file) in extra]:
                problem = f"the model also needs {missing[0]!r}; load it with --include '*'"
                raise FileNotFoundError(errno.ENOENT, problem, self.folder.path)
        gone = "the index names this missing shard, so copy the whole folder again"
        remedy = [gone] if self.index else []
        shards = {file: self.folder.shard(self._relative(file), *remedy) for file in files}
        checkpoint = merge(list(shards.values()))
        for name, file in self.index.items():
            home = checkpoint.homes.get(name, shards[file])
            if home is not shards[file] and name in shards[file].names:
                warn(
                    f"the index puts {name!r} in {file!r}, but transformers takes it from "
                    f"{home.path!r}, which comes later; remove it from one of the two",
                    UserWarning,
                )
                break
        return checkpoint._replace(index_file=next(iter(self.folder.indexes.values()), None))

    def get_dtype(self, original: Any, dtype: Any, files: Any, config: Any, *rest: Any) -> Any:
        if self.supply is None and self.files is not None and files is self.files:
            checkpoint, how = self._open(self.files, config), self.how
            self.supply = Supply(
                how.mount, self.folder, checkpoint, how.mode, how.terms, self.rehearsal
            )
            if dtype == "auto" and not getattr(config, "quantization_config", None):
                dtype = _main_dtype(checkpoint)
        return original(dtype, files, config, *rest)

    def load(self, original: Any, *args: Any, **options: Any) -> Any:
        if self.supply is None or len(args) != 4 or args[2] is not self.files:
            return original(*args, **options)
        model, _, files, settings = args
        result = self.supply.fill(
            model,
            settings,
            lambda tensors, how: original(model, tensors, files, how, **options),
            self.renames,
        )
        if self.guessed and result[0].missing_keys - set(model.all_tied_weights_keys):
            problem = (
                "it is not under a name that transformers reads, and lacks some of the weights"
            )
            raise FileNotFoundError(errno.ENOENT, problem, files[0])
        return result


def _wrapper(original: Callable[..., Any], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapped(*args: Any, **options: Any) -> Any:
        if (call := _current.get()) is None:
            return original(*args, **options)
        return method(call, original, *args, **options)

    return wrapped


def _unsupported(model_class: Any = None) -> RuntimeError:
    version = importlib.import_module("transformers").__version__
    what = f"how transformers {version} loads {getattr(model_class, '__name__', 'models')}"
    return RuntimeError(f"gpumem does not know {what}; load it as usual, and use gpumem.bind()")


@functools.cache
def _wrap_transformers() -> None:
    utils = importlib.import_module("transformers.modeling_utils")
    methods: dict[str, Callable[..., Any]] = {
        "_get_resolved_checkpoint_files": _Call.resolve,
        "get_checkpoint_shard_files": _Call.shard_files,
        "_get_dtype": _Call.get_dtype,
    }
    loader = vars(utils.PreTrainedModel).get("_load_pretrained_model")
    if not isinstance(loader, staticmethod) or not all(hasattr(utils, name) for name in methods):
        raise _unsupported()
    for name, method in methods.items():
        setattr(utils, name, _wrapper(getattr(utils, name), method))
    wrapped = _wrapper(loader.__func__, _Call.load)
    utils.PreTrainedModel._load_pretrained_model = staticmethod(wrapped)


def _check_folder(folder: Folder, options: dict[str, Any]) -> None:
    where = folder.name(options.get("subfolder") or "").removesuffix("/")
    if os.path.exists(os.path.join(where, "config.json")):
        return
    if os.path.exists(os.path.join(where, "adapter_config.json")):
        problem = "it has only an adapter; load the base model, and add this with peft"
        raise FileNotFoundError(errno.ENOENT, problem, where)
    if options.get("config") is None:
        problem = "there is no config.json here; copy the whole model folder, or pass config="
        raise FileNotFoundError(errno.ENOENT, problem, where)


def _build(call: _Call) -> tuple[Any, Weights]:
    torch = importlib.import_module("torch")
    model_class, options = call.how.model_class, call.how.options
    _check_folder(call.folder, options)
    call.renames = bool(options.get("key_mapping"))
    with contextlib.ExitStack() as stack:
        stack.callback(_current.reset, _current.set(call))
        stack.enter_context(torch.inference_mode(False))
        if torch.get_default_device().type != "cpu":
            # transformers would take it for a device_map, and reserve a model's worth of memory.
            stack.enter_context(torch.device("cpu"))
        if call.how.terms.swappable:
            from . import _swappable

            stack.enter_context(_swappable.Loading(call.read))
        model = model_class.from_pretrained(call.folder.path, **options)
        if call.supply is None or call.supply.weights is None:
            raise _unsupported(model_class)
        if call.folder.was_replaced():  # the config may be of another version than the weights
            raise OSError(errno.ESTALE, "it has just been replaced", call.folder.path)
        call.supply.finish(model)
    return model.requires_grad_(False), call.supply.weights


def _read_config(folder: Folder, base: str) -> dict[str, Any]:
    name = os.path.join(base, "config.json")
    try:
        return _convert.read_json(folder.name(name), folder.open(name))
    except (FileNotFoundError, FormatError):  # the caller gave a config, or it is being written
        return {}


def _changed_setting(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    """Versions of transformers write different keys, so only those that both have count."""
    for key in (key for key in old if key in new and not _HARMLESS_SETTING.search(key)):
        if isinstance(old[key], dict) and isinstance(new[key], dict):
            if changed := _changed_setting(old[key], new[key]):
                return changed
        elif old[key] != new[key]:
            return f"{key!r:.200} is {new[key]!r:.200}, not {old[key]!r:.200}"
    return None


def _reopen(file: str, base: str, config: dict[str, Any], folder: Folder) -> Checkpoint:
    """Open again the file or index that transformers chose. Shards are named from ``base``."""
    if changed := _changed_setting(config, _read_config(folder, base)):
        problem = f"{changed}; the old weights stay, so load it anew"
        raise FormatError(errno.EINVAL, problem, folder.name(os.path.join(base, "config.json")))
    if not file.endswith(".json"):
        return merge([folder.shard(file)])
    names = sorted(set(folder.index(file).values()))
    shards = [folder.shard(os.path.join(base, name)) for name in names]
    return merge(shards)._replace(index_file=folder.indexes[file])


def _convert_again(how: _How, path: str, conversion: str) -> Converted:
    """Have transformers convert the folder's new version, as it did the old."""
    try:
        with Folder(path) as folder:
            _build(_Call(how, folder, conversion))
    except Rehearsed as done:
        return done.converted
    raise _unsupported(how.model_class)


def _allow_reload(call: _Call, weights: Weights) -> None:
    assert call.supply is not None and call.files is not None
    if origin := weights._origin:
        file = next(iter(call.folder.indexes), call._relative(call.files[0]))
        base = call.how.options.get("subfolder") or ""
        config = {} if call.how.options.get("config") else _read_config(call.folder, base)
        reopen = functools.partial(_reopen, file, base, config)
        origin.watch(call.folder, call.supply.checkpoint, reopen)
        if conversion := call.supply.conversion:
            path = os.path.abspath(call.folder.path)
            origin.convert = functools.partial(_convert_again, call.how, path, conversion)


def _warn_of_copies(model: Any, weights: Weights, call: _Call) -> None:
    assert call.supply is not None
    spans = [range(buffer.ptr, buffer.ptr + buffer.size) for buffer in weights.buffers]
    copied = {
        name: parameter.nbytes
        for name, parameter in model.named_parameters()
        if parameter.nbytes
        and name not in call.supply.placed
        and not any(parameter.data_ptr() in span for span in spans)
    }
    if copied:
        warn(
            f"{call.folder.path!r}: transformers converted or created {len(copied)} parameter(s), "
            f"starting with {next(iter(copied))!r}, so {format_size(sum(copied.values()))} are "
            f"copied and not shared. {call.supply.obstacle}"
        )


def _fetch(name: _hub.Name, options: dict[str, Any], timeout: float | None) -> str:
    """Load a model by name, and take the options that choose its files out of ``options``."""
    if (revision := options.pop("revision", None)) and name.revision not in (None, revision):
        raise ValueError(f"{str(name)!r} and revision={revision!r} disagree; give only one")
    if options.pop("proxies", None):
        raise TypeError("gpumem.from_pretrained() takes no proxies: set HTTPS_PROXY instead")
    request = Request(
        variant=options.get("variant"),
        subfolder=os.path.normpath(options.get("subfolder") or ".").strip("/").removesuffix("."),
        use_safetensors=options.pop("use_safetensors", None),
    )
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    how = _models.Options(force=bool(hub.get("force_download")), hub=hub, timeout=timeout)
    name = name._replace(revision=None if revision == "main" else revision or name.revision)
    return _models.load_named(name, None, request, how)


def from_pretrained(
    model_class: Any,
    path: StrPath,
    *,
    mode: Literal["read", "write", "copy"] = "read",
    swappable: bool = False,
    timeout: float | None = None,
    follow: bool = False,
    **options: Any,
) -> Any:
    """A transformers model, in eval mode, whose frozen parameters are files in GPU memory.

    ``model_class`` is an Auto class or a concrete one. ``path`` is on a mount, or is a name on the
    Hugging Face hub, which is loaded as by :func:`load`. ``mode``, ``swappable``, ``timeout`` and
    ``follow`` are as for :func:`load_safetensors`, and the other options go to transformers.
    :func:`weights_of` gives the model's :class:`Weights`.

    A model that is swappable or follows its path begins a :func:`use` by itself for each call,
    ``generate``, backward pass and save.
    """
    for option, reason in _REFUSED.items():
        if (value := options.pop(option, None)) is not None and value is not False:
            raise TypeError(f"gpumem.from_pretrained() takes no {option}: {reason}")
    check_mode(mode)
    terms = terms_of(swappable, timeout, follow, mode)
    options.setdefault("trust_remote_code", False)
    where = os.fsdecode(path)
    if name := _hub.parse(where):
        where = _fetch(name, options, timeout)
    mount = mount_of(where)
    top, file = split(where)
    if file:
        os.stat(where)
        if chooser := next((key for key in ("variant", "subfolder") if options.get(key)), None):
            raise TypeError(f"{where!r} is a file, which leaves {chooser} nothing to choose")
    with _wrapping:
        _wrap_transformers()

    def build(folder: Folder) -> Any:
        call = _Call(_How(model_class, options, mount, file, mode, terms, name is not None), folder)
        model, weights = _build(call)
        _allow_reload(call, weights)
        if mode != "copy":
            _warn_of_copies(model, weights, call)
        remember(model, weights, terms)
        return model

    return in_one_version(top or ".", mode == "write", build)
