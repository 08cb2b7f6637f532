"""What `Encoder` and `Reranker` need of a text encoder, whether it is built in or traced."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ballast._program import TOKENS, Program, Value


class Text(NamedTuple):
    """A tokenized text, or a pair of them."""

    ids: NDArray[np.int32]
    types: NDArray[np.int32]
    is_tokenized: bool = True
    """False for ids that the caller gave."""


class Backend(NamedTuple):
    """A folder's tokenizer."""

    encode: Callable[[Sequence[Any], int], list[tuple[Any, Any]]]
    """From texts or pairs, and where to cut them off, to each one's ids and types."""
    tokenizer: Any
    """The `tokenizers.Tokenizer` behind it, if there is one."""
    has_types: bool
    special_ids: Collection[int]


class Batch(NamedTuple):
    """One request."""

    places: Sequence[int]
    """Of its texts, among all that were given."""
    inputs: Mapping[str, Any]
    lengths: Sequence[int] | None


class States(NamedTuple):
    """The last layer's output for each token, in F32."""

    values: Value
    places: Callable[[], Value]
    """F32, with 1 for its last dimension: each token's place in its text."""
    pool: Callable[[str, Value], Value]
    """The "first", "last", "mean" or "max" over each text's tokens: [texts, last dimension]."""


class Network(Protocol):
    """It is opened either for states or for logits.

    Both declare their inputs in `p`. `inputs` names those of a batch, which may add to the usual.
    """

    @property
    def inputs(self) -> Collection[str]:
        """The names of its usual inputs."""

    @property
    def width(self) -> int:
        """Of its states, or of its logits."""

    @property
    def max_tokens(self) -> int | None:
        """The longest text that it can compute."""

    def states(self, p: Program, inputs: Collection[str]) -> States: ...

    def logits(self, p: Program, inputs: Collection[str]) -> Value:
        """F32 [texts, width]."""

    def batches(self, texts: Iterable[Text], tokens: int) -> Iterator[Batch]:
        """Requests of at most so many tokens, unless one text has more."""


def packed_states(p: Program, values: Value) -> States:
    """Of texts that follow one another along the tokens axis."""
    places = functools.cache(lambda: p.positions().astype("f32").reshape(TOKENS, 1))
    return States(values, places, p.pool)


def packed_runs(texts: Iterable[Text], tokens: int) -> Iterator[tuple[range, list[Text]]]:
    """Divides texts into runs of at most so many tokens, unless one text has more."""
    run: list[Text] = []
    start = held = 0
    for text in texts:
        if run and held + len(text.ids) > tokens:
            yield range(start, start + len(run)), run
            start, held, run = start + len(run), 0, []
        run.append(text)
        held += len(text.ids)
    if run:
        yield range(start, start + len(run)), run
