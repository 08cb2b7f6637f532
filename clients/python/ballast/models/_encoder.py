"""Sentence embeddings: packed batches with no padding, pooled on the server."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ballast._client import Client
from ballast._errors import invalid
from ballast._program import Program
from ballast._weights import Progress
from ballast.models._bert import Bert
from ballast.models._file import ModelFile, unsupported
from ballast.models._tokenizer import import_tokenizers

# By sentence-transformers' two spellings of each.
_POOLINGS = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "first",
    "cls_token": "first",
    "lasttoken": "last",
}
_MODULES = ("Transformer", "Pooling", "Normalize")


def _configured_pooling(file: ModelFile) -> str:
    config = file.document("1_Pooling/config.json") or {}
    flags = [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
    mode = config.get("pooling_mode") or "+".join(f.removeprefix("pooling_mode_") for f in flags)
    if mode and str(mode) not in _POOLINGS:
        raise unsupported(f"{file.path} pools by {mode}, not by mean, first or last token")
    return _POOLINGS[mode or "mean"]


def _ends_in_normalize(file: ModelFile) -> bool:
    modules = [each["type"].rpartition(".")[2] for each in file.document("modules.json") or []]
    if unknown := [module for module in modules if module not in _MODULES]:
        raise unsupported(f"{file.path} has the module {unknown[0]}, not {', '.join(_MODULES)}")
    return "Normalize" in modules


class Encoder:
    """A BERT, RoBERTa, XLM-RoBERTa or DistilBERT folder of safetensors on the server.

    Args:
        prefix, progress: As for `CausalLM`.
        pooling: "mean", "first" or "last". By default as the folder's sentence-transformers files
            say, or else the mean.
        normalize: Scale embeddings to length 1. By default as those files say, or else not.
        batch_tokens: The most tokens that one request carries.

    Attributes:
        width: Of an embedding.
        max_tokens: Where texts are cut off.
        program: From "tokens" [tokens], divided by lengths, to "embeddings" [sequences, width].
    """

    def __init__(
        self,
        client: Client,
        path: str | os.PathLike[str],
        *,
        prefix: str | None = None,
        device: str | None = None,
        pooling: str | None = None,
        normalize: bool | None = None,
        batch_tokens: int = 4096,
        progress: Progress | None = None,
    ) -> None:
        self._client = client
        self._device = device
        self._batch_tokens = batch_tokens
        self._file = file = ModelFile(client, path, prefix, device)
        self._model = Bert(file)
        self._settings = file.document("sentence_bert_config.json") or {}
        self.width: int = self._model.width
        longest = self._model.max_tokens
        self.max_tokens: int = min(self._settings.get("max_seq_length") or longest, longest)

        self.program = p = Program()
        pooled = p.pool(pooling or _configured_pooling(file), self._model.hidden_states(p))
        configured = _ends_in_normalize(file)
        if configured if normalize is None else normalize:
            pooled = p.normalize("l2", pooled, eps=1e-12)
        p.output(embeddings=pooled)
        file.load(progress)

    def embed(self, texts: Iterable[str | Sequence[int]]) -> NDArray[np.float32]:
        """[texts, width]. Each is a string, which needs the `text` extra, or token ids."""
        if isinstance(texts, str):
            raise invalid("embed takes a list of texts, not one string")
        rows = [np.empty((0, self.width), np.float32)]
        for batch in self._batches(map(self._token_ids, texts)):
            outputs = self._client.run(
                self.program,
                {"tokens": [token for sequence in batch for token in sequence]},
                lengths=[len(sequence) for sequence in batch],
                position=self._model.first_position,
                device=self._device,
            )
            rows.append(outputs["embeddings"])
        return np.concatenate(rows)

    def _token_ids(self, text: str | Sequence[int]) -> Sequence[int]:
        if isinstance(text, str):
            lower = self._settings.get("do_lower_case")
            return list(self._tokenizer.encode(text.lower() if lower else text).ids)
        if len(text) > self._model.max_tokens:
            raise invalid(f"{len(text)} tokens are more than the model's {self._model.max_tokens}")
        return text

    def _batches(self, sequences: Iterable[Sequence[int]]) -> Iterator[list[Sequence[int]]]:
        batch: list[Sequence[int]] = []
        tokens = 0
        for sequence in sequences:
            if batch and tokens + len(sequence) > self._batch_tokens:
                yield batch
                batch, tokens = [], 0
            batch.append(sequence)
            tokens += len(sequence)
        if batch:
            yield batch

    @functools.cached_property
    def _tokenizer(self) -> Any:
        definition = self._file.document("tokenizer.json")
        if definition is None:
            raise invalid(f"there is no tokenizer.json beside {self._file.path}: pass token ids")
        tokenizer = import_tokenizers().Tokenizer.from_str(json.dumps(definition))
        tokenizer.no_padding()
        tokenizer.enable_truncation(self.max_tokens)
        return tokenizer
