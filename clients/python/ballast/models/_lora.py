"""What an adapter's files mean. Each key and tensor is applied, has no effect, or is refused."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ballast._errors import invalid
from ballast.models._adapter_files import CONFIG, AdapterFiles
from ballast.models._file import unsupported
from ballast.models._settings import Settings

_IDLE_KEYS = (
    # Where it came from.
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "runtime_config"),
    # Training, and how the matrices began.
    *("inference_mode", "lora_dropout", "megatron_core", "velora_config", "eva_config"),
    *("loftq_config", "corda_config", "astra_config", "lora_ga_config", "qalora_group_size"),
    # The tensors tell.
    *("bias", "lora_bias", "modules_to_save", "fan_in_fan_out", "layers_pattern"),
)
# These must be absent, false or empty.
_REFUSED_KEYS = {
    "use_dora": "DoRA rescales each row of the base weights: merge the adapter",
    "use_qalora": "QA-LoRA is not supported",
    "use_bdlora": "block-diagonal matrices are not supported",
    "alora_invocation_tokens": "an adapter applies to every token",
    "layer_replication": "an adapter cannot add layers",
    "trainable_token_indices": "single rows of the embeddings cannot be replaced",
    "target_parameters": "only Linear and Embedding modules can have an adapter",
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")

_PEFT_FACTOR = re.compile(
    r"(.+)\.lora_(A|B|embedding_A|embedding_B)(?:\.default)?(\.weight|\.bias|)"
)
_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")


class Factors(NamedTuple):
    """A matrix [n, k] gains scale b a. A table [k, n] gains its transpose."""

    a: NDArray[Any]
    b: NDArray[Any]
    scale: float
    is_for_table: bool
    bias: NDArray[Any] | None = None


class Lora(NamedTuple):
    """Both mappings go by the names of the tensors that the adapter was trained on."""

    name: str
    architecture: str | None
    """Of a GGUF file. None for PEFT."""
    factors: Mapping[str, Factors]
    replacements: Mapping[str, NDArray[Any]]


def read_lora(files: AdapterFiles) -> Lora:
    lora = _read_gguf(files) if files.is_gguf else _read_peft(files)
    if not lora.factors:
        raise invalid(f"{files.name} has no LoRA matrices")
    return lora


def _read_gguf(files: AdapterFiles) -> Lora:
    keys = Settings(files.settings, files.name, "adapter.")
    if keys.need("type", str) != "lora":
        raise keys.refusal("type", "only 'lora' is supported")
    alpha = keys.get("lora.alpha", float, 0.0)
    keys.ignore("lora.task_name", "lora.prompt_prefix")
    keys.finish()
    pairs: defaultdict[str, dict[str, NDArray[Any]]] = defaultdict(dict)
    replacements = {}
    for name, tensor in files.tensors.items():
        if name.endswith((".lora_a", ".lora_b")):
            pairs[name[: -len(".lora_a")]][name[-1].upper()] = tensor
        else:
            replacements[name] = tensor
    factors = {}
    for name, pair in pairs.items():
        is_for_table = name == "token_embd.weight"
        a, b = _matrices(files, name, pair, a_is_transposed=is_for_table)
        factors[name] = Factors(a, b, alpha / len(a) if alpha else 1.0, is_for_table)
    architecture = Settings(files.settings, files.name).need("general.architecture", str)
    return Lora(files.name, architecture, factors, replacements)


def _read_peft(files: AdapterFiles) -> Lora:
    config = _PeftConfig(Settings(files.settings, f"{CONFIG} of {files.name}"))
    modules: defaultdict[tuple[str, bool], dict[str, NDArray[Any]]] = defaultdict(dict)
    replacements = {}
    for stored, tensor in files.tensors.items():
        name = stored.removeprefix("base_model.model.")
        if match := _PEFT_FACTOR.fullmatch(name):
            module, role, kind = match.groups()
            modules[module, len(role) > 1][role[-1] + " bias" * (kind == ".bias")] = tensor
        elif ".original_module." not in name:  # What a saved module stands in for.
            replacements[_WRAPPERS.sub("", name)] = tensor
    factors = {}
    for (module, is_for_table), parts in modules.items():
        bias = parts.pop("B bias", None)
        a, b = _matrices(files, module, parts)
        if bias is not None and bias.shape != b.shape[:1]:
            raise invalid(f"{module} of {files.name} has {len(b)} rows, and a bias of {bias.shape}")
        factors[f"{module}.weight"] = Factors(
            a, b, config.scale(module, len(a)), is_for_table, bias
        )
    config.check_tying([*factors, *replacements])
    return Lora(files.name, None, factors, replacements)


def _matrices(
    files: AdapterFiles, name: str, parts: Mapping[str, NDArray[Any]], a_is_transposed: bool = False
) -> tuple[NDArray[Any], NDArray[Any]]:
    if parts.keys() != {"A", "B"}:
        raise invalid(f"{name} of {files.name} has LoRA's {' and '.join(parts)}, not its A and B")
    a, b = parts["A"].T if a_is_transposed else parts["A"], parts["B"]
    shapes = f"{name} of {files.name} has A {list(a.shape)} and B {list(b.shape)}"
    if (a.ndim, b.ndim) != (2, 2):
        raise unsupported(f"{shapes}: only a plain Linear or the embeddings can have an adapter")
    if len(a) != b.shape[1] or not len(a):
        raise invalid(f"{shapes}, which do not multiply")
    return a, b


class _PeftConfig:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        settings.choice("peft_type", "LORA")
        settings.choice("task_type", "CAUSAL_LM")
        for key, why in _REFUSED_KEYS.items():
            if settings.get(key, object):
                raise settings.refusal(key, why)
        if settings.get("init_lora_weights", object, True) not in _PLAIN_STARTS:
            how = "convert it to a plain LoRA adapter, or merge it"
            raise settings.refusal("init_lora_weights", f"that changes the base weights too: {how}")
        self._rank = settings.positive("r", int)
        self._alpha = settings.need("lora_alpha", float)
        self._is_stabilized = settings.get("use_rslora", bool, False)
        self._ranks = settings.section("rank_pattern")
        self._alphas = settings.section("alpha_pattern")
        self._ties = settings.get("ensure_weight_tying", bool, False)
        self._targets = settings.get("target_modules", object)
        self._excluded = settings.get("exclude_modules", object)
        layers = settings.get("layers_to_transform", object, [])
        self._layers = layers if isinstance(layers, list) else [layers]
        self._ranks.ignore("*")
        self._alphas.ignore("*")
        settings.ignore(*_IDLE_KEYS)
        settings.finish()

    def scale(self, module: str, rank: int) -> float:
        source = self._settings.source
        try:
            left_out_by = self._left_out_by(module)
            stated = self._ranks.get(self._pattern(self._ranks, module), int, self._rank)
            alpha = self._alphas.get(self._pattern(self._alphas, module), float, self._alpha)
        except (re.error, TypeError) as error:
            raise invalid(f"{source} has a malformed pattern of modules: {error}") from None
        if left_out_by:
            raise invalid(f"{left_out_by} in {source} leaves out {module}, which has matrices")
        if stated != rank:
            raise invalid(
                f"{source} gives {module} the rank {stated}, and its matrices have {rank}"
            )
        return alpha / (math.sqrt(rank) if self._is_stabilized else rank)

    def check_tying(self, tensors: list[str]) -> None:
        if self._ties and any(".layers." not in name and "norm" not in name for name in tensors):
            raise self._settings.refusal("ensure_weight_tying", "it is not supported")

    def _left_out_by(self, module: str) -> str | None:
        def names(patterns: Any) -> bool:
            if isinstance(patterns, str):
                return patterns.lower() == "all-linear" or bool(re.fullmatch(patterns, module))
            return any(f".{module}".endswith(f".{each}") for each in patterns)

        if self._targets and not names(self._targets):
            return "target_modules"
        if self._excluded and names(self._excluded):
            return "exclude_modules"
        indices = {int(part) for part in module.split(".") if part.isdecimal()}
        is_named_whole = isinstance(self._targets, list) and module in self._targets
        if self._layers and not is_named_whole and indices.isdisjoint(self._layers):
            return "layers_to_transform"
        return None

    @staticmethod
    def _pattern(patterns: Settings, module: str) -> str:
        """The first that matches the end of the module's path, from a dot on."""
        matching = (key for key in patterns.as_dict() if re.match(rf"(.*\.)?({key})$", module))
        return next(matching, module)
