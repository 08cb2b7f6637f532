"""The one builder of the built-in decoders. An `Architecture` says how they differ."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from ballast._errors import invalid
from ballast._op import Operand
from ballast._program import TOKENS, Program, Value
from ballast.models._architecture import Architecture, Layer
from ballast.models._file import ModelFile
from ballast.models._rope import Factors, Rope
from ballast.models._settings import Settings


@dataclass(frozen=True)
class _Part:
    """The weights of one Linear or norm, by their names on the server."""

    weight: str
    bias: str | None = None
    scale: str | None = None
    """Multiplies the product, before the bias. NVFP4's blocks are relative to it."""


class _Tensors:
    """Finds each part's tensors and checks their shapes. `finish` refuses those left over."""

    def __init__(self, file: ModelFile, architecture: Architecture) -> None:
        self._file = file
        self._architecture = architecture
        self._ledger = Settings({**file.shapes, **file.skipped}, file.path)
        self._ledger.ignore(*architecture.idle_tensors)

    def name(self, part: str, layer: int = 0) -> str:
        return self._architecture.names[part].format(layer)

    def has(self, tensor: str) -> bool:
        return tensor in self._ledger

    def take(self, tensor: str, *shapes: tuple[int, ...]) -> str:
        weight, shape = self._file.weight(tensor), self._file.shapes[tensor]
        if shape not in shapes:
            found = f"{tensor!r} of {self._file.path} has shape {list(shape)}"
            raise invalid(f"{found}, but the model's settings make it {list(shapes[0])}")
        self._ledger.get(tensor, object)
        return weight

    def norm(self, part: str, layer: int, size: int) -> _Part:
        return _Part(self.take(f"{self.name(part, layer)}.weight", (size,)))

    def linear(self, part: str, layer: int, rows: int, columns: int) -> _Part:
        name, biased = self.name(part, layer), self._architecture.biased
        bias, scale = f"{name}.bias", f"{name}.scale"
        has_bias = self.has(bias) if biased is None else part in biased
        return _Part(
            self.take(f"{name}.weight", (rows, columns)),
            self.take(bias, (rows,)) if has_bias else None,
            self.take(scale, (1,), (), (rows,)) if biased is None and self.has(scale) else None,
        )

    def finish(self) -> None:
        self._ledger.finish("tensor")


def _layer_parts(tensors: _Tensors, a: Architecture, index: int) -> dict[str, _Part]:
    q, kv, hidden = a.heads * a.head_size, a.kv_heads * a.head_size, a.feed_forward_width
    rows = {"q": q, "k": kv, "v": kv}
    if tensors.has(f"{tensors.name('qkv', index)}.weight"):
        rows = {"qkv": q + 2 * kv}
    rows |= (
        {"gate_up": 2 * hidden} if a.family.joins_gate_and_up else {"gate": hidden, "up": hidden}
    )
    shapes = {part: (count, a.width) for part, count in rows.items()}
    shapes |= {"attention_output": (a.width, q), "down": (a.width, hidden)}
    norms = {"attention_norm": a.width, "feed_forward_norm": a.width}
    if a.family.post_norms:
        norms |= {"attention_post_norm": a.width, "feed_forward_post_norm": a.width}
    if a.family.head_norms:
        norms |= {"q_norm": a.head_size, "k_norm": a.head_size}
    parts = {part: tensors.linear(part, index, *shape) for part, shape in shapes.items()}
    return parts | {part: tensors.norm(part, index, size) for part, size in norms.items()}


