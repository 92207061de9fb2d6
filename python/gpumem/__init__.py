# SPDX-License-Identifier: Apache-2.0
"""Use the files of a gpumemfs mount in place: load a model once, and share it between processes.

weights = gpumem.load_safetensors("/gpumem/dev0/gpt2")
model = gpumem.from_pretrained(AutoModelForCausalLM, "openai-community/gpt2")
"""

from ._buffer import Buffer, View, attach, create
from ._files import Stat, WorkingSet, evict, pin, prefetch, stat, unpin, working_set
from ._format import CopyWarning, FormatError
from ._frameworks import empty
from ._load import Weights, load_safetensors, weights_of
from ._models import load
from ._modules import bind
from ._mount import device_dir
from ._native import lib as _lib
from ._pool import Location, cupy_pool, locate, torch_pool
from ._save import save_safetensors
from ._transformers import from_pretrained
from ._using import use
from ._wait import wait

__version__: str = _lib.gpumem_version().decode()

__all__ = [
    "Buffer",
    "CopyWarning",
    "FormatError",
    "Location",
    "Stat",
    "View",
    "Weights",
    "WorkingSet",
    "attach",
    "bind",
    "create",
    "cupy_pool",
    "device_dir",
    "empty",
    "evict",
    "from_pretrained",
    "load",
    "load_safetensors",
    "locate",
    "pin",
    "prefetch",
    "save_safetensors",
    "stat",
    "torch_pool",
    "unpin",
    "use",
    "wait",
    "weights_of",
    "working_set",
]
