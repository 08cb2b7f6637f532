"""`fp8_activations`, against float64 on activations that NumPy rounds."""

import re

import ml_dtypes
import numpy as np
import pytest

import ballast
import tiny_models
from ballast.models import CausalLM
from checkpoints import SCHEMES
from checks import LINEAR, assert_within, fails, normal
from reference import f64
from test_checkpoint_models import quantized
from test_checkpoints import write_linear
from test_mixtures import Mixtral
from tiny_adapters import Lora
from tiny_models import Decoder

MANY = 200  # Tokens, for which a GPU rounds too.
TOKENS = [7 * i % 89 for i in range(MANY)]
ROUNDED = 2e-3  # What rounding costs one Linear: three times the usual.


def rounded(x):
    x = np.float32(x)
    peak = np.abs(x).max(-1, keepdims=True)
    return f64((x * (np.float32(448) / peak)).astype(ml_dtypes.float8_e4m3fn)) * peak / 448


@pytest.fixture
def weight(client, tmp_path):
    """The values of "w.weight". The test is skipped on a GPU that never rounds."""
    (device,) = client.info().devices
    if device.name.startswith("cuda") and not re.search(r"\bG?H\d", device.model):
        pytest.skip("only Hopper rounds")
    folder, values = write_linear(tmp_path / "w", SCHEMES["fp8-block"], (128, 128))
    client.load(folder)
    return values


@pytest.mark.usefixtures("weight")
@pytest.mark.parametrize("name", ["fp8-tensor", "fp8-channel", "fp8-block", "float-channel"])
def test_a_linear_multiplies_rounded_tokens_only_if_it_is_asked_to(client, tmp_path, rng, name):
    folder, values = write_linear(tmp_path, SCHEMES[name], (264, 384))
    client.load(folder, replace=True)
    x = normal(rng, MANY, 384) * np.float32(np.geomspace(1e-20, 1e20, MANY))[:, None]
    x[::2, 5] *= 1000
    got = client.linear(x, "w.weight", fp8_activations=True)
    assert_within(got, rounded(x) @ values.T, LINEAR)
    assert_within(got, f64(x) @ values.T, ROUNDED)
    assert_within(client.linear(x, "w.weight"), f64(x) @ values.T, LINEAR)


def test_a_value_is_within_its_bound(client, weight, rng):
    x = normal(rng, MANY, 128) * np.float32(np.geomspace(1e-7, 1, 128))
    assert_within(client.linear(x, "w.weight", fp8_activations=True), rounded(x) @ weight.T, LINEAR)
    peak = np.abs(x).max(-1, keepdims=True)
    assert np.all(np.abs(rounded(x) - x) <= np.maximum(np.abs(x) / 16, peak / 450_000))


def test_one_program_may_have_the_same_linear_both_ways(client, weight, rng):
    p = ballast.Program()
    x = p.input("x", "f32", (ballast.TOKENS, 128))
    p.output(exact=p.linear(x, "w.weight"), fast=p.linear(x, "w.weight", fp8_activations=True))
    given = normal(rng, MANY, 128)
    got = client.run(p, {"x": given})
    assert_within(got["exact"], f64(given) @ weight.T, LINEAR)
    assert_within(got["fast"], rounded(given) @ weight.T, LINEAR)


def test_a_prefix_that_was_rounded_serves_no_exact_program(client, weight, rng):
    given = normal(rng, MANY, 128)
    for rounds in (True, False):
        p = ballast.Program()
        x = p.input("x", "f32", (ballast.TOKENS, 128))
        v = p.linear(x, "w.weight", fp8_activations=rounds).reshape(ballast.TOKENS, 1, 128)
        o = p.attention(v * 0, v, v, causal=True, cache="c", cache_dtype="f32")
        p.output(mean=p.pool("last", o))
        with client.workspace() as workspace:
            got = workspace.run(p, {"x": given})["mean"]
        want = (rounded(given) if rounds else f64(given)) @ weight.T
        assert_within(got[0, 0], want.mean(0), LINEAR)


def test_other_weights_are_refused_by_name(client, tmp_path, rng):
    client.upload("plain", normal(rng, 16, 128, dtype="f16"))
    with fails("INVALID_ARGUMENT", "fp8_activations", "plain", "f16"):
        client.linear(normal(rng, 1, 128), "plain", fp8_activations=True)
    folder = quantized(Decoder(), "awq", tmp_path)
    with fails("INVALID_ARGUMENT", "fp8_activations", folder, "int4"):
        CausalLM(client, folder, fp8_activations=True)
    assert [each.name for each in client.weights()] == ["plain"]


def test_a_model_whose_only_fp8_matrices_are_experts_is_refused(client, tmp_path, monkeypatch):
    monkeypatch.setattr("test_checkpoint_models._LINEARS", r"experts.*\.weight")
    folder = quantized(Mixtral(), "fp8-block", tmp_path)
    with fails("INVALID_ARGUMENT", "fp8_activations", "experts", "fp8_g32"):
        CausalLM(client, folder, fp8_activations=True)


def rounding_linears(model: CausalLM) -> set[str]:
    return {op.linear.weight for op in model.program._to_proto().ops if op.linear.fp8_activations}


@pytest.mark.parametrize("kind", ["qwen2", "phi3", "mixtral", "traced"])
def test_a_model_rounds_for_each_of_its_fp8_linears_and_no_other(client, tmp_path, kind):
    if kind == "traced":
        pytest.importorskip("transformers")
        tiny = Decoder(config={"vocab_size": tiny_models.VOCABULARY})
    else:
        tiny = Mixtral() if kind == "mixtral" else Decoder(kind)
    folder = quantized(tiny, "fp8-block", tmp_path)
    exact, fast = (
        CausalLM(client, folder, traced=kind == "traced", fp8_activations=on)
        for on in (False, True)
    )
    dense = {w.name for w in client.weights() if "fp8" in w.dtype and "experts" not in w.name}
    assert (rounding_linears(exact), rounding_linears(fast)) == (set(), dense)


@pytest.mark.usefixtures("weight")
def test_a_models_logits_move_a_little_also_with_an_adapter(client, tmp_path, monkeypatch):
    monkeypatch.setattr(tiny_models, "WIDTH", 128)
    monkeypatch.setattr(tiny_models, "HIDDEN", 256)
    tiny = Decoder(head_size=32)
    folder, lora = quantized(tiny, "fp8-block", tmp_path), Lora(tiny)
    model = CausalLM(client, folder, cache_dtype="f32", fp8_activations=True)
    tuned = model.with_adapter(lora.write_folder(tmp_path / "adapter"))
    for served, reference in ((model, tiny), (tuned, lora.merged())):
        got, want = served.logits(TOKENS), reference.logits(TOKENS)
        assert 10 * LINEAR < np.sum((got - want) ** 2) / np.sum(want**2) < 4 * ROUNDED
