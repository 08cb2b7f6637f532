"""How each text's tokens are chosen, as inputs of the `sample` op. The server does the choosing."""

from __future__ import annotations

import functools
import math
import numbers
import secrets
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ballast import _tensors
from ballast._errors import invalid
from ballast._op import Sampling
from ballast._program import TOKENS, Program
from ballast.models import _heads
from ballast.models._decoding import Decoding
from ballast.models._heads import GREEDY, LOGITS, Head, mask_words

Mask: TypeAlias = Any
"""A bool for each token, or an int32 for each 32 of them; or a function of the tokens written."""
Processor: TypeAlias = Callable[[list[int], NDArray[np.float32]], Any]
"""From the tokens written and the next one's logits, to other logits."""

_MOST_LOGPROBS = 1024  # That `top_k` gives.
_SMALLEST, _LARGEST = 1e-30, 1e30  # F32 holds these, and settings beyond them do no more.
_LEAST_PROMPT_ROOM, _LEAST_WRITTEN_ROOM = 1024, 256


def _checked(name: str, value: Any, holds: Callable[[Any], bool], wanted: str) -> float:
    if not (isinstance(value, numbers.Real) and holds(value)):
        raise invalid(f"{name} is {value!r}, not {wanted}")
    return math.copysign(min(max(abs(float(value)), _SMALLEST), _LARGEST), value) if value else 0.0


def checked_count(name: str, value: Any, least: int = 0, most: float = math.inf) -> int:
    if not (isinstance(value, numbers.Integral) and least <= int(value) <= most):
        upper = "" if most == math.inf else f" to {most}"
        raise invalid(f"{name} is {value!r}, not a count from {least}{upper}")
    return int(value)


class Sampler:
    """One text's way of choosing. `Choosing` describes the arguments."""

    def __init__(
        self,
        vocabulary_size: int,
        own: Decoding,
        *,
        temperature: float = 0.0,
        top_k: int | None = 40,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        seed: int | None = None,
        mask: Mask = None,
        logits_processor: Processor | None = None,
        logprobs: int | None = None,
    ) -> None:
        repetition = own.repetition_penalty if repetition_penalty is None else repetition_penalty
        self.settings = Sampling(
            _checked("temperature", temperature, lambda x: x >= 0, "0 or more"),
            min(checked_count("top_k", top_k or 0), vocabulary_size),
            _checked("top_p", top_p, lambda x: 0 < x <= 1, "in (0, 1]"),
            _checked("min_p", min_p, lambda x: 0 <= x <= 1, "in [0, 1]"),
            _checked("repetition_penalty", repetition, lambda x: 0 < x < math.inf, "positive"),
            _checked("presence_penalty", presence_penalty, math.isfinite, "finite"),
            _checked("frequency_penalty", frequency_penalty, math.isfinite, "finite"),
        )
        self.seed = secrets.randbits(64) if seed is None else checked_count("seed", seed) % 2**64
        if logprobs is not None:
            logprobs = min(checked_count("logprobs", logprobs, 0, _MOST_LOGPROBS), vocabulary_size)
        self.logprobs = logprobs
        if not (logits_processor is None or callable(logits_processor)):
            raise invalid(f"logits_processor is {logits_processor!r}, not a function")
        self.processor = logits_processor
        self.vocabulary_size = vocabulary_size

        self._mask_of = mask if callable(mask) else None
        self._standing = _without(own.suppressed, vocabulary_size)
        if not (mask is None or self._mask_of):
            self._standing = self._narrowed(mask)
        self.mask = self._standing
        """For the next token, as words. None allows all."""
        self.penalizes = self.settings[-3:] != (1, 0, 0)
        self.decides = bool(self._mask_of or self.processor)
        """Whether the client has a say in each step."""
        self.prompt = np.empty(0, np.int32)
        """Its different tokens, if there are penalties."""

    @property
    def is_greedy(self) -> bool:
        plain = self.mask is None and self.logprobs is None and not self.penalizes
        return plain and not self.settings.temperature

    def begin(self, prompt: Sequence[int]) -> None:
        if self.penalizes:
            self.prompt = np.unique(np.array(prompt, np.int32))

    def prepare(self, written: Sequence[int]) -> None:
        """Asks the caller for the next token's mask. Once for each token."""
        if self._mask_of is not None:
            mask = self._mask_of(list(written))
            self.mask = self._standing if mask is None else self._narrowed(mask)

    def process(self, written: Sequence[int], logits: NDArray[np.float32]) -> NDArray[np.float32]:
        assert self.processor is not None
        processed = _tensors.as_numpy(self.processor(list(written), logits))
        if processed.shape != logits.shape or processed.dtype.kind not in "fV":
            gave = f"{processed.dtype} of shape {processed.shape}"
            raise invalid(f"logits_processor gave {gave}, not {len(logits)} floats")
        with np.errstate(over="ignore"):
            return processed.astype(np.float32, copy=False)

    def _narrowed(self, mask: Any) -> NDArray[np.int32]:
        words = _as_words(mask, self.vocabulary_size)
        return words if self._standing is None else words & self._standing


