"""From tokens' states to an embedding: sentence-transformers' Pooling and the modules after it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ballast._errors import invalid
from ballast._program import Program, Value
from ballast.models._file import ModelFile, unsupported
from ballast.models._network import States
from ballast.models._sentence_files import Module, read_settings
from ballast.models._settings import Settings

_Step: TypeAlias = Callable[[Program, Value], Value]

# Each mode, with its key in the old layout. That joins their results in this order.
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_POOLINGS = {"mean": "mean", "first": "cls", "last": "lasttoken", "max": "max"}
_PLAIN = {mode: kind for kind, mode in _POOLINGS.items()}
_ACTIVATIONS = {
    "Tanh": "tanh",
    "Identity": None,
    "GELU": "gelu",
    "ReLU": "relu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}
_EMBEDDING = "sentence_embedding"
_TINY = 1e-9
_HUGE = 1e38


def _normalize(p: Program, x: Value) -> Value:
    return p.normalize("l2", x, eps=1e-12)


class SentenceHead:
    """Reads the modules' files when it is made, and adds their ops to any number of programs.

    Args:
        open_part: Opens the weights in one of the folder's folders.
        pooling: One of `Encoder`'s, to take the place of the folder's.

    Attributes:
        width: Of an embedding.
        includes_prompt: Whether a prompt's tokens are pooled with the text's.
    """

    def __init__(
        self,
        file: ModelFile,
        modules: Sequence[Module],
        width: int,
        open_part: Callable[[str], ModelFile],
        pooling: str | None,
    ) -> None:
        if pooling is not None and pooling not in _POOLINGS:
            raise invalid(f"unknown pooling {pooling!r}: choose from {', '.join(_POOLINGS)}")
        self._file = file
        self._open_part = open_part
        self._steps: list[_Step] = []
        self._modes: list[str] = []
        self.includes_prompt = True
        self.width = width
        if modules and modules[0].kind == "Pooling":
            self._read_pooling(self._settings(modules[0], needed=True))
            modules = modules[1:]
        if pooling is not None:
            self._modes = [_POOLINGS[pooling]]
        if not self._modes:
            found = modules[0].kind if modules else "nothing"
            raise unsupported(f"modules.json of {file.path} has {found} where Pooling belongs")
        self.width *= len(self._modes)
        for module in modules:
            self._read_module(module)

    def end_with(self, width: int | None, normalize: bool | None) -> None:
        """Cuts embeddings to `width`, and then overrides the folder's last Normalize."""
        if normalize is not None and self._steps[-1:] == [_normalize]:
            self._steps.pop()
        if width is not None and width < self.width:
            self._steps.append(lambda p, x: p.slice(x, 0, width))
            self.width = width
        if normalize:
            self._steps.append(_normalize)

    def embeddings(self, p: Program, states: States, skipped: int) -> Value:
        """[texts, width], without the first `skipped` tokens of each text."""
        parts = [_pool(p, mode, states, skipped) for mode in self._modes]
        x = parts[0] if len(parts) == 1 else p.concat(parts)
        for step in self._steps:
            x = step(p, x)
        return x

    def _settings(self, module: Module, *, needed: bool) -> Settings:
        return read_settings(self._file, f"{module.folder}/config.json", needed=needed)

    def _read_pooling(self, config: Settings) -> None:
        sizes = ("embedding_dimension", "word_embedding_dimension")
        if not any(key in config for key in ("pooling_mode", *_FLAGS.values(), *sizes)):
            raise invalid(f"{config.source} names no pooling mode")
        for key in sizes:
            config.get(key, int)
        flagged = [mode for mode, key in _FLAGS.items() if config.get(key, bool)]
        modes: Any = config.get("pooling_mode", object, flagged or "mean")
        self._modes = modes if isinstance(modes, list) and modes else [modes]
        if any(mode not in list(_FLAGS) for mode in self._modes):
            raise config.refusal("pooling_mode", f"the modes are {', '.join(_FLAGS)}")
        self.includes_prompt = config.get("include_prompt", bool, True)
        config.finish()

    def _read_module(self, module: Module) -> None:
        if module.kind not in ("Normalize", "Dense", "LayerNorm", "Dropout"):
            raise unsupported(f"{self._file.path} has the module {module.kind} after its pooling")
        config = self._settings(module, needed=module.kind in ("Dense", "LayerNorm"))
        config.choice("module_input_name", _EMBEDDING)
        config.choice("module_output_name", _EMBEDDING)
        if module.kind == "Normalize":
            self._steps.append(_normalize)
        elif module.kind == "Dropout":
            config.ignore("dropout")
        else:
            weights = _Weights(self._open_part(module.folder))
            read = self._read_dense if module.kind == "Dense" else self._read_layer_norm
            self._steps.append(read(config, weights))
            weights.finish()
        config.finish()

    def _read_dense(self, config: Settings, weights: _Weights) -> _Step:
        inputs, outputs = self._input_width(config, "in_features"), config.need("out_features", int)
        weight = weights.take("linear.weight", outputs, inputs)
        bias = weights.take("linear.bias", outputs) if config.get("bias", bool, True) else None
        name = config.get("activation_function", str, "torch.nn.Tanh")
        if not name.startswith("torch.") or name.rpartition(".")[2] not in _ACTIVATIONS:
            raise config.refusal("activation_function", f"choose from {', '.join(_ACTIVATIONS)}")
        activation = _ACTIVATIONS[name.rpartition(".")[2]]
        residual = config.get("use_residual", bool, False)
        projects = residual and inputs != outputs
        projection = weights.take("residual.weight", outputs, inputs) if projects else None
        self.width = outputs

        def dense(p: Program, x: Value) -> Value:
            y = p.linear(x, weight, bias)
            y = p.elementwise(activation, y) if activation else y
            return y + (p.linear(x, projection) if projection else x) if residual else y

        return dense

    def _read_layer_norm(self, config: Settings, weights: _Weights) -> _Step:
        width = self._input_width(config, "dimension")
        weight, bias = weights.take("norm.weight", width), weights.take("norm.bias", width)
        return lambda p, x: p.normalize("layer", x, 1e-5, weight, bias)

    def _input_width(self, config: Settings, key: str) -> int:
        if config.need(key, int) != self.width:
            raise config.malformed(key, f"the width of what comes before it, {self.width}")
        return self.width


