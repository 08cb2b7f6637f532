"""Adapters that peft made, and hooks, against peft and transformers."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")

from architectures import build_causal  # noqa: E402
from ballast import Client  # noqa: E402
from ballast.models import CausalLM  # noqa: E402
from checks import assert_within, fails  # noqa: E402
from tiny_models import logits_by_steps  # noqa: E402
from transformers_models import random_decoder, write_gguf  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
F32_MODEL, F16_MODEL = 1e-6, 1e-4
TEXT = list(range(10, 30))


def trained(model, **settings):
    config = peft.LoraConfig(
        **{"r": 8, "lora_alpha": 12, "target_modules": "all-linear"} | settings
    )
    tuned = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, tuned.parameters()):
            parameter += torch.randn_like(parameter) * 0.05
    return tuned.eval()


def assert_matches(model: CausalLM, want, bound: float = F32_MODEL) -> None:
    with torch.no_grad():
        logits = want(torch.tensor([TEXT]), use_cache=False).logits[0].numpy()
    assert_within(logits_by_steps(model, TEXT), logits, bound)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"bias": "lora_only", "lora_bias": True}),
        ("llama3", {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}),
        (
            "qwen3",
            {"use_rslora": True, "rank_pattern": {"v_proj": 3}, "alpha_pattern": {"up_proj": 5}},
        ),
        ("gemma3", {"target_modules": ["embed_tokens", "o_proj"]}),
        ("phi3", {"modules_to_save": ["lm_head"]}),
        ("qwen2-moe", {"target_modules": ["q_proj", "shared_expert.up_proj"]}),
    ],
)
def test_a_folder_and_its_gguf_file_take_the_same_adapter(client, tmp_path, name, settings):
    base = random_decoder(name)
    base.save_pretrained(tmp_path / "m")
    paths = tmp_path / "m", write_gguf(base, tmp_path / "m.gguf")
    want = trained(base, **settings)
    want.save_pretrained(tmp_path / "a")
    for path in paths:
        assert_matches(CausalLM(client, path, cache_dtype="f32").with_adapter(tmp_path / "a"), want)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc", "wte", "lm_head"]}),
        ("gpt_neox", {"bias": "all", "modules_to_save": ["final_layer_norm"]}),
    ],
)
def test_a_traced_model_takes_adapters_and_hooks(client, tmp_path, model_type, settings):
    base = build_causal(model_type)
    base.save_pretrained(tmp_path / "m")
    layers = next(each for each in base.modules() if isinstance(each, torch.nn.ModuleList))
    want = trained(base, **settings)
    state, config = peft.get_peft_model_state_dict(want), want.peft_config["default"]
    tuned = CausalLM(client, tmp_path / "m", cache_dtype="f32").with_adapter(state, config)
    assert_matches(tuned, want)

    seen, vector = [], torch.randn(base.config.hidden_size)
    layers[0].register_forward_hook(lambda _, __, h: h + vector)
    layers[-1].register_forward_hook(lambda _, __, h: seen.append(h[0].numpy()))
    hooks = {0: lambda p, h: h + vector.numpy(), -1: lambda p, h: p.output(h=h)}
    assert tuned.layer_count == len(layers)
    assert_matches(hooked := tuned.with_hooks(hooks), want)
    assert_within(hooked.outputs(TEXT)["h"], np.concatenate(seen), F32_MODEL)


def test_a_traced_model_that_is_split_and_in_16_bits_takes_both(start_server, tmp_path):
    base = build_causal("gpt_neox")
    base.save_pretrained(tmp_path / "m")
    want = trained(base)
    want.save_pretrained(tmp_path / "a")
    base.gpt_neox.layers[0].register_forward_hook(lambda _, __, h: h * 0.5)
    devices = ["cpu:0", "cpu:1"]
    with Client(start_server(devices=",".join(devices)).address) as client:
        model = CausalLM(client, tmp_path / "m", device=devices, dtype="f16")
        model = model.with_hooks({0: lambda p, h: h * np.float32([0.5])})
        assert_matches(model.with_adapter(tmp_path / "a"), want, F16_MODEL)


def test_dora_is_refused(client, tmp_path):
    base = random_decoder("qwen2")
    base.save_pretrained(tmp_path / "m")
    trained(base, use_dora=True).save_pretrained(tmp_path / "a")
    with fails("UNIMPLEMENTED", "use_dora"):
        CausalLM(client, tmp_path / "m").with_adapter(tmp_path / "a")
