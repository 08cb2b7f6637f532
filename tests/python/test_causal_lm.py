"""Language models: a trained one, and small random ones against float64."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import ballast
from ballast.models import CausalLM
from checks import EXACT, assert_within, fails
from relay import Relay
from tiny_models import VOCABULARY, Decoder, logits_by_steps

ONCE_UPON_A_TIME = [1, 403, 407, 261, 378]
THE_STORY = [432, 383, 286, 261, 376, 298, 315, 421, 395, 317, 426, 338, 401, 396, 267, 337]
THE_STORY += [410, 408, 419, 292, 411, 322, 265, 282, 295, 433, 426, 385, 328, 432, 358, 394]
PROMPT = [5, 17, 3, 90, 41, 8, 8]
WHOLE_MODEL = 1e-4  # The bound on logits that have passed through F16.

VARIANTS = {
    "llama": {},
    "llama3": {"tied": True, "rope_factors": True, "head_size": 64},
    "qwen2": {"architecture": "qwen2", "kv_heads": 1},
    "qwen3": {"architecture": "qwen3", "head_size": 128, "kv_heads": 4},
    "gemma2": {"architecture": "gemma2", "tied": True},
    "gemma3": {"architecture": "gemma3", "tied": True, "kv_heads": 1},
    "phi3": {"architecture": "phi3"},
}


@pytest.fixture
def tiny() -> Decoder:
    return Decoder()


@pytest.fixture
def path(tiny, tmp_path):
    return tiny.write(tmp_path / "tiny.gguf")


@pytest.fixture
def model(client, path) -> CausalLM:
    return CausalLM(client, path, cache_dtype="f32")


@pytest.mark.parametrize("file", ["stories260K.gguf", "stories260K-v1.gguf"])
def test_trained_model_tells_its_story(client, files, file):
    assert list(CausalLM(client, files / file).generate(ONCE_UPON_A_TIME, 32)) == THE_STORY


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("quantize", "cache_dtype", "bound"), [(None, "f32", EXACT), ("q4_0", "f16", WHOLE_MODEL)]
)
def test_logits_match_float64(client, tmp_path, rng, variant, quantize, cache_dtype, bound):
    tiny = Decoder(**VARIANTS[variant], quantize=quantize)
    path = tiny.write(tmp_path / "tiny.gguf")
    model = CausalLM(client, path, cache_dtype=cache_dtype, chunk_tokens=37)
    tokens = rng.integers(VOCABULARY, size=85)
    assert_within(logits_by_steps(model, tokens), tiny.logits(tokens), bound)


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "llama3"])
def test_folder_has_the_same_logits(client, tmp_path, rng, variant):
    tiny = Decoder(**VARIANTS[variant])
    model = CausalLM(client, tiny.write_folder(tmp_path), cache_dtype="f32", traced=False)
    tokens = rng.integers(VOCABULARY, size=30)
    assert_within(logits_by_steps(model, tokens), tiny.logits(tokens), EXACT)


@pytest.mark.parametrize("variant", ["qwen2", "gemma2"])
@pytest.mark.parametrize(("dtype", "bound"), [("f16", WHOLE_MODEL), ("bf16", 64 * WHOLE_MODEL)])
def test_activations_may_have_16_bits(client, tmp_path, variant, dtype, bound):
    tiny = Decoder(**VARIANTS[variant])
    model = CausalLM(client, tiny.write_folder(tmp_path), dtype=dtype, cache_dtype="f32")
    got = model.logits(PROMPT)
    assert got.dtype == np.float32
    assert_within(got, tiny.logits(PROMPT), bound)
    with pytest.raises(AssertionError):
        assert_within(got, tiny.logits(PROMPT), EXACT)


def test_f32_is_exact_where_a_folder_has_it_or_a_caller_asks(client, tmp_path, path, tiny):
    folder = tiny.write_folder(tmp_path / "folder")
    for model in (CausalLM(client, folder), CausalLM(client, path, dtype="f32")):
        assert_within(logits_by_steps(model, PROMPT), tiny.logits(PROMPT), EXACT)


@pytest.mark.parametrize("quantize", ["q8_0", "q4_0"])
def test_folder_is_quantized_as_it_loads(client, tmp_path, quantize):
    folder = Decoder("qwen2").write_folder(tmp_path)
    model = CausalLM(client, folder, quantize=quantize, cache_dtype="f32")
    want = Decoder("qwen2", quantize=quantize).logits(PROMPT)
    assert_within(model.logits(PROMPT), want, WHOLE_MODEL)
    assert {w.dtype for w in client.weights() if len(w.shape) == 2} == {quantize}


@pytest.mark.parametrize("chunk_tokens", [3, 512])
def test_greedy_follows_the_largest_logit(client, path, tiny, chunk_tokens):
    model = CausalLM(client, path, cache_dtype="f32", chunk_tokens=chunk_tokens)
    assert list(model.generate(PROMPT, 12)) == tiny.greedy(PROMPT, 12)


def test_many_threads_decode_their_own_texts(model, tiny, rng):
    prompts = [rng.integers(VOCABULARY, size=1 + 5 * i).tolist() for i in range(12)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        texts = list(pool.map(lambda prompt: list(model.generate(prompt, 10)), prompts))
    assert texts == [tiny.greedy(prompt, 10) for prompt in prompts]


@pytest.mark.parametrize("count", [0, 1, 2, 3])
def test_short_texts(model, tiny, count):
    assert list(model.generate(PROMPT, count)) == tiny.greedy(PROMPT, count)


def test_text_is_the_same_over_a_connection_that_keeps_breaking(server, client, path, tiny):
    with closing(Relay(server.address)) as relay, ballast.Client(relay.address) as distant:
        text = []
        for token in CausalLM(distant, path, cache_dtype="f32").generate(PROMPT, 24):
            text.append(token)
            if len(text) % 5 == 0:
                relay.break_connections()
    assert text == tiny.greedy(PROMPT, 24)


def test_text_outlasts_its_program(start_server, path, tiny):
    with ballast.Client(start_server(max_programs=1).address) as client:
        model = CausalLM(client, path, cache_dtype="f32")
        tokens = model.generate(PROMPT)
        for want in tiny.greedy(PROMPT, 12):
            assert next(tokens) == want
            client.register(model.program)


def test_open_model_carries_on_after_its_server_restarts(start_server, path, tiny):
    def restart() -> None:
        server.stop(signal.SIGKILL)
        server.start()

    server, want = start_server(), tiny.greedy(PROMPT, 12)
    with ballast.Client(server.address) as client:
        model = CausalLM(client, path, cache_dtype="f32", chunk_tokens=4)
        context, foreign = model.workspace(), model.workspace()
        foreign.run(model.program, {"tokens": PROMPT})
        texts = [model.generate(PROMPT, 12), model.generate(PROMPT, 12, workspace=context)]
        starts = [[next(text) for _ in range(5)] for text in texts]
        restart()
        assert [start + list(text) for start, text in zip(starts, texts, strict=True)] == [want] * 2
        with pytest.raises(ballast.WorkspaceLostError):  # The model never saw that text.
            model.logits([1], workspace=foreign)

        restart()
        assert list(model.generate(PROMPT, 12)) == want
        context.close()
        with pytest.raises(ballast.WorkspaceLostError):
            model.logits([1], workspace=context)


def test_text_is_kept_while_its_weights_cannot_be_loaded_again(start_server, path, tiny):
    server = start_server()
    with ballast.Client(server.address) as client:
        model = CausalLM(client, path, cache_dtype="f32")
        with model.workspace() as context:
            model.logits(PROMPT, workspace=context)
            server.stop(signal.SIGKILL)
            server.start()
            elsewhere = path.rename(path.with_suffix(".moved"))
            with fails("NOT_FOUND", path.name):
                model.logits([1], workspace=context)
            elsewhere.rename(path)
            got = model.logits([1], workspace=context)
    assert_within(got, tiny.logits([*PROMPT, 1])[-1:], EXACT)


def test_workspace_carries_a_text_on(model, tiny):
    with model.workspace() as context:
        first = list(model.generate(PROMPT, 4, workspace=context))
        second = list(model.generate([first[-1], 7], 4, workspace=context))
    assert second == tiny.greedy([*PROMPT, *first, 7], 4)


def test_abandoned_text_frees_its_workspace(client, model):
    before = client.info().devices[0].workspaces
    tokens = model.generate(PROMPT)
    next(tokens), next(tokens)
    assert client.info().devices[0].workspaces == before + 1
    del tokens
    assert client.info().devices[0].workspaces == before


def test_sampling_is_seeded_and_stays_in_the_top_k(model, tiny):
    def sampled(seed: int) -> list[int]:
        return list(model.generate(PROMPT, 16, temperature=2, top_k=3, seed=seed))

    text = sampled(1)
    assert sampled(1) == text != sampled(2)
    likeliest = np.argsort(-tiny.logits(PROMPT + text))[len(PROMPT) - 1 : -1, :3]
    assert all(token in row for token, row in zip(text, likeliest, strict=True))
    nearly_greedy = model.generate(PROMPT, 6, temperature=1, top_k=1000, top_p=1e-6)
    assert list(nearly_greedy) == tiny.greedy(PROMPT, 6)


def test_loaded_weights_are_used_under_any_prefix(client, path, tiny):
    client.load(path, prefix="mine.")
    before = client.weights()
    assert list(CausalLM(client, path).generate(PROMPT, 1)) == tiny.greedy(PROMPT, 1)
    assert client.weights() == before


def test_changed_file_is_loaded_again_and_voids_old_caches(client, model, path):
    with model.workspace() as context:
        model.logits(PROMPT, workspace=context)
        other = Decoder(seed=1)
        other.write(path.with_suffix(".new")).replace(path)
        assert_within(CausalLM(client, path).logits(PROMPT), other.logits(PROMPT), WHOLE_MODEL)
        with fails("FAILED_PRECONDITION", reason="weight_replaced"):
            model.logits([1], workspace=context)


def test_open_model_never_speaks_with_other_weights(client, model, path):
    text = model.generate(PROMPT, 300)  # More than the server may write before it is asked again.
    next(text)
    Decoder(seed=1).write(path.with_suffix(".new")).replace(path)
    CausalLM(client, path)

    def by_its_program() -> None:
        with client.workspace() as context:
            context.run(ballast.Program.parse(model.program.serialize()), {"tokens": PROMPT})

    for call in (
        by_its_program,
        lambda: list(text),
        lambda: list(model.generate(PROMPT)),
        lambda: list(model.generate(PROMPT, temperature=1)),
        lambda: model.logits(PROMPT),
    ):
        with fails("FAILED_PRECONDITION", reason="weight_replaced"):
            call()


def test_compute_only_token_runs_a_loaded_model(start_server, tmp_path, path, tiny):
    tokens = tmp_path / "tokens"
    tokens.write_text("manage boss-0123456789abcdef\ncompute user-0123456789abcdef\n")
    server = start_server(token_file=tokens)
    with (
        ballast.Client(server.address, token="boss-0123456789abcdef") as manager,
        ballast.Client(server.address, token="user-0123456789abcdef") as user,
    ):
        with fails("PERMISSION_DENIED"):
            CausalLM(user, path)
        manager.load(path, prefix="shared/")
        assert list(CausalLM(user, path).generate(PROMPT, 1)) == tiny.greedy(PROMPT, 1)


@pytest.mark.parametrize(
    ("prompt", "quoted"),
    [([], "one or more"), ("text", "encode"), ([1.5], "1.5"), ([1 << 32], 1 << 32), ([96], 96)],
)
def test_bad_prompt_is_refused(model, prompt, quoted):
    with fails("INVALID_ARGUMENT", quoted):
        list(model.generate(prompt))
