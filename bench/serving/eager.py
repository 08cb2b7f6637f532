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
from random_folder import FRESH_VALUES

_TEXTS_IN_BATCH = 256
_LEAST_REPEATS, _MOST_REPEATS = 3, 21
_SECONDS_OF_REPEATS = 1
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


def _random_model(kind: Any, config: Any, dtype: str) -> Any:
    """Its own way to draw weights would take longer than all the measuring."""
    with torch.device("meta"):
        model = kind(config, add_pooling_layer=False)
    fresh = 0.02 * torch.randn(FRESH_VALUES, generator=torch.Generator().manual_seed(0))
    fresh, weights, used = fresh.to(_DTYPES[dtype]), {}, 0
    for name, empty in model.state_dict().items():
        count, start = empty.numel(), used % FRESH_VALUES
        values = fresh.repeat((start + count) // FRESH_VALUES + 1)[start : start + count]
        is_scale = empty.dim() == 1 and name.endswith("weight")
        weights[name] = values.view(empty.shape) + int(is_scale)
        used += count
    model.load_state_dict(weights, assign=True)
    return model.eval()


def write_bert(folder: Path, shape: Shape, dtype: str) -> None:
    transformers.logging.disable_progress_bar()
    config = transformers.BertConfig(**_settings(shape))
    _random_model(transformers.BertModel, config, dtype).save_pretrained(folder)


class Vit(torch.nn.Module):  # type: ignore[misc]
    """From images to their first tokens' states, in F16."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        config = transformers.ViTConfig(**_settings(shape))
        self.model = _random_model(transformers.ViTModel, config, "f16")
        self.eval()

    def forward(self, images: Any) -> Any:
        return self.model(images).last_hidden_state[:, 0]


def random_images(count: int) -> Any:
    return torch.randn(count, 3, 224, 224, generator=torch.Generator().manual_seed(1)).half()


def repeated(run: Callable[[], tuple[Any, float]]) -> Timed:
    """`run` gives a result and its seconds. The first call warms up."""
    result, _ = run()
    seconds: list[float] = []
    end = time.perf_counter() + _SECONDS_OF_REPEATS
    while len(seconds) < (_MOST_REPEATS if time.perf_counter() < end else _LEAST_REPEATS):
        result, taken = run()
        seconds.append(taken)
    return Timed(np.asarray(result, np.float64), seconds)


def by_the_clock(run: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return run(), time.perf_counter() - start


def warm_up(device: str) -> None:
    """Has a new process import the models and open the device."""
    transformers.BertModel, transformers.ViTModel  # noqa: B018
    torch.zeros(1, device=device)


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
