# SPDX-License-Identifier: Apache-2.0
"""examples/many_models.py on seven published models, by name, of over 2.5 times the device."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "python"))

import tap
from rig import MIB, Case
from serving import check_example

MODELS = """openai-community/gpt2 distilbert/distilgpt2 EleutherAI/pythia-70m EleutherAI/pythia-160m
    EleutherAI/gpt-neo-125m HuggingFaceTB/SmolLM2-135M HuggingFaceTB/SmolLM2-135M-Instruct"""

os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")


class Seven(Case):
    options = "size=950M,swap=4G"

    def test_three_processes_of_four_threads_answer_as_ordinary_loading_does(self):
        tap.need("transformers")
        os.environ["GPUMEM_ROOT"] = str(self.mount.root)
        check_example(self, {name: name for name in MODELS.split()})
        size = sum(file.stat().st_size for file in self.dev.glob("models/*/*/*.safetensors"))
        print(f"# {size / MIB:.0f} MiB of weights, {self.mount.stat('recalls')} recalls")
        self.assertGreaterEqual(size, 2.5 * self.mount.stat("limit_bytes"))


if __name__ == "__main__":
    tap.main(timeout=1800)
