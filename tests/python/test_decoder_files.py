"""All that a language model's files say is applied, has no effect, or is refused by name."""

import json
import sys

import gguf
import numpy as np
import pytest

from ballast import _gguf
from ballast.models import CausalLM
from checks import EXACT, LINEAR, assert_within, fails
from tiny_models import VOCABULARY, WIDTH, Decoder, logits_by_steps, write_safetensors

TOKENS = list(range(3, 90, 4))
PAIRS = 8
SHORT, LONG = np.linspace(1, 1.5, PAIRS).tolist(), np.linspace(2, 9, PAIRS).tolist()


def opened(client, path) -> CausalLM:
    return CausalLM(client, path, cache_dtype="f32", traced=False)


def test_nvfp4_matrices_are_multiplied_by_their_scales(client, tmp_path, rng):
    tiny = Decoder("qwen2")
    for name, tensor in list(tiny.stored.items()):
        if tensor.shape[1:] == (WIDTH,) and name != "token_embd.weight":
            blocks = rng.integers(256, size=(len(tensor), 36), dtype=np.uint8)
            blocks[:, :4] = rng.integers(0x60, 0x70, size=(len(tensor), 4))
            values = gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4)
            scale = np.float32([tensor.std() / values.std()])
            tiny.tensors[name] = values * scale
            tiny.stored[name] = _gguf.Blocks(blocks.tobytes(), "nvfp4", tensor.shape)
            tiny.stored[name.replace("weight", "scale")] = scale
            tiny.stored[name.replace("weight", "input_scale")] = np.float32([7])
    model = opened(client, tiny.write(tmp_path / "m.gguf"))
    assert_within(logits_by_steps(model, TOKENS), tiny.logits(TOKENS), 10 * LINEAR)


# With a base of 500, a head's 8 pairs turn 10.2, 4.68, 2.15, 0.991, ... times in 64 tokens.
TURNS = 64 / (2 * np.pi) * 500 ** (-np.arange(PAIRS) / PAIRS)
LLAMA_3_KEPT = np.array([1, 1, (TURNS[2] - 1) / 3, 0, 0, 0, 0, 0])
YARN_KEPT = np.array([1, 2 / 3, 1 / 3, 0, 0, 0, 0, 0])
SCALINGS = {
    "linear": ({"frequency_scale": 1 / 4}, 1, {}),
    "llama3": (
        {"factors": 1 / (LLAMA_3_KEPT + (1 - LLAMA_3_KEPT) / 4)},
        1,
        {"low_freq_factor": 1, "high_freq_factor": 4},
    ),
    "yarn": ({"factors": 1 / (YARN_KEPT + (1 - YARN_KEPT) / 4)}, 1 + np.log(4) / 10, {}),
    "dynamic": ({}, 1, {}),
}


@pytest.mark.parametrize("kind", SCALINGS)
def test_rope_scaling_is_applied_in_every_spelling(client, tmp_path, kind):
    rope, amplitude, more = SCALINGS[kind]
    tiny = Decoder(rope=rope, amplitude=amplitude)
    scaling = {"factor": 4, "original_max_position_embeddings": 64, **more}
    tiny.config = {"rope_scaling": {"type": kind, **scaling}}
    paths = [tiny.write_folder(tmp_path / "4")]
    tiny.config = {"rope_parameters": {"rope_type": kind, "rope_theta": 500, **scaling}}
    tiny.config["rope_theta"] = 3
    paths.append(tiny.write_folder(tmp_path / "5"))
    if kind in ("linear", "yarn"):
        keys = {"type": kind, "factor": 4.0, "original_context_length": 64}
        tiny.metadata = {f"llama.rope.scaling.{key}": value for key, value in keys.items()}
        paths.append(tiny.write(tmp_path / "m.gguf"))
    for path in paths:
        assert_within(logits_by_steps(opened(client, path), TOKENS), tiny.logits(TOKENS), EXACT)


