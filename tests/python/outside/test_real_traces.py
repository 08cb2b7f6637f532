"""Real models, traced, against transformers. These download, and run only when named:

pytest tests/python/outside/test_real_traces.py
"""

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

import ballast
import ballast.torch
from architectures import nmse
from ballast.models import CausalLM
from compiled import assert_same

PROMPT = "The lighthouse keeper had one rule, and on the night of the storm she"


def download(name: str) -> str:
    return huggingface_hub.snapshot_download(
        name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="onnx/*"
    )


@pytest.mark.parametrize(("cache_dtype", "bound"), [("f32", 1e-6), ("f16", 1e-4)])
def test_gpt2(start_server, device, tmp_path, monkeypatch, cache_dtype, bound):
    monkeypatch.setenv("BALLAST_CACHE_DIR", str(tmp_path))
    folder = download("openai-community/gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(PROMPT)
    text = model.generate(torch.tensor([tokens]), max_new_tokens=8, do_sample=False)
    server = start_server(devices=device, weights_root=huggingface_hub.constants.HF_HUB_CACHE)
    with ballast.Client(server.address) as client:
        traced = CausalLM(client, folder, cache_dtype=cache_dtype)
        assert traced.tokenizer.encode(PROMPT) == tokens
        assert [*traced.generate(tokens, 8)] == text[0, len(tokens) :].tolist()
        with traced.workspace() as context:
            parts = np.split(text[0].numpy(), [9, 10, 11])
            got = np.concatenate([traced.logits(part, workspace=context) for part in parts])
    error = nmse(got, model(text).logits[0])
    print(f"NMSE {error:.1e}")
    assert error <= bound


def test_vit_base(server):
    folder = download("google/vit-base-patch16-224")
    model = transformers.AutoModelForImageClassification.from_pretrained(folder)
    torch.manual_seed(0)
    images = torch.nn.functional.interpolate(torch.randn(2, 3, 9, 9), 224, mode="bicubic").tanh()
    with ballast.Client(server.address, timeout=3600) as client, torch.no_grad():
        remote = ballast.torch.compile(model, client, (images,), [{0: torch.export.Dim("batch")}])
        got, want = remote(images[:1]), model(images[:1])
    print(f"NMSE {nmse(got.logits.numpy(), want.logits):.1e}")
    assert_same(got, want)
