"""What it costs for 64 clients to have an adapter each, or a hook each."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ml_dtypes
import numpy as np
import speed
from figures import Figures
from numpy.typing import NDArray
from random_llama import HEAD_SIZE, Shape
from served import Served
from sizes import Sizes

from ballast import Program, Value
from ballast.models import CausalLM

_CLIENTS = 64
_RANK = 16
_UPLOADERS = 4


def _adapter(shape: Shape, pool: NDArray[Any], client: int) -> dict[str, NDArray[Any]]:
    """For every Linear of every layer. Each matrix is its own stretch of `pool`."""
    width, hidden, keys = shape.width, shape.hidden, shape.kv_heads * HEAD_SIZE
    linears = {
        **{f"self_attn.{x}_proj": (width, width) for x in "qo"},
        **{f"self_attn.{x}_proj": (keys, width) for x in "kv"},
        **{f"mlp.{x}_proj": (hidden, width) for x in ("gate", "up")},
        "mlp.down_proj": (width, hidden),
    }
    random = np.random.default_rng(client)

    def matrix(rows: int, columns: int) -> NDArray[Any]:
        start = random.integers(len(pool) - rows * columns)
        return pool[start : start + rows * columns].reshape(rows, columns)

    return {
        f"model.layers.{layer}.{name}.lora_{factor}.weight": matrix(*of)
        for layer in range(shape.layers)
        for name, (n, k) in linears.items()
        for factor, of in (("A", (_RANK, k)), ("B", (n, _RANK)))
    }


def _hook(served: Served, width: int, client: int) -> Callable[[Program, Value], Value | None]:
    """It steers, removes a direction, clamps or reads, with a vector and a number of its own."""
    values = np.random.default_rng(client).standard_normal((1, width), np.float32)
    vector = served.client.upload(f"hooks/{client}", values / width**0.5, private=True).name
    strength = 1 + client / _CLIENTS

    def hook(p: Program, h: Value) -> Value | None:
        if client % 4 == 0:
            return h + p.elementwise("mul", vector, strength)
        if client % 4 == 1:
            return h - p.linear(h, vector) * vector * strength
        if client % 4 == 2:
            return h.clamp(-10 * strength, 10 * strength)
        p.output(probe=(p.linear(h, vector) * strength).sigmoid())
        return None

    return hook


def measure(served: Served, sizes: Sizes, figures: Figures) -> None:
    shape, model = sizes.shape, served.model

    def decode(name: str, models: list[CausalLM]) -> None:
        paths = [served.save(f"{name}{i}", each.program) for i, each in enumerate(models)]
        rate = speed.decode(served, paths, _CLIENTS, sizes.keys, sizes.steps // 2)
        figures.add(f"{name}_tok_s", *rate)

    def compare(name: str, models: list[CausalLM]) -> None:
        decode(name, models)
        figures.add_ratio(f"{name}_ratio", f"{name}_tok_s", "plain_64_tok_s")

    def hooked(client: int) -> CausalLM:
        layer = client * shape.layers // _CLIENTS
        return model.with_hooks({layer: _hook(served, shape.width, client)})

    pool = np.random.default_rng(0).normal(0, 0.01, 4 * _RANK * max(shape.width, shape.hidden))
    pool = pool.astype(ml_dtypes.bfloat16)

    def adapted(client: int) -> CausalLM:
        config = {"r": _RANK, "lora_alpha": _RANK + client}
        return model.with_adapter(_adapter(shape, pool, client), config)

    decode("plain_64", [model])
    compare("mixed_programs", [*map(hooked, range(_CLIENTS))])
    served.client.delete(prefix="hooks/")

    start = time.perf_counter()
    first = adapted(0)
    next(first.generate([0], 1, stop=()))
    figures.add("new_adapter_ms", (time.perf_counter() - start) * 1e3)
    compare("one_adapter", [first])
    prefills = [speed.prefill(served, served.save("own", m.program), sizes) for m in (first, model)]
    figures.add("adapter_prefill_ratio", prefills[0][0] / prefills[1][0])
    with ThreadPoolExecutor(_UPLOADERS) as uploaders:
        compare("mixed_adapters", [first, *uploaders.map(adapted, range(1, _CLIENTS))])
    served.client.delete(prefix="adapters/")
