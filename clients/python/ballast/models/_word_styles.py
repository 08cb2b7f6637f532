"""How byte-level vocabularies cut text into words before merging, by `tokenizer.ggml.pre`."""

from __future__ import annotations

from typing import NamedTuple


class Style(NamedTuple):
    patterns: tuple[str, ...]
    """Each in turn cuts every piece so far at the edges of its matches."""
    whole_words: bool = False
    """A word that is a token is not built by merges."""
    adds_start: bool = False
    composes: bool = False
    """Text is put in Unicode's form NFC."""


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# The letters with a case, less some later additions to Unicode.
_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^"
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab68"
    "\U00010570-\U000105bc\U00016e40-\U00016e7f\U0001d400-\U0001df2a]]"
)
_DEEPSEEK_MARKS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"


def _by_letters(number: str, letter: str = r"\p{L}") -> str:
    marks = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return "|".join([_SUFFIX, f"{_LEAD}[{letter}]+", number, marks, _SPACES])


def _by_case(number: str, suffix: str = "") -> str:
    """A capital after a small letter begins a word."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = [f"{_LEAD}{upper}*{lower}+{suffix}", f"{_LEAD}{upper}+{lower}*{suffix}"]
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_NAMED = {
    "gpt-2 phi-2 mpt olmo gigachat a.x-4.0 mellum": Style((_GPT_2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Style((_DIGIT, _GPT_2)),
    "falcon": Style((r"[\p{P}$+<=>^~|`]+", _GPT_2, "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0": Style(
        (_by_letters(_THREE_DIGITS),), whole_words=True, adds_start=True
    ),
    "glm4": Style((_by_letters(_THREE_DIGITS),), whole_words=True),
    "dbrx smaug-bpe": Style((_by_letters(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen": Style((_by_letters(_DIGIT),), composes=True),
    "megrez kormo": Style((_by_letters(_DIGIT),)),
    "qwen35": Style((_by_letters(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": Style((_by_case(_DIGIT),), whole_words=True, adds_start=True),
    "gpt-4o llama4": Style((_by_case(_THREE_DIGITS, f"{_SUFFIX}?"),)),
    "deepseek-coder": Style((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-llm": Style(
        (r"[\r\n]", rf"\s?{_CASED}+", _DEEPSEEK_MARKS, r"\s+\z", _CJK, r"\p{N}+")
    ),
}
STYLES = {name: style for names, style in _NAMED.items() for name in names.split()}
