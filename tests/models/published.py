# SPDX-License-Identifier: Apache-2.0
"""Twelve published models, by name, in two processes: the same outputs, and one copy between them.

It downloads them through huggingface_hub. The second process is this script with --second.
"""

import gc
import hashlib
import os
import subprocess
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "python"))

import tap
from rig import MIB, Case, gpumem

DEVICE = "cuda" if tap.ON_GPU else "cpu"
MODELS = (
    ("openai-community/gpt2", "AutoModelForCausalLM", "text"),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", "text"),
    ("google-t5/t5-small", "AutoModelForSeq2SeqLM", "text decoder"),
    ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", "text"),
    ("cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification", "text"),
    (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
        "text",
    ),
    ("microsoft/resnet-50", "AutoModelForImageClassification", "image"),
    ("timm/resnet18.a1_in1k", "AutoModelForImageClassification", "image"),
    ("facebook/dinov2-small", "AutoModel", "image"),
    ("facebook/detr-resnet-50", "AutoModelForObjectDetection", "image"),
    ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", "spectrum decoder"),
    ("facebook/wav2vec2-base-960h", "AutoModelForCTC", "sound"),
)

os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
warnings.simplefilter("ignore", gpumem.CopyWarning)  # what is not shared is counted instead


def output(model, inputs):
    """A hash of the model's first output for fixed inputs."""
    torch = tap.need("torch")
    torch.manual_seed(0)
    known = {
        "text": ("input_ids", torch.arange(100, 108)[None]),
        "decoder": ("decoder_input_ids", torch.arange(4)[None]),
        "image": ("pixel_values", torch.rand(1, 3, 224, 224)),
        "spectrum": ("input_features", torch.rand(1, 80, 3000)),
        "sound": ("input_values", torch.rand(1, 8000)),
    }
    with torch.no_grad():
        result = model(**{key: value.to(DEVICE) for key, value in map(known.get, inputs.split())})
    return hashlib.sha256(result[0].float().cpu().numpy().tobytes()).hexdigest()


def private_bytes(model):
    spans = [range(b.ptr, b.ptr + b.size) for b in gpumem.weights_of(model).buffers]
    return sum(p.nbytes for p in model.parameters() if not any(p.data_ptr() in s for s in spans))


def second_process():
    for line in sys.stdin:
        model = None
        gc.collect()
        name, kind, inputs = MODELS[int(line)]
        model = gpumem.from_pretrained(getattr(tap.need("transformers"), kind), name)
        print(output(model, inputs), flush=True)


class Published(Case):
    options = "size=2G,swap=2G"

    def check(self, number, second):
        name, kind, inputs = MODELS[number]
        auto = getattr(tap.need("transformers"), kind)
        model = gpumem.from_pretrained(auto, name)
        print(number, file=second.stdin, flush=True)
        usual = auto.from_pretrained(name).to(DEVICE)
        for parameter in usual.parameters():  # a sum's last bit depends on alignment
            parameter.data = parameter.data.clone()
        seen = output(model, inputs), second.stdout.readline().strip()
        self.assertEqual((output(usual, inputs),) * 2, seen)
        files = (self.dev / "models" / name).glob("*.safetensors")
        size = sum(file.stat().st_size for file in files)
        held = self.mount.stat("pinned_bytes") + 2 * private_bytes(model)
        print(f"# {name}: {held / MIB:.1f} MiB held, {held / size:.3f} of its weights", flush=True)
        self.assertLessEqual(held, 1.05 * size)

    def test_each_model(self):
        tap.need("transformers")
        os.environ["GPUMEM_ROOT"] = str(self.mount.root)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, __file__, "--second"], **pipes) as second:
            for number, (name, _, _) in enumerate(MODELS):
                gc.collect()
                with self.subTest(name):
                    self.check(number, second)


if __name__ == "__main__":
    second_process() if sys.argv[1:] == ["--second"] else tap.main(timeout=1800)
