"""The BERT family of encoders, from a Hugging Face config.json and tensor names."""

from __future__ import annotations

from typing import Any, NamedTuple

from ballast._errors import invalid
from ballast._program import TOKENS, Program, Value
from ballast.models._file import ModelFile, unsupported


class _Names(NamedTuple):
    """What a family calls its settings, and the parts of a layer."""

    layers: str = "num_hidden_layers"
    heads: str = "num_attention_heads"
    activation: str = "hidden_act"
    layer: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    output_norm: str = "output.LayerNorm"


_FAMILIES = {
    "bert": _Names(),
    "roberta": _Names(),
    "xlm-roberta": _Names(),
    "distilbert": _Names(
        layers="n_layers",
        heads="n_heads",
        activation="activation",
        layer="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_out="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        output_norm="output_layer_norm",
    ),
}
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
}
_WORDS = "embeddings.word_embeddings.weight"
_POSITIONS = "embeddings.position_embeddings.weight"


class Bert:
    """An encoder's settings, and the ops that it consists of.

    Attributes:
        first_position: The row of the position table that a sequence starts at.
        max_tokens: The longest sequence that the table allows.
    """

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        self._config = file.document("config.json")
        if not self._config:
            raise invalid(f"there is no config.json beside {file.path}")
        family = self._setting("model_type", choices=_FAMILIES)
        self._setting("position_embedding_type", "absolute", choices=["absolute"])
        self._names = _FAMILIES[family]
        self._activation = _ACTIVATIONS[self._setting(self._names.activation, choices=_ACTIVATIONS)]
        # A checkpoint with a task's head keeps the encoder under a name such as "bert.".
        self._root = next((n.removesuffix(_WORDS) for n in file.shapes if n.endswith(_WORDS)), "")
        self._words, self._positions = self._weight(_WORDS), self._weight(_POSITIONS)
        rows, self.width = file.shapes[self._root + _POSITIONS]
        self.first_position = self._setting("pad_token_id", 1) + 1 if "roberta" in family else 0
        self.max_tokens: int = rows - self.first_position

    def hidden_states(self, p: Program) -> Value:
        """Adds the whole model to `p`, with its input "tokens"."""
        names = self._names
        x = p.gather(p.input("tokens", "i32", (TOKENS,)), self._words)
        x = x + p.gather(p.positions(), self._positions)
        if segments := self._optional_weight("embeddings.token_type_embeddings.weight"):
            x = x + p.slice(segments, 0, 1, axis=0)
        x = self._norm(p, x, "embeddings.LayerNorm")
        for index in range(self._setting(names.layers)):
            layer = f"{names.layer}.{index}"
            x = self._norm(p, x + self._attention(p, x, layer), f"{layer}.{names.attention_norm}")
            hidden = p.elementwise(self._activation, self._linear(p, x, f"{layer}.{names.up}"))
            x = x + self._linear(p, hidden, f"{layer}.{names.down}")
            x = self._norm(p, x, f"{layer}.{names.output_norm}")
        return x

    def _attention(self, p: Program, x: Value, layer: str) -> Value:
        heads = self._setting(self._names.heads)
        projections = [self._linear(p, x, f"{layer}.{part}") for part in self._names.qkv]
        q, k, v = (each.reshape(TOKENS, heads, self.width // heads) for each in projections)
        mixed = p.attention(q, k, v).reshape(TOKENS, self.width)
        return self._linear(p, mixed, f"{layer}.{self._names.attention_out}")

    def _linear(self, p: Program, x: Value, name: str) -> Value:
        return p.linear(x, self._weight(f"{name}.weight"), self._optional_weight(f"{name}.bias"))

    def _norm(self, p: Program, x: Value, name: str) -> Value:
        # The oldest checkpoints say gamma and beta.
        weight = self._optional_weight(f"{name}.gamma") or self._weight(f"{name}.weight")
        bias = self._optional_weight(f"{name}.beta") or self._weight(f"{name}.bias")
        return p.normalize("layer", x, self._setting("layer_norm_eps", 1e-12), weight, bias)

    def _weight(self, name: str) -> str:
        return self._file.weight(self._root + name)

    def _optional_weight(self, name: str) -> str | None:
        return self._file.optional_weight(self._root + name)

    def _setting(self, key: str, default: object = None, choices: Any = None) -> Any:
        value = self._config.get(key, default)
        if value is None:
            raise invalid(f"config.json of {self._file.path} lacks {key}")
        if choices is not None and value not in choices:
            raise unsupported(f"{self._file.path} has {key} {value!r}, not {', '.join(choices)}")
        return value
