# SPDX-License-Identifier: Apache-2.0
"""A transformers model, loaded as usual and from a mount."""

import gc
import warnings
from pathlib import Path

import gpumem
import tap
from torch_jobs import DEVICE, torch

transformers = tap.need("transformers")
warnings.simplefilter("error", gpumem.CopyWarning)
_models = []


def _logits(model):
    with torch.no_grad():
        return model(torch.arange(100, 116, device=DEVICE)[None]).logits.cpu()


def _collect():
    gc.collect()
    torch.cuda.empty_cache()


def start():
    """Make the context and load the model's code, which would blur later measurements."""
    assert torch.ones(4, device=DEVICE).sum().item() == 4
    return transformers.GPT2LMHeadModel.__name__


def save_random(folder, sizes):
    """GPT-2, but for the given sizes, with seeded random weights."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    model.save_pretrained(folder)


def save_usual_logits(folder, path):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)
    # On the CPU they lie wherever the file put them, and a sum's last bit depends on alignment.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    logits = _logits(model)
    assert logits.std() > 0, logits
    torch.save(logits, path)
    del model, parameter
    _collect()


def attach(folder):
    model = gpumem.from_pretrained(transformers.AutoModelForCausalLM, folder)
    for name, parameter in model.named_parameters():
        assert parameter.device.type == DEVICE, name
        assert gpumem.locate(parameter).path.parent == Path(folder), name
    _models.append(model)


def check_logits(path):
    torch.testing.assert_close(_logits(_models[-1]), torch.load(path), rtol=0, atol=0)


def detach():
    _models.clear()
    _collect()


def attach_with_a_default_device(folder):
    """The most that PyTorch reserved on the GPU meanwhile, beyond what it had."""
    _collect()
    if tap.ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    torch.set_default_device(DEVICE)
    attach(folder)
    assert torch.get_default_device().type == DEVICE
    torch.set_default_device(None)
    return torch.cuda.max_memory_reserved() - before
