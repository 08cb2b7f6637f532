"""Models from quantized folders, against references that need no PyTorch."""

import json

import numpy as np
import pytest

import ballast
from ballast.models import CausalLM, Encoder
from checkpoints import SCHEMES, write_folder
from checks import EXACT, LINEAR, assert_within, fails
from test_mixtures import Mixtral
from tiny_adapters import Lora
from tiny_models import Bert, Decoder, logits_by_steps

TOKENS = list(range(3, 90, 6))
_LINEARS = r"(_proj|\.w\d)\.weight"
_NAMES = ["fp8-block", "int8-channel", "awq", "gptq-shuffled"]


def quantized(tiny: Decoder, name: str, folder, **more):
    """Writes the folder, and gives `tiny` the values that it stands for."""
    scheme = SCHEMES[name]
    config = json.loads((tiny.write_folder(folder / "floats") / "config.json").read_text())
    stored, values = scheme.draw_linears(tiny.folder_tensors(), _LINEARS)
    for own, tensor in tiny.tensors.items():
        # The folder's rows may be in another order.
        key, places = tiny._in_folder(own, np.arange(tensor.size).reshape(tensor.shape))
        if key in values:
            tensor.flat[places.ravel()] = values[key].ravel()
    return write_folder(folder / "quantized", stored | more, config | scheme.config, shards=2)


@pytest.mark.parametrize("name", _NAMES)
@pytest.mark.parametrize("kind", ["qwen2", "phi3", "mixtral"])
def test_decoder_has_the_logits_of_its_values(client, tmp_path, kind, name):
    tiny = Mixtral() if kind == "mixtral" else Decoder(kind)
    model = CausalLM(client, quantized(tiny, name, tmp_path), cache_dtype="f32", traced=False)
    assert_within(logits_by_steps(model, TOKENS), tiny.logits(TOKENS), LINEAR)
    assert not any(w.dtype == "f32" for w in client.weights() if "_proj.weight" in w.name)


def test_linears_of_one_order_sort_their_input_once(client, tmp_path):
    model = CausalLM(client, quantized(Decoder("qwen3"), "gptq-shuffled", tmp_path))
    ops = model.program._to_proto().ops
    used = {op.index_select.indices.weight for op in ops}
    assert len({name for name in used if "layers.0.self_attn" in name}) == 2  # One for q, k and v.


def test_sorted_columns_survive_a_split_and_quantizing_the_rest(start_server, tmp_path):
    tiny = Decoder()
    folder = quantized(tiny, "pack4-shuffled", tmp_path)
    with ballast.Client(start_server(devices="cpu:0,cpu:1").address) as client:
        model = CausalLM(client, folder, device=["cpu:0", "cpu:1"], cache_dtype="f32")
        assert_within(logits_by_steps(model, TOKENS), tiny.logits(TOKENS), LINEAR)
        assert_within(
            CausalLM(client, folder, quantize="q8_0").logits(TOKENS), tiny.logits(TOKENS), 1e-2
        )


@pytest.mark.parametrize("name", ["fp8-block", "gptq-shuffled"])
def test_adapter_applies_to_a_quantized_folder(client, tmp_path, name):
    tiny = Decoder()
    model, lora = CausalLM(client, quantized(tiny, name, tmp_path), cache_dtype="f32"), Lora(tiny)
    tuned = model.with_adapter(lora.write_folder(tmp_path / "adapter"))
    assert_within(logits_by_steps(tuned, TOKENS), lora.merged().logits(TOKENS), LINEAR)


def test_only_gptq_may_have_biases_that_the_model_lacks(client, tmp_path):
    tiny, spare = Decoder(), {"model.layers.0.mlp.down_proj.bias": np.zeros(64, np.float16)}
    model = CausalLM(client, quantized(tiny, "gptq", tmp_path, **spare), cache_dtype="f32")
    assert_within(model.logits(TOKENS), tiny.logits(TOKENS), LINEAR)
    with fails("UNIMPLEMENTED", "down_proj.bias"):
        CausalLM(client, quantized(tiny, "awq", tmp_path, **spare), traced=False)


@pytest.mark.parametrize("name", _NAMES)
def test_encoder_has_the_embeddings_of_its_values(client, tmp_path, name):
    tiny, scheme = Bert(), SCHEMES[name]
    config = json.loads((tiny.write(tmp_path) / "config.json").read_text())
    stored, values = scheme.draw_linears(tiny.tensors, r"(query|key|value|dense)\.weight")
    tiny.tensors.update(values)
    encoder = Encoder(client, write_folder(tmp_path / "m", stored, config | scheme.config))
    want = tiny.hidden_states(TOKENS).mean(0, keepdims=True)
    assert_within(encoder.embed([TOKENS]), want, LINEAR)


def test_mixture_of_20000_tensors_opens_within_the_default_limits(client, tmp_path, rng):
    """Equal experts compute what one dense layer does."""
    layers, experts, width = 7, 1000, 4
    ones, matrix = np.ones(width, np.float32), np.float32(rng.standard_normal((width, width)))
    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 1}
    sizes |= {"num_hidden_layers": layers, "num_key_value_heads": 1, "tie_word_embeddings": True}
    common = {"model.embed_tokens.weight": matrix, "model.norm.weight": ones}
    dense, routed = {}, {}
    for layer in (f"model.layers.{i}" for i in range(layers)):
        common |= {f"{layer}.{kind}_layernorm.weight": ones for kind in ("input", "post_attention")}
        common |= {f"{layer}.self_attn.{part}_proj.weight": matrix for part in "qkvo"}
        routed[f"{layer}.mlp.gate.weight"] = np.float32(rng.standard_normal((experts, width)))
        for part in ("gate_proj", "up_proj", "down_proj"):
            dense[f"{layer}.mlp.{part}.weight"] = matrix
            routed |= {f"{layer}.mlp.experts.{e}.{part}.weight": matrix for e in range(experts)}
    mixture = {"model_type": "mixtral", "num_local_experts": experts, "rope_theta": 1e4}
    snapshot = (
        tmp_path / "models--maker--mixture-snapshots-0123456789abcdef0123456789abcdef01234567"
    )
    folders = [
        write_folder(snapshot, common | routed, sizes | mixture | {"rms_norm_eps": 1e-6}),
        write_folder(tmp_path / "dense", common | dense, sizes | {"model_type": "llama"}),
    ]
    got, want = (CausalLM(client, folder, traced=False).logits([0, 3, 1]) for folder in folders)
    assert_within(got, want, EXACT)
