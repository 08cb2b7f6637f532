"""A draft saves steps, and never changes a text."""

import numpy as np
import pytest

from ballast.models import CausalLM
from checks import EXACT, assert_within, fails
from tiny_models import VOCABULARY, Decoder

PROMPT = [5, 17, 3, 90, 41, 8, 8]
TINY = Decoder(seed=4)
FEW = np.arange(VOCABULARY) < 3  # A text of these soon repeats itself.
WAYS = {
    "greedy": {"mask": FEW},
    "sampled": {"temperature": 1, "seed": 5, "mask": FEW, "frequency_penalty": 0.2, "logprobs": 1},
}


@pytest.fixture
def path(tmp_path):
    return TINY.write(tmp_path / "m.gguf")


@pytest.fixture
def model(client, path) -> CausalLM:
    return CausalLM(client, path, cache_dtype="f32")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("draft", ["lookup", "another model"])
def test_text_is_that_of_plain_decoding(client, model, tmp_path, way, draft):
    if draft != "lookup":
        draft = CausalLM(client, Decoder(seed=1).write(tmp_path / "draft.gguf"))
    prompts, counts = [PROMPT, [1], PROMPT * 2], [40, 33, 2]
    plain = model.generate(prompts, counts, stop=(), **WAYS[way])
    texts = model.generate(prompts, counts, stop=(), draft=draft, **WAYS[way])
    for text, want in zip(texts, plain, strict=True):
        assert (text.tokens, text.reason) == (want.tokens, want.reason)
        assert text.logprobs == pytest.approx(want.logprobs, abs=1e-3)
    assert 0 < sum(text.accepted for text in texts) < sum(text.guessed for text in texts)
    assert client.workspaces() == []


@pytest.mark.parametrize("splits", [False, True])
def test_draft_that_agrees_is_always_right_even_when_sampling(client, model, path, splits):
    way = {"temperature": 1.5, "seed": 2, "presence_penalty": 1, "stop": ()}
    checker = CausalLM([client, client], path, cache_dtype="f32") if splits else model
    text = checker.generate(PROMPT, 29, draft=model, **way)
    assert list(text) == list(model.generate(PROMPT, 29, **way))
    assert text.accepted == text.guessed == 3 + 3 * 7


@pytest.mark.parametrize("taken", [3, 9, None])
def test_workspace_holds_no_guess_that_the_caller_has_not_had(model, taken):
    want = TINY.greedy(PROMPT, 12)
    with model.workspace() as context:
        text = model.generate(PROMPT, 12, draft=model, workspace=context)
        given = list(text) if taken is None else [next(text) for _ in range(taken)]
        assert given == want[:taken]
        got = model.logits([*text.unread, 7], workspace=context)
        assert context.length == context.info().length == len(PROMPT) + len(given) + 1
    assert_within(got[-1], TINY.logits([*PROMPT, *given, 7])[-1], EXACT)


def test_guesses_stop_at_an_end_token_and_at_the_trained_length(client, model, tmp_path):
    want = TINY.greedy(PROMPT, 7)
    assert list(model.generate(PROMPT, draft=model, stop=want[3:4])) == want[:3]
    short = Decoder(seed=4, metadata={"llama.context_length": 14}).write(tmp_path / "short.gguf")
    short = CausalLM(client, short, cache_dtype="f32")
    text = short.generate(PROMPT, draft=model)
    assert (list(text), text.reason) == (want, "trained_length")
    assert list(model.generate(PROMPT, 20, draft=short)) == TINY.greedy(PROMPT, 20)


@pytest.mark.parametrize("way", [{"draft": "ngram"}, {"draft": "lookup", "mask": lambda _: FEW}])
def test_draft_that_cannot_work_is_refused(model, way):
    with fails("INVALID_ARGUMENT", "draft"):
        model.generate(PROMPT, **way)
