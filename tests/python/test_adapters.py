"""`with_adapter`, against the model that merging the adapter gives in float64."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ballast
from ballast.models import CausalLM
from checks import EXACT, LINEAR, assert_within, fails, run_command
from tiny_adapters import Lora
from tiny_models import WIDTH, Decoder, logits_by_steps

PROMPT = list(range(3, 90, 7))
TINY = Decoder()
LORA = Lora(TINY)
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def opened(client, path, **options) -> CausalLM:
    return CausalLM(client, path, cache_dtype="f32", **options)


@pytest.fixture
def path(tmp_path):
    return TINY.write(tmp_path / "m.gguf")


@pytest.fixture
def lm(client, path):
    return opened(client, path)


def assert_is(model: CausalLM, want: Decoder, bound: float = EXACT) -> None:
    assert_within(logits_by_steps(model, PROMPT), want.logits(PROMPT), bound)


def adapters_of(client) -> set[str]:
    return {weight.name.split("/")[1] for weight in client.weights("adapters/")}


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gemma3", "phi3"])
def test_either_kind_of_adapter_fits_either_kind_of_base(client, tmp_path, architecture):
    base = Decoder(architecture)
    lora = Lora(base, targets=".")
    assert np.abs(lora.merged().logits(PROMPT) - base.logits(PROMPT)).max() > 0.1
    for path in base.write(tmp_path / "m.gguf"), base.write_folder(tmp_path / "m"):
        model = opened(client, path)
        for adapter in lora.write(tmp_path / "a.gguf"), lora.write_folder(tmp_path / "a"):
            assert_is(model.with_adapter(adapter), lora.merged())
        assert_is(model, base)


def test_a_quantized_base_and_16_bit_matrices(client, tmp_path):
    base = Decoder(quantize="q4_0")
    lora = Lora(base, rank=16)
    for factors in lora.factors.values():
        factors[:] = [each.astype(np.float16).astype(np.float32) for each in factors]
    model = opened(client, base.write(tmp_path / "m.gguf"))
    tuned = model.with_adapter(lora.tensors(), lora.config, dtype="f16")
    assert {weight.dtype for weight in client.weights("adapters/")} == {"f16"}
    assert_is(tuned, lora.merged(), LINEAR)


def test_16_bit_activations(client, path):
    tuned = CausalLM(client, path, dtype="f16").with_adapter(LORA.tensors(), LORA.config)
    assert_is(tuned, LORA.merged(), 1e-4)


def test_scales_multiply_and_adapters_stack(lm):
    other = Lora(TINY, targets=r"blk\.1\.attn_[qv]", rank=300, alpha=30.0, seed=2)
    first = lm.with_adapter(LORA.tensors(), LORA.config, scale=-0.5)
    both = first.with_adapter(other.tensors(), other.config)
    assert_is(first, LORA.merged(lambda _: -0.5))
    assert_is(both, other.merged(into=LORA.merged(lambda _: -0.5)))


def test_rslora_and_patterns_set_each_module_its_scale(lm):
    wide = Lora(TINY, targets=r"blk\.1\.ffn_up", rank=9)
    lora = Lora(TINY)
    lora.factors |= wide.factors
    config = lora.config | {
        "use_rslora": True,
        "rank_pattern": {r"1\.mlp.up_proj": 9},
        "alpha_pattern": {"proj": 99, "v_proj": 3, "^model.layers.0.self_attn.[vk]_proj": 12},
    }

    def scale(name: str) -> float:
        alpha = 3 if "attn_v" in name else 12 if "0.attn_k" in name else lora.alpha
        return alpha / (3 if name in wide.factors else 2) / (lora.alpha / lora.rank)

    assert_is(lm.with_adapter(lora.tensors(), config), lora.merged(scale))


def test_trained_biases_and_saved_modules_replace_the_bases(client, tmp_path, rng):
    base = Decoder("qwen2", tied=True)
    lora = Lora(base)
    want = lora.merged()
    bias, more, norm = rng.normal(1, 0.3, (3, WIDTH)).astype(np.float32)
    head = rng.normal(0, 0.2, base.tensors["token_embd.weight"].shape).astype(np.float32)
    want.tied = False
    want.tensors |= {"output.weight": head, "output_norm.weight": norm}
    want.tensors["blk.0.attn_q.bias"] = bias + np.float64(more) * lora.alpha / lora.rank
    saved = {f"{Q}.base_layer.bias": bias, f"{Q}.lora_B.bias": more}
    saved |= {"base_model.model.lm_head.weight": head, "base_model.model.model.norm.weight": norm}
    model = opened(client, base.write_folder(tmp_path / "m"))
    assert_is(model.with_adapter(lora.tensors() | saved, lora.config), want)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("use_dora", True),
        ("init_lora_weights", "pissa"),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("alora_invocation_tokens", [5]),
        ("trainable_token_indices", [5]),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("megatron_config", {"tensor_model_parallel_size": 2}),
        ("use_something_new", True),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(lm, key, value):
    with fails("UNIMPLEMENTED", key):
        lm.with_adapter(LORA.tensors(), LORA.config | {key: value})


def test_an_adapter_that_does_not_fit_is_refused_and_leaves_nothing(client, lm, tmp_path):
    tensors, config = LORA.tensors(), LORA.config
    for code, quoted, changed, settings in [
        (
            "UNIMPLEMENTED",
            "lora_magnitude_vector",
            {f"{Q}.lora_magnitude_vector": np.ones(3, "f")},
            {},
        ),
        ("UNIMPLEMENTED", "layers.7", {k.replace(".1.", ".7."): v for k, v in tensors.items()}, {}),
        ("UNIMPLEMENTED", "float64", {f"{Q}.lora_A.weight": np.ones((4, WIDTH))}, {}),
        ("INVALID_ARGUMENT", "[64, 8]", {f"{Q}.lora_A.weight": np.ones((4, 8), "f")}, {}),
        ("INVALID_ARGUMENT", "multiply", {f"{Q}.lora_A.weight": np.ones((5, WIDTH), "f")}, {}),
        ("INVALID_ARGUMENT", "rank 8", {}, {"r": 8}),
        ("INVALID_ARGUMENT", "lora_alpha", {}, {"lora_alpha": None}),
        ("INVALID_ARGUMENT", "target_modules", {}, {"target_modules": ["q_proj"]}),
        ("INVALID_ARGUMENT", "layers_to_transform", {}, {"layers_to_transform": 0}),
        ("INVALID_ARGUMENT", "pattern", {}, {"alpha_pattern": {"(": 1}}),
    ]:
        with fails(code, quoted):
            lm.with_adapter(tensors | changed, config | settings)
    with fails("INVALID_ARGUMENT", "not its A and B"):
        lm.with_adapter({name: each for name, each in tensors.items() if "_A" in name}, config)
    with fails("INVALID_ARGUMENT", "qwen3"):
        lm.with_adapter(LORA.write(tmp_path / "a.gguf", **{"general.architecture": "qwen3"}))
    with fails("UNIMPLEMENTED", "adapter.alora.invocation_tokens"):
        lm.with_adapter(LORA.write(tmp_path / "a.gguf", **{"adapter.alora.invocation_tokens": [1]}))
    assert not adapters_of(client)


def test_files_as_people_have_them(lm, path, tmp_path):
    folder = LORA.write_folder(tmp_path / "a")
    config, tensors = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    for encoding in ("utf-8-sig", "utf-16"):
        config.write_text(json.dumps(LORA.config, indent=1), encoding, newline="\r\n")
        assert_is(lm.with_adapter(tensors), LORA.merged())
    for damaged in tensors, LORA.write(tmp_path / "a.gguf"):
        damaged.write_bytes(damaged.read_bytes()[:-99])
        with fails("INVALID_ARGUMENT", damaged.name, "damaged"):
            lm.with_adapter(damaged)
    tensors.rename(folder / "adapter_model.bin")
    with fails("UNIMPLEMENTED", "pickle"):
        lm.with_adapter(folder)
    with fails("INVALID_ARGUMENT", "adapter.type"):
        lm.with_adapter(path)
    with fails("NOT_FOUND", "not on this machine"):
        lm.with_adapter("nowhere")


def test_a_compute_token_uses_folders_of_its_own_and_of_the_servers(start_server, tmp_path):
    (tmp_path / "tokens").write_text("compute ann\nmanage admin\n")
    (root := tmp_path / "root").mkdir()
    TINY.write(root / "m.gguf"), LORA.write(root / "a.gguf"), LORA.write_folder(root / "a")
    server = start_server(token_file=tmp_path / "tokens", weights_root=root)
    with ballast.Client(server.address, token="admin") as admin:
        opened(admin, "m.gguf")
        with ballast.Client(server.address, token="ann") as ann:
            model = opened(ann, "m.gguf")
            sources = "a", "a.gguf", LORA.write_folder(tmp_path / "own")
            for tuned in (kept := [*map(model.with_adapter, sources)]):
                assert_is(tuned, LORA.merged())
            assert len(adapters_of(ann)) == len(kept) and not adapters_of(admin)
        with ballast.Client(server.address, token="ann") as ann:
            assert not adapters_of(ann)


def test_a_new_version_leaves_a_text_under_way_alone_and_the_old_one_is_freed(client, lm):
    later = Lora(TINY, seed=2)
    tensors = {name: each.copy() for name, each in LORA.tensors().items()}
    policy = lm.with_adapter(tensors, LORA.config)
    text = policy.generate(PROMPT, 8, stop=())
    first, oldest = next(text), adapters_of(client)
    for name, each in later.tensors().items():
        tensors[name][:] = each
    policy = lm.with_adapter(tensors, later.config)
    assert [first, *text] == LORA.merged().greedy(PROMPT, 8)
    assert [*policy.generate(PROMPT, 8, stop=())] == later.merged().greedy(PROMPT, 8)
    del text
    policy = lm.with_adapter(tensors, later.config)
    assert oldest and oldest.isdisjoint(adapters_of(client))


def test_a_workspace_is_read_again_by_another_variant(lm):
    tuned = lm.with_adapter(LORA.tensors(), LORA.config)
    with lm.workspace() as context:
        lm.logits(PROMPT[:5], workspace=context)
        got = tuned.logits(PROMPT[5:9], workspace=context)
        assert_within(got, LORA.merged().logits(PROMPT)[5:9], EXACT)
        assert_within(lm.logits(PROMPT[9:], workspace=context), TINY.logits(PROMPT)[9:], EXACT)


def test_a_text_goes_on_if_its_adapter_is_deleted(client, server, lm, capsys, monkeypatch):
    monkeypatch.setenv("BALLAST_SERVER", server.address)
    tuned = lm.with_adapter(LORA.tensors(), LORA.config)
    with tuned.workspace() as context:
        tuned.logits(PROMPT[:5], workspace=context)
        assert not run_command("ls")
        assert sum("adapters/" in row for row in capsys.readouterr().out.splitlines()) == 1
        client.delete(prefix="adapters/")
        got = tuned.logits(PROMPT[5:], workspace=context)
    assert_within(got, LORA.merged().logits(PROMPT)[5:], EXACT)


def test_a_prefix_is_not_shared_with_another_adapter(lm):
    prompt = PROMPT * 11
    for scale in 1, 2:
        tuned = lm.with_adapter(LORA.tensors(), LORA.config, scale=scale)
        want = LORA.merged(lambda _, scale=scale: scale)
        assert [*tuned.generate(prompt, 4, stop=())] == want.greedy(prompt, 4)


def test_it_outlives_a_restart_of_the_server(start_server, path):
    server = start_server()
    with ballast.Client(server.address) as client:
        tuned = opened(client, path).with_adapter(LORA.tensors(), LORA.config)
        assert_is(tuned, LORA.merged())
        server.stop(signal.SIGKILL)
        start_server(listen=server.address)
        assert_is(tuned, LORA.merged())


def test_each_stage_of_a_split_model_holds_its_own_layers(start_server, path):
    with ballast.Client(start_server(devices="cpu:0,cpu:1").address) as client:
        model = opened(client, path, device=["cpu:0", "cpu:1"])
        tuned = model.with_adapter(LORA.tensors(), LORA.config)
        assert_is(tuned, LORA.merged())
        held = client.weights("adapters/")
        assert held and all(f"layers.{weight.device[-1]}." in weight.name for weight in held)


def test_clients_at_once_get_their_own_adapters_and_nobodys_nan(lm):
    loras = [Lora(TINY, rank=3 + 5 * seed, seed=seed) for seed in range(4)]
    loras += [Lora(TINY, targets=r"blk.\d.attn_[qv]|output"), Lora(TINY, seed=9)]
    loras[-1].factors["blk.0.attn_v.weight"][0][0, 0] = np.nan
    models = [lm, *(lm.with_adapter(lora.tensors(), lora.config) for lora in loras)]
    with ThreadPoolExecutor(len(models)) as pool:
        *results, poisoned = pool.map(lambda m: logits_by_steps(m, PROMPT, 12), models)
    assert np.isnan(poisoned).all()
    for got, want in zip(results, [TINY, *(lora.merged() for lora in loras[:-1])], strict=True):
        assert_within(got, want.logits(PROMPT), EXACT)
