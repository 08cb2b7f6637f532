"""Tokenizers built from a GGUF file's vocabulary."""

import pytest

from ballast.models import CausalLM, Tokenizer
from checks import fails

tokenizers = pytest.importorskip("tokenizers")


def tokenizer_of(**settings) -> Tokenizer:
    return Tokenizer({f"tokenizer.ggml.{key}": value for key, value in settings.items()})


def byte_level(style: str) -> tuple[Tokenizer, list[str]]:
    merges = ["h i", "Ġ hi", "1 2", "12 3", "123 4"]
    tokens = ["<|start|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokens += [merge.replace(" ", "") for merge in merges]
    types = [3] + [1] * (len(tokens) - 1)
    settings = {"tokens": tokens, "merges": merges, "token_type": types, "bos_token_id": 0}
    return tokenizer_of(model="gpt2", pre=style, **settings), tokens


@pytest.mark.parametrize(
    ("style", "pieces"),
    [
        ("gpt-2", "hi Ġhi 1234 <|start|>"),
        ("llama-bpe", "<|start|> hi Ġhi 123 4 <|start|>"),
        ("qwen2", "hi Ġhi 1 2 3 4 <|start|>"),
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
    with fails("UNIMPLEMENTED", "tekken"):
        byte_level("tekken")
    with fails("UNIMPLEMENTED", "bert"):
        tokenizer_of(model="bert", tokens=["a"])
