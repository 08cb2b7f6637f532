"""Decoding while the server loops, from one Python thread, and what checking guesses costs."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import random_llama
import random_mixture
from figures import Figures
from served import Served
from sizes import Sizes

from ballast.models import CausalLM
from ballast.models._heads import GREEDY

_WARM_UP_STEPS = 32


def _prompts(model: CausalLM, count: int, length: int) -> list[list[int]]:
    tokens = np.random.default_rng().integers(model._steps.vocabulary_size, size=(count, length))
    return list(tokens.tolist())


def rate(model: CausalLM, sizes: Sizes, count: int, steps: int) -> tuple[float, list[float]]:
    """Tokens a second of one call of `generate` with all its texts under way, and each step."""
    # The first texts have a start, for as long as the others' prompts are read.
    texts = model.generate(_prompts(model, count, sizes.keys), 2 * _WARM_UP_STEPS + steps, stop=())
    marks = [
        (time.perf_counter(), tokens)
        for tokens, (index, _) in enumerate(texts.stream())
        if index == count - 1
    ]
    times, tokens = np.array(marks[_WARM_UP_STEPS : _WARM_UP_STEPS + steps + 1]).T
    return (tokens[-1] - tokens[0]) / (times[-1] - times[0]), np.diff(times).tolist()


def checking(served: Served, sizes: Sizes, figures: Figures) -> None:
    """A plain step, and one that draws after each of 8 tokens, both without their round trips."""
    model = served.model
    (prompt,) = _prompts(model, 1, sizes.keys)
    checks = model._steps.program(GREEDY._replace(each_token=True))
    with model.workspace() as context:
        context.run(model.program, {"tokens": prompt})
        for name, program, count in (("step_ms", model.program, 1), ("verify_8_ms", checks, 8)):
            times = []
            for tokens in np.array(_prompts(model, 2 * sizes.repeats, count), np.int32):
                context.run(program, {"tokens": tokens})
                reply = served.client.last_reply
                assert reply is not None
                times.append(reply.copy_seconds + reply.compute_seconds)
                context.truncate(sizes.keys)
            warm = times[sizes.repeats :]
            figures.add(name, float(np.median(warm)) * 1e3, warm)
    figures.add_ratio("verify_8_ratio", "verify_8_ms", "step_ms")


@contextmanager
def _opened(served: Served, file: Path) -> Iterator[CausalLM]:
    yield CausalLM(served.client, file.name, prefix="looping/")
    served.discard(file, "looping/")


def small_model(served: Served, sizes: Sizes, figures: Figures) -> None:
    """Half as deep and as wide, which for the 8B is the shape of Llama 3.2 1B."""
    big, file = sizes.shape, served.program.with_name("small.gguf")
    shape = replace(big, layers=big.layers // 2, width=big.width // 2, head_size=64)
    random_llama.write(file, replace(shape, hidden=4 * shape.width))
    with _opened(served, file) as model:
        figures.add("small_loop_64_tok_s", *rate(model, sizes, 64, sizes.steps // 2))


def measure(served: Served, sizes: Sizes, figures: Figures) -> None:
    figures.add("loop_tok_s", *rate(served.model, sizes, 1, sizes.steps))
    figures.add("loop_64_tok_s", *rate(served.model, sizes, 64, sizes.steps // 2))
    figures.add("loop_256_tok_s", *rate(served.model, sizes, 256, sizes.steps // 4))
    narrow = served.open_model(served.client, cache_dtype="q8_0")
    figures.add("loop_256_kv8_tok_s", *rate(narrow, sizes, 256, sizes.steps // 4))
    checking(served, sizes, figures)
    small_model(served, sizes, figures)
    random_mixture.write(file := served.program.with_name("looping.gguf"), sizes.mixture)
    with _opened(served, file) as model:
        figures.add("moe_loop_tok_s", *rate(model, sizes, 1, sizes.steps))
        figures.add("moe_loop_64_tok_s", *rate(model, sizes, 64, sizes.steps // 2))