class Transformer:
    """A `Decoder`. Making one accounts for every tensor of the file."""

    def __init__(
        self, file: ModelFile, architecture: Architecture, cache_dtype: str, dtype: str
    ) -> None:
        self._architecture = a = architecture
        self._cache_dtype = cache_dtype
        self._dtype = None if dtype == "f32" else dtype
        tensors = _Tensors(file, a)
        table = f"{tensors.name('embeddings')}.weight"
        self.vocabulary_size = (*file.shapes.get(table, ()), 0)[0]
        self.trained_length = a.trained_length
        self._embeddings = tensors.take(table, (self.vocabulary_size, a.width))
        self._layers = [_layer_parts(tensors, a, index) for index in range(len(a.layers))]
        self._output_norm = tensors.norm("output_norm", 0, a.width)
        self._output = _Part(self._embeddings)
        if a.names["output"] != a.names["embeddings"]:
            self._output = tensors.linear("output", 0, self.vocabulary_size, a.width)
        self._factor_weights = {
            factors: tensors.take(factors, (layer.rope.size // 2,))
            for layer in a.layers
            for factors in (layer.rope.factors, layer.rope.long_factors)
            if isinstance(factors, str)
        }
        tensors.finish()

    def hidden(self, p: Program, tokens: Value) -> Value:
        a = self._architecture
        distinct = dict.fromkeys(layer.rope.factors for layer in a.layers)
        factors = {each: self._factors(p, each) for each in distinct}
        x = p.gather(tokens, self._embeddings, dtype=self._dtype)
        if a.family.scales_embeddings:
            x = x * math.sqrt(a.width)
        for index, (layer, parts) in enumerate(zip(a.layers, self._layers, strict=True)):
            y = self._norm(p, x, parts["attention_norm"])
            y = self._attention(p, y, parts, layer, factors[layer.rope.factors], f"blk.{index}")
            x = x + self._norm(p, y, parts.get("attention_post_norm"))
            y = self._feed_forward(p, self._norm(p, x, parts["feed_forward_norm"]), parts)
            x = x + self._norm(p, y, parts.get("feed_forward_post_norm"))
        return x

    def logits(self, p: Program, hidden: Value) -> Value:
        x = self._norm(p, hidden, self._output_norm)
        logits = _linear(p, x, self._output, "f32" if self._dtype else None)
        cap = self._architecture.logit_cap
        return (logits / cap).tanh() * cap if cap else logits

    def _attention(
        self,
        p: Program,
        x: Value,
        parts: dict[str, _Part],
        layer: Layer,
        factors: Operand,
        cache: str,
    ) -> Value:
        a = self._architecture
        heads = (a.heads, a.kv_heads, a.kv_heads)
        if "qkv" in parts:
            flat = _cut(_linear(p, x, parts["qkv"], self._dtype), [n * a.head_size for n in heads])
        else:
            flat = [_linear(p, x, parts[part], self._dtype) for part in "qkv"]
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
        )
        mixed = mixed.reshape(TOKENS, a.heads * a.head_size)
        return _linear(p, mixed, parts["attention_output"], self._dtype)

    def _feed_forward(self, p: Program, x: Value, parts: dict[str, _Part]) -> Value:
        a = self._architecture
        if "gate_up" in parts:
            both = _linear(p, x, parts["gate_up"], self._dtype)
            gate, up = _cut(both, [a.feed_forward_width] * 2)
        else:
            gate, up = (_linear(p, x, parts[part], self._dtype) for part in ("gate", "up"))
        return _linear(p, p.elementwise(a.family.activation, gate, up), parts["down"], self._dtype)

    def _norm(self, p: Program, x: Value, part: _Part | None) -> Value:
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


def _linear(p: Program, x: Value, part: _Part, dtype: str | None) -> Value:
    if part.scale is None:
        return p.linear(x, part.weight, part.bias, dtype=dtype)
    # Before its scale, the product may be beyond F16's range.
    product = p.linear(x, part.weight, dtype="f32")
    y = p.elementwise("mul", product, part.scale, dtype=None if part.bias else dtype)
    return p.elementwise("add", y, part.bias, dtype=dtype) if part.bias else y


def _cut(x: Value, widths: list[int]) -> list[Value]:
    return [x[..., a:b] for a, b in itertools.pairwise([0, *itertools.accumulate(widths)])]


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
