"""The Llama family of decoders, from a GGUF file's metadata and tensor names."""

from __future__ import annotations

from typing import Any

from ballast._errors import invalid
from ballast._program import TOKENS, Program, Value
from ballast.models._file import ModelFile, unsupported

# Whether RoPE pairs a head's halves. Converting a Llama to GGUF reorders its pairs to be adjacent.
# The other differences, Qwen2's biases and Qwen3's norms of q and k, show in the tensors.
_SPLITS_HALVES = {"llama": False, "qwen2": True, "qwen3": True}


class Llama:
    def __init__(self, file: ModelFile, cache_dtype: str) -> None:
        self._file = file
        self._cache_dtype = cache_dtype
        self._architecture = file.metadata.get("general.architecture")
        if self._architecture not in _SPLITS_HALVES:
            known = ", ".join(_SPLITS_HALVES)
            raise unsupported(f"{file.path} has architecture {self._architecture!r}, not {known}")
        if self._setting("expert_count", 0) > 1:
            raise unsupported(f"{file.path} is a mixture of experts")
        self._heads = self._setting("attention.head_count")
        self._kv_heads = self._setting("attention.head_count_kv", self._heads)
        self._eps = self._setting("attention.layer_norm_rms_epsilon")
        self._rope: dict[str, Any] = {
            "base": self._setting("rope.freq_base", 10000.0),
            "frequency_scale": 1 / self._rope_stretch(),
            "factors": file.optional_weight("rope_freqs.weight"),
            "rotary_size": self._setting("rope.dimension_count", 0) or None,
            "split_halves": _SPLITS_HALVES[self._architecture],
        }
        self._embeddings = file.weight("token_embd.weight")
        self.vocabulary_size = file.shapes["token_embd.weight"][0]

    def logits(self, p: Program, *, last_only: bool) -> Value:
        """Adds the whole model to `p`, with its input "tokens"."""
        x = p.gather(p.input("tokens", "i32", (TOKENS,)), self._embeddings)
        for index in range(self._setting("block_count")):
            layer = f"blk.{index}"
            x = x + self._attention(p, self._norm(p, x, f"{layer}.attn_norm"), layer)
            x = x + self._feed_forward(p, self._norm(p, x, f"{layer}.ffn_norm"), layer)
        if last_only:
            x = p.pool("last", x)
        output = self._file.optional_weight("output.weight") or self._embeddings
        return p.linear(self._norm(p, x, "output_norm"), output)

    def _attention(self, p: Program, x: Value, layer: str) -> Value:
        q, k, v = (self._linear(p, x, f"{layer}.attn_{part}") for part in "qkv")
        q = self._split(q, f"{layer}.attn_q", self._heads)
        k = self._split(k, f"{layer}.attn_k", self._kv_heads)
        v = self._split(v, f"{layer}.attn_v", self._kv_heads)
        if f"{layer}.attn_q_norm.weight" in self._file.shapes:
            q = self._norm(p, q, f"{layer}.attn_q_norm")
            k = self._norm(p, k, f"{layer}.attn_k_norm")
        q, k = p.rope(q, **self._rope), p.rope(k, **self._rope)
        mixed = p.attention(q, k, v, causal=True, cache=layer, cache_dtype=self._cache_dtype)
        output = f"{layer}.attn_output"
        width = self._file.shapes.get(f"{output}.weight", (0,))[-1]
        return self._linear(p, mixed.reshape(TOKENS, width), output)

    def _feed_forward(self, p: Program, x: Value, layer: str) -> Value:
        gate = self._linear(p, x, f"{layer}.ffn_gate")
        up = self._linear(p, x, f"{layer}.ffn_up")
        return self._linear(p, p.elementwise("swiglu", gate, up), f"{layer}.ffn_down")

    def _split(self, x: Value, projection: str, heads: int) -> Value:
        width = self._file.shapes[f"{projection}.weight"][0]
        return x.reshape(TOKENS, heads, width // heads)

    def _linear(self, p: Program, x: Value, name: str) -> Value:
        file = self._file
        return p.linear(x, file.weight(f"{name}.weight"), file.optional_weight(f"{name}.bias"))

    def _norm(self, p: Program, x: Value, name: str) -> Value:
        return p.normalize("rms", x, self._eps, self._file.weight(f"{name}.weight"))

    def _rope_stretch(self) -> float:
        kind = self._setting("rope.scaling.type", "linear")
        if kind not in ("none", "linear"):
            raise unsupported(f"{self._file.path} has RoPE scaling {kind!r}, not linear or none")
        factor = self._setting("rope.scaling.factor", 0) or self._setting("rope.scale_linear", 0)
        return float(factor) if factor and kind == "linear" else 1.0

    def _setting(self, name: str, default: object = None) -> Any:
        key = f"{self._architecture}.{name}"
        value = self._file.metadata.get(key, default)
        if value is None:
            raise invalid(f"{self._file.path} lacks the key {key}")
        return value
