"""A Linear layer whose weights are on a server.

It computes what the `nn.Linear` did. Whatever else needs the weights' values, or would change them,
raises an error that names `offload` and the layer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from ballast.torch._upload import Upload

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
OFFLOADED = ("weight", "bias")

# What a tensor can tell, or do, without its values.
_PROPERTIES = "device dtype is_cpu is_cuda is_meta is_nested layout ndim requires_grad shape"
_METHODS = "dim element_size is_floating_point new_empty new_full new_ones new_zeros numel size"
_WITHOUT_VALUES = (
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    torch.Tensor.__len__,
    torch.is_floating_point,
)
_CONVERSIONS = (torch.Tensor.to, torch.Tensor.type_as)


@dataclass(frozen=True)
class Placement:
    """Where a layer's weights went."""

    upload: Upload
    path: str
    """Of the layer in its module."""
    weight: str
    bias: str | None
    trainable: bool
    """Whether a backward pass could otherwise end well without reaching the layer."""

    def refuse(self, action: str) -> NoReturn:
        raise RuntimeError(
            f"cannot {action}: offload has moved the weights of {self.path or 'the layer'} to a "
            "server. Do this before offload, or name the layer in offload's skip"
        )

    def __deepcopy__(self, _: object) -> Placement:
        return self

    def __reduce__(self) -> NoReturn:
        self.refuse("pickle the module")


class _Placeholder(torch.Tensor):
    """Has a weight's shape, dtype and device, and no values.

    Being a subclass also turns off PyTorch's fused paths, which would read the weight itself.
    """

    placement: Placement

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        converts_another = function in _CONVERSIONS and not isinstance(args[0], cls)
        if function not in _WITHOUT_VALUES and not converts_another:
            operands = torch.utils._pytree.tree_leaves((args, kwargs))
            placeholder = next(each for each in operands if isinstance(each, cls))
            placeholder.placement.refuse("read or change a weight")
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    def __repr__(self) -> str:
        return f"<offloaded weight {list(self.shape)}>"


class _Forward(torch.autograd.Function):
    """Makes a backward pass fail, where it would otherwise stop here without a word."""

    @staticmethod
    def forward(context: Any, x: Any, placement: Placement, _anchor: Any) -> Any:
        context.placement, upload = placement, placement.upload
        return upload.call(
            lambda: upload.client.linear(x, placement.weight, placement.bias, device=upload.device)
        )

    @staticmethod
    def backward(context: Any, *_: Any) -> NoReturn:
        placement: Placement = context.placement
        placement.refuse("train through a layer that has no gradient")


class RemoteLinear(torch.nn.Module):
    """What `offload` turns an `nn.Linear` into, for inference."""

    _placement: Placement
    _like: Any  # An empty tensor, which follows the module's dtype and device.

    @classmethod
    def convert(cls, layer: Any, placement: Placement) -> None:
        """The layer stays the same object, so its hooks and all references to it hold."""
        layer._like = layer.weight.detach().new_empty(0)
        layer._placement = placement
        layer._parameters = {
            name: value for name, value in layer._parameters.items() if name not in OFFLOADED
        }
        layer.__class__ = cls

    @property
    def weight_name(self) -> str:
        return self._placement.weight

    @property
    def bias_name(self) -> str | None:
        return self._placement.bias

    @property
    def weight(self) -> Any:
        return self._placeholder(self.out_features, self.in_features)

    @property
    def bias(self) -> Any:
        return None if self.bias_name is None else self._placeholder(self.out_features)

    def forward(self, input: Any) -> Any:
        if input.dtype not in DTYPES or input.is_nested or input.layout != torch.strided:
            self._placement.refuse(f"compute on a {input.layout} tensor of {input.dtype}")
        if torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        anchor = torch.empty(0, requires_grad=self._placement.trainable)
        return _Forward.apply(input, self._placement, anchor)

    def extra_repr(self) -> str:
        return f"{self.in_features} to {self.out_features}, offloaded as {self.weight_name}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name in OFFLOADED:
            self._placement.refuse(f"replace a {name}")
        super().__setattr__(name, value)

    def _placeholder(self, *shape: int) -> Any:
        tensor = self._like.new_full((), math.nan).expand(shape).as_subclass(_Placeholder)
        tensor.placement = self._placement
        return tensor

    def _apply(self, convert: Callable[[Any], Any], recurse: bool = True) -> Any:
        self._like = convert(self._like)
        return super()._apply(convert, recurse)

    def _save_to_state_dict(self, *_: object) -> None:
        self._placement.refuse("take the module's state_dict, or save it")

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: object) -> None:
        refuse_loading(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)


def refuse_loading(module: Any, state: Mapping[str, Any], prefix: str, *_: object) -> None:
    """A hook of `load_state_dict`, which raises if `state` has weights of an offloaded layer."""
    for path, layer in module.named_modules(remove_duplicate=False):
        start = f"{prefix}{path}." if path else prefix
        if isinstance(layer, RemoteLinear) and any(start + name in state for name in OFFLOADED):
            layer._placement.refuse("load a state_dict")
