"""Chooses each next token: on the server if it is the likeliest, and otherwise here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ballast._errors import invalid
from ballast.models._steps import GREEDY, LAST_LOGITS, Head, Outputs

_MOST_CANDIDATES = 1024  # That `top_k` gives.


def sample(
    logits: NDArray[Any], temperature: float, top_p: float, generator: np.random.Generator
) -> int:
    """Draws an index of descending `logits`, among the first whose chances add up to `top_p`."""
    cumulative = np.exp((logits.astype(np.float64) - logits[0]) / temperature).cumsum()
    if not np.isfinite(cumulative[-1]):
        raise invalid(f"cannot sample: the model's largest logit is {logits[0]}")
    last = np.searchsorted(cumulative, top_p * cumulative[-1])
    return int(np.searchsorted(cumulative[:last], generator.random() * cumulative[last], "right"))


class Sampler:
    """For one text. `head` is what each step must return for `choose`."""

    def __init__(
        self,
        vocabulary_size: int,
        temperature: float,
        top_k: int,
        top_p: float,
        seed: int | None,
        repetition_penalty: float,
        suppressed: Sequence[int],
    ) -> None:
        if not (temperature >= 0 and 0 < top_p <= 1):
            raise invalid(f"temperature {temperature} is negative, or top_p {top_p} not in (0, 1]")
        if not 0 < repetition_penalty < math.inf:
            raise invalid(f"repetition_penalty is {repetition_penalty}, not positive")
        self._top_k = min(top_k, vocabulary_size) if temperature else 1
        if not 1 <= self._top_k <= _MOST_CANDIDATES:
            raise invalid(f"top_k is {top_k}, not from 1 to {_MOST_CANDIDATES}")
        self._temperature = temperature
        self._top_p = top_p
        self._generator = np.random.default_rng(seed)
        self._penalty = np.float32(repetition_penalty)
        self._suppressed = [token for token in suppressed if 0 <= token < vocabulary_size]
        self.head = Head("top_k", self._top_k) if temperature else GREEDY
        if self._penalty != 1 or self._suppressed:
            self.head = LAST_LOGITS

    def choose(self, outputs: Outputs, text: Sequence[int]) -> int:
        """The token after `text`."""
        if self.head == GREEDY:
            return int(outputs["next"][0])
        if self.head == LAST_LOGITS:
            logits, candidates = self._best(outputs["logits"][0].copy(), text)
        else:
            logits, candidates = outputs["logits"][0], outputs["candidates"][0]
        if not self._temperature:
            return int(candidates[0])
        return int(candidates[sample(logits, self._temperature, self._top_p, self._generator)])

    def _best(self, logits: NDArray[Any], text: Sequence[int]) -> tuple[NDArray[Any], NDArray[Any]]:
        """As the op `top_k`, after the penalty and without the suppressed tokens."""
        seen = np.asarray(text, np.intp)
        repeated = logits[seen]
        logits[seen] = np.where(repeated > 0, repeated / self._penalty, repeated * self._penalty)
        logits[self._suppressed] = -np.inf
        if self._top_k == 1:
            best = np.array([logits.argmax()])
        else:
            best = np.argpartition(-logits, self._top_k - 1)[: self._top_k]
            best = best[np.argsort(-logits[best], kind="stable")]
        return logits[best], best
