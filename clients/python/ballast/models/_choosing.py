"""The arguments of `generate` and `chat` that say how to choose tokens, and when to stop."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, TypeVar

from ballast import _tensors
from ballast._errors import invalid
from ballast._program import Program
from ballast._shapes import SEQUENCES
from ballast.models._sampling import Mask, Processor, checked_count

if TYPE_CHECKING:
    from ballast.models._causal_lm import CausalLM

_T = TypeVar("_T")

Each: TypeAlias = _T | Sequence[_T]
"""For several texts, a list has one for each."""


class Choosing(TypedDict, total=False):
    temperature: Each[float]
    """0, the default, is greedy."""
    top_k: Each[int | None]
    """It samples from this many of the likeliest tokens: 40 by default, and all if 0 or None."""
    top_p: Each[float]
    """Those are cut to the fewest whose chances add up to this."""
    min_p: Each[float]
    """And then to the ones with at least this share of the likeliest one's chance."""
    seed: Each[int | None]
    """With `n`, a lone seed is that of a prompt's first sample, and the others count on from it."""
    repetition_penalty: Each[float | None]
    """Weakens the logits of the tokens that the text has. By default the model's own, or 1."""
    presence_penalty: Each[float]
    """Is taken from the logit of each token that this call has written."""
    frequency_penalty: Each[float]
    """Likewise, once for each time."""
    mask: Each[Mask]
    """The tokens that may come: an array, or a function from those written so far to an array."""
    logits_processor: Each[Processor | None]
    """From the tokens written so far and the next one's logits, to the logits to choose by."""
    logprobs: Each[int | None]
    """Keeps each token's log-probability, and those of so many of the likeliest in its place."""
    stop: str | Collection[int | str] | None
    """Strings end the text as `end_tokens` do. Token ids, or an empty list, replace those."""
    draft: CausalLM | Literal["lookup"] | None
    """Guesses tokens, to be checked several in a step: a smaller model, or the text so far."""


def for_each_text(arguments: Mapping[str, Any], prompts: int, samples: int) -> list[dict[str, Any]]:
    """The arguments of each sample of each prompt, in that order."""
    count = prompts * samples
    texts = [dict(arguments) for _ in range(count)]
    for name, given in arguments.items():
        value = given.tolist() if name != "mask" and hasattr(given, "tolist") else given
        if isinstance(value, list | tuple | range):
            if len(value) != count:
                how = "a mask is an array, and " if name == "mask" else ""
                raise invalid(f"{name} has {len(value)} items: {how}there are {count} texts")
            for own, item in zip(texts, value, strict=True):
                own[name] = item
        elif name == "seed" and value is not None:
            for index, own in enumerate(texts):
                own[name] = checked_count(name, value) + index % samples
    return texts


def for_each_prompt(
    inputs: Mapping[str, Any], program: Program, prompts: int
) -> list[dict[str, Any]]:
    """The hooks' inputs for each. One with the `SEQUENCES` axis has a row for all, or for each."""
    divided = [dict(inputs) for _ in range(prompts)]
    for name, kind in program._inputs.items():
        if name in inputs and kind.shape[:1] == (SEQUENCES,):
            rows = _tensors.as_value(inputs[name], kind.dtype)
            if rows.shape[:1] not in ((1,), (prompts,)):
                wanted = f"it takes one row, or one for each prompt, of which there are {prompts}"
                raise invalid(f"input {name!r} has shape {rows.shape}: {wanted}")
            for index, own in enumerate(divided):
                own[name] = rows[[index % len(rows)]]
    return divided
