"""Turns texts into tokens as sentence-transformers does: lower-cased if it says so, and cut off."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import json
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ballast._errors import Error, invalid
from ballast.models._bert_tokenizer import BertTokenizer, is_built_in
from ballast.models._file import ModelFile, unsupported
from ballast.models._network import Backend, Text
from ballast.models._sentence_files import SentenceFiles, read_settings
from ballast.models._settings import Settings
from ballast.models._vocabulary import import_tokenizers

_CONFIG = "tokenizer_config.json"
_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model")
_TEMPLATES = {"chat_template.jinja", "chat_template.json"}
_OUTPUTS = {"input_ids", "token_type_ids", "attention_mask"}
_NO_LIMIT = 10**9  # transformers writes 10**30.


class EncoderTokenizer:
    """The vocabulary is read on first use, so token ids need no `text` extra.

    Attributes:
        max_tokens: Where texts are cut off, if anywhere.
    """

    def __init__(self, file: ModelFile, model: Settings, files: SentenceFiles) -> None:
        self._file = file
        self._files = files
        self._lock = threading.Lock()  # Each call sets the library's limit.
        source = read_settings(file, _CONFIG).source
        values = (file.document(_CONFIG) or {}) | files.tokenizer_settings
        config = Settings(values, source)
        if "auto_map" in config:
            raise config.refusal("auto_map", "a folder's own code is never run")
        own = config.get("model_max_length", float) or config.get("max_len", float, _NO_LIMIT)
        limit = files.max_tokens or int(own)
        self.max_tokens = limit if 0 < limit < _NO_LIMIT else None
        has_template = "chat_template" in config or bool(_TEMPLATES & file.documents)
        self._is_for_chat = has_template and not files.is_listed

        name = config.get("tokenizer_class", str) or model.get("tokenizer_class", str)
        model_type = model.need("model_type", str)
        self._is_present = "tokenizer_class" in config or any(
            fnmatch.filter(file.documents, pattern) for pattern in _VOCABULARIES
        )
        self._build: Callable[[], Backend]
        if is_built_in(name, model_type):
            self._build = BertTokenizer(file, config, name, model_type).build
        else:
            self._build = lambda: _by_transformers(file, values, name)

    @property
    def has_types(self) -> bool:
        """Whether the model is told which text of a pair each token is from."""
        return self._is_present and self._backend.has_types

    def cut_at(self, count: int | None) -> None:
        """Lowers `max_tokens` to that."""
        self.max_tokens = min(filter(None, (self.max_tokens, count)), default=None)

    def encode(self, texts: Sequence[str] | Sequence[tuple[str, str]]) -> list[Text]:
        if not texts:
            return []
        if self._is_for_chat:
            raise unsupported(
                f"{self._file.path} has a chat_template, through which sentence-transformers would "
                "send each text, and no modules.json that says otherwise: pass token ids"
            )
        backend = self._backend
        with self._lock, self._blaming_the_files():
            encoded = backend.encode(texts, self.max_tokens or _NO_LIMIT)
        return [
            Text(
                np.array(ids, np.int32),
                np.array(types, np.int32) if backend.has_types else np.zeros(len(ids), np.int32),
            )
            for ids, types in encoded
        ]

    def prompt_tokens(self, prompt: str) -> int:
        """How many tokens come before a text that follows `prompt`."""
        ids = self.encode([prompt])[0].ids
        return len(ids) - any(last in self._backend.special_ids for last in ids[-1:])

    @functools.cached_property
    def _backend(self) -> Backend:
        if not self._is_present:
            raise _absent(self._file)
        normalizers = import_tokenizers().normalizers
        with self._blaming_the_files():
            backend = self._build()
        if self._files.lower_case:
            if (tokenizer := backend.tokenizer) is None:
                raise unsupported(f"the tokenizer of {self._file.path} cannot take do_lower_case")
            rest = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])
        return backend

    @contextlib.contextmanager
    def _blaming_the_files(self) -> Iterator[None]:
        try:
            yield
        except (Error, ImportError):
            raise
        except Exception as error:  # The libraries raise no more specific kind.
            path = self._file.path
            raise invalid(
                f"cannot use tokenizer.json of {path}, or its settings: {error!r}"
            ) from error


def _absent(file: ModelFile) -> Error:
    return invalid(f"there is no tokenizer.json beside {file.path}: pass token ids")


def _by_transformers(file: ModelFile, config: dict[str, Any], name: str | None) -> Backend:
    """Has `transformers` read a copy of the folder's small files."""
    try:
        import transformers
    except ImportError as error:
        raise unsupported(f"the tokenizer of {file.path}, {name}, needs transformers") from error
    if name is not None and not hasattr(transformers, name.removesuffix("Fast")):
        raise unsupported(f"{file.path} has tokenizer_class {name!r}, which transformers lacks")
    with tempfile.TemporaryDirectory() as folder:
        for document in file.documents:
            if "/" not in document:
                is_binary = document.endswith(".model")
                data = file.data(document) if is_binary else (file.text(document) or "").encode()
                Path(folder, document).write_bytes(data or b"")
        Path(folder, _CONFIG).write_text(json.dumps(config))
        loaded = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )
    # Without its files, a class makes up a vocabulary of nothing but its special tokens.
    needed = {*loaded.vocab_files_names.values()}
    if needed and not {"tokenizer.json", *needed} & file.documents:
        raise invalid(f"{file.path} has none of its tokenizer's files: {', '.join(sorted(needed))}")

    def encode(texts: Sequence[Any], limit: int) -> list[tuple[Any, Any]]:
        encoded = loaded(list(texts), truncation="longest_first", max_length=limit)
        if others := sorted(encoded.keys() - _OUTPUTS):
            raise unsupported(f"the tokenizer of {file.path} gives its model {', '.join(others)}")
        ids = encoded["input_ids"]
        return list(zip(ids, encoded.get("token_type_ids", [None] * len(ids)), strict=True))

    has_types = "token_type_ids" in loaded.model_input_names
    tokenizer = loaded.backend_tokenizer if loaded.is_fast else None
    return Backend(encode, tokenizer, has_types, loaded.all_special_ids)
