"""How tokens are chosen, against the plain definitions in float64."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ballast
from ballast.models import CausalLM
from checks import fails
from tiny_models import VOCABULARY, Decoder

PROMPT = [5, 17, 3, 90, 41, 8, 8]
TINY = Decoder(seed=4)
EVEN = np.arange(VOCABULARY) % 2 == 0


@pytest.fixture
def model(client, tmp_path) -> CausalLM:
    return CausalLM(client, TINY.write(tmp_path / "m.gguf"), cache_dtype="f32", chunk_tokens=4)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def chances_of(logits, temperature, top_k=40, top_p=1, min_p=0, mask=None):
    scores = np.where(True if mask is None else mask, logits / temperature, -np.inf)
    order = np.argsort(-scores)
    scores[order[top_k or len(order) :]] = -np.inf
    ranked = np.exp(log_softmax(scores))[order]
    scores[order[(ranked.cumsum() - ranked >= top_p) | (ranked < min_p * ranked[0])]] = -np.inf
    return np.exp(log_softmax(scores))


def assert_drawn_from(tokens, chances):
    """Pearson's test, at about five standard deviations."""
    counts, expected = np.bincount(tokens, minlength=len(chances)), len(tokens) * chances
    assert not counts[chances == 0].any()
    cells = expected >= 5
    assert cells.sum() > 2
    statistic = ((counts - expected)[cells] ** 2 / expected[cells]).sum()
    assert statistic < cells.sum() + 5 * np.sqrt(2 * cells.sum())


def test_op_draws_each_row_by_its_own_settings(client, rng):
    logits, draws = rng.standard_normal(50, np.float32), 3000
    ways = [{"temperature": 1, "top_k": 0}, {"temperature": 0.5, "top_k": 9, "top_p": 0.8}]
    settings = np.float32([ballast.Sampling(**way) for way in ways] * draws)
    tokens, logprobs, log_sums = client.sample(
        np.tile(logits, (2 * draws, 1)), settings, np.arange(2 * draws)
    )
    for index, way in enumerate(ways):
        assert_drawn_from(tokens[index::2], chances_of(np.float64(logits), **way))
    np.testing.assert_allclose(logprobs, log_softmax(np.float64(logits))[tokens], atol=1e-5)
    np.testing.assert_allclose(log_sums, np.logaddexp.reduce(logits), atol=1e-5)


def test_op_says_what_is_wrong_with_its_operands(client):
    x, settings, seeds = np.zeros((1, 40), "f4"), np.float32([ballast.Sampling()]), np.int64([1])
    for quoted, operands, more in [
        ("[rows, vocabulary]", (x[0], settings, seeds), {}),
        ("f32[1,7]", (x, settings[:, :3], seeds), {}),
        ("i64[1]", (x, settings, np.int32([1])), {}),
        ("i32[1,2]", (x, settings, seeds), {"mask": np.ones((1, 40), bool)}),
        ("written", (x, settings, seeds), {"written": np.int32([1, 2])}),
        ("top-p", (x, -settings, seeds), {}),
        ("NaN", (x + np.nan, settings, seeds), {}),
        ("masked", (x, settings, seeds), {"mask": np.zeros((1, 2), np.int32)}),
    ]:
        with fails("INVALID_ARGUMENT", "sample", quoted):
            client.sample(*operands, **more)


def test_samples_have_the_models_chances(model):
    way = {"temperature": 2, "top_k": None, "min_p": 0.3, "mask": EVEN}
    texts = model.generate(PROMPT, 1, n=300, seed=0, stop=(), **way)
    chances = chances_of(TINY.logits(PROMPT)[-1], **way)
    assert_drawn_from([text.tokens[0] for text in texts], chances)


def test_seed_gives_the_same_text_in_any_company(client, model, tmp_path):
    def write(index: int) -> list[int]:
        return list(model.generate(prompts[index], 20, **ways[index]))

    prompts = [PROMPT[: 1 + index] for index in range(6)]
    ways = [{"temperature": 0.5 * i, "top_p": 1 - 0.1 * i, "seed": 2**63 + i} for i in range(6)]
    alone = [write(index) for index in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(write, range(6))) == alone
    together = model.generate(prompts, 20, **{name: [w[name] for w in ways] for name in ways[0]})
    assert [text.tokens for text in together] == alone
    unchunked = CausalLM(client, tmp_path / "m.gguf", cache_dtype="f32")
    assert list(unchunked.generate(prompts[5], 20, **ways[5])) == alone[5]
    unchanged = model.generate(prompts[5], 20, logits_processor=lambda _, x: x, **ways[5])
    assert list(unchanged) == alone[5]
    assert list(model.generate(prompts[5], 20, **ways[5] | {"seed": 1})) != alone[5]


