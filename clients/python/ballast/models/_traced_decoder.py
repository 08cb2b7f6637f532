"""Any causal model of `transformers`, with its KV cache on the server."""

from __future__ import annotations

from typing import Any

from ballast._program import TOKENS, Program, Value
from ballast._trace import Step, call
from ballast.models._decoder import Decoder
from ballast.models._edits import HEAD, Edits, update_product, update_rows
from ballast.models._file import ModelFile
from ballast.models._traced import Recipe, TracedModel, trace_model

_PRODUCTS = ("linear", "matmul")


class _TracedDecoder:
    def __init__(self, model: TracedModel, edits: Edits) -> None:
        self._model = model
        self._edits = edits
        self.vocabulary_size = model.output_shape[-1]
        self.trained_length = model.longest
        self.aliases = model.aliases
        marked = model.marked_layers
        self.layer_count = len(marked) if marked == [*range(len(marked))] else 0

    def edited(self, edits: Edits) -> Decoder:
        return _TracedDecoder(self._model, self._edits.then(edits))

    def hidden(self, p: Program, tokens: Value) -> Value:
        return self._model.add_to(p, {"input_ids": tokens}, self._perform)

    def logits(self, p: Program, hidden: Value) -> Value:
        return self._model.add_head_to(p, hidden, self._perform)

    def _perform(self, p: Program, step: Step, args: list[Any], options: dict[str, Any]) -> Any:
        edits = self._edits
        if step.method == "layer_output":
            h, layer, width, dtype = args
            if layer not in edits.hooks:
                return h
            return edits.after_layer(p, layer, h, width, dtype).reshape(1, TOKENS, width)
        tensors = [each.get("weight", "") if isinstance(each, dict) else "" for each in step.args]
        if step.method in _PRODUCTS and tensors[1] == self.aliases.get(HEAD):
            tensors[1] = HEAD
        args = [edits.replacements.get(name, arg) for name, arg in zip(tensors, args, strict=True)]
        result = call(p, step, args, options)
        if step.method not in (*_PRODUCTS, "gather"):
            return result
        update = update_rows if step.method == "gather" else update_product
        return update(p, args[0], result, edits.updates.get(tensors[1], ()), options.get("dtype"))


def trace_decoders(file: ModelFile, *, cache_dtype: str, dtype: str) -> list[Decoder]:
    """One for each range of a text's lengths, shortest first."""
    recipe = Recipe("AutoModelForCausalLM", "logits", ("cached",), False, dtype, cache_dtype)
    models = [trace_model(file, recipe)]
    if models[0].has_long_rope:
        models.append(trace_model(file, recipe._replace(long_rope=True)))
    return [_TracedDecoder(model, Edits()) for model in models]
