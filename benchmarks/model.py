"""Decoding and prefill of SmolLM2-135M in bf16, through `examples/llama.py`."""

import functools
import importlib.util
from collections.abc import Callable

import numpy as np
import torch

from benchmarks import floors
from benchmarks.contest import Cases, Contest, Goal, Options, check, timed, without_mkldnn
from examples import llama

PROMPT, STEPS = 512, 64
TOLERANCE = 0.2  # of bf16 logits against f32, after thirty layers
TEXT = "A compiler reads a program, finds what may run at once, and writes code that keeps every core busy. "

Engine = Callable[[list[int], int], np.ndarray]
"""From an empty cache, reads a prompt and chooses so many tokens greedily. Returns the logits of the last."""


@functools.cache
def checkpoint() -> llama.Checkpoint:
    return llama.Checkpoint(llama.DEFAULT_MODEL)


def tegula_engine(weights: llama.Weights) -> Engine:
    session = llama.Session(weights, PROMPT + STEPS)

    def run(prompt: list[int], count: int) -> np.ndarray:
        list(session.generate(prompt, count))
        return session.state.logits[0]

    return run


def transformers_engine(dtype: torch.dtype) -> Engine:
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(llama.DEFAULT_MODEL, dtype=dtype)

    @torch.inference_mode()
    def run(prompt: list[int], count: int) -> np.ndarray:
        tokens, cache = torch.tensor([prompt]), None
        for _ in range(count):
            out = model(tokens, cache=cache, logits_to_keep=1)
            tokens, cache = out.logits.argmax(-1), out.cache
        return out.logits[0, 0].float().numpy()

    return run


@functools.cache
def engines() -> tuple[llama.Weights, dict[str, Engine]]:
    weights = checkpoint().weights(llama.DTYPES["bf16"])
    found = {"Tegula": tegula_engine(weights), "transformers": transformers_engine(torch.bfloat16)}
    if all(map(importlib.util.find_spec, ["llama_cpp", "gguf"])):
        from benchmarks.llama_cpp_peer import LlamaCpp

        for kind in "f16", "bf16":
            found[f"llama.cpp {kind}"] = LlamaCpp(checkpoint().config, weights, kind, PROMPT + STEPS).run
    return weights, found


def contest(options: Options, length: int, count: int) -> Contest:
    """Reading `length` tokens and choosing `count`. One of the two is 1."""
    (weights, found), reference = engines(), transformers_engine(torch.float32)
    prompt, decodes = checkpoint().tokenizer.encode(TEXT * length).ids[:length], count > 1
    for steps in {1, min(count, 3)}:  # later on, a near tie may send a rounded model down another path
        expected = torch.tensor(reference(prompt, steps))
        for name, engine in found.items():
            if not name.startswith("transformers"):
                check(name, torch.tensor(engine(prompt, steps)), expected, TOLERANCE)
    peers = {name: timed(engine, prompt, count) for name, engine in found.items()}
    ours = peers.pop("Tegula")
    peers["transformers without mkldnn"] = without_mkldnn()(peers["transformers"])
    if options.quick:
        del peers["transformers" if decodes else "transformers without mkldnn"]
    absent = [] if "llama.cpp f16" in found else ["llama.cpp"]
    first, head = weights.layers[0], weights.head.weight
    body = len(weights.layers) * sum(x.weight.size for x in (first.qkv, first.out, first.gate, first.up, first.down))
    if decodes:
        stream = floors.memory((body + head.size) * head.itemsize)
        return Contest(ours, peers, Goal(1, and_floor=True), [lambda: count * stream()], count, absent)
    attention = 2 * len(weights.layers) * weights.heads * weights.head_dim * length**2
    floor = floors.arithmetic(2 * body * length + attention + 2 * head.size, "bf16")
    return Contest(ours, peers, Goal(1.8), [floor], length, absent)


def cases(options: Options) -> Cases:
    yield f"SmolLM2-135M bf16, decode {STEPS}", functools.partial(contest, options, 1, STEPS)
    for length in [PROMPT] + [501, 77] * options.awkward:
        yield f"SmolLM2-135M bf16, prefill {length}", functools.partial(contest, options, length, 1)
