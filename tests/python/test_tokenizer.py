"""Tokenizers built from a GGUF file's vocabulary."""

import json

import pytest

from ballast.models import CausalLM, Tokenizer
from ballast.models._word_styles import STYLES
from checks import fails
from tiny_models import VOCABULARY, Decoder

tokenizers = pytest.importorskip("tokenizers")


def tokenizer_of(named: str | None = None, **settings) -> Tokenizer:
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    return Tokenizer(metadata, tokenizer_style=named)


def byte_level(style: str | None, named: str | None = None, **more) -> tuple[Tokenizer, list[str]]:
    merges = ["h i", "Ġ hi", "1 2", "12 3", "123 4"]
    tokens = ["<|start|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokens += [merge.replace(" ", "") for merge in merges]
    types = [3] + [1] * (len(tokens) - 1)
    settings = {"tokens": tokens, "merges": merges, "token_type": types, "bos_token_id": 0}
    return tokenizer_of(named, model="gpt2", pre=style, **settings, **more), tokens


@pytest.mark.parametrize(
    ("style", "pieces"),
    [
        ("gpt-2", "hi Ġhi 1234 <|start|>"),
        ("llama-bpe", "<|start|> hi Ġhi 123 4 <|start|>"),
        ("qwen2", "hi Ġhi 1 2 3 4 <|start|>"),
        ("tekken", "<|start|> hi Ġhi 1 2 3 4 <|start|>"),
        ("gpt-4o", "hi Ġhi 123 4 <|start|>"),
        ("smollm", "hi Ġhi 1 2 3 4 <|start|>"),
    ],
)
def test_byte_level_styles_cut_numbers_their_own_way(style, pieces):
    tokenizer, tokens = byte_level(style)
    assert [tokens[i] for i in tokenizer.encode("hi hi1234<|start|>")] == pieces.split()


def test_stream_holds_back_half_a_character():
    tokenizer, _ = byte_level("gpt-2")
    text = "a\n\x7f\xadé語🙂"
    assert list(tokenizer.stream(tokenizer.encode(text))) == list(text)


def test_sentence_piece_merges_by_score_and_falls_back_to_bytes():
    tokens = ["<unk>", "<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc"]
    types, scores = [2, 3, 6, 6, 1, 1, 1, 1, 1, 1], [0] * 8 + [-2, -1]
    tokenizer = tokenizer_of(model="llama", tokens=tokens, token_type=types, scores=scores)
    ids = tokenizer.encode("abc é")
    assert [tokens[i] for i in ids] == ["<s>", "▁", "a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids) == " abc é"


def test_trained_vocabulary(client, files):
    tokenizer = CausalLM(client, files / "stories260K.gguf").tokenizer
    assert tokenizer.encode("Once upon a time") == [1, 403, 407, 261, 378]
    assert tokenizer.decode([432, 383, 286, 261, 376]) == ", there was a little"


def test_unknown_vocabulary_is_named():
    with fails("UNIMPLEMENTED", "viking"):
        byte_level("viking")
    with fails("UNIMPLEMENTED", "bert"):
        tokenizer_of(model="bert", tokens=["a"])


@pytest.mark.parametrize("style", STYLES)
def test_every_style_gives_the_text_back(style):
    tokenizer, _ = byte_level(style)
    text = "It's 12345 o'Clock,\r\n\n  Ünï 語語 🙂 "
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("style", [None, "", "default"])
def test_byte_level_vocabulary_without_a_style_asks_for_one(style):
    with fails("UNIMPLEMENTED", "tokenizer.ggml.pre", "tokenizer_style=", "llama-bpe"):
        byte_level(style)
    tokenizer, tokens = byte_level(style, "llama-bpe")
    assert [tokens[i] for i in tokenizer.encode("1234")] == ["<|start|>", "123", "4"]


def test_text_gets_the_tokens_that_its_vocabulary_puts_around_one():
    tokenizer, tokens = byte_level("gpt-2", add_bos_token=True, add_eos_token=True, eos_token_id=0)
    assert tokenizer.encode("hi") == [0, tokens.index("hi"), 0]
    assert tokenizer.encode("hi", start=False) == [tokens.index("hi")]


@pytest.mark.parametrize(
    "key", ["remove_extra_whitespaces", "normalizer.lowercase", "add_space_prefix", "unheard_of"]
)
def test_key_that_would_change_the_tokens_is_refused(key):
    with fails("UNIMPLEMENTED", key):
        byte_level("gpt-2", **{key: True})


def test_what_is_not_text_is_refused():
    tokenizer, _ = byte_level("gpt-2")
    with fails("INVALID_ARGUMENT", "character 1"):
        tokenizer.encode("a\udcff")
    with fails("INVALID_ARGUMENT", "bytes"):
        tokenizer.encode(b"a")


def folder_tokenizer(client, folder, config: dict) -> Tokenizer:
    ids = {token: i for i, token in enumerate(["<s>", "▁", "a", "b", "▁a", "<0xC3>", "<0xA9>"])}
    words = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [("▁", "a")], byte_fallback=True))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)
    words.decoder = tokenizers.decoders.Metaspace()
    words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    words.enable_truncation(2)
    words.enable_padding(length=20)
    documents = {"tokenizer.json": json.loads(words.to_str()), "tokenizer_config.json": config}
    return CausalLM(client, Decoder().write_folder(folder, documents)).tokenizer


def test_folders_tokenizer_has_what_its_config_adds_and_never_cuts_or_pads(client, tmp_path):
    added = {"7": {"content": "<x>", "special": False, "normalized": False}}
    config = {"bos_token": {"content": "<s>"}, "added_tokens_decoder": added}
    tokenizer = folder_tokenizer(client, tmp_path, config)
    assert tokenizer.encode("abé<x><s>") == [0, 4, 3, 5, 6, 7, 0]
    assert tokenizer.decode([0, 4, 3, 5, 6, 7, VOCABULARY - 1]) == " abé<x>"


@pytest.mark.parametrize("key", ["split_special_tokens", "unheard_of"])
def test_folders_tokenizer_refuses_what_it_does_not_apply(client, tmp_path, key):
    with fails("UNIMPLEMENTED", "tokenizer_config.json", key):
        folder_tokenizer(client, tmp_path, {key: True})
