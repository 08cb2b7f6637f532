"""What sampling costs, and many texts from one Python thread, each beside greedy C++ clients."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import loops
import numpy as np
import speed
from figures import Figures
from served import Served
from sizes import Sizes

from ballast.models._decoding import Decoding
from ballast.models._sampling import Sampler, head_for, inputs_for

_CLIENTS = 64


def _own_settings(client: int) -> dict[str, Any]:
    """Between them, the clients use every setting. A quarter of them have penalties."""
    settings: dict[str, Any] = {"temperature": 0.6 + client / 50, "seed": client}
    return (
        settings
        | [
            {"top_k": 20 + client, "top_p": 0.95},
            {"top_k": 0, "top_p": 0.8 + client / 200},
            {"top_k": 0, "min_p": 0.05},
            {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.1},
        ][client % 4]
    )


def _save(served: Served, sizes: Sizes, client: int) -> Path:
    """The program and the inputs that `generate` would send at a step."""
    size = sizes.shape.vocabulary
    sampler = Sampler(size, Decoding(frozenset()), **_own_settings(client))
    text = np.random.default_rng(client).integers(size, size=sizes.keys).tolist()
    sampler.begin(text)
    written = text[: sizes.steps]
    head = head_for([sampler], len(written))
    inputs = inputs_for(head, [sampler], [written])
    return served.save(f"sampling{client}", served.model._steps.program(head), inputs)


def measure(served: Served, sizes: Sizes, figures: Figures) -> None:
    def decode(name: str, programs: list[Path], clients: int, steps: int) -> None:
        figures.add(name, *speed.decode(served, programs, clients, sizes.keys, steps))

    sampled = [_save(served, sizes, client) for client in range(_CLIENTS // 2)]
    decode("greedy_tok_s", [served.program], 1, sizes.steps)
    decode("sampled_tok_s", sampled[:1], 1, sizes.steps)
    figures.add_ratio("sampled_ratio", "sampled_tok_s", "greedy_tok_s")

    steps = sizes.steps // 2
    decode("greedy_64_tok_s", [served.program], _CLIENTS, steps)
    decode("mixed_sampling_tok_s", [*sampled, *[served.program] * len(sampled)], _CLIENTS, steps)
    figures.add_ratio("mixed_sampling_ratio", "mixed_sampling_tok_s", "greedy_64_tok_s")
    figures.add("python_64_tok_s", *loops.rate(served.model, sizes, _CLIENTS, steps))
    figures.add_ratio("python_64_ratio", "python_64_tok_s", "greedy_64_tok_s")
