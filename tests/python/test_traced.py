"""Causal models of transformers, traced from their folders, against transformers."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from architectures import build_causal, check_causal, nmse  # noqa: E402
from ballast.models import CausalLM  # noqa: E402
from checks import fails  # noqa: E402
from tiny_architectures import POSITIONS, tiny_model  # noqa: E402

F32_MODEL, F16_CACHE = 1e-6, 1e-4
TEXT = list(range(10, 40))


@pytest.fixture(autouse=True)
def traces(tmp_path, monkeypatch):
    monkeypatch.setenv("BALLAST_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/traces"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def saved(folder, model_type, dtype=torch.float32, **settings):
    model = tiny_model(model_type, "AutoModelForCausalLM", attn_implementation="eager", **settings)
    model.requires_grad_(False).to(dtype).save_pretrained(folder)
    return model


def reconfigure(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def logits_of(model, text=TEXT):
    return model(torch.tensor([text]), use_cache=False).logits[0].float().numpy()


@pytest.mark.parametrize(
    "model_type",
    ["llama", "qwen3", "gemma3_text", "phi3", "gpt2", "gpt_neox", "olmo2", "starcoder2", "roberta"],
)
def test_steps_through_the_cache_match_the_whole_text(client, folder, model_type):
    model = build_causal(model_type)
    model.save_pretrained(folder)
    assert check_causal(client, folder, model) <= F32_MODEL


def test_a_model_that_is_not_built_in_is_traced_and_generates(client, folder):
    model = saved(folder, "gpt_neox", eos_token_id=None)
    assert check_causal(client, folder, model, "f16") <= F16_CACHE
    traced = CausalLM(client, folder, cache_dtype="f32")
    want = model.generate(torch.tensor([TEXT]), max_new_tokens=8, do_sample=False)
    assert [*traced.generate(TEXT, 8)] == want[0, len(TEXT) :].tolist()
    sampled = traced.generate(TEXT, 8, n=2, temperature=1, top_k=1, draft=traced)
    assert [text.tokens for text in sampled] == [want[0, len(TEXT) :].tolist()] * 2
    with fails("INVALID_ARGUMENT", POSITIONS):
        traced.logits([9] * (POSITIONS + 1))


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("llama", {"quantize": "q8_0"}), ("llama", {"dtype": "bf16"}), ("qwen3", {}), ("phi3", {})],
)
def test_it_launches_the_kernels_of_the_built_in_model(client, folder, model_type, options):
    saved(folder, model_type, torch.bfloat16)

    def run(traced):
        model = CausalLM(client, folder, traced=traced, **options)
        with model.workspace() as context:
            context.run(model.program, {"tokens": np.int32([1])}, profile=True)
            kernels = [(each.op, each.dtype) for each in client.last_reply.profile]
        return kernels, model.logits(TEXT), len(client.weights())

    (kernels, logits, weights), (own_kernels, own_logits, own_weights) = run(True), run(False)
    assert len(kernels) > 10
    assert (kernels, weights) == (own_kernels, own_weights)
    assert nmse(logits, own_logits) <= F16_CACHE


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24},
        {"rope_type": "dynamic", "factor": 2.0},
        {
            "rope_type": "longrope",
            "original_max_position_embeddings": 20,
            "short_factor": np.linspace(1, 2, 8).tolist(),
            "long_factor": np.linspace(1, 30, 8).tolist(),
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_a_stretched_rope_is_applied(client, folder, rope):
    model = saved(folder, "llama", rope_parameters=rope | {"rope_theta": 1e3})
    traced = CausalLM(client, folder, traced=True, cache_dtype="f32")
    for text in (TEXT[:20], TEXT):
        assert nmse(traced.logits(text), logits_of(model, text)) <= F32_MODEL


def test_the_second_time_needs_neither_torch_nor_transformers(client, server, folder, traces):
    model = saved(folder, "olmo2")
    CausalLM(client, folder)
    script = f"""
import sys, ballast.models
model = ballast.models.CausalLM(ballast.Client({server.address!r}), {str(folder)!r})
print(model.logits({TEXT}).tolist())
assert not {{"torch", "transformers", "sympy"}} & sys.modules.keys()
"""
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ)
    assert nmse(np.array(json.loads(printed)), logits_of(model)) <= F16_CACHE

    (trace,) = traces.iterdir()
    trace.write_bytes(trace.read_bytes()[:-20])
    assert nmse(CausalLM(client, folder).logits(TEXT), logits_of(model)) <= F16_CACHE
    model = saved(folder, "olmo2", rms_norm_eps=0.5)
    assert nmse(CausalLM(client, folder).logits(TEXT), logits_of(model)) <= F16_CACHE


def test_a_folders_code_is_never_run(client, folder):
    model = saved(folder, "olmo2")
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    reconfigure(folder, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    assert nmse(CausalLM(client, folder).logits(TEXT), logits_of(model)) <= F16_CACHE
    reconfigure(folder, architectures=["Model"])
    with fails("UNIMPLEMENTED", "auto_map"):
        CausalLM(client, folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "code", "quoted"),
    [
        ({"model_type": "unheard_of"}, "UNIMPLEMENTED", "unheard_of"),
        ({"num_hidden_layers": 1}, "UNIMPLEMENTED", "model.layers.1."),
        ({"num_hidden_layers": 3}, "INVALID_ARGUMENT", "model.layers.2."),
        ({"intermediate_size": 32}, "INVALID_ARGUMENT", "gate_proj"),
    ],
)
def test_a_config_that_does_not_fit_the_weights_is_refused(client, folder, settings, code, quoted):
    saved(folder, "olmo2")
    reconfigure(folder, **settings)
    with fails(code, quoted):
        CausalLM(client, folder)
    assert not client.weights()


@pytest.mark.parametrize(
    "model_type", ["olmoe", "granitemoe", "deepseek_v3", "gpt_oss", "aria_text"]
)
def test_mixture_reaches_the_routed_linear(client, folder, model_type):
    if model_type == "aria_text":  # Its experts have other names in 5.17, and are refused.
        pytest.importorskip("transformers", minversion="5.27")
    assert check_causal(client, folder, saved(folder, model_type)) <= F32_MODEL
    program = CausalLM(client, folder, cache_dtype="f32").program
    kinds = {op.WhichOneof("kind") for op in program._to_proto().ops}
    assert "routed_linear" in kinds
    assert "matmul" not in kinds


def test_experts_are_quantized_when_asked(client, folder):
    model = saved(folder, "olmoe", num_experts_per_tok=8)  # All of them, so that no choice flips.
    assert nmse(CausalLM(client, folder, quantize="q8_0").logits(TEXT), logits_of(model)) < 1e-3
    assert {w.dtype for w in client.weights() if ".experts." in w.name} == {"q8_0"}


@pytest.mark.parametrize(
    ("model_type", "quoted"),
    [
        ("lfm2", "across tokens"),
        ("bert", "not causal"),
        ("qwen3_next", "linear_attention in layer_types"),
    ],
)
def test_what_a_kv_cache_cannot_hold_is_refused(client, folder, model_type, quoted):
    saved(folder, model_type, **{"full_attn_idxs": [1]} if model_type == "lfm2" else {})
    with fails("UNIMPLEMENTED", quoted):
        CausalLM(client, folder, traced=True)
    assert not client.weights()
