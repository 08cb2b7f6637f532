"""What a folder says about choosing tokens, in generation_config.json or else in config.json."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from ballast.models._file import ModelFile
from ballast.models._settings import Settings

_T = TypeVar("_T")

_APPLIED = ("eos_token_id", "repetition_penalty", "suppress_tokens", "stop_strings")
# How long a text is, and how it is sampled, are the caller's to say.
_CALLERS = (
    *("max_length", "max_new_tokens", "do_sample", "temperature", "top_k", "top_p", "min_p"),
    *("typical_p", "epsilon_cutoff", "eta_cutoff", "num_return_sequences"),
)
_IDLE = (
    *("_*", "*_version", "bos_token_id", "pad_token_id", "sep_token_id", "decoder_start_token_id"),
    *("use_cache", "cache_implementation", "cache_config", "compile_config", "disable_compile"),
    *("output_*", "return_dict_in_generate", "renormalize_logits", "low_memory", "chat_format"),
    *("*assistant*", "target_lookbehind", "attn_implementation", "prefill_chunk_size"),
    *("length_penalty", "early_stopping", "diversity_penalty", "num_beam_groups"),  # For beams.
)
# Ways of choosing that are not offered, with the values at which they are off.
_SWITCHED_OFF: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "remove_invalid_values": False,
    "token_healing": False,
}
KEYS = (*_APPLIED, *_CALLERS, *_IDLE, *_SWITCHED_OFF)


@dataclass(frozen=True)
class Decoding:
    end_tokens: frozenset[int]
    suppressed: tuple[int, ...] = ()
    repetition_penalty: float = 1.0
    stop_strings: tuple[str, ...] = ()


def read_decoding(file: ModelFile) -> Decoding:
    config = Settings(file.document("config.json"), f"config.json of {file.path}")
    document = file.document("generation_config.json")
    settings = config
    if document is not None:
        settings = Settings(document, f"generation_config.json of {file.path}")
    ends = _one_or_more(settings if "eos_token_id" in settings else config, "eos_token_id", int)
    decoding = Decoding(
        end_tokens=frozenset(ends),
        suppressed=tuple(settings.items("suppress_tokens", int) or ()),
        repetition_penalty=settings.positive("repetition_penalty", float, 1.0),
        stop_strings=tuple(_one_or_more(settings, "stop_strings", str)),
    )
    for key, value in _SWITCHED_OFF.items():
        settings.choice(key, value)
    if document is not None:
        settings.ignore(*_CALLERS, *_IDLE)
        settings.finish()
    return decoding


def _one_or_more(settings: Settings, key: str, kind: type[_T]) -> list[_T]:
    value = settings.get(key, object)
    return [value] if isinstance(value, kind) else settings.items(key, kind) or []
