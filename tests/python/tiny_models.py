"""Small random models: their files, and what they compute, in float64."""

import json
import string
import struct
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import reference
from ballast import _gguf, _quantize

VOCABULARY = 96
WIDTH, HIDDEN, LAYERS, HEADS = 64, 96, 2, 4
WINDOW, LOCAL_BASE, ATTENTION_CAP, LOGIT_CAP = 9, 70.0, 2.0, 3.0

_GGUF_SETTINGS = {
    "gemma2": {
        "attention.sliding_window": WINDOW,
        "attn_logit_softcapping": ATTENTION_CAP,
        "final_logit_softcapping": LOGIT_CAP,
    },
    "gemma3": {
        "attention.sliding_window": WINDOW,
        "attention.sliding_window_pattern": [True, False],
        "rope.freq_base_swa": LOCAL_BASE,
    },
    "phi3": {"attention.sliding_window": WINDOW},
}
_FOLDER_SETTINGS = {
    "gemma2": {
        "sliding_window": WINDOW,
        "query_pre_attn_scalar": 16,
        "attn_logit_softcapping": ATTENTION_CAP,
        "final_logit_softcapping": LOGIT_CAP,
    },
    "gemma3": {
        "model_type": "gemma3_text",
        "sliding_window": WINDOW,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 16,
        "rope_local_base_freq": LOCAL_BASE,
    },
    "phi3": {"sliding_window": WINDOW},
}
_FOLDER_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}


def write_safetensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    header, data = {}, b""
    for name, tensor in tensors.items():
        span = [len(data), len(data) + 4 * tensor.size]
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": span}
        data += tensor.astype("<f4").tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


