# SPDX-License-Identifier: Apache-2.0
"""Serve transformers models from weights that stay in GPU memory.

    gpumem load ~/models/gpt2 /gpumem/dev0/
    python shared_model.py /gpumem/dev0/gpt2

Start it twice: "gpumem df" shows one copy of the weights. Kill it: the next one loads nothing.

Each line of input is answered by each model, in a line of JSON: a language model continues it, and
an encoder embeds it. The line "/sleep" lets the weights be swapped out, until the next request.
"""

import json
import sys

import gpumem
import torch
import transformers


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    model = gpumem.from_pretrained(getattr(transformers, config.architectures[0]), folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@torch.inference_mode()
def answer(model, tokenizer, text):
    inputs = tokenizer(text, return_tensors="pt").to(model.device)
    if not model.can_generate():
        return model(**inputs).last_hidden_state.mean(1)[0].tolist()
    tokens = model.generate(**inputs, max_new_tokens=4, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(tokens[0])


def main(folders):
    models = [load(folder) for folder in folders]
    weights = [gpumem.weights_of(model) for model, _ in models]
    for line in filter(None, map(str.strip, sys.stdin)):
        if line == "/sleep":
            for each in weights:
                each.release()
            reply = "asleep"
        else:
            for each in weights:
                each.acquire(timeout=60)  # at the same addresses; does nothing if awake
            reply = [answer(model, tokenizer, line) for model, tokenizer in models]
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(f"Usage: {sys.argv[0]} MODEL_FOLDER...")
    main(sys.argv[1:])
