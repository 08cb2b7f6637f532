"""Small random models: their files, and what they compute, in float64."""

import json
import struct
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import reference
from ballast import _gguf, _quantize

VOCABULARY = 96
WIDTH, HIDDEN, LAYERS, HEADS = 64, 96, 2, 4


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
    architecture: str = "llama"
    head_size: int = 16
    kv_heads: int = 2
    tied: bool = False
    rope_factors: bool = False
    quantize: str | None = None
    seed: int = 0
    metadata: dict = field(default_factory=dict)

    def __post_init__(self) -> None:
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
        }
        metadata = {f"{self.architecture}.{key}": value for key, value in settings.items()}
        metadata["general.architecture"] = self.architecture
        _gguf.write(path, self.stored, metadata | self.metadata)
        return path

    def logits(self, tokens) -> np.ndarray:
        t = self.tensors
        table = t.draw("token_embd.weight", VOCABULARY, WIDTH)
        x = table[list(tokens)]
        for layer in range(LAYERS):
            x = x + self._attend(self._norm(x, f"blk.{layer}.attn_norm"), f"blk.{layer}.attn")
            h = self._norm(x, f"blk.{layer}.ffn_norm")
            gate, up = (t.linear(h, f"blk.{layer}.ffn_{part}", HIDDEN) for part in ("gate", "up"))
            x = x + t.linear(gate * reference.sigmoid(gate) * up, f"blk.{layer}.ffn_down", WIDTH)
        x = self._norm(x, "output_norm")
        return x @ table.T if self.tied else t.linear(x, "output", VOCABULARY)

    def greedy(self, prompt, count: int) -> list[int]:
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return tokens[len(prompt) :]

    def _norm(self, x, name):
        weight = self.tensors.draw(f"{name}.weight", x.shape[-1], mean=1)
        return reference.normalize("rms", x, 1e-5, weight)

    def _attend(self, x, name):
        t, size, bias = self.tensors, self.head_size, self.architecture == "qwen2"
        q, k, v = (
            t.linear(x, f"{name}_{part}", heads * size, bias).reshape(len(x), heads, size)
            for part, heads in (("q", HEADS), ("k", self.kv_heads), ("v", self.kv_heads))
        )
        if self.architecture == "qwen3":
            q, k = self._norm(q, f"{name}_q_norm"), self._norm(k, f"{name}_k_norm")
        rope = {"base": 500.0, "split_halves": self.architecture != "llama"}
        if self.rope_factors:
            rope["factors"] = t.draw("rope_freqs.weight", size // 2, mean=4, deviation=1)
        q, k = (reference.rope(each, range(len(x)), **rope) for each in (q, k))
        mixed = reference.packed_attention(q, k, v, causal=True)
        return t.linear(mixed.reshape(len(x), -1), f"{name}_output", WIDTH)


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