class RandomTensors(dict):
    """Draws each tensor on its first use, so that the forward pass alone defines a model."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def draw(self, name: str, *shape: int, mean: float = 0, deviation: float = 0.3) -> np.ndarray:
        if name not in self:
            self[name] = self._rng.normal(mean, deviation, shape).astype(np.float32)
        return self[name].astype(np.float64)

    def linear(self, x: np.ndarray, name: str, outputs: int, bias: bool = False) -> np.ndarray:
        y = x @ self.draw(f"{name}.weight", outputs, x.shape[-1], deviation=x.shape[-1] ** -0.5).T
        return y + self.draw(f"{name}.bias", outputs) if bias else y


@dataclass
class Decoder:
    """`architecture` is GGUF's name. `metadata` and `config` add to each format's settings."""

    architecture: str = "llama"
    head_size: int = 16
    kv_heads: int = 2
    tied: bool = False
    rope_factors: bool = False
    quantize: str | None = None
    seed: int = 0
    metadata: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    rope: dict = field(default_factory=dict)
    """More arguments for `reference.rope`."""
    amplitude: float = 1.0

    def __post_init__(self) -> None:
        self.is_gemma = self.architecture.startswith("gemma")
        self.tensors = RandomTensors(self.seed)
        self.logits([0])
        self.stored = dict(self.tensors)
        for name, tensor in self.stored.items():
            if self.quantize and tensor.ndim == 2:
                self.stored[name] = _quantize.quantize(tensor, self.quantize)
                self.tensors[name] = _quantize.dequantize(self.stored[name])

    def write(self, path: Path) -> Path:
        settings = {
            "block_count": LAYERS,
            "embedding_length": WIDTH,
            "attention.head_count": HEADS,
            "attention.head_count_kv": self.kv_heads,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.freq_base": 500.0,
            **_GGUF_SETTINGS.get(self.architecture, {}),
        }
        metadata = {f"{self.architecture}.{key}": value for key, value in settings.items()}
        metadata["general.architecture"] = self.architecture
        _gguf.write(path, self.stored, metadata | self.metadata)
        return path

    def write_folder(self, folder: Path, documents: dict | None = None) -> Path:
        """As transformers 4 would save it. A document is text, or else written as JSON."""
        config = {
            "model_type": self.architecture,
            "hidden_size": WIDTH,
            "intermediate_size": HIDDEN,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": HEADS,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500.0,
            "tie_word_embeddings": self.tied,
            **_FOLDER_SETTINGS.get(self.architecture, {}),
        }
        folder.mkdir(exist_ok=True)
        for name, content in {"config.json": config | self.config, **(documents or {})}.items():
            text = content if isinstance(content, str) else json.dumps(content)
            (folder / name).write_text(text, encoding="utf-8")
        write_safetensors(folder / "model.safetensors", self.folder_tensors())
        return folder

    def folder_tensors(self) -> dict[str, np.ndarray]:
        return dict(self._in_folder(*item) for item in self.tensors.items())

    def logits(self, tokens) -> np.ndarray:
        t = self.tensors
        table = t.draw("token_embd.weight", VOCABULARY, WIDTH)
        x = table[list(tokens)] * (WIDTH**0.5 if self.is_gemma else 1)
        for layer in range(LAYERS):
            name = f"blk.{layer}"
            y = self._attend(self._norm(x, f"{name}.attn_norm"), f"{name}.attn", layer)
            x = x + (self._norm(y, f"{name}.post_attention_norm") if self.is_gemma else y)
            y = self._feed_forward(self._norm(x, f"{name}.ffn_norm"), f"{name}.ffn")
            x = x + (self._norm(y, f"{name}.post_ffw_norm") if self.is_gemma else y)
        x = self._norm(x, "output_norm")
        logits = x @ table.T if self.tied else t.linear(x, "output", VOCABULARY)
        return LOGIT_CAP * np.tanh(logits / LOGIT_CAP) if self.architecture == "gemma2" else logits

    def greedy(self, prompt, count: int) -> list[int]:
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return tokens[len(prompt) :]

    def _norm(self, x, name):
        weight = self.tensors.draw(f"{name}.weight", x.shape[-1], mean=1)
        return reference.normalize("rms", x, 1e-5, weight)

    def _feed_forward(self, x, name):
        t = self.tensors
        if self.architecture == "phi3":
            gate, up = np.split(t.linear(x, f"{name}_up", 2 * HIDDEN), 2, axis=-1)
        else:
            gate, up = (t.linear(x, f"{name}_{part}", HIDDEN) for part in ("gate", "up"))
        # GELU by tanh is x times the sigmoid of this.
        inner = (8 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3) if self.is_gemma else gate
        return t.linear(gate * reference.sigmoid(inner) * up, f"{name}_down", WIDTH)

    def _attend(self, x, name, layer):
        t, size, bias = self.tensors, self.head_size, self.architecture == "qwen2"
        widths = {"q": HEADS * size, "k": self.kv_heads * size, "v": self.kv_heads * size}
        if self.architecture == "phi3":
            joined = t.linear(x, f"{name}_qkv", sum(widths.values()))
            flat = np.split(joined, np.cumsum([*widths.values()])[:2], axis=-1)
        else:
            flat = [t.linear(x, f"{name}_{part}", width, bias) for part, width in widths.items()]
        q, k, v = (each.reshape(len(x), -1, size) for each in flat)
        if self.architecture in ("qwen3", "gemma3"):
            q, k = self._norm(q, f"{name}_q_norm"), self._norm(k, f"{name}_k_norm")
        options = {}
        if self.architecture == "phi3" or (self.is_gemma and layer == 0):
            options["window"] = WINDOW
        if self.architecture == "gemma2":
            options["soft_cap"] = ATTENTION_CAP
        rope = {"base": 500.0, "split_halves": self.architecture != "llama", **self.rope}
        if self.architecture == "gemma3" and "window" in options:
            rope = {"base": LOCAL_BASE, "split_halves": True}
        if self.rope_factors:
            rope["factors"] = t.draw("rope_freqs.weight", size // 2, mean=4, deviation=1)
        q, k = (self.amplitude * reference.rope(each, range(len(x)), **rope) for each in (q, k))
        mixed = reference.packed_attention(q, k, v, causal=True, **options)
        return t.linear(mixed.reshape(len(x), -1), f"{name}_output", WIDTH)

    def _in_folder(self, name: str, tensor: np.ndarray) -> tuple[str, np.ndarray]:
        *layer, part, kind = name.split(".")
        names = dict(_FOLDER_NAMES)
        if self.is_gemma:
            names["ffn_norm"] = "pre_feedforward_layernorm"
            tensor = tensor - 1 if part.endswith("norm") else tensor
        if self.architecture == "phi3":
            names["ffn_up"] = "mlp.gate_up_proj"
        if self.architecture == "llama" and part in ("attn_q", "attn_k"):
            pairs = tensor.reshape(-1, self.head_size // 2, 2, WIDTH)
            tensor = pairs.swapaxes(1, 2).reshape(tensor.shape)
        root = f"model.layers.{layer[1]}." if layer else ""
        return f"{root}{names[part]}.{kind}", tensor


def logits_by_steps(model, tokens, steps: int = 5) -> np.ndarray:
    """A `CausalLM`'s logits, with the last tokens read one at a time through its cache."""
    with model.workspace() as context:
        pieces = np.split(np.asarray(tokens), range(len(tokens) - steps, len(tokens)))
        return np.concatenate([model.logits(piece, workspace=context) for piece in pieces])


