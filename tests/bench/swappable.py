# SPDX-License-Identifier: Apache-2.0
"""Benchmarks of swappable models: the cost of a use, and switching beside .cpu() and .cuda()."""

import os
import time
import timeit

from weights import MIB, gpumem, main, medians, tap, verdict


def bench_use(case):
    buffer = gpumem.attach(case.put("file", bytes(MIB)), swappable=True)
    runs = timeit.repeat(
        "with use(x): pass", globals={"use": gpumem.use, "x": buffer}, number=10**5
    )
    verdict("microseconds to begin and end a use", 10 * min(runs), "<=", 2)


def bench_generate(case):
    torch, auto = tap.need("torch"), tap.need("transformers").AutoModelForCausalLM
    if not os.environ.get("GPUMEM_TEST_MODEL"):
        case.skipTest("GPUMEM_TEST_MODEL is not set")
    path = gpumem.load(os.environ["GPUMEM_TEST_MODEL"], case.dev)
    models = [gpumem.from_pretrained(auto, path, swappable=each) for each in (False, True)]
    prompt = torch.arange(100, 108, device=models[0].device)[None]
    how = {"min_new_tokens": 4, "max_new_tokens": 4, "pad_token_id": 0}
    actions = [lambda model=model: model.generate(prompt, **how).tolist() for model in models]
    medians(*actions, runs=1)
    plain, swappable = medians(*actions, runs=31, before=lambda: None)
    print(f"GPT-2, 4 tokens: {plain * 1e3:.1f} ms plain, {swappable * 1e3:.1f} ms swappable")
    verdict("a swappable GPT-2's time, times a plain one's", swappable / plain, "<=", 1.02)


def bench_switch(case):
    """Two models of 1.25 GiB take turns on a device of 2 GiB. Each is idle when it is recalled."""
    torch = tap.need("torch")
    if not tap.ON_GPU:
        case.skipTest("no GPU")

    def layers():
        return torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(20)))

    ours = [gpumem.bind(layers(), case.dev / name, swappable=True) for name in "ab"]
    theirs, x = [layers(), layers()], torch.ones(1, 4096, device="cuda")

    def by_use():
        ours.reverse()
        ours[0](x).cpu()

    def by_hand():
        theirs.reverse()
        theirs[1].cpu()
        theirs[0].cuda()(x).cpu()

    medians(by_use, by_hand, runs=2)
    used, moved = medians(by_use, by_hand, runs=9, before=lambda: time.sleep(0.3))
    print(f"Switching: {used * 1e3:.0f} ms, against {moved * 1e3:.0f} ms for .cpu() and .cuda()")
    print(f"times as fast as .cpu() and .cuda(): {moved / used:.2f}")


if __name__ == "__main__":
    main(bench_use, bench_generate, bench_switch)
