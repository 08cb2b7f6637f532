"""Where a generated text ends, what it says about that, and what its workspace is left holding."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import ballast
from ballast.models import CausalLM
from checks import EXACT, assert_within, fails
from tiny_models import VOCABULARY, Decoder, gguf_vocabulary

PROMPT = [5, 17, 3, 90, 41, 8, 8]
SEED = 4  # With which the text begins with seven different tokens.
TINY = Decoder(seed=SEED)
TEXT = TINY.greedy(PROMPT, 8)
WAYS = {"ahead": {}, "sampled": {"temperature": 1, "top_k": 1}}


def spelling(words: list[str], controls=(), **keys) -> dict:
    """A vocabulary in which the first tokens of `TEXT` are these words."""
    tokens = [f"<{index}>" for index in range(VOCABULARY)]
    for token, word in zip(TEXT, words, strict=False):
        tokens[token] = word
    assert [tokens[token] for token in TEXT[: len(words)]] == words
    return gguf_vocabulary(tokens, controls, **keys)


@pytest.fixture
def model_with(client, tmp_path):
    def make(metadata: dict) -> CausalLM:
        path = Decoder(seed=SEED, metadata=metadata).write(tmp_path / "m.gguf")
        return CausalLM(client, path, cache_dtype="f32", chunk_tokens=4)

    return make


@pytest.fixture
def paris(model_with) -> CausalLM:
    pytest.importorskip("tokenizers")
    words = ["▁to", "▁Pa", "r", "is", "<|x|>", "▁now"]
    return model_with(spelling(words, ["<|x|>"], eos_token_id=TEXT[6]))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("key", ["eos", "eot", "eom", "fim_sep"])
def test_text_ends_at_a_token_that_a_key_names(model_with, way, key):
    model = model_with({f"tokenizer.ggml.{key}_token_id": TEXT[5]})
    text = model.generate(PROMPT, 8, **WAYS[way])
    assert text.reason is None
    assert (list(text), text.reason, text.stop) == (TEXT[:5], "end_token", TEXT[5])
    text = model.generate(PROMPT, 8, stop=(), **WAYS[way])
    assert (list(text), text.reason, text.stop) == (TEXT, "max_tokens", None)


@pytest.mark.parametrize(
    "end", ["<|eot_id|>", "<|im_end|>", "<end_of_turn>", "<|end|>", "<|endoftext|>", "<|file_sep|>"]
)
def test_text_ends_at_an_end_token_that_no_key_names(model_with, end):
    model = model_with(spelling(["a", "b", end], eos_token_id=TEXT[6]))
    assert list(model.generate(PROMPT)) == TEXT[:2]


def test_text_ends_at_any_token_of_a_list_of_ends(model_with):
    model = model_with({"tokenizer.ggml.eos_token_ids": [TEXT[6], TEXT[2]]})
    assert list(model.generate(PROMPT)) == TEXT[:2]


def test_end_of_a_message_is_not_the_end_of_a_turn_that_has_several(model_with):
    model = model_with(spelling(["a", "<|end|>", "b", "<|return|>", "<|call|>"]))
    assert list(model.generate(PROMPT)) == TEXT[:3]


@pytest.mark.parametrize(
    "documents",
    [
        {},
        {"generation_config.json": {"eos_token_id": [TEXT[7], TEXT[3]]}},
        {
            "tokenizer.json": {
                "added_tokens": [{"id": TEXT[3], "content": "<eos>", "special": True}]
            }
        },
    ],
)
def test_text_ends_at_a_folders_end_tokens(client, tmp_path, documents):
    tiny = Decoder(seed=SEED, config={"eos_token_id": TEXT[6 if documents else 3]})
    model = CausalLM(client, tiny.write_folder(tmp_path, documents), cache_dtype="f32")
    assert list(model.generate(PROMPT)) == TEXT[:3]


def test_folders_repetition_penalty_and_suppressed_tokens_are_applied(client, tmp_path):
    rules = {"repetition_penalty": 3, "suppress_tokens": [TEXT[0]]}
    folder = TINY.write_folder(tmp_path, {"generation_config.json": rules})
    model = CausalLM(client, folder, cache_dtype="f32")

    def expected(penalty: float) -> list[int]:
        text = list(PROMPT)
        for _ in range(24):
            logits = TINY.logits(text)[-1]
            for token in set(text):
                logits[token] *= 1 / penalty if logits[token] > 0 else penalty
            logits[TEXT[0]] = -np.inf
            text.append(int(logits.argmax()))
        return text[len(PROMPT) :]

    assert list(model.generate(PROMPT, 24)) == expected(3) != expected(1)
    assert list(model.generate(PROMPT, 24, temperature=1, top_p=1e-9)) == expected(3)
    assert list(model.generate(PROMPT, 24, repetition_penalty=1)) == expected(1)


@pytest.mark.parametrize("key", ["num_beams", "no_repeat_ngram_size", "unheard_of"])
def test_way_of_choosing_that_is_not_offered_is_named(client, tmp_path, key):
    model = CausalLM(client, TINY.write_folder(tmp_path, {"generation_config.json": {key: 3}}))
    with fails("UNIMPLEMENTED", "generation_config.json", key):
        model.generate(PROMPT)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("stop", "count", "written", "found"),
    [
        (["Paris"], 1, " to ", "Paris"),
        ("Paris", 1, " to ", "Paris"),
        (["now", "is", "aris"], 1, " to P", "aris"),
        ([" to"], 0, "", " to"),
        (["<|x|>"], 4, " to Paris", "<|x|>"),
        (["Park"], 6, " to Paris now", TEXT[6]),
        (["now!"], 6, " to Paris now", TEXT[6]),
        (["Paris", TEXT[2]], 2, " to Pa", TEXT[2]),
    ],
)
def test_text_ends_before_a_stop_string(paris, way, stop, count, written, found):
    text = paris.generate(PROMPT, stop=stop, **WAYS[way])
    assert (list(text), text.text, text.stop) == (TEXT[:count], written, found)
    assert text.reason == ("stop_string" if isinstance(found, str) else "end_token")


@pytest.mark.parametrize("stop", [[""], [1.5], [b"a"], b"a", [["a"]], [VOCABULARY], [None]])
def test_stop_that_could_never_come_is_refused(paris, stop):
    with fails("INVALID_ARGUMENT"):
        paris.generate(PROMPT, stop=stop)


@pytest.mark.parametrize(
    ("arguments", "taken"),
    [
        ({}, None),
        ({"max_tokens": 0}, None),
        ({"max_tokens": 3}, None),
        ({"stop": "Paris"}, None),
        ({"stop": "Parisian"}, None),
        ({"stop": "Parisian"}, 2),
        ({"stop": "Parisian", "max_tokens": 3}, None),
    ],
)
def test_workspace_holds_the_text_but_for_what_is_unread(paris, arguments, taken):
    with paris.workspace() as context:
        text = paris.generate(PROMPT, workspace=context, **arguments)
        given = list(text) if taken is None else [next(text) for _ in range(taken)]
        assert given == TEXT[: len(given)]
        got = paris.logits([*text.unread, 7], workspace=context)
        assert context.length == len(PROMPT) + len(given) + 1
    assert_within(got[-1], TINY.logits([*PROMPT, *given, 7])[-1], EXACT)


def test_story_caches_each_token_once_when_a_turn_ends_itself(
    client, server, tmp_path, monkeypatch
):
    pytest.importorskip("tokenizers")
    story = Path(__file__).resolve().parents[2] / "examples/story.py"
    if not story.exists():
        pytest.skip("the examples are not beside the tests")
    path = Decoder(metadata=gguf_vocabulary(["<unk>", "<s>", "</s>"])).write(tmp_path / "m.gguf")
    monkeypatch.setattr(sys, "argv", [str(story), str(path), server.address])
    first = CausalLM(client, path)
    opening, cue = (
        first.tokenizer.encode("Once upon a time"),
        first.tokenizer.encode("Suddenly,")[1:],
    )
    written = list(first.generate(opening, 4, temperature=0.7, seed=1))
    monkeypatch.setattr(CausalLM, "end_tokens", {written[-1]})
    names = runpy.run_path(str(story))
    whole = opening + written[:-1] + cue + names["turn"].tokens
    assert names["context"]._tokens + names["unread"] == whole


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("length", [7, 8, 12])
def test_text_ends_at_the_trained_length(model_with, way, length):
    text = model_with({"llama.context_length": length}).generate(PROMPT, **WAYS[way])
    assert (list(text), text.reason) == (TEXT[: length - len(PROMPT)], "trained_length")


def test_program_refuses_a_text_beyond_the_trained_length(client, model_with):
    model = model_with({"llama.context_length": 8})
    program = ballast.Program.parse(model.program.serialize())
    with client.workspace() as context:
        assert context.run(program, {"tokens": PROMPT})["next"] == TEXT[0]
        with fails("INVALID_ARGUMENT", 9, 8):
            context.run(program, {"tokens": TEXT[:2]})
        assert context.run(program, {"tokens": TEXT[:1]})["next"] == TEXT[1]


def test_text_beyond_the_trained_length_is_refused_and_the_cache_is_kept(client, tmp_path):
    folder = Decoder(seed=SEED, config={"max_position_embeddings": 12}).write_folder(tmp_path)
    model = CausalLM(client, folder, cache_dtype="f32", chunk_tokens=2)
    with model.workspace() as context:
        model.logits(PROMPT, workspace=context)
        for call in (model.logits, model.generate):
            with fails("INVALID_ARGUMENT", 14, 12):
                call(PROMPT * 2)
            with fails("INVALID_ARGUMENT", 14, 12):
                call(PROMPT, workspace=context)
            with fails("INVALID_ARGUMENT", VOCABULARY):
                call([1, 1, VOCABULARY], workspace=context)
        assert list(model.generate(TEXT[:1], workspace=context)) == TEXT[1:5]