def gguf_vocabulary(tokens: list[str], controls: Collection[str] = (), **keys) -> dict:
    """The metadata of a SentencePiece vocabulary, filled up to `VOCABULARY` with characters."""
    letters = ["▁", "\n", *string.ascii_letters, *string.punctuation, *string.digits]
    tokens = [*dict.fromkeys([*tokens, *letters])][:VOCABULARY]
    types = [3 if token in controls else 1 for token in tokens]
    keys = {"model": "llama", "tokens": tokens, "token_type": types, **keys}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


class Bert:
    POSITIONS = 40

    def __init__(self, model_type: str = "bert") -> None:
        self.model_type = model_type
        self.tensors = RandomTensors(0)
        self.hidden_states([0])

    def write(self, folder: Path, root: str = "", documents: dict | None = None) -> Path:
        config = {
            "model_type": self.model_type,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": HEADS,
            "hidden_act": "gelu",
            "layer_norm_eps": 1e-6,
            "pad_token_id": 1,
        }
        for name, content in {"config.json": config, **(documents or {})}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(json.dumps(content))
        tensors = {root + name: tensor for name, tensor in self.tensors.items()}
        write_safetensors(folder / "model.safetensors", tensors)
        return folder

    def hidden_states(self, tokens) -> np.ndarray:
        t = self.tensors
        positions = np.arange(len(tokens)) + (2 if self.model_type == "roberta" else 0)
        x = t.draw("embeddings.word_embeddings.weight", VOCABULARY, WIDTH)[list(tokens)]
        x += t.draw("embeddings.position_embeddings.weight", self.POSITIONS, WIDTH)[positions]
        x += t.draw("embeddings.token_type_embeddings.weight", 2, WIDTH)[0]
        x = self._norm(x, "embeddings")
        for layer in (f"encoder.layer.{i}" for i in range(LAYERS)):
            q, k, v = (
                t.linear(x, f"{layer}.attention.self.{part}", WIDTH, True).reshape(
                    len(x), HEADS, -1
                )
                for part in ("query", "key", "value")
            )
            mixed = reference.packed_attention(q, k, v).reshape(x.shape)
            x = self._close(x, mixed, f"{layer}.attention.output")
            hidden = reference.gelu(t.linear(x, f"{layer}.intermediate.dense", HIDDEN, True))
            x = self._close(x, hidden, f"{layer}.output")
        return x

    def _close(self, residual, x, name):
        return self._norm(residual + self.tensors.linear(x, f"{name}.dense", WIDTH, True), name)

    def _norm(self, x, name):
        weight = self.tensors.draw(f"{name}.LayerNorm.weight", WIDTH, mean=1)
        bias = self.tensors.draw(f"{name}.LayerNorm.bias", WIDTH)
        return reference.normalize("layer", x, 1e-6, weight, bias)
