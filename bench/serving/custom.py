"""What it costs for 64 clients to have an adapter each, or a hook each."""

from __future__ import annotations

import functools
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import ml_dtypes
import numpy as np
import speed
from figures import Figures
from numpy.typing import NDArray
from random_llama import HEAD_SIZE, Shape
from served import Served
from sizes import Sizes

from ballast import Client, Program, Value
from ballast.models import CausalLM

_CLIENTS = 64
_RANK = 16

_uploaded: list[CausalLM] = []  # An adapter's weights go when it does.


@functools.cache
def _pool(shape: Shape) -> NDArray[Any]:
    values = np.random.default_rng(0).normal(0, 0.01, 4 * _RANK * max(shape.width, shape.hidden))
    return values.astype(ml_dtypes.bfloat16)


def _adapted(model: CausalLM, shape: Shape, client: int) -> CausalLM:
    """At every Linear of every layer. Each matrix is its own stretch of a pool of values."""
    width, hidden, keys = shape.width, shape.hidden, shape.kv_heads * HEAD_SIZE
    linears = {
        **{f"self_attn.{x}_proj": (width, width) for x in "qo"},
        **{f"self_attn.{x}_proj": (keys, width) for x in "kv"},
        **{f"mlp.{x}_proj": (hidden, width) for x in ("gate", "up")},
        "mlp.down_proj": (width, hidden),
    }
    random, pool = np.random.default_rng(client), _pool(shape)

    def matrix(rows: int, columns: int) -> NDArray[Any]:
        start = random.integers(len(pool) - rows * columns)
        return pool[start : start + rows * columns].reshape(rows, columns)

    tensors = {
        f"model.layers.{layer}.{name}.lora_{factor}.weight": matrix(*of)
        for layer in range(shape.layers)
        for name, (n, k) in linears.items()
        for factor, of in (("A", (_RANK, k)), ("B", (n, _RANK)))
    }
    return model.with_adapter(tensors, {"r": _RANK, "lora_alpha": _RANK + client})


def _upload(address: str, opener: Callable[[Client], CausalLM], shape: Shape, client: int) -> bytes:
    """In a process of its own. The program works for as long as that lasts."""
    _uploaded.append(_adapted(opener(Client(address)), shape, client))
    return _uploaded[-1].program.serialize()


def _replacing(served: Served, sizes: Sizes, figures: Figures) -> None:
    """One client decodes while another takes a new adapter for each token."""
    times: list[float] = []
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(speed.decode, served, served.program, 1, sizes.keys, 6 * sizes.steps)
        while not times or not other.done():
            start = time.perf_counter()
            next(_adapted(served.model, sizes.shape, len(times)).generate([0], 1, stop=()))
            times.append(time.perf_counter() - start)
    figures.add("new_adapter_ms", float(np.median(times)) * 1e3, times)
    _, gaps = other.result()
    figures.add("new_adapter_gap_ms", max(gaps) * 1e3, gaps)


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

    def decode(name: str, programs: list[Program]) -> None:
        paths = [served.save(f"{name}{i}", each) for i, each in enumerate(programs)]
        rate = speed.decode(served, paths, _CLIENTS, sizes.keys, sizes.steps // 2)
        figures.add(f"{name}_tok_s", *rate)

    def compare(name: str, programs: list[Program]) -> None:
        decode(name, programs)
        figures.add_ratio(f"{name}_ratio", f"{name}_tok_s", "plain_64_tok_s")

    def hooked(client: int) -> Program:
        layer = client * shape.layers // _CLIENTS
        return model.with_hooks({layer: _hook(served, shape.width, client)}).program

    decode("plain_64", [model.program])
    compare("mixed_programs", [*map(hooked, range(_CLIENTS))])
    served.client.delete(prefix="hooks/")

    _replacing(served, sizes, figures)
    first = _adapted(model, shape, 0)
    compare("one_adapter", [first.program])
    prefills = [speed.prefill(served, served.save("own", m.program), sizes) for m in (first, model)]
    figures.add("adapter_prefill_ratio", prefills[0][0] / prefills[1][0])
    upload = functools.partial(_upload, served.address, served.open_model, shape)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as uploaders:
        compare("mixed_adapters", [*map(Program.parse, uploaders.map(upload, range(_CLIENTS)))])
    served.client.delete(prefix="adapters/")
