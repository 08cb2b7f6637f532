"""Ballast's rates and round trips."""

from __future__ import annotations

import functools
import time
import timeit
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from figures import Figures
from served import Served
from sizes import Sizes, random_tokens

import ballast

_PYTHON_WARM_UPS = 32
_RELOADS = 4
_THINKING_US = 2000


def decode(
    served: Served, programs: Path | Sequence[Path], clients: int, keys: int, steps: int
) -> tuple[float, list[float]]:
    """Tokens a second, and the seconds of each step. Clients take the programs in turn."""
    listed = programs if isinstance(programs, Path) else ",".join(map(str, programs))
    *times, total = served.times("decode", listed, clients, keys, steps)
    return len(times) / total, times


def prefill(served: Served, program: Path, sizes: Sizes) -> tuple[float, list[float]]:
    """Tokens a second, and the seconds of each prefill."""
    times = served.times("prefill", program, sizes.prefill, sizes.repeats)
    return sizes.prefill / float(np.median(times)), list(times)


def model(served: Served, sizes: Sizes, figures: Figures) -> None:
    program = served.program
    figures.add("decode_tok_s", *decode(served, program, 1, sizes.keys, sizes.steps))
    text = served.model.generate(random_tokens(sizes.keys), _PYTHON_WARM_UPS + sizes.steps, stop=())
    times = np.diff([time.perf_counter() for _ in text])[_PYTHON_WARM_UPS:]
    figures.add("decode_python_tok_s", len(times) / times.sum(), times)
    figures.add("decode_64_tok_s", *decode(served, program, 64, sizes.keys, sizes.steps // 2))
    *steps, total = served.times("think", program, 64, sizes.keys, sizes.steps // 2, _THINKING_US)
    figures.add("decode_64_thinking_tok_s", len(steps) / total, steps)

    figures.add("prefill_tok_s", *prefill(served, program, sizes))
    gaps = served.times("gap", program, sizes.keys, sizes.long_prefill)
    figures.add("longest_gap_ms", gaps.max() * 1e3, gaps)


def metrics_cost(served: Served, sizes: Sizes, figures: Figures) -> None:
    """What timing kernels adds to decoding, at most: it takes the slowest steps for the timed."""
    before = served.timed_batches()
    times = served.times("decode", served.program, 1, sizes.keys, 3 * sizes.steps)[:-1]
    timed = served.timed_batches() - before
    slowest = np.sort(times)[::-1][:timed]
    figures.add("metrics_timed_steps", timed)
    figures.add("metrics_cost_percent", 100 * (slowest - np.median(times)).sum() / times.sum())


def _linears(served: Served, address: str, way: str, sizes: Sizes, figures: Figures) -> None:
    name, (_, k) = served.square_weight.name, served.square_weight.shape
    for m, repeats in sizes.linear_repeats.items():
        times = served.times("linear", name, m, k, repeats, address=address)
        figures.add(f"linear_{m}{way}_us", float(np.median(times)) * 1e6, times)
        x = np.random.default_rng(0).standard_normal((m, k), np.float32)
        with ballast.Client(address) as client:
            call = functools.partial(client.linear, x, name)
            times = np.array(timeit.repeat(call, number=1, repeat=repeats))
        figures.add(f"linear_{m}{way}_python_us", float(np.median(times)) * 1e6, times)


def transport(served: Served, sizes: Sizes, figures: Figures) -> None:
    _linears(served, served.address, "", sizes, figures)
    with served.on_a_socket() as address:
        _linears(served, address, "_shared", sizes, figures)

    uploads = served.times("upload")
    served.client.delete(prefix="copy/")
    loads = [served.first_load_seconds, *(served.reload() for _ in range(_RELOADS))]
    figures.add("load_s", loads[0], loads)
    figures.add("upload_s", uploads.sum(), uploads)