@pytest.mark.parametrize("form", ["gguf", "folder"])
def test_long_rope_reads_a_text_again_when_it_grows_long(client, tmp_path, form):
    amplitude = 1.5**0.5  # For 4 times the length of 16.
    short, long = (Decoder("phi3", rope={"factors": f}, amplitude=amplitude) for f in (SHORT, LONG))
    if form == "gguf":
        short.stored["rope_factors_short.weight"] = np.float32(SHORT)
        short.stored["rope_factors_long.weight"] = np.float32(LONG)
        short.metadata = {
            "phi3.context_length": 64,
            "phi3.rope.scaling.original_context_length": 16,
            "phi3.rope.scaling.attn_factor": amplitude,
        }
        model = opened(client, short.write(tmp_path / "m.gguf"))
    else:
        short.config = {
            "max_position_embeddings": 64,
            "original_max_position_embeddings": 16,
            "rope_scaling": {"type": "longrope", "short_factor": SHORT, "long_factor": LONG},
        }
        model = opened(client, short.write_folder(tmp_path))
    with model.workspace() as context:
        assert_within(
            model.logits(TOKENS[:16], workspace=context), short.logits(TOKENS[:16]), EXACT
        )
        assert_within(model.logits(TOKENS[16:], workspace=context), long.logits(TOKENS)[16:], EXACT)
        context.truncate(9)
        got = model.logits(TOKENS[9:12], workspace=context)
        assert_within(got, short.logits(TOKENS[:12])[9:], EXACT)
    with model.workspace() as context, fails("INVALID_ARGUMENT", 16):
        context.run(model.program, {"tokens": TOKENS})
    first = short.greedy(TOKENS[:13], 4)
    assert list(model.generate(TOKENS[:13], 8)) == first + long.greedy(TOKENS[:13] + first, 4)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.architecture", "mamba"),
        ("llama.expert_weights_scale", 2.0),
        ("llama.attention.causal", False),
        ("llama.attention.sliding_window", 4),
        ("llama.attention.clamp_kqv", 8.0),
        ("llama.attention.value_length", 8),
        ("llama.final_logit_softcapping", 30.0),
        ("llama.rope.scaling.type", "spiral"),
        ("llama.rope.scaling.yarn_log_multiplier", 0.1),
        ("llama.unheard_of", 1),
        ("tokenizer.ggml.unheard_of", 1),
        ("prism.hadamard.version", 1),
    ],
)
def test_gguf_key_that_is_not_applied_is_named_and_nothing_loads(client, tmp_path, key, value):
    with fails("UNIMPLEMENTED", value if key.startswith("general") else key):
        CausalLM(client, Decoder(metadata={key: value}).write(tmp_path / "m.gguf"))
    assert client.weights() == []


@pytest.mark.parametrize(
    "tensor",
    ["blk.0.attn_sinks.weight", "blk.1.attn_norm.bias", "blk.2.ffn_up.weight", "token_embd.scale"],
)
def test_tensor_that_is_not_applied_is_named_and_nothing_loads(client, tmp_path, tensor):
    tiny = Decoder()
    tiny.stored[tensor] = np.ones(WIDTH, np.float32)
    with fails("UNIMPLEMENTED", tensor):
        CausalLM(client, tiny.write(tmp_path / "m.gguf"))
    assert client.weights() == []


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("block_count", 3, "blk.2"),
        ("block_count", 2**31 - 1, "block_count"),
        ("block_count", "two", "block_count"),
        ("attention.head_count", 0, "head_count"),
        ("attention.head_count_kv", [2, 1], "head_count_kv"),
        ("attention.head_count_kv", 4, "attn_k.weight"),
        ("attention.key_length", 8, "attn_q.weight"),
        ("rope.dimension_count", 18, "dimension_count"),
    ],
)
def test_gguf_that_contradicts_itself_is_refused(client, tmp_path, key, value, named):
    with fails("INVALID_ARGUMENT", named):
        CausalLM(client, Decoder(metadata={f"llama.{key}": value}).write(tmp_path / "m.gguf"))


