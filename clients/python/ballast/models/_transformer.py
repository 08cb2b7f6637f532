"""The one builder of the built-in decoders. An `Architecture` says how they differ."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ballast._op import Operand
from ballast._program import TOKENS, Program, Value
from ballast.models._architecture import Architecture, Layer
from ballast.models._edits import HEAD, Edits, update_rows
from ballast.models._experts import Experts, exact_tensors
from ballast.models._file import ModelFile
from ballast.models._parts import Part, Tensors, cut, feed_forward, linear
from ballast.models._rope import Factors, Rope


def _layer_parts(tensors: Tensors, a: Architecture, index: int) -> dict[str, Part]:
    q, kv = a.heads * a.head_size, a.kv_heads * a.head_size
    rows = {"q": q, "k": kv, "v": kv}
    if tensors.has(f"{tensors.name('qkv', index)}.weight"):
        rows = {"qkv": q + 2 * kv}
    shapes = {part: (count, a.width) for part, count in rows.items()}
    shapes |= {"attention_output": (a.width, q)}
    norms = {"attention_norm": a.width, "feed_forward_norm": a.width}
    if a.family.post_norms:
        norms |= {"attention_post_norm": a.width, "feed_forward_post_norm": a.width}
    if a.family.head_norms:
        norms |= {"q_norm": a.head_size, "k_norm": a.head_size}
    parts = {part: tensors.linear(part, index, *shape) for part, shape in shapes.items()}
    if not a.layers[index].routed:
        parts |= tensors.feed_forward(index, a.feed_forward_width)
    if a.family.sinks:
        parts["sinks"] = Part(tensors.take(tensors.name("sinks", index), (a.heads,)))
    return parts | {part: tensors.norm(part, index, size) for part, size in norms.items()}


class Transformer:
    """A `Decoder`. Making one accounts for every tensor of the file."""

    def __init__(
        self,
        file: ModelFile,
        architecture: Architecture,
        cache_dtype: str,
        dtype: str,
        edits: Edits | None = None,
    ) -> None:
        self._file = file
        self._edits = edits or Edits()
        self._architecture = a = architecture
        self._cache_dtype = cache_dtype
        self._dtype = None if dtype == "f32" else dtype
        file.keep(*file.shapes.keys() & exact_tensors(a))
        tensors = Tensors(file, a, self._edits)
        table = f"{tensors.name('embeddings')}.weight"
        self.vocabulary_size = (*file.shapes.get(table, ()), 0)[0]
        self.trained_length = a.trained_length
        self.layer_count = len(a.layers)
        self.aliases = {HEAD: f"{tensors.name('output')}.weight"}
        tensors.take(table, (self.vocabulary_size, a.width))
        self._embeddings = tensors.matrix("embeddings")
        self._layers = [_layer_parts(tensors, a, index) for index in range(len(a.layers))]
        self._experts = {
            index: Experts(tensors, a, a.mixture, index)
            for index, layer in enumerate(a.layers)
            if a.mixture and layer.routed
        }
        self._output_norm = tensors.norm("output_norm", 0, a.width)
        if a.names["output"] == a.names["embeddings"]:
            self._output = tensors.matrix("output")
        else:
            self._output = tensors.linear("output", 0, self.vocabulary_size, a.width)
        self._factor_weights = {
            factors: tensors.take(factors, (layer.rope.size // 2,))
            for layer in a.layers
            for factors in (layer.rope.factors, layer.rope.long_factors)
            if isinstance(factors, str)
        }
        tensors.finish()

    def edited(self, edits: Edits) -> Transformer:
        dtypes = self._cache_dtype, self._dtype or "f32"
        return Transformer(self._file, self._architecture, *dtypes, self._edits.then(edits))

    def hidden(self, p: Program, tokens: Value) -> Value:
        a = self._architecture
        distinct = dict.fromkeys(layer.rope.factors for layer in a.layers)
        factors = {each: self._factors(p, each) for each in distinct}
        x = p.gather(tokens, self._embeddings.weight, dtype=self._dtype)
        x = update_rows(p, tokens, x, self._embeddings.updates, self._dtype)
        if a.family.scales_embeddings:
            x = x * math.sqrt(a.width)
        for index, (layer, parts) in enumerate(zip(a.layers, self._layers, strict=True)):
            y = self._norm(p, x, parts["attention_norm"])
            y = self._attention(p, y, parts, layer, factors[layer.rope.factors], f"blk.{index}")
            x = x + self._norm(p, y, parts.get("attention_post_norm"))
            y = self._feed_forward(p, self._norm(p, x, parts["feed_forward_norm"]), index)
            x = x + self._norm(p, y, parts.get("feed_forward_post_norm"))
            x = self._edits.after_layer(p, index, x, a.width, self._dtype or "f32")
        return x

    def logits(self, p: Program, hidden: Value) -> Value:
        x = self._norm(p, hidden, self._output_norm)
        logits = linear(p, x, self._output, "f32" if self._dtype else None)
        cap = self._architecture.logit_cap
        return (logits / cap).tanh() * cap if cap else logits

    def _attention(
        self,
        p: Program,
        x: Value,
        parts: dict[str, Part],
        layer: Layer,
        factors: Operand,
        cache: str,
    ) -> Value:
        a = self._architecture
        heads = (a.heads, a.kv_heads, a.kv_heads)
        if "qkv" in parts:
            flat = cut(linear(p, x, parts["qkv"], self._dtype), [n * a.head_size for n in heads])
        else:
            flat = [linear(p, x, parts[part], self._dtype) for part in "qkv"]
        q, k, v = (y.reshape(TOKENS, n, a.head_size) for y, n in zip(flat, heads, strict=True))
        q, k = self._norm(p, q, parts.get("q_norm")), self._norm(p, k, parts.get("k_norm"))
        mixed = p.attention(
            _rotate(p, q, layer.rope, factors),
            _rotate(p, k, layer.rope, factors),
            v,
            causal=True,
            scale=a.attention_scale,
            window=layer.window,
            soft_cap=a.attention_cap,
            cache=cache,
            cache_dtype=self._cache_dtype,
            sinks=parts["sinks"].weight if a.family.sinks else None,
        )
        mixed = mixed.reshape(TOKENS, a.heads * a.head_size)
        return linear(p, mixed, parts["attention_output"], self._dtype)

    def _feed_forward(self, p: Program, x: Value, index: int) -> Value:
        if index in self._experts:
            return self._experts[index].add_to(p, x, self._dtype)
        a, parts = self._architecture, self._layers[index]
        return feed_forward(p, x, parts, a.feed_forward_width, a.family.activation, self._dtype)

    def _norm(self, p: Program, x: Value, part: Part | None) -> Value:
        if part is None:
            return x
        scale: Operand = part.weight
        if self._architecture.norms_add_one:
            scale = p.elementwise("add", scale, 1.0, dtype="f32")
        return p.normalize("rms", x, self._architecture.eps, scale)

    def _factors(self, p: Program, factors: Factors | None) -> Operand:
        if isinstance(factors, tuple):
            return p.constant(np.array(factors, np.float32))
        return factors and self._factor_weights[factors]


def by_length(architecture: Architecture) -> list[Architecture]:
    """One for each range of a text's lengths, shortest first. Only LongRoPE makes two."""
    switch = architecture.layers[0].rope.short_length
    if switch is None or switch >= (architecture.trained_length or math.inf):
        return [architecture]

    def lengthened(rope: Rope) -> Rope:
        return replace(rope, factors=rope.long_factors, long_factors=rope.factors)

    layers = tuple(replace(layer, rope=lengthened(layer.rope)) for layer in architecture.layers)
    return [replace(architecture, trained_length=switch), replace(architecture, layers=layers)]


def _rotate(p: Program, x: Value, rope: Rope, factors: Operand) -> Value:
    return p.rope(
        x,
        base=rope.base,
        frequency_scale=1 / rope.stretch,
        factors=factors,
        rotary_size=rope.size,
        split_halves=rope.split_halves,
        amplitude=None if rope.amplitude == 1 else rope.amplitude,
    )
