"""The BERT family's tokenizers, built as `transformers` builds them but with only `tokenizers`.

Its classes keep only the vocabulary of tokenizer.json, and take the rest from
tokenizer_config.json. Each key there is applied, has no effect, or is refused by name.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ballast._errors import invalid
from ballast.models._file import ModelFile
from ballast.models._network import Backend
from ballast.models._sentence_files import read_settings
from ballast.models._settings import Settings
from ballast.models._vocabulary import import_tokenizers

_Json: TypeAlias = dict[str, Any]

_MODELS_TOKENS = "model_specific_special_tokens"
_TOKEN_FLAGS = ("lstrip", "rstrip", "single_word", "normalized", "special")
_BERT_TOKENS = {
    f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")
}
_ROBERTA_TOKENS = {
    **dict.fromkeys(("bos_token", "cls_token"), "<s>"),
    **dict.fromkeys(("eos_token", "sep_token"), "</s>"),
    **{f"{name}_token": f"<{name}>" for name in ("unk", "pad", "mask")},
}
_NO_EFFECT = {
    "where it came from": """
        name_or_path *_file backend is_local local_files_only from_slow use_fast processor_class
        __type _commit_hash""",
    "read by the caller": "tokenizer_class model_max_length max_len chat_template",
    "what each call overrides": """
        max_length stride truncation truncation_strategy padding padding_side pad_to_multiple_of
        pad_token_type_id return_*""",
    "decoding and offsets": """
        clean_up_tokenization_spaces errors trim_offsets spaces_between_special_tokens""",
    "what only some classes read, or only without a tokenizer.json": """
        do_lower_case do_basic_tokenize never_split tokenize_chinese_chars strip_accents
        add_prefix_space add_bos_token add_eos_token sp_model_kwargs keep_accents legacy""",
}


class _Class(NamedTuple):
    """One of the tokenizer classes of `transformers`."""

    model: str | None
    """The type of its tokenizer.json's model."""
    tokens: Mapping[str, str]
    rebuild: Callable[[_Json, Settings, Mapping[str, str]], tuple[_Json, Sequence[str]]] | None
    """Gives the parts of tokenizer.json that it replaces, and templates for one text and two."""
    has_types: bool = False


def _bert(saved: _Json, config: Settings, tokens: Mapping[str, str]) -> tuple[_Json, list[str]]:
    words = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    parts = {
        "model": {"vocab": saved["model"]["vocab"], "unk_token": tokens["unk_token"], **words},
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", bool, True),
            "strip_accents": config.get("strip_accents", bool),
            "lowercase": config.get("do_lower_case", bool, True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
    }
    return parts, ["cls_token $A sep_token", "cls_token $A sep_token $B:1 sep_token:1"]


def _roberta(saved: _Json, config: Settings, _: Mapping[str, str]) -> tuple[_Json, list[str]]:
    space = config.get("add_prefix_space", bool, False)
    parts = {
        "model": {key: saved["model"][key] for key in ("vocab", "merges")},
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": space, "trim_offsets": True},
    }
    return parts, ["cls_token $A sep_token", "cls_token $A sep_token sep_token $B sep_token"]


def _xlm_roberta(saved: _Json, config: Settings, _: Mapping[str, str]) -> tuple[_Json, list[str]]:
    normalizer = saved.get("normalizer") or {}
    steps = normalizer.get("normalizers", [normalizer])
    scheme = "always" if config.get("add_prefix_space", bool, True) else "never"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}
    parts = {
        "model": {"vocab": saved["model"]["vocab"], "unk_id": 3},
        "normalizer": next((step for step in steps if step.get("type") == "Precompiled"), None),
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, spaces],
        },
    }
    return parts, ["bos_token $A eos_token", "bos_token $A eos_token eos_token $B eos_token"]


