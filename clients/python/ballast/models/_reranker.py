"""Scores documents against a query with a cross-encoder."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from ballast._client import Client
from ballast._errors import invalid
from ballast._program import Program
from ballast._weights import Progress
from ballast.models._file import unsupported
from ballast.models._text_model import BATCH_TOKENS, TextModel, checked, listed


class Reranker:
    """A cross-encoder's Hugging Face folder of safetensors on the server.

    Args:
        prefix, dtype, quantize, traced, batch_tokens, progress: As for `Encoder`.

    Attributes:
        max_tokens: Where a query and a document together are cut off, the longer one first.
        prompts: The folder's, by name.
        program: From a pair's tokens and their types to "scores" [pairs, 1].
    """

    def __init__(
        self,
        client: Client,
        path: str | os.PathLike[str],
        *,
        prefix: str | None = None,
        device: str | None = None,
        dtype: str | None = None,
        quantize: str | None = None,
        traced: bool | None = None,
        batch_tokens: int = BATCH_TOKENS,
        progress: Progress | None = None,
    ) -> None:
        self._model = model = TextModel(client, path, prefix, device, quantize, batch_tokens)
        _refuse_other_jobs(model)
        model.open(dtype, classifies=True, traced=traced)
        if modules := model.sentence_files.modules:
            raise unsupported(f"{model.file.path} has the module {modules[0].kind} after its model")
        if (labels := model.network.width) != 1:
            raise invalid(f"{model.file.path} gives {labels} labels for a pair, not one score")
        self.max_tokens: int | None = model.tokenizer.max_tokens
        self.prompts: dict[str, str] = model.sentence_files.prompts
        self._programs: dict[frozenset[str], Program] = {}
        model.load(progress)
        self.program: Program = self._program(model.network.inputs)

    def score(
        self,
        query: str,
        documents: Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        progress: Progress | None = None,
    ) -> NDArray[np.float32]:
        """One logit a document: the higher, the better it answers. It needs the `text` extra.

        A prompt goes before the query: by default the folder's default one, if it has any.
        `progress` is as for `Encoder.embed`.
        """
        model = self._model
        query = checked(model.sentence_files.prompt(prompt_name, prompt)) + checked(query)
        pairs = [(query, checked(document)) for document in listed(documents, "score")]
        return model.run(self._program, pairs, model.tokenizer.encode, 1, progress)[:, 0]

    def _program(self, inputs: Collection[str]) -> Program:
        key = frozenset(inputs)
        if key not in self._programs:
            p = Program()
            p.output(scores=self._model.network.logits(p, inputs))
            self._programs[key] = self._model.bind(p)
        return self._programs[key]


def _refuse_other_jobs(model: TextModel) -> None:
    """Any other model would need a scoring head that nobody has trained."""
    path, architecture = model.file.path, model.architecture
    if architecture.endswith("ForCausalLM"):
        raise unsupported(f"{path} is a {architecture}, which has no head that scores a pair")
    if not model.is_classifier:
        what = model.sentence_files.kind or architecture or "bare encoder"
        raise invalid(f"{path} is a {what}, not a cross-encoder: for embeddings, use Encoder")
