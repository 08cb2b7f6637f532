"""Encoders of `transformers` with random weights, and their speed in eager PyTorch."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

_TEXTS_IN_BATCH = 256
_REPEATS = 5
_DTYPES = {"f32": torch.float32, "f16": torch.float16}


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int = 12


class Timed(NamedTuple):
    result: NDArray[Any]
    seconds: list[float]


def _settings(shape: Shape) -> dict[str, int]:
    return {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "intermediate_size": 4 * shape.width,
        "num_attention_heads": shape.heads,
    }


def write_bert(folder: Path, shape: Shape, dtype: str) -> None:
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    config = transformers.BertConfig(**_settings(shape))
    model = transformers.BertModel(config, add_pooling_layer=False)
    model.to(_DTYPES[dtype]).save_pretrained(folder)


class Vit(torch.nn.Module):  # type: ignore[misc]
    """From images to their first tokens' states, in F16."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        torch.manual_seed(0)
        config = transformers.ViTConfig(**_settings(shape))
        self.model = transformers.ViTModel(config, add_pooling_layer=False)
        self.half().eval()

    def forward(self, images: Any) -> Any:
        return self.model(images).last_hidden_state[:, 0]


def random_images(count: int) -> Any:
    return torch.randn(count, 3, 224, 224, generator=torch.Generator().manual_seed(1)).half()


def repeated(run: Callable[[], tuple[Any, float]]) -> Timed:
    """`run` gives a result and its seconds. The first two calls warm up."""
    results, seconds = zip(*(run() for _ in range(2 + _REPEATS)), strict=True)
    return Timed(np.asarray(results[-1], np.float64), list(seconds[2:]))


def by_the_clock(run: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return run(), time.perf_counter() - start


def embed(folder: Path, texts: NDArray[np.int64], device: str) -> Timed:
    """From token ids in host memory to their means there. Equal lengths spare it a mask."""
    transformers.logging.disable_progress_bar()
    model = transformers.BertModel.from_pretrained(folder, dtype="auto", add_pooling_layer=False)
    model.to(device)

    def run() -> Any:
        batches = torch.from_numpy(texts).to(device).split(_TEXTS_IN_BATCH)
        return torch.cat([model(ids).last_hidden_state.mean(1) for ids in batches]).cpu()

    with torch.inference_mode():
        return repeated(lambda: by_the_clock(run))


def see(shape: Shape, count: int, device: str) -> Timed:
    """Of images that are on the device already."""
    model, images = Vit(shape).to(device), random_images(count).to(device)
    with torch.inference_mode():
        return repeated(lambda: by_the_clock(lambda: model(images).cpu()))