class _Weights:
    """A module's tensors, all of which must be taken."""

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        self._tensors = Settings({**file.skipped, **file.shapes}, file.path)

    def take(self, tensor: str, *shape: int) -> str:
        name = self._file.weight(tensor)
        if self._tensors.get(tensor, object) != shape:
            raise self._tensors.malformed(tensor, f"the shape in its config.json, {shape}")
        return name

    def finish(self) -> None:
        self._tensors.finish("tensor")


def _pool(p: Program, mode: str, states: States, skipped: int) -> Value:
    x, pool = states.values, states.pool
    if mode in _PLAIN and not skipped:
        return pool(_PLAIN[mode], x)

    def is_positive(whole: Value) -> Value:
        return p.elementwise("min", whole.relu(), 1.0)

    def last(each: Value) -> Value:
        return pool("last", each)

    def mean(weights: Value) -> Value:
        return pool("mean", x * weights) / p.elementwise("max", pool("mean", weights), _TINY)

    count = states.places() + (1.0 - skipped)  # Of the tokens that are pooled, up to this one.
    pooled = is_positive(count)
    if mode == "cls":  # A text that is all prompt has its first token.
        return mean(pooled - is_positive(count - 1.0)) + pool("first", x) * (1.0 - last(pooled))
    if mode == "lasttoken":
        return last(x * pooled)
    if mode == "max":
        return pool("max", x - (1.0 - pooled) * _HUGE)
    if mode == "weightedmean":
        return mean(pooled * (states.places() + 1.0))
    return mean(pooled) if mode == "mean" else mean(pooled) * last(count).relu().sqrt()
