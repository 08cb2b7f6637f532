"""The built-in decoders against transformers, from its folders and as GGUF files."""

import copy

import pytest

from ballast.models import CausalLM
from checks import assert_within
from tiny_models import logits_by_steps

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
models = pytest.importorskip("transformers_models")

BOUNDS = {"f32": 1e-6, "f16": 1e-4}  # By the cache's dtype.


@pytest.mark.parametrize("name", models.DECODERS | models.MORE_DECODERS)
def test_logits_are_those_of_transformers_step_by_step(client, tmp_path, name):
    local = models.random_decoder(name)
    local.save_pretrained(tmp_path / "m")
    paths = [tmp_path / "m"]
    if name in models.DECODERS:
        paths.append(models.write_gguf(local, tmp_path / "m.gguf"))
    for length in (19, 70):  # On either side of LongRoPE's switch.
        tokens = torch.randint(models.VOCABULARY, (1, length))
        want = local(tokens).logits[0]
        for path in paths:
            for cache_dtype, bound in BOUNDS.items():
                remote = CausalLM(client, path, cache_dtype=cache_dtype, traced=False)
                assert_within(logits_by_steps(remote, tokens[0], steps=12), want, bound)


@pytest.mark.parametrize("name", models.MIXTURES | models.MORE_MIXTURES)
def test_mixture_has_the_logits_of_transformers_step_by_step(client, tmp_path, name):
    local = models.random_decoder(name)
    paths = [tmp_path / "apart", tmp_path / "stacked"]
    local.save_pretrained(paths[0])
    local.save_pretrained(paths[1], save_original_format=False)
    if name in models.MIXTURES:
        paths.append(models.write_gguf(local, tmp_path / "m.gguf"))
    tokens = torch.randint(models.VOCABULARY, (1, 24))
    want = local(tokens).logits[0]
    for path in paths:
        remote = CausalLM(client, path, cache_dtype="f32", traced=False)
        assert_within(logits_by_steps(remote, tokens[0]), want, BOUNDS["f32"])


def test_gpt_oss_file_has_the_yarn_that_it_was_trained_with(client, tmp_path):
    local = models.random_decoder("gpt-oss", rope_parameters=None)
    path = models.write_gguf(local, tmp_path / "m.gguf")
    tokens = torch.randint(models.VOCABULARY, (1, 40))
    got = CausalLM(client, path, cache_dtype="f32").logits(tokens[0])
    assert_within(got, local(tokens).logits[0], BOUNDS["f32"])


@pytest.mark.parametrize("name", ["gemma3", "phi3", "gpt-oss", "glm4-moe"])
def test_bf16_folder_in_shards_has_the_logits_of_its_values(client, tmp_path, name):
    local = models.random_decoder(name)
    for parameter in local.state_dict().values():
        parameter.copy_(parameter.bfloat16())
    copy.deepcopy(local).bfloat16().save_pretrained(tmp_path, max_shard_size="300KB")
    tokens = torch.randint(models.VOCABULARY, (1, 30))
    want = local(tokens).logits[0]
    for cache_dtype in ["f32"] if name in models.MIXTURES else BOUNDS:
        remote = CausalLM(client, tmp_path, dtype="f32", cache_dtype=cache_dtype, traced=False)
        assert_within(logits_by_steps(remote, tokens[0]), want, BOUNDS[cache_dtype])
    if name not in models.MIXTURES:  # By default it rounds, and no more than PyTorch does.
        got = logits_by_steps(CausalLM(client, tmp_path, traced=False), tokens[0])
        ours, theirs = (
            float((torch.as_tensor(each) - want).square().sum() / want.square().sum())
            for each in (got, local.bfloat16()(tokens).logits[0].float())
        )
        assert BOUNDS["f32"] < ours < 1.5 * theirs


@pytest.mark.parametrize("name", ["qwen2", "phi3-longrope"])
def test_greedy_text_is_that_of_transformers(client, tmp_path, name):
    local = models.random_decoder(name)
    local.generation_config.repetition_penalty = 1.5
    local.save_pretrained(tmp_path)
    prompt = torch.randint(models.VOCABULARY, (1, 25))
    # With a cache, some releases forget the text where LongRoPE switches its frequencies.
    text = local.generate(prompt, max_new_tokens=16, do_sample=False, use_cache=False)
    want = text[0, 25:].tolist()
    remote = CausalLM(client, tmp_path, cache_dtype="f32", traced=False)
    assert list(remote.generate(prompt[0].tolist(), 16)) == want