def _as_words(mask: Any, size: int) -> NDArray[np.int32]:
    """A copy, since grammar libraries fill one array again and again."""
    array, words = _tensors.as_numpy(mask), mask_words(size)
    if array.dtype == bool and array.shape in ((size,), (1, size)):
        packed = np.packbits(array, bitorder="little")
        return np.pad(packed, (0, 4 * words - len(packed))).view(np.int32)
    # Some libraries leave room for one token more.
    is_row = array.shape[:-1] in ((), (1,)) and array.size in (words, mask_words(size + 1))
    if array.dtype in (np.int32, np.uint32) and is_row:
        return array.flatten().view(np.int32)[:words]
    wanted = f"{size} bools, or {words} int32 with a bit for each token"
    raise invalid(f"a mask is {wanted}, not {array.dtype} of shape {array.shape}")


@functools.lru_cache(16)
def _without(tokens: tuple[int, ...], size: int) -> NDArray[np.int32] | None:
    allowed = np.isin(np.arange(size), tokens, invert=True) if tokens else None
    return None if allowed is None or allowed.all() else _as_words(allowed, size)


def _room(needed: int, least: int) -> int:
    """Each length is another program, so there are few."""
    return least if needed <= least else _room(needed, 4 * least)


def head_for(samplers: Sequence[Sampler], most_written: int, loops: bool = False) -> Head:
    """One that serves them all, while none has written more than so many tokens."""
    if all(each.is_greedy for each in samplers):
        return GREEDY
    counts = [each.logprobs for each in samplers if each.logprobs is not None]
    masks = any(each.mask is not None for each in samplers)
    head = Head("sample", masks=masks, logprobs=max(counts, default=None))
    if not any(each.penalizes for each in samplers):
        return head
    prompt_room = _room(max(len(each.prompt) for each in samplers), _LEAST_PROMPT_ROOM)
    written_room = _room(most_written, _LEAST_WRITTEN_ROOM)
    return head._replace(prompt_room=prompt_room, written_room=written_room, loops=loops)


def inputs_for(
    head: Head, samplers: Sequence[Sampler], written: Sequence[Sequence[int]]
) -> dict[str, Any]:
    """Those that `head` takes, with a row for each of `samplers`."""
    if head.kind != "sample":
        return {}

    def right_aligned(rows: Sequence[Any], columns: int) -> NDArray[np.int32]:
        """-1 is padding in a list, and allows all in a mask."""
        array = np.full((len(rows), columns), -1, np.int32)
        for target, row in zip(array, rows, strict=True):
            if row is not None:
                target[columns - len(row) :] = row
        return array

    inputs = {
        _heads.SETTINGS: np.array([each.settings for each in samplers], np.float32),
        _heads.SEEDS: np.array([each.seed for each in samplers], np.uint64).view(np.int64),
    }
    if head.masks:
        words = mask_words(samplers[0].vocabulary_size)
        inputs[_heads.MASK] = right_aligned([each.mask for each in samplers], words)
    if head.written_room:
        inputs[_heads.PROMPT] = right_aligned([each.prompt for each in samplers], head.prompt_room)
        inputs[_heads.WRITTEN] = right_aligned(written, head.written_room)
    return inputs


@functools.lru_cache(64)
def program_after_processor(head: Head, vocabulary_size: int) -> Program:
    """`head` alone, for logits that have been to the client."""
    p = Program()
    logits = p.input(LOGITS, "f32", (TOKENS, vocabulary_size))
    head.add_to(p, p.pool("last", logits), vocabulary_size)
    return p
