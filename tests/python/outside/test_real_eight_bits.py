"""What eight bits cost a real model. This downloads, and runs only when named:

pytest tests/python/outside/test_real_eight_bits.py -s
"""

import json
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import ballast
from ballast.models import CausalLM
from checkpoints import SCHEMES, write_folder

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = topics["objects"] + topics["execmodel"]  # From Python's manual.
TOKENS = 2048


@pytest.fixture(scope="module")
def folder() -> Path:
    return Path(huggingface_hub.snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"]))


def compare(*models: CausalLM) -> tuple[float, float]:
    """The ratio of the second's perplexity to the first's, and its mean KL divergence from that."""
    *read, _ = text = models[0].tokenizer.encode(PROSE)[: TOKENS + 1]
    logs = [model.logits(read) for model in models]
    for each in logs:
        each -= each.max(-1, keepdims=True)
        each -= np.log(np.exp(each).sum(-1, keepdims=True))
    perplexities = [float(np.exp(-each[np.arange(TOKENS), text[1:]].mean())) for each in logs]
    wide, narrow = logs
    divergence = (np.exp(wide) * (wide - narrow)).sum(-1).mean()
    agreement = np.mean(wide.argmax(-1) == narrow.argmax(-1))
    print(f"{perplexities}, KL divergence {divergence:.2g}, same first choice {agreement:.1%}")
    return perplexities[1] / perplexities[0], divergence


def write_in_fp8(folder: Path, target: Path) -> Path:
    """The layers' matrices get a scale for each row."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        values = tensors[name].astype(np.float32)
        scales = tensors[f"{name}_scale"] = np.abs(values).max(-1, keepdims=True) / 448
        tensors[name] = (values / scales).astype(ml_dtypes.float8_e4m3fn)
    config = json.loads((folder / "config.json").read_text())
    write_folder(target, tensors, config | SCHEMES["float-channel"].config)
    for file in folder.glob("tokenizer*.json"):
        shutil.copy(file, target)
    return target


def test_a_q8_0_cache_barely_changes_the_predictions(start_server, device, folder):
    server = start_server(devices=device, weights_root=folder.parents[1])
    with ballast.Client(server.address) as client:
        ratio, divergence = compare(
            *(CausalLM(client, folder, dtype="f32", cache_dtype=each) for each in ("f16", "q8_0"))
        )
    assert abs(ratio - 1) < 0.01
    assert 0 < divergence < 0.005


def test_fp8_activations_change_the_predictions_a_little(client, folder, tmp_path):
    quantized = write_in_fp8(folder, tmp_path)
    ratio, divergence = compare(
        *(CausalLM(client, quantized, fp8_activations=on) for on in (False, True))
    )
    assert abs(ratio - 1) < 0.03
    assert 0 < divergence < 0.03
