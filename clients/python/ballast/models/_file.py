"""A model's file or folder on the server: what it says, and the weights that go with that."""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import grpc

from ballast._client import Client
from ballast._errors import Error, invalid
from ballast._op import RoundingWeight
from ballast._program import Program
from ballast._records import Loaded
from ballast._sorted_weight import SortedWeight
from ballast._tensors import dtype_number
from ballast._weights import Progress
from ballast.v1 import weights_pb2

_Result = TypeVar("_Result")

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_FP8 = ("fp8_g32", "fp8_g128")


def unsupported(message: str) -> Error:
    return Error(grpc.StatusCode.UNIMPLEMENTED, message)


class Place(NamedTuple):
    client: Client
    device: str | None


class _Share(NamedTuple):
    """The tensors that go to one place. None listed means all."""

    place: Place
    tensors: Sequence[str] = ()


class ModelFile:
    """One version of a model: the settings read here and the weights bound here go together.

    It only looks at the file until `load` is called, so that an unusable model loads nothing.

    Attributes:
        metadata: The file's own keys and values.
        shapes, dtypes: Of each tensor, as the file has it. A quantized Linear is one, NAME.weight.
        skipped: Why each tensor of an unknown type cannot be used.
        documents: The names of the files beside the weights, such as "1_Pooling/config.json".
        settings_version: A digest of all of those, with the documents' contents.
        versions: Of each weight, by its name on the server. Empty until `load`.
    """

    def __init__(
        self,
        client: Client,
        path: str | os.PathLike[str],
        prefix: str | None = None,
        device: str | None = None,
        *,
        quantize: str | None = None,
    ) -> None:
        self.path = os.fspath(path)
        self._client = client
        self._given_prefix = prefix
        self._whole = _Share(Place(client, device))
        self._shares = [self._whole]
        self._quantize = quantize
        self._kept: set[str] = set()
        self._contents = client.load(path, device=device, validate_only=True)
        self.metadata = self._contents.metadata
        names = {tensor.name for tensor in self._contents}
        stems = (name.removesuffix("column_order") for name in names)
        # By the name that a model knows: the matrix with its columns sorted, and their order.
        self._sorted = {
            f"{stem}weight": (f"{stem}sorted_weight", f"{stem}column_order")
            for stem in stems
            if {f"{stem}sorted_weight", f"{stem}column_order"} <= names
        }
        tensors = {tensor.name: tensor for tensor in self._contents}
        for name, (matrix, order) in self._sorted.items():
            tensors[name] = tensors.pop(matrix)
            del tensors[order]
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self.dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
        self.skipped = self._contents.skipped
        self.documents = frozenset(self._contents.files)
        self.settings_version = self._contents.settings_version
        self.versions: dict[str, str] = {}
        self._orders: dict[tuple[str, str], str] = {}
        self._rounding: set[str] = set()

    def data(self, name: str) -> bytes | None:
        """A file from beside the weights, or None."""
        data = self._contents.files.get(name)
        if data == b"":
            raise invalid(f"{name} of {self.path} is empty, like an unfinished download")
        return data

    def text(self, name: str) -> str | None:
        """The same as text, with its lines ending in "\\n"."""
        if (data := self.data(name)) is None:
            return None
        try:
            return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
        except UnicodeError as error:
            raise invalid(f"{name} of {self.path} is not UTF-8 or UTF-16: {error}") from None

    def document(self, name: str) -> Any:
        """The same as JSON. config.json lacks its quantization, which the server has applied."""
        document = self._parse(name)
        if name == "config.json" and isinstance(document, dict):
            for section in (document, document.get("text_config")):
                for key in _QUANTIZATION_KEYS:
                    if isinstance(section, dict):
                        section.pop(key, None)
        return document

    @cached_property
    def has_spare_biases(self) -> bool:
        """GPTQ gives a Linear a bias of zeros even if the model has none."""
        config = self._parse("config.json")
        quantization = config.get(_QUANTIZATION_KEYS[0]) if isinstance(config, dict) else None
        return isinstance(quantization, dict) and quantization.get("quant_method") == "gptq"

    def _parse(self, name: str) -> Any:
        if (data := self.data(name)) is None:
            return None
        try:
            document = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise invalid(f"{name} of {self.path} is not JSON: {error}") from None
        if not isinstance(document, dict | list):
            raise invalid(f"{name} of {self.path} is {json.dumps(document):.40}, not a JSON object")
        return document

    def keep(self, *tensors: str) -> None:
        """Exempts tensors from `quantize`. Weights' names from before it may no longer hold."""
        tensors = tuple(tensor for tensor in tensors if tensor not in self._sorted)
        if self._quantize not in (None, "f16", "bf16") and not self._kept.issuperset(tensors):
            self._kept.update(tensors)
            self._plan_again()

    def round_to(self, dtype: str) -> None:
        """Has all floats load in 16 bits, unless the given prefix has them as they are already."""
        if self._given_prefix not in self._contents.prefixes:
            self._quantize = dtype
            self._plan_again()

    def round_activations(self) -> None:
        """Gives `fp8_activations` to the Linears of its FP8 matrices."""
        self._rounding = {name for name, dtype in self.dtypes.items() if dtype in _FP8}

    def check_rounds(self, program: Program) -> None:
        """Refuses a model to which `round_activations` made no difference."""
        if any(op.linear.fp8_activations for op in program._to_proto().ops):
            return
        kinds = {self.dtypes[name] for name, shape in self.shapes.items() if len(shape) > 1}
        has = f"{self.path} has none: its matrices are {', '.join(sorted(kinds))}"
        raise invalid(f"fp8_activations needs FP8 Linears other than routed experts, and {has}")

    @cached_property
    def prefix(self) -> str:
        """Of the weights' names. By default one that the file is loaded under, by whatever path."""
        loaded = self._planned.prefixes
        if self._given_prefix is not None:
            return self._given_prefix
        if loaded:
            return loaded[0]
        return self._quantized_prefix() if self._quantize else f"{self.path}/"

    def loaded_dtype(self, tensor: str) -> str:
        """What one of the file's tensors is on the server."""
        return self._loaded_dtypes.get(tensor) or self.dtypes[tensor]

    def weight(self, tensor: str) -> str:
        """The name on the server of one of the file's tensors."""
        if tensor not in self.shapes:
            why = self.skipped.get(tensor, "there is no such tensor")
            raise invalid(f"the model needs {tensor!r} from {self.path}, but {why}")
        if tensor not in self._sorted:
            name = self.prefix + tensor
            return RoundingWeight(name) if tensor in self._rounding else name
        matrix, order = (self.prefix + name for name in self._sorted[tensor])
        return SortedWeight.of(
            matrix, self.shapes[tensor][-1], functools.partial(self._order, order)
        )

    def has(self, tensor: str) -> bool:
        return tensor in self.shapes or tensor in self.skipped

    def optional_weight(self, tensor: str) -> str | None:
        return self.weight(tensor) if self.has(tensor) else None

    def sizes(self) -> dict[str, int]:
        """The bytes of each weight, by its name on the server."""
        return {self.prefix + tensor.name: tensor.size_bytes for tensor in self._planned}

    def share_out(self, weights: Sequence[tuple[Place, Collection[str]]]) -> None:
        """Has `load` put only these weights in each of these places, once all have the file."""
        self._shares = [
            _Share(place, sorted(name.removeprefix(self.prefix) for name in names))
            for place, names in weights
        ]
        for share in self._shares[1:]:
            self._ask(share, self.prefix, validate_only=True)

    def load(self, progress: Progress | None = None) -> None:
        """Makes sure that the server has the weights. A later call wants the same ones again."""
        versions: dict[str, str] = {}
        for index, share in enumerate(self._shares):
            for weight in self._load(share, progress and self._overall(progress, index)):
                if versions.setdefault(weight.name, weight.version) != weight.version:
                    raise self._changed("is not the same file on each server")
        if self.versions and versions != self.versions:
            raise self._changed("has changed since it was opened: open it again")
        self.versions = versions

    def bind(self, program: Program, weights: Collection[str] | None = None) -> Program:
        """Makes `program` fail rather than run with any other version of these weights, or all."""
        if not self.versions:
            self.load()
        program.bind(self.versions if weights is None else {w: self.versions[w] for w in weights})
        return program

    def retrying(self, call: Callable[[], _Result]) -> _Result:
        """`call()`, once more after loading again if the server has lost the weights."""
        try:
            return call()
        except Error as error:
            if error.reason != "weight_not_found" or error.subject not in self.versions:
                raise
        self.load()
        return call()

    def _order(self, weight: str) -> str:
        """Neighbours with equal orders use one, so their input is sorted once and they fuse."""
        if weight not in self.versions:
            return weight
        return self._orders.setdefault((weight.rsplit(".", 2)[0], self.versions[weight]), weight)

    def _plan_again(self) -> None:
        if self.versions:
            raise RuntimeError("how tensors load must be settled before load()")
        for cached in ("_planned", "_loaded_dtypes", "prefix"):
            vars(self).pop(cached, None)

    @cached_property
    def _planned(self) -> Loaded:
        """The tensors as they will be on the server."""
        return self._ask(self._whole, "", validate_only=True) if self._quantize else self._contents

    @cached_property
    def _loaded_dtypes(self) -> dict[str, str]:
        return {tensor.name: tensor.dtype for tensor in self._planned}

    def _quantized_prefix(self) -> str:
        """Such as "PATH@q8_0/", unless that is a load which kept other tensors."""
        prefix = f"{self.path}@{self._quantize}/"
        for weight in self._client.weights(prefix):
            planned = self._loaded_dtypes.get(weight.name.removeprefix(prefix), weight.dtype)
            if (weight.dtype == self._quantize) != (planned == self._quantize):
                kept = hashlib.sha256(json.dumps(sorted(self._kept)).encode()).hexdigest()
                return f"{self.path}@{self._quantize}-{kept[:8]}/"
        return prefix

    def _overall(self, progress: Progress, index: int) -> Progress:
        """Turns one share's progress into that of all."""
        sizes = {tensor.name: tensor.size_bytes for tensor in self._planned}
        shares = [sum(sizes[tensor] for tensor in share.tensors) for share in self._shares]
        before, after = sum(shares[:index]), sum(shares[index + 1 :])
        return lambda done, total: progress(before + done, before + total + after)

    def _load(self, share: _Share, progress: Progress | None) -> Loaded:
        try:
            return self._ask(share, self.prefix, progress, validate_only=False)
        except Error as error:
            if error.code is not grpc.StatusCode.PERMISSION_DENIED:
                raise
            return self._already_loaded(share, error)

    def _already_loaded(self, share: _Share, refusal: Error) -> Loaded:
        """For a token that may not load: the server's weights, if they are the file's as it is."""
        weights = self._ask(share, self.prefix, validate_only=True)
        if all(weight.version for weight in weights):
            return weights
        if self.prefix in weights.prefixes:
            raise self._changed("has changed since it was loaded, and this token may not load it")
        raise refusal

    def _ask(
        self, share: _Share, prefix: str, progress: Progress | None = None, *, validate_only: bool
    ) -> Loaded:
        client, device = share.place
        request = weights_pb2.LoadWeightsRequest(
            path=self.path,
            prefix=prefix,
            tensors=share.tensors,
            devices=[device] if device else [],
            validate_only=validate_only,
            quantize=dtype_number(self._quantize),
            keep=sorted(self._kept),
            must_fit=True,
            settings_version=self.settings_version,
        )
        return client._load(request, progress)

    def _changed(self, how: str) -> Error:
        code = grpc.StatusCode.FAILED_PRECONDITION
        return Error(code, f"{self.path} {how}", "source_changed", self.path)
