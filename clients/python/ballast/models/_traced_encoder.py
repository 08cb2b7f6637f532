"""Any text encoder of `transformers` as a `Network`, by tracing it.

A model whose tokens meet only in attention takes packed texts, as the built-in ones do. Any other
takes [texts, length] with a mask. Its texts are padded to a few lengths, but only if a trial shows
that padding leaves its results alone. Otherwise only texts of one length go together.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ballast._program import TOKENS, Program, Value
from ballast.models._file import ModelFile, unsupported
from ballast.models._network import Batch, States, Text, packed_runs, packed_states
from ballast.models._settings import Settings
from ballast.models._traced import Recipe, trace_model

# Of these, sentence-transformers leaves the decoder out. BART and its like it runs whole.
_ENCODER_ALONE = {
    *("t5", "mt5", "umt5", "longt5", "t5gemma", "t5gemma2", "switch_transformers", "prophetnet"),
    *("blenderbot", "blenderbot-small", "m2m_100", "marian", "pegasus", "pegasus_x"),
}
_IDS, _TYPES, _MASK = "input_ids", "token_type_ids", "attention_mask"
_LEAST_STEP = 16  # Between padded lengths.
_STEPS_IN_A_DOUBLING = 4
_TRIAL_IDS = (3, 4, 5, 6, 7)  # Any vocabulary has these.
_TRIAL_LENGTHS = (7, 12)
_TRIAL_NMSE = {"f32": 1e-9, "f16": 2e-5, "bf16": 1e-3}  # What rounding alone may do.


class TracedEncoder:
    """`has_types` says whether its tokenizer gives them. To some models, none differ from zeros.

    Attributes:
        positions: Where its config would have texts cut off, which may be beyond `max_tokens`.
    """

    def __init__(
        self, file: ModelFile, config: Settings, dtype: str, *, classifies: bool, has_types: bool
    ) -> None:
        model_type = config.need("model_type", str)
        if classifies:
            recipe = Recipe("AutoModelForSequenceClassification", "logits", ("padded",))
        else:
            recipe = Recipe("AutoModel", "last_hidden_state", ("packed", "padded"))
            recipe = recipe._replace(encoder_alone=model_type in _ENCODER_ALONE)
        try:
            self._model = model = trace_model(
                file, recipe._replace(token_types=has_types, dtype=dtype)
            )
        except ImportError as error:
            raise unsupported(
                f"tracing the {model_type} model of {file.path} needs the torch extra: {error}"
            ) from error
        self._padding_id = max(config.get("pad_token_id", int, 0), 0)
        self._pads = False
        self._dtype = dtype
        self.width: int = model.output_shape[-1]
        self.max_tokens: int | None = model.longest
        self.positions: int | None = model.positions
        self.inputs = ("tokens",) if model.packed else model.inputs

    def try_padding(self, run: Callable[[Program, Batch], NDArray[np.float32]]) -> None:
        """Lets `batches` pad, if that changes nothing in a trial."""
        if self._model.packed or self._rounded(1) < _LEAST_STEP:
            return
        p = Program()
        p.output(y=self.logits(p, self.inputs))
        ids = [each for each in _TRIAL_IDS if each != self._padding_id]
        texts = [
            Text(np.resize(np.array(ids, np.int32), n), np.zeros(n, np.int32))
            for n in _TRIAL_LENGTHS
        ]
        together = run(p, self._padded(texts, range(len(texts)), _LEAST_STEP))
        for place, text in enumerate(texts):
            alone = run(p, self._padded(texts, [place], len(text.ids)))[0]
            error = together[place, : len(alone)] - alone
            if not np.sum(error**2) <= _TRIAL_NMSE[self._dtype] * np.sum(alone**2):
                return
        self._pads = True

    def states(self, p: Program, inputs: Collection[str]) -> States:
        if self._model.packed:
            tokens = p.input("tokens", "i32", (TOKENS,))
            if self.max_tokens:
                p.limit_length(self.max_tokens)
            values = {_IDS: tokens}
            if _TYPES in self._model.inputs:
                is_given = "types" in inputs
                values[_TYPES] = p.input("types", "i32", (TOKENS,)) if is_given else tokens * 0
            return packed_states(p, self._model.add_to(p, values))
        values = self._model.declare(p)
        mask = p.unsqueeze(values[_MASK], -1).astype("f32")
        places = functools.cache(lambda: p.cumsum(mask, axis=1) - 1)
        x = self._model.add_to(p, values)
        return States(x, places, functools.partial(_pool, p, mask, places))

    def logits(self, p: Program, inputs: Collection[str]) -> Value:
        return self._model.add_to(p, self._model.declare(p))

    def batches(self, texts: Iterable[Text], tokens: int) -> Iterator[Batch]:
        if self._model.packed:
            yield from (self._packed(*run) for run in packed_runs(texts, tokens))
            return
        texts = list(texts)
        groups: defaultdict[int, list[int]] = defaultdict(list)
        for place, text in enumerate(texts):
            groups[self._rounded(len(text.ids)) if self._pads else len(text.ids)].append(place)
        for length, places in groups.items():
            rows = max(tokens // length, 1)
            for start in range(0, len(places), rows):
                yield self._padded(texts, places[start : start + rows], length)

    def _rounded(self, length: int) -> int:
        """The padded length: a long text grows by a quarter at most."""
        step = max((1 << length.bit_length() - 1) // _STEPS_IN_A_DOUBLING, _LEAST_STEP)
        rounded = math.ceil(length / step) * step
        return min(rounded, self.max_tokens or rounded)

    def _packed(self, places: Sequence[int], chosen: Sequence[Text]) -> Batch:
        inputs = {"tokens": np.concatenate([text.ids for text in chosen])}
        types = np.concatenate([text.types for text in chosen])
        if _TYPES in self._model.inputs and types.any():
            inputs["types"] = types
        return Batch(places, inputs, [len(text.ids) for text in chosen])

    def _padded(self, texts: Sequence[Text], places: Sequence[int], length: int) -> Batch:
        ids, types, mask = np.zeros((3, len(places), length), np.int32)
        ids[:] = self._padding_id
        for row, text in enumerate(texts[place] for place in places):
            used = row, slice(len(text.ids))
            ids[used], types[used], mask[used] = text.ids, text.types, 1
        inputs = {_IDS: ids, _TYPES: types, _MASK: mask}
        return Batch(places, {name: inputs[name] for name in self.inputs}, None)


def _pool(p: Program, mask: Value, places: Callable[[], Value], kind: str, x: Value) -> Value:
    """Over the tokens of x[texts, length, ...] where mask[texts, length, 1] is 1."""
    if kind == "max":
        return p.reduce("max", p.where(mask, x, -math.inf), 1)
    count = p.reduce("sum", mask, 1, keepdims=True)
    if kind == "mean":
        x = x / count
    else:
        place = 0 if kind == "first" else count - 1
        mask = p.where(p.elementwise("eq", places(), place), mask, 0)
    return p.reduce("sum", p.where(mask, x, 0), 1)
