"""Any causal model of `transformers`, with its KV cache on the server."""

from __future__ import annotations

from ballast._program import Program, Value
from ballast.models._decoder import Decoder
from ballast.models._file import ModelFile
from ballast.models._traced import Recipe, TracedModel, trace_model


class _TracedDecoder:
    def __init__(self, model: TracedModel) -> None:
        self._model = model
        self.vocabulary_size = model.output_shape[-1]
        self.trained_length = model.longest

    def hidden(self, p: Program, tokens: Value) -> Value:
        return self._model.add_to(p, {"input_ids": tokens})

    def logits(self, p: Program, hidden: Value) -> Value:
        return self._model.add_head_to(p, hidden)


def trace_decoders(file: ModelFile, *, cache_dtype: str, dtype: str) -> list[Decoder]:
    """One for each range of a text's lengths, shortest first."""
    recipe = Recipe("AutoModelForCausalLM", "logits", ("cached",), False, dtype, cache_dtype)
    models = [trace_model(file, recipe)]
    if models[0].has_long_rope:
        models.append(trace_model(file, recipe._replace(long_rope=True)))
    return [*map(_TracedDecoder, models)]
