"""Random LoRA adapters of the small decoders: their files, and the model that merging gives."""

import copy
import json
import re
from pathlib import Path

import numpy as np

from ballast import _gguf
from tiny_models import Decoder, write_safetensors


class Lora:
    """On the matrices whose GGUF names match `targets`."""

    def __init__(self, base: Decoder, targets=r"blk\.", rank=4, alpha=6.0, seed=1) -> None:
        rng = np.random.default_rng(seed)
        self.base, self.rank, self.alpha = base, rank, alpha
        self.factors = {
            name: [rng.normal(0, 0.1, s).astype("f") for s in ((rank, w.shape[1]), (len(w), rank))]
            for name, w in base.tensors.items()
            if w.ndim == 2 and re.match(targets, name)
        }

    @property
    def config(self) -> dict:
        return {"peft_type": "LORA", "r": self.rank, "lora_alpha": self.alpha}

    def merged(self, scale=lambda name: 1, into: Decoder | None = None) -> Decoder:
        model = copy.deepcopy(into or self.base)
        for name, (a, b) in self.factors.items():
            update = self.alpha / self.rank * scale(name) * b.astype(np.float64) @ a
            model.tensors[name] = model.tensors[name] + update
        return model

    def tensors(self) -> dict[str, np.ndarray]:
        """As PEFT names and orders them."""
        tensors = {}
        for name, (a, b) in self.factors.items():
            # The base reorders a whole matrix's rows, so it is asked to reorder their numbers.
            numbers = np.indices(self.base.tensors[name].shape)[0]
            path, numbers = self.base._in_folder(name, numbers)
            module = "base_model.model." + path.removesuffix(".weight")
            if name == "token_embd.weight":
                tensors |= {f"{module}.lora_embedding_A": b.T, f"{module}.lora_embedding_B": a.T}
            else:
                tensors |= {
                    f"{module}.lora_A.weight": a,
                    f"{module}.lora_B.weight": b[numbers[:, 0]],
                }
        return tensors

    def write_folder(self, folder: Path, **settings) -> Path:
        folder.mkdir(exist_ok=True)
        (folder / "adapter_config.json").write_text(json.dumps(self.config | settings))
        write_safetensors(folder / "adapter_model.safetensors", self.tensors())
        return folder

    def write(self, path: Path, **keys) -> Path:
        tensors = {}
        for name, (a, b) in self.factors.items():
            pair = (b, a.T) if name == "token_embd.weight" else (a, b)
            tensors |= {f"{name}.lora_a": pair[0], f"{name}.lora_b": pair[1]}
        metadata = {
            "general.architecture": self.base.architecture,
            "general.type": "adapter",
            "adapter.type": "lora",
            "adapter.lora.alpha": self.alpha,
        }
        _gguf.write(path, tensors, metadata | keys)
        return path
