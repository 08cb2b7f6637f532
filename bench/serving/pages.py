"""What sharing and swapping KV pages give, and the check that no other line gains by sharing."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import speed
from figures import Figures
from served import Serve, Served
from sizes import Sizes, random_tokens

import ballast

_PAGE_TOKENS = 64
_CLIENTS = 64
_WARM_UPS = 3
_SCRATCH_SHARE = 1 / 16


def without_hits(serve: Serve, figures: Figures) -> Serve:
    """Servers on which a prefix hit fails the run, before the figure that it would flatter."""

    @contextmanager
    def guarded(**flags: object) -> Iterator[Served]:
        with serve(**flags) as served:

            def check() -> None:
                if hits := served.prefix_hit_tokens():
                    raise RuntimeError(f"{hits:.0f} tokens were not computed: a prompt recurred")

            with figures.checking(check):
                yield served

    return guarded


def _prefix_hit(served: Served, sizes: Sizes, figures: Figures) -> None:
    shared, times = 4 * sizes.keys - _PAGE_TOKENS, []
    with ballast.Client(served.address) as client:
        model = served.open_model(client)
        for _ in range(_WARM_UPS + sizes.repeats // 2):
            prompt, before = random_tokens(4 * sizes.keys), served.prefix_hit_tokens()
            list(served.model.generate(prompt[:shared], 1, stop=()))
            start = time.perf_counter()
            for _token in model.generate(prompt, 1, stop=()):
                times.append(time.perf_counter() - start)
            if (hits := served.prefix_hit_tokens() - before) != shared:
                raise RuntimeError(f"{hits:.0f} tokens were shared, not {shared}")
    figures.add("prefix_hit_ms", float(np.median(times[_WARM_UPS:])) * 1e3, times[_WARM_UPS:])


def _forks(served: Served, sizes: Sizes, figures: Figures) -> int:
    """Returns the bytes of a page."""
    model, length = served.model, 4 * sizes.keys
    with ExitStack() as opened:
        parent = opened.enter_context(model.workspace())
        list(model.generate(random_tokens(length), 1, stop=(), workspace=parent))
        before = served.memory().device
        for token in random_tokens(_CLIENTS):
            branch = opened.enter_context(parent.fork())
            list(model.generate([token], 1, stop=(), workspace=branch))
        figures.add("fork_64_mib", served.memory().device - before)
        return parent.info().resident_bytes * _PAGE_TOKENS // length


def _decode(served: Served, sizes: Sizes) -> tuple[float, list[float]]:
    return speed.decode(served, [served.program], _CLIENTS, sizes.keys, sizes.steps)


def measure(serve: Serve, sizes: Sizes, figures: Figures) -> None:
    """`serve` must allow prefix hits."""
    with serve() as served:
        roomy, _ = _decode(served, sizes)
        if served.prefix_hit_tokens():
            raise RuntimeError("a prompt recurred")
        page_bytes = _forks(served, sizes, figures)
        _prefix_hit(served, sizes, figures)
        weight_bytes = served.client.info().devices[0].weight_bytes

    pages = _CLIENTS * -(-(sizes.keys + sizes.steps) // _PAGE_TOKENS)
    budget = int((weight_bytes + pages * page_bytes / 2) / (1 - _SCRATCH_SHARE))
    with without_hits(serve, figures)(memory_budget=budget) as served:
        crowded, times = _decode(served, sizes)
        figures.add("oversubscribed_ratio", crowded / roomy, times)