_AS_SAVED = _Class(None, {}, None)
_CLASSES = {
    "BertTokenizer": _Class("WordPiece", _BERT_TOKENS, _bert, has_types=True),
    "DistilBertTokenizer": _Class("WordPiece", _BERT_TOKENS, _bert),
    "RobertaTokenizer": _Class("BPE", _ROBERTA_TOKENS, _roberta),
    "XLMRobertaTokenizer": _Class("Unigram", _ROBERTA_TOKENS, _xlm_roberta),
    "PreTrainedTokenizer": _AS_SAVED,
    "TokenizersBackend": _AS_SAVED,
}
_DEFAULT_CLASSES = {
    "bert": "BertTokenizer",
    "distilbert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}


def is_built_in(name: str | None, model_type: str) -> bool:
    """Whether the class of that name is one of those here."""
    return model_type in _DEFAULT_CLASSES and (
        name is None or name.removesuffix("Fast") in _CLASSES
    )


class BertTokenizer:
    """Checks the settings when it is made. Only `build` needs a vocabulary and `tokenizers`."""

    def __init__(
        self, file: ModelFile, config: Settings, name: str | None, model_type: str
    ) -> None:
        self._file = file
        self._config = config
        self._is_named = name is not None
        self._class = _CLASSES[(name or _DEFAULT_CLASSES[model_type]).removesuffix("Fast")]
        self._side = config.choice("truncation_side", None, "right", "left")
        self._splits_special = config.get("split_special_tokens", bool, False)
        inputs = config.get("model_input_names", list)
        self._has_types = self._class.has_types if inputs is None else "token_type_ids" in inputs
        config.choice("init_inputs", [])
        config.ignore(*" ".join(_NO_EFFECT.values()).split())
        self._added = config.get("added_tokens_decoder", dict)
        self._named: dict[str, Any] = dict(self._class.tokens)
        self._read_special_tokens(config)
        if self._added is None:
            self._read_special_tokens(read_settings(file, "special_tokens_map.json"))

    def build(self) -> Backend:
        library = import_tokenizers()
        saved = self._saved()
        fits = self._is_named or _model_type(saved["model"]) == self._class.model
        rebuild = self._class.rebuild if fits else None
        named = self._named if fits else {k: v for k, v in self._named.items() if k in self._config}
        texts = {key: _content(token) for key, token in named.items()}
        definition, templates = rebuild(saved, self._config, texts) if rebuild else (saved, [])
        if rebuild:
            definition["model"]["type"] = self._class.model
        tokenizer = library.Tokenizer.from_str(json.dumps(definition))
        added = self._added_tokens(saved, set(texts.values()))
        known = {token["content"] for token in [*added, *definition.get("added_tokens", [])]}
        added += [_special(token) for token in named.values() if _content(token) not in known]
        tokenizer.add_tokens([_added_token(library, token) for token in added])
        if templates:
            ids = {key: tokenizer.token_to_id(text) for key, text in texts.items()}
            processor = library.processors.TemplateProcessing(*templates, [*ids.items()])
            tokenizer.post_processor = processor
        tokenizer.encode_special_tokens = self._splits_special
        side = self._side or (saved.get("truncation") or {}).get("direction", "right").lower()
        special = {tokenizer.token_to_id(text) for text in texts.values()}
        tokenizer.no_padding()

        def encode(texts: Sequence[Any], limit: int) -> list[tuple[Any, Any]]:
            tokenizer.enable_truncation(limit, direction=side)
            return [(each.ids, each.type_ids) for each in tokenizer.encode_batch(texts)]

        return Backend(encode, tokenizer, self._has_types, special)

    def _read_special_tokens(self, settings: Settings) -> None:
        for key in _ROBERTA_TOKENS:
            if key in settings:
                self._named[key] = settings.get(key, object)
        for key in ("additional_special_tokens", "extra_special_tokens", _MODELS_TOKENS):
            more: Any = settings.get(key, object, [])
            listed = more.values() if isinstance(more, dict) else more
            self._named |= {f"{key}.{number}": token for number, token in enumerate(listed)}
        settings.finish()

    def _saved(self) -> _Json:
        """tokenizer.json, or as much of one as the older files give."""
        file = self._file
        if "tokenizer.json" in file.documents:
            saved: _Json = file.document("tokenizer.json")
            return saved
        if self._class.model == "WordPiece" and (words := file.text("vocab.txt")):
            lines = words.removesuffix("\n").split("\n")
            vocabulary = {line.rstrip(): number for number, line in enumerate(lines)}
            return {"model": {"type": "WordPiece", "vocab": vocabulary}}
        if self._class.model == "BPE" and (merges := file.text("merges.txt")):
            pairs = [
                line for line in merges.split("\n") if line and not line.startswith("#version")
            ]
            return {"model": {"type": "BPE", "vocab": file.document("vocab.json"), "merges": pairs}}
        raise invalid(f"there is no tokenizer.json beside {file.path}: pass token ids")

    def _added_tokens(self, saved: _Json, special: set[str]) -> list[_Json]:
        """In the order of their ids."""
        if self._added is not None:
            by_id = {int(number): token for number, token in self._added.items()}
        else:
            listed = self._file.document("added_tokens.json") or {}
            by_id = {
                number: {"content": text, "special": text in special}
                for text, number in listed.items()
            }
            by_id |= {token["id"]: token for token in saved.get("added_tokens", [])}
        return [by_id[number] for number in sorted(by_id)]


def _model_type(model: _Json) -> str:
    """The oldest files do not say."""
    implied = "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
    return str(model.get("type", implied))


def _content(token: str | _Json) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _special(token: str | _Json) -> _Json:
    return ({"content": token} if isinstance(token, str) else token) | {"special": True}


def _added_token(library: Any, token: _Json) -> Any:
    flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
    return library.AddedToken(token["content"], **flags)
