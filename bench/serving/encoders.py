"""Encoders of texts and of images, beside eager PyTorch."""

from __future__ import annotations

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import eager
import numpy as np
from figures import Figures
from served import Served
from sizes import SMALL, Sizes

import ballast.torch
from ballast.models import Encoder

_BASE, _MINILM = eager.Shape(12, 768), eager.Shape(6, 384)
_TOY = eager.Shape(1, 48)
_TEXT_TOKENS = 128
_MOST_NMSE = {"f32": 1e-8, "f16": 1e-4}  # Between the two, each of which rounds.


def measure(served: Served, sizes: Sizes, figures: Figures, device: str) -> None:
    """`device` is PyTorch's, which runs in a process of its own."""
    base, minilm, count, images = (
        (_TOY, _TOY, 8, 2) if sizes is SMALL else (_BASE, _MINILM, 2048, 64)
    )
    texts = np.random.default_rng(0).integers(1000, 30000, (count, _TEXT_TOKENS))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer:
        warm = peer.submit(eager.warm_up, device)
        folders = []
        for model, shape, dtype in (
            ("bert", base, "f16"),
            ("minilm", minilm, "f16"),
            ("bert", base, "f32"),
        ):
            folders.append(served.program.with_name(f"{model}_{dtype}"))
            eager.write_bert(folders[-1], shape, dtype)
        pictures = eager.random_images(images)
        vit = ballast.torch.compile(eager.Vit(base), served.client, (pictures,))
        warm.result()

        for folder in folders:
            theirs = peer.submit(eager.embed, folder, texts, device).result()
            _compare(figures, folder.name, "texts", _embed(served, folder.name, texts), theirs)
        theirs = peer.submit(eager.see, base, images, device).result()
        _compare(figures, "vit_f16", "images", _see(served, vit, pictures), theirs)


def _embed(served: Served, folder: str, texts: Any) -> eager.Timed:
    encoder = Encoder(served.client, folder)
    return eager.repeated(lambda: eager.by_the_clock(lambda: encoder.embed(texts)))


def _see(served: Served, remote: Any, images: Any) -> eager.Timed:
    """By the device's time."""

    def run() -> tuple[Any, float]:
        result, reply = remote(images), served.client.last_reply
        assert reply is not None
        return result, reply.compute_seconds

    return eager.repeated(run)


def _compare(
    figures: Figures, name: str, unit: str, ours: eager.Timed, theirs: eager.Timed
) -> None:
    nmse = np.sum((ours.result - theirs.result) ** 2) / np.sum(theirs.result**2)
    if not nmse <= _MOST_NMSE[name.rpartition("_")[2]]:
        raise RuntimeError(f"{name} differs from PyTorch's by an NMSE of {nmse:.1e}")
    line = f"{name}_{unit}_s"
    for prefix, timed in ("", ours), ("torch_", theirs):
        figures.add(
            prefix + line, len(timed.result) / float(np.median(timed.seconds)), timed.seconds
        )
    figures.add_ratio(f"{name}_over_torch", line, f"torch_{line}")
