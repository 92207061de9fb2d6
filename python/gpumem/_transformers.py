# SPDX-License-Identifier: Apache-2.0
"""Models of the transformers library on attached weights.

Only transformers knows how a checkpoint's names, ties and buffers map onto a model, so it does the
loading, from a state dict. With no device_map it sends each tensor to the CPU, and with one it
first allocates a model's worth of GPU memory. So it gets none, and tensors that decline to move.
"""

from __future__ import annotations

import copy
import errno
import functools
import importlib
import itertools
import os
import warnings
import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal

from ._dtypes import format_size
from ._load import CopyWarning, Weights, load_safetensors
from ._native import StrPath

_weights: weakref.WeakKeyDictionary[object, Weights] = weakref.WeakKeyDictionary()


@functools.cache
def _anchored_class() -> type:
    torch = importlib.import_module("torch")

    def index(self: Any, key: object) -> Any:
        return self if key is Ellipsis else torch.Tensor.__getitem__(self, key)

    def to(self: Any, *args: object, dtype: object = None, **_: object) -> Any:
        dtype = next((arg for arg in args if isinstance(arg, torch.dtype)), dtype)
        return self.as_subclass(torch.Tensor).to(dtype=dtype)

    # As for Parameter: the result of any operation is a plain tensor.
    plain = torch.nn.Parameter.__torch_function__
    members = {"__torch_function__": plain, "__getitem__": index, "to": to}
    return type("Anchored", (torch.Tensor,), members)


def _main_dtype(tensors: Mapping[str, Any]) -> Any:
    """The checkpoint's own floating type. Its config may name another, which would mean a copy."""
    counts: Counter[object] = Counter()
    for tensor in tensors.values():
        if tensor.is_floating_point() and tensor.element_size() > 1:
            counts[tensor.dtype] += tensor.numel()
    return counts.most_common(1)[0][0] if counts else "auto"


def _configure(model_class: Any, folder: str, options: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The concrete class, its config, and the options that the config did not take."""
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    concrete = issubclass(model_class, transformers.PreTrainedModel)
    trust = {"trust_remote_code": options.pop("trust_remote_code", False)}
    config = options.pop("config", None)
    if config is None:
        if not os.path.exists(os.path.join(folder, "config.json")):
            problem = "there is no config.json here; copy the whole model folder, or pass config="
            raise FileNotFoundError(errno.ENOENT, problem, folder)
        reader = model_class.config_class if concrete else transformers.AutoConfig
        config, options = reader.from_pretrained(
            folder, return_unused_kwargs=True, **({} if concrete else trust), **options
        )
        options.pop("name_or_path", None)
    if not concrete:
        # An Auto class needs a path to load from, but will say what it would build.
        with torch.device("meta"):
            sample = model_class.from_config(copy.deepcopy(config), **trust)
        model_class = type(sample)
        if type(sample.config) is not type(config):
            config = config.get_text_config()
    if os.path.exists(os.path.join(folder, "generation_config.json")):
        generation = transformers.GenerationConfig.from_pretrained(folder)
        options.setdefault("generation_config", generation)
    return model_class, config, options


def build(model_class: Any, folder: str, tensors: Mapping[str, Any], **options: Any) -> Any:
    """A frozen model whose parameters are ``tensors``, on whichever device they are."""
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None) or "auto"
    model_class, config, options = _configure(model_class, folder, options)
    # transformers would take any other default device for a device_map.
    with importlib.import_module("torch").device("cpu"):
        model = model_class.from_pretrained(
            None,
            config=config,
            state_dict={name: t.as_subclass(_anchored_class()) for name, t in tensors.items()},
            dtype=_main_dtype(tensors) if dtype == "auto" else dtype,
            **options,
        )
    model.name_or_path = model.config.name_or_path = folder
    # What the checkpoint lacks, such as rotary tables, was made on the CPU.
    for device in itertools.islice((tensor.device for tensor in tensors.values()), 1):
        model.to(device)
    return model.requires_grad_(False)


def _warn_of_copies(model: Any, weights: Weights, path: str) -> None:
    spans = [range(buffer.ptr, buffer.ptr + buffer.size) for buffer in weights.buffers]
    copied = {
        name: parameter.nbytes
        for name, parameter in model.named_parameters()
        if parameter.nbytes and not any(parameter.data_ptr() in span for span in spans)
    }
    if copied:
        warnings.warn(
            f"{path!r}: transformers converted or created {len(copied)} parameter(s), starting "
            f"with {next(iter(copied))!r}, so {format_size(sum(copied.values()))} are copied and "
            "not shared. Save model.state_dict() once with gpumem.save_safetensors(), beside a "
            "copy of config.json, and load that folder from then on.",
            CopyWarning,
            stacklevel=3,
        )


def from_pretrained(
    model_class: Any,
    path: StrPath,
    *,
    mode: Literal["read", "write", "copy"] = "read",
    **options: Any,
) -> Any:
    """A transformers model, in eval mode, whose frozen parameters are the files under ``path``.

    ``model_class`` is an Auto class or a concrete one. ``mode`` is as for :func:`load_safetensors`,
    and the other options go to transformers. :func:`weights_of` gives the weights' mapping.
    """
    for name, reason in (
        ("device_map", "the model runs where its files are"),
        ("output_loading_info", "transformers logs what it could not load"),
    ):
        if options.pop(name, None) is not None:
            raise TypeError(f"gpumem.from_pretrained() takes no {name}: {reason}")
    path = os.fsdecode(path)
    weights = load_safetensors(path, "torch", mode)
    folder = path if os.path.isdir(path) else os.path.dirname(path) or "."
    model = build(model_class, folder, weights, **options)
    if mode != "copy":
        _warn_of_copies(model, weights, path)
    _weights[model] = weights
    return model


def weights_of(model: object) -> Weights:
    """The weights under a model from :func:`from_pretrained`, to release and acquire them."""
    try:
        return _weights[model]
    except (KeyError, TypeError):
        raise ValueError("this model did not come from gpumem.from_pretrained()") from None