def test_what_published_files_have_besides_changes_nothing(client, tmp_path):
    tiny = Decoder()
    tiny.metadata = {
        "general.license": "mit",
        "quantize.imatrix.file": "imatrix.dat",
        "someone.quantized_by": "someone",
        "llama.vocab_size": VOCABULARY,
        "llama.expert_count": 0,
        "llama.expert_used_count": 0,
        "llama.rope.scaling.type": "none",
        "llama.rope.scaling.factor": 8.0,
        "tokenizer.ggml.padding_token_id": 2**32 - 1,
    }
    tiny.config = {
        "_name_or_path": "somewhere",
        "architectures": ["LlamaForCausalLM"],
        "auto_map": {"AutoConfig": "never_run.Config"},
        "attention_dropout": 0.1,
        "pretraining_tp": 1,
        "rope_interleaved": False,
        "rope_scaling": None,
        "torch_dtype": "bfloat16",
        "transformers_version": "4.42.3",
    }
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "max_length": 20}
    folder = tiny.write_folder(tmp_path / "m", {"generation_config.json": sampling})
    for path in (tiny.write(tmp_path / "m.gguf"), folder):
        assert list(opened(client, path).generate(TOKENS, 4)) == tiny.greedy(TOKENS, 4)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "spiral"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2, "x": 1}}, "rope_scaling.x"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"unheard_of": 1}, "unheard_of"),
    ],
)
def test_config_key_that_is_not_applied_is_named(client, tmp_path, config, named):
    with fails("UNIMPLEMENTED", "config.json", named):
        opened(client, Decoder(config=config).write_folder(tmp_path))
    assert client.weights() == []


def test_gguf_file_is_not_described_by_a_config_beside_it(client, tmp_path):
    tiny = Decoder()
    path = tiny.write(tmp_path / "m.gguf")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    for given in (path, tmp_path):
        assert_within(opened(client, given).logits(TOKENS), tiny.logits(TOKENS), EXACT)


def test_folder_has_the_biases_and_the_head_that_its_config_says(client, tmp_path):
    with fails("UNIMPLEMENTED", "k_proj.bias"):
        opened(
            client, Decoder("qwen2", config={"model_type": "llama"}).write_folder(tmp_path / "a")
        )
    with fails("INVALID_ARGUMENT", "q_proj.bias"):
        opened(client, Decoder(config={"attention_bias": True}).write_folder(tmp_path / "b"))
    headless = Decoder(tied=True, config={"tie_word_embeddings": False})
    with fails("INVALID_ARGUMENT", "lm_head.weight"):
        opened(client, headless.write_folder(tmp_path / "c"))


def test_gemma_3_that_also_sees_images_is_a_language_model(client, tmp_path):
    tiny = Decoder("gemma3", tied=True)
    config = tiny.write_folder(tmp_path) / "config.json"
    outer = {"model_type": "gemma3", "vision_config": {}, "image_token_index": 5}
    config.write_text(json.dumps(outer | {"text_config": json.loads(config.read_text())}))
    tensors = {f"language_model.{name}": t for name, t in tiny.folder_tensors().items()}
    write_safetensors(tmp_path / "model.safetensors", tensors | {"vision_tower.x": np.ones(2)})
    assert_within(opened(client, tmp_path).logits(TOKENS), tiny.logits(TOKENS), EXACT)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_reads_alike_however_it_was_saved(client, tmp_path, encoding):
    tiny = Decoder()
    config = tiny.write_folder(tmp_path) / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()), indent=1), encoding, newline="\r\n"
    )
    assert_within(opened(client, tmp_path).logits(TOKENS), tiny.logits(TOKENS), EXACT)


@pytest.mark.parametrize("text", ["", "{", "[]", "{}"])
def test_broken_config_is_named(client, tmp_path, text):
    with fails("INVALID_ARGUMENT", "config.json"):
        CausalLM(client, Decoder().write_folder(tmp_path, {"config.json": text}))


def test_tracing_without_pytorch_says_why_it_is_needed(client, tmp_path, monkeypatch):
    monkeypatch.setenv("BALLAST_CACHE_DIR", str(tmp_path / "cache"))
    for module in ("torch", "transformers"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "ballast.models._traced_export", raising=False)
    with fails("UNIMPLEMENTED", "relu2", "ballast-client[torch]"):
        CausalLM(client, Decoder(config={"hidden_act": "relu2"}).write_folder(tmp_path / "a"))
    assert CausalLM(client, Decoder().write_folder(tmp_path / "b")).logits([1]).any()
