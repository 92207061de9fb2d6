# SPDX-License-Identifier: Apache-2.0
"""Serve more language models than fit on the GPU, from three processes of four threads.

    python many_models.py openai-community/gpt2 distilbert/distilgpt2 EleutherAI/pythia-70m \\
        EleutherAI/pythia-160m EleutherAI/gpt-neo-125m HuggingFaceTB/SmolLM2-135M \\
        HuggingFaceTB/SmolLM2-135M-Instruct

Each model is a name on the Hugging Face hub, or a folder of the mount. Every thread sends prompts
to models at random, and prints each answer as a line of JSON. Watch "gpumem top" meanwhile.
"""

import json
import multiprocessing
import random
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import gpumem
from transformers import AutoModelForCausalLM, AutoTokenizer

PROCESSES, THREADS, REQUESTS = 3, 4, 16
PROMPTS = "The capital of France is", "Once upon a time", "To be or not to"


def worker(names, seed):
    models = {n: gpumem.from_pretrained(AutoModelForCausalLM, n, swappable=True) for n in names}
    tokenizers = {n: AutoTokenizer.from_pretrained(models[n].name_or_path) for n in names}

    def answer(name, prompt):
        model, tokenizer = models[name], tokenizers[name]
        inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
        tokens = model.generate(**inputs, max_new_tokens=4, do_sample=False)  # brings it in
        return {"model": name, "prompt": prompt, "answer": tokenizer.decode(tokens[0])}

    dice = random.Random(seed)
    requests = dice.choices(names, k=REQUESTS), dice.choices(PROMPTS, k=REQUESTS)
    with ThreadPoolExecutor(THREADS) as threads:
        return list(threads.map(answer, *requests))


def main(names):
    # The workers are forked before any of them uses the GPU.
    with ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("fork")) as processes:
        for answers in processes.map(worker, [names] * PROCESSES, range(PROCESSES)):
            print(*map(json.dumps, answers), sep="\n", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(f"Usage: {sys.argv[0]} MODEL...")
    main(sys.argv[1:])
