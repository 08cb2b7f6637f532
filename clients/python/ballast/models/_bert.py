"""The BERT family as a `Network`, whose texts are packed along the tokens axis with no padding.

Opening one accounts for every tensor of the folder.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ballast._errors import invalid
from ballast._program import TOKENS, Program, Value
from ballast.models._bert_config import read_config
from ballast.models._file import ModelFile
from ballast.models._network import Batch, States, Text, packed_runs, packed_states
from ballast.models._settings import Settings

_WORDS = "embeddings.word_embeddings.weight"
_POSITIONS = "embeddings.position_embeddings.weight"
_TYPES = "embeddings.token_type_embeddings.weight"
_BUFFERS = ("embeddings.position_ids", "embeddings.token_type_ids")  # Of 0, 1, ... and of zeros.
_HEADS = ("cls.*", "lm_head.*", "vocab_*", "qa_outputs.*", "classifier.*", "pre_classifier.*")


class Bert:
    """With `classifies` it gives logits, and its program takes "types" beside "tokens"."""

    def __init__(self, file: ModelFile, config: Settings, dtype: str, *, classifies: bool) -> None:
        self._dtype = dtype
        self._file = file
        self._config = read_config(config)
        self._family = family = self._config.family
        self.inputs = ["tokens", "types"] if classifies and family.has_types else ["tokens"]
        self._tensors = Settings({**file.skipped, **file.shapes}, file.path)
        # A checkpoint with a task's head keeps the encoder under a name such as "bert.".
        self._root = next((n.removesuffix(_WORDS) for n in file.shapes if n.endswith(_WORDS)), "")
        self._head = [part.format(root=self._root) for part in family.head]
        file.keep(self._root + _POSITIONS, self._root + _TYPES, f"{self._head[-1]}.weight")

        rows, self._width = self._shape(self._root + _POSITIONS)
        self._check_sizes(config)
        config.finish()
        padding_id = self._config.padding_id
        self.max_tokens = rows - (0 if padding_id is None else padding_id + 1)
        self.width = self._shape(f"{self._head[-1]}.weight")[0] if classifies else self._width

        (self.logits if classifies else self.states)(Program(), ())  # Takes what it uses.
        self._tensors.ignore(*_HEADS, *(self._root + name for name in (*_BUFFERS, "pooler.*")))
        self._tensors.finish("tensor")

    def states(self, p: Program, inputs: Collection[str]) -> States:
        family = self._family
        x = self._embeddings(p, inputs)
        for number in range(self._config.layers):
            layer = f"{self._root}{family.layer}.{number}"
            x = self._norm(p, x + self._attention(p, x, layer), f"{layer}.{family.attention_norm}")
            up = self._linear(p, x, f"{layer}.{family.up}")
            hidden = p.elementwise(self._config.activation, up)
            x = x + self._linear(p, hidden, f"{layer}.{family.down}")
            x = self._norm(p, x, f"{layer}.{family.output_norm}")
        return packed_states(p, x.astype("f32"))

    def logits(self, p: Program, inputs: Collection[str]) -> Value:
        first, activation, second = self._head
        x = self._linear(p, p.pool("first", self.states(p, inputs).values), first)
        return self._linear(p, p.elementwise(activation, x), second)

    def batches(self, texts: Iterable[Text], tokens: int) -> Iterator[Batch]:
        return (self._batch(*run) for run in packed_runs(texts, tokens))

    def _batch(self, places: Sequence[int], chosen: Sequence[Text]) -> Batch:
        inputs = {"tokens": np.concatenate([text.ids for text in chosen])}
        if "types" in self.inputs:
            inputs["types"] = np.concatenate([text.types for text in chosen])
        padding_id = self._config.padding_id
        if padding_id is not None and any(t.is_tokenized and padding_id in t.ids for t in chosen):
            positions = [_positions_around_padding(text, padding_id) for text in chosen]
            inputs["positions"] = np.concatenate(positions).astype(np.int32)
        return Batch(places, inputs, [len(text.ids) for text in chosen])

    def _embeddings(self, p: Program, inputs: Collection[str]) -> Value:
        tokens = p.input("tokens", "i32", (TOKENS,))
        x = self._rows(p, tokens, _WORDS) + self._rows(p, self._positions(p, inputs), _POSITIONS)
        if self._family.has_types:
            if "types" in self.inputs:
                x = x + self._rows(p, p.input("types", "i32", (TOKENS,)), _TYPES)
            else:
                x = x + p.slice(self._weight(self._root + _TYPES), 0, 1, axis=0).astype(self._dtype)
        return self._norm(p, x, f"{self._root}embeddings.LayerNorm")

    def _rows(self, p: Program, indices: Value, table: str) -> Value:
        return p.gather(indices, self._weight(self._root + table), dtype=self._dtype)

    def _positions(self, p: Program, inputs: Collection[str]) -> Value:
        if "positions" in inputs:
            return p.input("positions", "i32", (TOKENS,))
        if (padding_id := self._config.padding_id) is None:
            return p.positions()
        return p.positions() + (padding_id + 1)

    def _attention(self, p: Program, x: Value, layer: str) -> Value:
        heads = self._config.heads
        projections = [self._linear(p, x, f"{layer}.{part}") for part in self._family.qkv]
        q, k, v = (each.reshape(TOKENS, heads, self._width // heads) for each in projections)
        mixed = p.attention(q, k, v, causal=self._config.causal).reshape(TOKENS, self._width)
        return self._linear(p, mixed, f"{layer}.{self._family.attention_out}")

    def _linear(self, p: Program, x: Value, name: str) -> Value:
        return p.linear(x, self._weight(f"{name}.weight"), self._weight(f"{name}.bias"))

    def _norm(self, p: Program, x: Value, name: str) -> Value:
        # The oldest checkpoints say gamma and beta.
        parts = ("gamma", "beta") if f"{name}.gamma" in self._tensors else ("weight", "bias")
        weight, bias = (self._weight(f"{name}.{part}") for part in parts)
        return p.normalize("layer", x, self._config.epsilon, weight, bias)

    def _weight(self, tensor: str) -> str:
        self._tensors.get(tensor, object)
        return self._file.weight(tensor)

    def _shape(self, tensor: str) -> tuple[int, int]:
        self._file.weight(tensor)
        match self._file.shapes[tensor]:
            case (rows, columns):
                return rows, columns
        raise invalid(f"{tensor!r} of {self._file.path} is not a matrix")

    def _check_sizes(self, config: Settings) -> None:
        family = self._family
        rows = {
            "vocab_size": _WORDS,
            "max_position_embeddings": _POSITIONS,
            family.inner_width: f"{family.layer}.0.{family.up}.weight",
        }
        if self._family.has_types:
            rows["type_vocab_size"] = _TYPES
        sizes = {key: self._shape(self._root + tensor)[0] for key, tensor in rows.items()}
        for key, size in (sizes | {family.width: self._width}).items():
            if config.get(key, int, size) != size:
                raise config.malformed(key, f"the {size} of the tensors")
        config.choice("embedding_size", self._width)
        if self._config.heads < 1 or self._width % self._config.heads:
            raise config.malformed(family.heads, f"a divisor of the width, {self._width}")


def _positions_around_padding(text: Text, padding_id: int) -> NDArray[np.int64]:
    """RoBERTa does not count a padding token that a text spells out."""
    counts = np.not_equal(text.ids, padding_id) | (not text.is_tokenized)
    return np.where(counts, counts.cumsum(), 0) + padding_id
