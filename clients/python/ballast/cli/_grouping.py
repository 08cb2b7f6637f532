"""Weights as their users think of them: the models that they make up."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ballast._client import Client
from ballast._errors import Error
from ballast._quantize import FORMATS
from ballast._records import WeightInfo

_SUBFOLDER = re.compile(r"/\d+_\w+$")  # Of sentence-transformers, such as 2_Dense.
_ADAPTER = re.compile(r"adapters/[0-9a-f]{32}")


@dataclass(frozen=True, order=True)
class Model:
    """What one path was loaded as under one prefix, or the uploads of one module or adapter."""

    name: str
    prefix: str


def model_of(weight: WeightInfo) -> Model | None:
    prefix, slash, tensor = weight.name.rpartition("/")
    if not weight.path:  # A module's weights are named by their checksums.
        is_part = tensor == weight.sha256 or _ADAPTER.fullmatch(prefix)
        return Model(prefix, prefix + slash) if prefix and is_part else None
    path = os.path.normpath(weight.path)
    if subfolder := _SUBFOLDER.search(path):
        path, prefix = path.removesuffix(subfolder[0]), prefix.replace(subfolder[0], "")
    return Model(path, prefix + slash)


def by_model(weights: Iterable[WeightInfo]) -> dict[Model, list[WeightInfo]]:
    """Without those that belong to no model."""
    groups = defaultdict(list)
    for weight in weights:
        if model := model_of(weight):
            groups[model].append(weight)
    return dict(sorted(groups.items()))


def weight_names(client: Client, names: Iterable[str], device: str | None) -> list[str]:
    """`names`, with the weights of each model in its place. A weight's own name comes first."""
    weights = client.weights(device=device)
    known, models = {weight.name for weight in weights}, by_model(weights)
    result: list[str] = []
    for name in names:
        found = [] if name in known else _called(client, name, models)
        result += [weight.name for model in found for weight in models[model]] or [name]
    return result


def _called(client: Client, name: str, models: dict[Model, list[WeightInfo]]) -> list[Model]:
    """By their path, or else their prefix, or else another spelling of their path."""
    if not name:
        return []
    named = [model for model in models if model.name == os.path.normpath(name)]
    prefixed = [model for model in models if model.prefix in (name, f"{name}/")]
    if prefixed and not named:
        return prefixed
    firsts = _first_weights(client, name)
    return [m for m, own in models.items() if m in named or any(w.name in firsts for w in own)]


def _first_weights(client: Client, path: str) -> set[str]:
    """The name of a file's first tensor in each of its loads, however that was quantized."""
    try:
        tensors = [tensor.name for tensor in client.load(path, validate_only=True)[:1]]
        loads = [
            client.load(path, tensors=tensors, quantize=each, validate_only=True)
            for each in (None, *FORMATS)
        ]
    except Error:
        return set()
    return {prefix + tensor for load in loads for prefix in load.prefixes for tensor in tensors}
