"""The vocabulary of a Hugging Face folder: its tokenizer.json, and the files that amend it."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ballast._errors import invalid
from ballast.models._decoding import Decoding, read_decoding
from ballast.models._file import ModelFile, unsupported
from ballast.models._settings import Settings
from ballast.models._vocabulary import (
    SPACE,
    Codec,
    byte_level_text,
    end_spellings,
    import_tokenizers,
    sentence_piece_text,
)

_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_TOKEN_FLAGS = ("lstrip", "rstrip", "single_word", "normalized", "special")
_TEMPLATE_FOLDER = "additional_chat_templates/"

_IDLE_KEYS = (
    # Where it came from.
    *("_*", "auto_map", "backend", "from_slow", "is_local", "local_files_only", "name_or_path"),
    *("*_file", "processor_class", "tokenizer_class", "unsloth_*", "vocab_size", "use_fast"),
    # Padding and cutting, which are not done, and other outputs than ids.
    *("*max_length", "max_len", "pad_to_multiple_of", "pad_token_type_id", "padding*", "stride"),
    *("truncation*", "model_input_names", "trim_offsets", "return_token_type_ids"),
    # tokenizer.json has these built in.
    *("add_bos_token", "add_eos_token", "legacy", "sp_model_kwargs", "add_prefix_space"),
    *("do_lower_case", "do_basic_tokenize", "never_split", "strip_accents", "tokenize_chinese_*"),
    # Decoding gives what the model wrote.
    *("clean_up_tokenization_spaces*", "spaces_between_special_tokens", "errors"),
    # For parsers of replies, and for templates that a model does not bring.
    *("response_schema", "response_template", "tool_parser_type", "use_default_system_prompt"),
    *("chat_template", "model_specific_special_tokens", "image_seq_length"),
)


class FolderVocabulary:
    """A `Vocabulary`. The model may have more tokens, `size`, than its tokenizer spells."""

    def __init__(self, file: ModelFile, size: int) -> None:
        self._file = file
        self._size = size

    def decoding(self) -> Decoding:
        decoding = read_decoding(self._file)
        listed = self._document("tokenizer.json").items("added_tokens", dict) or []
        controls = {
            token.get("content"): token.get("id") for token in listed if token.get("special")
        }
        ends = {controls[spelling] for spelling in end_spellings(list(map(str, controls)))}
        if (named := self.named_tokens().get("eos_token")) in controls:
            ends.add(controls[named])
        return replace(
            decoding, end_tokens=decoding.end_tokens | {i for i in ends if i is not None}
        )

    def chat_templates(self) -> Mapping[str, str]:
        file = self._file
        templates = {
            name.removeprefix(_TEMPLATE_FOLDER).removesuffix(".jinja"): file.text(name) or ""
            for name in file.documents
            if name.startswith(_TEMPLATE_FOLDER)
        }
        if (default := file.text("chat_template.jinja")) is not None:
            return templates | {"default": default}
        config = self._config
        if "chat_template" not in config:
            config = self._document("chat_template.json")
        if isinstance(found := config.get("chat_template", object), str):
            return templates | {"default": found}
        for entry in config.items("chat_template", dict) or []:
            named = Settings(entry, config.source)
            templates[named.need("name", str)] = named.need("template", str)
        return templates

    def named_tokens(self) -> Mapping[str, Any]:
        """special_tokens_map.json counts where tokenizer_config.json is too old to list tokens."""
        sources = [self._document("special_tokens_map.json"), self._config]
        if "added_tokens_decoder" not in self._config:
            sources.reverse()
        named: dict[str, Any] = {}
        for settings in sources:
            for key, value in settings.as_dict().items():
                if key.endswith("_token") and isinstance(value, str | dict):
                    named[key] = _content(value)
                elif key in _TOKEN_LISTS and isinstance(value, dict):
                    named |= {name: _content(token) for name, token in value.items()}
                elif key in _TOKEN_LISTS and isinstance(value, list):
                    named["additional_special_tokens"] = [_content(token) for token in value]
        return named

    def codec(self) -> Codec:
        encoder = self._encoder()
        self._add_tokens(encoder)
        self._place_spaces(encoder)
        config = self._config
        config.choice("split_special_tokens", False)
        config.choice("fix_mistral_regex", False)
        config.ignore(*_IDLE_KEYS, *_TOKEN_LISTS, "*_token")
        config.finish()
        text_of, joins_words = self._spelling(encoder)
        added = {
            index: token.content for index, token in encoder.get_added_tokens_decoder().items()
        }

        def spell(index: int) -> bytes:
            if index in added and (SPACE not in added[index] or text_of is byte_level_text):
                return str(added[index]).encode()
            token = encoder.id_to_token(index)
            return b"" if token is None else text_of(token)

        sample = encoder.encode("a")
        marks = sample.special_tokens_mask
        first = marks.index(0) if 0 in marks else len(marks)
        own = [i for i, mark in zip(sample.ids, marks, strict=True) if not mark]
        return Codec(
            encoder,
            spell,
            size=max(self._size, encoder.get_vocab_size()),
            before=sample.ids[:first],
            after=sample.ids[first + len(own) :],
            adds_space=joins_words or b"".join(map(spell, own)).startswith(b" "),
        )

    @functools.cached_property
    def _config(self) -> Settings:
        return self._document("tokenizer_config.json")

    def _document(self, name: str) -> Settings:
        document = self._file.document(name)
        return Settings({} if document is None else document, f"{name} of {self._file.path}")

    def _encoder(self) -> Any:
        text = self._file.text("tokenizer.json")
        if text is None:
            how = "transformers' AutoTokenizer writes one with save_pretrained"
            raise unsupported(f"text needs a tokenizer.json, and {self._file.path} has none: {how}")
        library = import_tokenizers()
        try:
            encoder = library.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise invalid(f"tokenizer.json of {self._file.path} is unreadable: {error}") from None
        encoder.no_padding()
        encoder.no_truncation()
        return encoder

    def _add_tokens(self, encoder: Any) -> None:
        """Those that the other files list, or name as control tokens."""
        whole, config = import_tokenizers().AddedToken, self._config
        listed = config.section("added_tokens_decoder")
        for index in sorted(listed.as_dict(), key=lambda index: (len(index), index)):
            token = Settings(listed.need(index, dict), config.source)
            flags = {flag: token.need(flag, bool) for flag in _TOKEN_FLAGS if flag in token}
            encoder.add_tokens([whole(token.need("content", str), **flags)])
            if str(encoder.token_to_id(token.need("content", str))) != index:
                raise listed.malformed(index, "that token of tokenizer.json")
        added = {token.content for token in encoder.get_added_tokens_decoder().values()}
        for value in self.named_tokens().values():
            names = value if isinstance(value, list) else [value]
            encoder.add_special_tokens([name for name in names if name not in added])

    def _place_spaces(self, encoder: Any) -> None:
        """Where tokenizer_config.json overrules tokenizer.json on a space before a text."""
        cutters, config = import_tokenizers().pre_tokenizers, self._config
        adds_space = config.get("add_prefix_space", bool)
        is_llama = config.get("tokenizer_class", str, "").startswith("LlamaTokenizer")
        if isinstance(encoder.pre_tokenizer, cutters.ByteLevel) and adds_space is not None:
            encoder.pre_tokenizer.add_prefix_space = adds_space
        elif (
            is_llama
            and getattr(encoder.model, "byte_fallback", False)
            and self._document("config.json").get("model_type", str) == "llama"
        ):
            scheme = "always" if config.get("legacy", bool) else "first"
            scheme = "never" if adds_space is False else scheme
            encoder.normalizer = import_tokenizers().normalizers.Sequence([])
            encoder.pre_tokenizer = cutters.Metaspace(SPACE, prepend_scheme=scheme, split=False)

    def _spelling(self, encoder: Any) -> tuple[Callable[[str], bytes], bool]:
        """How to get a token's text, and whether that puts a space before every word."""
        decoder = json.loads(encoder.decoder.__getstate__()) if encoder.decoder else {}
        kinds = {step.get("type") for step in decoder.get("decoders", [decoder])}
        if kinds == {"ByteLevel"}:
            return byte_level_text, False
        if kinds <= {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}:
            return sentence_piece_text, False
        if kinds <= {"WordPiece", None}:
            joint = decoder.get("prefix")
            return lambda token: f" {token}".removeprefix(
                f" {joint}" if joint else ""
            ).encode(), True
        found = ", ".join(sorted(map(str, kinds)))
        raise unsupported(f"tokenizer.json of {self._file.path} has the decoder {found}")


def _content(token: Any) -> str:
    """A token is written as its text, or as an object with its flags."""
    return str(token.get("content") if isinstance(token, dict) else token)