@pytest.mark.parametrize("mask", [None, lambda _: None], ids=["server loops", "client steps"])
def test_penalties_count_the_prompt_and_what_was_written(model, mask):
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": -0.01}
    text = list(model.generate(PROMPT, 270, stop=(), mask=mask, **penalties))
    for index, scores in enumerate(TINY.logits(PROMPT + text)[len(PROMPT) - 1 : -1]):
        seen = list({*PROMPT, *text[:index]})
        scores[seen] *= np.where(scores[seen] > 0, 1 / 1.3, 1.3)
        counts = np.bincount(text[:index], minlength=VOCABULARY)
        scores -= 0.4 * (counts > 0) - 0.01 * counts
        assert scores[text[index]] > scores.max() - 1e-3, index


def test_log_probabilities_are_the_models_own(model):
    end = TINY.greedy(PROMPT, 6)[-1]
    sampled, greedy = model.generate(
        PROMPT, 9, n=2, temperature=[2, 0], mask=[EVEN, None], logprobs=[3, 0], seed=1, stop=[end]
    )
    want = log_softmax(TINY.logits(PROMPT + sampled.tokens))[len(PROMPT) - 1 : -1]
    assert sampled.logprobs == pytest.approx(want[range(len(want)), sampled.tokens], abs=1e-3)
    for top, row in zip(sampled.top_logprobs, want, strict=True):
        assert list(top) == list(np.argsort(-row)[:3])
        assert list(top.values()) == pytest.approx(row[list(top)], abs=1e-3)
    want = log_softmax(TINY.logits(PROMPT + greedy.tokens))[len(PROMPT) - 1 :].max(axis=1)
    assert [*greedy.logprobs, greedy.stop_logprob] == pytest.approx(want, abs=1e-3)
    assert greedy.top_logprobs == [{}] * 5


def test_mask_is_asked_for_once_for_each_token(model):
    asked, words = [], np.zeros(3, np.uint32)

    def only_the_count(written: list[int]):
        asked.append(written)
        words[:] = 0
        words[len(written) * 9 // 32] = 1 << len(written) * 9 % 32
        return words

    text = list(model.generate(PROMPT, 10, temperature=1, mask=only_the_count, stop=()))
    assert text == list(range(0, 90, 9))
    assert asked == [text[:count] for count in range(10)]


def test_logits_processor_decides(model):
    def upside_down(written, logits):
        np.testing.assert_allclose(logits, TINY.logits(PROMPT + written)[-1], atol=1e-3)
        return -logits.astype(np.float64)

    text = list(model.generate(PROMPT, 4, logits_processor=upside_down))
    assert text == list(TINY.logits(PROMPT + text)[len(PROMPT) - 1 : -1].argmin(axis=1))


@pytest.mark.parametrize(
    ("way", "quoted"),
    [
        ({"mask": np.zeros(VOCABULARY, bool)}, "masked"),
        ({"mask": lambda written: EVEN & (len(written) < 2)}, "masked"),
        ({"mask": lambda _: EVEN[1:]}, f"{VOCABULARY} bools"),
        ({"logits_processor": lambda _, x: x * np.nan}, "NaN"),
        ({"logits_processor": lambda _, x: x[1:]}, f"{VOCABULARY} floats"),
    ],
)
def test_text_with_nothing_to_draw_fails_alone(model, way, quoted):
    ((name, value),) = way.items()
    texts = model.generate([PROMPT] * 3, 5, temperature=[0, 1, 0], **{name: [None, value, None]})
    with fails("INVALID_ARGUMENT", quoted):
        list(texts.stream())
    with fails("INVALID_ARGUMENT", quoted):
        texts[1]
    assert texts[0].tokens == texts[2].tokens == TINY.greedy(PROMPT, 5)
    with fails("INVALID_ARGUMENT", quoted):
        list(model.generate(PROMPT, 5, temperature=1, **way))


@pytest.mark.parametrize(
    "way",
    [
        *({"temperature": bad} for bad in (-1, np.nan, "1", [1, 2])),
        *({"top_k": bad} for bad in (-1, 1.5)),
        *({"top_p": bad} for bad in (0, 1.1)),
        *({"mask": bad} for bad in (np.int32([1, 2]), [True] * VOCABULARY)),
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"presence_penalty": np.inf},
        {"seed": -1},
        {"logprobs": 1025},
        {"logits_processor": 1},
        {"n": 0},
    ],
)
def test_bad_setting_is_named_at_once(model, way):
    with fails("INVALID_ARGUMENT", *way):
        model.generate(PROMPT, **way)
