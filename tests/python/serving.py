# SPDX-License-Identifier: Apache-2.0
"""Runs examples/many_models.py, and compares its answers with those of ordinary loading."""

import json
import subprocess
import sys

import tap

DEVICE = "cuda" if tap.ON_GPU else "cpu"


def check_example(case, sources):
    """``sources`` maps each of the example's arguments to what transformers should load."""
    command = [sys.executable, tap.SRCDIR / "examples/many_models.py", *sources]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    case.assertEqual(0, done.returncode, done.stderr)
    case.assertNotIn("CopyWarning", done.stderr)
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    case.assertEqual((48, set(sources)), (len(answers), {answer["model"] for answer in answers}))
    transformers = tap.need("transformers")
    for name, source in sources.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(source).to(DEVICE)
        for parameter in model.parameters():  # a sum's last bit depends on alignment
            parameter.data = parameter.data.clone()
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        for prompt in {answer["prompt"] for answer in answers}:
            inputs = tokenizer(prompt, return_tensors="pt").to(DEVICE)
            usual = tokenizer.decode(model.generate(**inputs, max_new_tokens=4, do_sample=False)[0])
            seen = {a["answer"] for a in answers if (a["model"], a["prompt"]) == (name, prompt)}
            case.assertLessEqual(seen, {usual}, name)
    case.assertGreater(case.mount.stat("recalls"), 0)
