# SPDX-License-Identifier: Apache-2.0
"""Each architecture that transformers has, at a tiny size: the same tensors as it loads itself.

An architecture that cannot be shrunk by the rules here, or that transformers cannot save and load
again, is counted and left out. $ARCHITECTURES is a regular expression that narrows the sweep.
"""

import contextlib
import gc
import os
import re
import shutil
import sys
import warnings
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "python"))

import tap
from rig import Case, gpumem

DEVICE = "cuda" if tap.ON_GPU else "cpu"
MAX_PARAMETERS = 3_000_000
SIZES = {
    r"(num_|n_|.*_)?(hidden_|decoder_|encoder_)?layers?|depth": 2,
    r"(.*_)?(attention_heads|key_value_heads|heads?)": 2,
    r"(.*_)?(hidden_size|d_model|n_embd|embedding_size|(embed|hidden|projection)_dim)|dim": 32,
    r"(.*_)?(intermediate_size|ffn_dim|d_ff|n_inner|ffn_hidden_size|lora_rank)": 32,
    r"head_dim|d_kv": 16,
    r"(.*_)?(experts|num_experts)": 4,
    r"num_experts_per_tok|top_k|moe_topk": 2,
    r"n_group|topk_group": 1,
    r"(.*_)?vocab_size": 128,
    r".*_token_(id|index)": 1,
}

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TQDM_DISABLE="1")
os.environ.update(TRANSFORMERS_VERBOSITY="critical")
warnings.simplefilter("ignore")


def shrunk(settings):
    small = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            value = shrunk(value)
        elif type(value) is int:
            limits = (size for names, size in SIZES.items() if re.fullmatch(names, str(key)))
            value = min(value, next(limits, value))
        elif isinstance(value, list) and str(key).endswith("layer_types"):
            value = value[:2]
        small[key] = value
    return small


class Architectures(Case):
    options = "size=512M"

    def save(self, kind, auto, folder):
        torch, transformers = tap.need("torch"), tap.need("transformers")
        config = transformers.AutoConfig.for_model(kind)
        config = type(config).from_dict(shrunk(config.to_dict()))
        with torch.device("meta"):
            if auto.from_config(config).num_parameters() > MAX_PARAMETERS:
                raise ValueError("too large")
        auto.from_config(config).save_pretrained(folder)

    def compare(self, usual, model, counts):
        torch = tap.need("torch")
        wanted, seen = ({**dict(m.named_buffers()), **m.state_dict()} for m in (usual, model))
        self.assertEqual((type(usual), list(wanted)), (type(model), list(seen)))
        for name, tensor in wanted.items():
            torch.testing.assert_close(
                seen[name].cpu(), tensor, rtol=0, atol=0, equal_nan=True, msg=name
            )
        buffers = gpumem.weights_of(model).buffers
        spans = [range(buffer.ptr, buffer.ptr + buffer.size) for buffer in buffers]
        private = (p for p in model.parameters() if not any(p.data_ptr() in s for s in spans))
        counts["loads with over 64 KiB private"] += sum(p.nbytes for p in private) > 64 << 10
        counts["loads converted"] += "converted" in str(buffers[0].path)
        # A product's last bit depends on alignment, and on whether a weight requires a gradient.
        for parameter in usual.to(DEVICE).requires_grad_(False).parameters():
            parameter.data = parameter.data.clone()

        def forward(module):
            torch.manual_seed(0)
            with torch.no_grad():
                return module(input_ids=torch.arange(2, 10, device=DEVICE)[None])[0]

        expected = None
        with contextlib.suppress(Exception):  # it takes other inputs
            expected = forward(usual)
        if torch.is_tensor(expected):
            for buffer in buffers:
                if buffer.swappable:
                    gpumem.evict(buffer.path)
            torch.testing.assert_close(forward(model), expected, rtol=0, atol=0, equal_nan=True)
            counts["loads also run on text"] += 1

    def test_each_architecture(self):
        torch, transformers = tap.need("torch"), tap.need("transformers")
        tables = tap.need("transformers.models.auto.modeling_auto")
        autos = dict.fromkeys(tables.MODEL_MAPPING_NAMES, transformers.AutoModel)
        causal = tables.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        autos.update(dict.fromkeys(causal, transformers.AutoModelForCausalLM))
        disk, path, counts = self.mount.scratch / "model", self.dev / "model", Counter()
        gc.freeze()
        for kind, auto in sorted(autos.items()):
            if not re.match(os.environ.get("ARCHITECTURES", ""), kind):
                continue
            for folder in disk, path:
                shutil.rmtree(folder, ignore_errors=True)
            usual = []
            try:
                self.save(kind, auto, disk)
                for options in {}, {"dtype": "bfloat16"}:
                    torch.manual_seed(0)
                    usual.append((options, auto.from_pretrained(disk, **options)))
            except Exception:
                counts["left out"] += 1
                continue
            shutil.copytree(disk, path)
            counts["compared"] += 1
            for options, expected in usual:
                with self.subTest(kind, **options):
                    torch.manual_seed(0)
                    model = gpumem.from_pretrained(auto, path, swappable=bool(options), **options)
                    self.compare(expected, model, counts)
            if counts["compared"] % 20 == 0:
                gc.collect()
                print(f"# up to {kind}: {dict(counts)}", flush=True)
        print(f"# in all: {dict(counts)}", flush=True)
        self.assertGreater(counts["compared"], 0)


if __name__ == "__main__":
    tap.main(timeout=7200)
