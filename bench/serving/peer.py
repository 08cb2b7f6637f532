"""ggml's figures on the same file, in its own process and through ggml-rpc."""

from __future__ import annotations

import dataclasses
import subprocess
from pathlib import Path
from typing import TypeAlias

import numpy as np
from figures import Figures
from numpy.typing import NDArray
from sizes import Sizes, tokens

from ballast.models import CausalLM

_Arrays: TypeAlias = dict[str, NDArray[np.float64]]

_WIDE_STEP = 64
# ggml rounds activations to 8 bits, which over 32 layers gives an NMSE of about 0.002.
_LOGITS_BOUND = 0.05


def reference_logits(model: CausalLM, sizes: Sizes) -> _Arrays:
    """Ballast's, under the names that ballast_peer gives its own."""
    lengths = {"prefill": sizes.prefill, "decode": sizes.keys + 1}
    lengths["decode_64"] = sizes.keys + _WIDE_STEP
    logits = {}
    with model.workspace() as context:  # One text, so that no prefix is computed twice.
        for name, length in lengths.items():
            *earlier, last = tokens(length)[context.length :]
            list(model.generate(earlier, 1, workspace=context))
            (row,) = model.logits([last], workspace=context)
            logits[f"{name}_logits"] = row.astype(np.float64)
    return logits


def _run(program: Path, device: str, through: str, file: Path, sizes: Sizes) -> _Arrays:
    flags = {
        "model": file,
        "device": device,
        "through": through,
        "keys": sizes.keys,
        "steps": sizes.steps,
        "prefill": sizes.prefill,
        "repeats": sizes.repeats,
    }
    if linears := [f"{m}x{repeats}" for m, repeats in sizes.linear_repeats.items()]:
        flags["linear"] = ",".join(linears)
    command = [str(program), *(f"--{name}={value}" for name, value in flags.items())]
    lines = map(str.split, subprocess.check_output(command, text=True).splitlines())
    return {name: np.array(numbers, np.float64) for name, *numbers in lines}


def _check(peer: str, printed: _Arrays, reference: _Arrays) -> float:
    """The worst NMSE of the peer's logits. Exits if one is wrong."""
    worst = 0.0
    for name, want in reference.items():
        nmse = float(np.square(printed[name] - want).sum() / np.square(want).sum())
        if not nmse <= _LOGITS_BOUND:
            raise SystemExit(f"{peer}'s {name} are not Ballast's: NMSE {nmse:.3g}")
        worst = max(worst, nmse)
    return worst


def _add_rates(
    peer: str, printed: _Arrays, reference: _Arrays, sizes: Sizes, figures: Figures
) -> None:
    figures.add(f"{peer}_logits_nmse", _check(peer, printed, reference))
    for name, count in (("decode", 1), ("decode_64", _WIDE_STEP)):
        figures.add(f"{peer}_{name}_tok_s", count / printed[name].mean(), printed[name])
    times = printed["prefill"]
    figures.add(f"{peer}_prefill_tok_s", sizes.prefill / float(np.median(times)), times)


def measure_mixture(
    program: Path, device: str, file: Path, sizes: Sizes, reference: _Arrays, figures: Figures
) -> None:
    """Only in ggml's own process."""
    printed = _run(program, device, "process", file, dataclasses.replace(sizes, linear_repeats={}))
    _add_rates("ggml_moe", printed, reference, sizes, figures)
    for name in ("moe_decode", "moe_decode_64", "moe_prefill"):
        figures.add_ratio(f"{name}_speed_up", f"{name}_tok_s", f"ggml_{name}_tok_s")


def measure(
    program: Path, device: str, file: Path, sizes: Sizes, reference: _Arrays, figures: Figures
) -> None:
    for peer, through, sending in (("ggml", "process", "load_s"), ("ggml_rpc", "rpc", "upload_s")):
        printed = _run(program, device, through, file, sizes)
        _add_rates(peer, printed, reference, sizes, figures)
        for m in sizes.linear_repeats:
            times = printed[f"linear_{m}"]
            figures.add(f"{peer}_linear_{m}_us", float(np.median(times)) * 1e6, times)
        figures.add(f"{peer}_{sending}", printed["load"][0])

    for name in ("decode", "decode_python", "decode_64", "prefill"):
        theirs = f"ggml_{name.removesuffix('_python')}_tok_s"
        figures.add_ratio(f"{name}_speed_up", f"{name}_tok_s", theirs)
    for name in [f"linear_{m}_us" for m in sizes.linear_repeats] + ["upload_s"]:
        figures.add_ratio(f"{name.rpartition('_')[0]}_speed_up_over_rpc", f"ggml_rpc_{name}", name)
