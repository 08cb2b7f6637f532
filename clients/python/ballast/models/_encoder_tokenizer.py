"""Turns texts into tokens as sentence-transformers does: lower-cased if it says so, and cut off."""

from __future__ import annotations

import functools
import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ballast._errors import Error, invalid
from ballast.models._bert_tokenizer import BertTokenizer, is_built_in
from ballast.models._file import ModelFile, unsupported
from ballast.models._network import Backend, Text
from ballast.models._sentence_files import SentenceFiles, read_settings
from ballast.models._settings import Settings
from ballast.models._vocabulary import import_tokenizers

_CONFIG = "tokenizer_config.json"
_NO_LIMIT = 10**9  # transformers writes 10**30.


class EncoderTokenizer:
    """The vocabulary is read on first use, so token ids need no `text` extra.

    Attributes:
        max_tokens: Where texts are cut off, if anywhere.
    """

    def __init__(
        self, file: ModelFile, model: Settings, files: SentenceFiles, positions: int | None
    ) -> None:
        self._file = file
        self._lower_case = files.lower_case
        source = read_settings(file, _CONFIG).source
        values = (file.document(_CONFIG) or {}) | files.tokenizer_settings
        config = Settings(values, source)
        if "auto_map" in config:
            raise config.refusal("auto_map", "a folder's own code is never run")
        own = config.get("model_max_length", float) or config.get("max_len", float, _NO_LIMIT)
        limit = min(files.max_tokens or int(own), positions or _NO_LIMIT)
        self.max_tokens = limit if 0 < limit < _NO_LIMIT else None

        name = config.get("tokenizer_class", str) or model.get("tokenizer_class", str)
        model_type = model.need("model_type", str)
        self._build: Callable[[], Backend]
        if is_built_in(name, model_type):
            self._build = BertTokenizer(file, config, name, model_type).build
        else:
            self._build = lambda: _by_transformers(file, values, name)

    def encode(self, texts: Sequence[str] | Sequence[tuple[str, str]]) -> list[Text]:
        if not texts:
            return []
        backend = self._backend
        return [
            Text(each.ids, each.type_ids if backend.has_types else [0] * len(each))
            for each in backend.tokenizer.encode_batch(texts)
        ]

    def prompt_tokens(self, prompt: str) -> int:
        """How many tokens come before a text that follows `prompt`."""
        ids = self.encode([prompt])[0].ids
        return len(ids) - any(last in self._backend.special_ids for last in ids[-1:])

    @functools.cached_property
    def _backend(self) -> Backend:
        normalizers = import_tokenizers().normalizers
        try:
            backend = self._build()
        except (Error, ImportError):
            raise
        except Exception as error:  # The library raises no more specific kind.
            path = self._file.path
            raise invalid(
                f"cannot use tokenizer.json of {path}, or its settings: {error!r}"
            ) from error
        tokenizer = backend.tokenizer
        if self._lower_case:
            rest = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])
        tokenizer.no_padding()
        tokenizer.enable_truncation(self.max_tokens or _NO_LIMIT, direction=backend.truncation_side)
        return backend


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
        loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not loaded.is_fast:
        raise unsupported(f"{file.path} has a {type(loaded).__name__}: pass token ids")
    # Without its files, a class makes up a vocabulary of nothing but its special tokens.
    if not {"tokenizer.json", *loaded.vocab_files_names.values()} & set(file.documents):
        raise invalid(f"there is no tokenizer.json beside {file.path}: pass token ids")
    has_types = "token_type_ids" in loaded.model_input_names
    tokenizer = loaded.backend_tokenizer
    return Backend(tokenizer, loaded.truncation_side, has_types, loaded.all_special_ids)
