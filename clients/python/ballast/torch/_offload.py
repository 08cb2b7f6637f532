"""Runs a PyTorch model's `nn.Linear` layers on a server."""

from __future__ import annotations

from typing import Any, TypeVar

import torch

from ballast import _quantize, _tensors, _weights
from ballast._client import Client
from ballast._errors import invalid

_Module = TypeVar("_Module", bound=torch.nn.Module)


class _Forward(torch.autograd.Function):
    """Makes a backward pass fail, where it would otherwise stop here without a word."""

    @staticmethod
    def forward(_: Any, x: Any, layer: RemoteLinear) -> Any:
        return layer.client.linear(x, layer.weight_name, layer.bias_name, device=layer.device)

    @staticmethod
    def backward(_: Any, *gradients: Any) -> Any:
        raise RuntimeError("an offloaded layer has no gradient")


class _Placeholder(torch.Tensor):
    """An empty tensor, for models that ask a layer's weight for its dtype or device.

    Being a subclass turns off PyTorch's fused paths, which would read the weight itself.
    """


class RemoteLinear(torch.nn.Module):
    """Stands in for an `nn.Linear`, for inference."""

    def __init__(
        self,
        layer: Any,
        client: Client,
        weight_name: str,
        bias_name: str | None,
        device: str | None,
    ) -> None:
        super().__init__()
        self.client = client
        self.weight_name = weight_name
        self.bias_name = bias_name
        self.device = device
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.training = layer.training
        empty = layer.weight.detach().new_empty(0).as_subclass(_Placeholder)
        self.register_buffer("weight", empty, persistent=False)
        self.register_buffer("bias", None if bias_name is None else empty, persistent=False)

    def forward(self, x: Any) -> Any:
        return _Forward.apply(x, self)

    def extra_repr(self) -> str:
        return f"{self.in_features} to {self.out_features}, {self.weight_name}"


class _Uploader:
    """Names each weight by its checksum, so that the server holds one copy for all its clients."""

    def __init__(self, client: Client, prefix: str, device: str | None) -> None:
        self._client = client
        self._prefix = prefix
        self._device = device
        self._held: set[str] = set()

    def upload(self, parameter: Any, quantize: str | None = None) -> str:
        array = _tensors.as_value(parameter)
        if quantize and array.shape[-1] % _quantize.BLOCK_VALUES == 0:
            described = _weights.describe(*_quantize.quantize(array, quantize))
        else:
            described = _weights.describe(array, None, None)
        name = self._prefix + _weights.checksum(*described)
        if name not in self._held:
            self._client.upload(name, *described, device=self._device, reuse=True)
            self._held.add(name)
        return name


def offload(
    module: _Module,
    client: Client,
    quantize: str | None = None,
    *,
    prefix: str = "torch/",
    device: str | None = None,
) -> _Module | RemoteLinear:
    """Replaces the `nn.Linear` layers of `module` in place, and returns it.

    A weight that the server has is not sent again. Subclasses of `nn.Linear` stay local, since they
    compute something else or, as in `nn.MultiheadAttention`, are never called. If an upload fails,
    `module` is left as it was.

    Args:
        quantize: "q8_0" or "q4_0", for the layers whose `in_features` is a multiple of 32.
        prefix: Of the weights' names, which end in their checksums.
    """
    if quantize not in (None, *_quantize.FORMATS):
        raise invalid(f"cannot quantize to {quantize!r}, only to {' or '.join(_quantize.FORMATS)}")
    uploader = _Uploader(client, prefix, device)

    def remote(layer: Any) -> RemoteLinear:
        bias = None if layer.bias is None else uploader.upload(layer.bias)
        return RemoteLinear(layer, client, uploader.upload(layer.weight, quantize), bias, device)

    layers = {each: remote(each) for each in module.modules() if type(each) is torch.nn.Linear}
    if module in layers:
        return layers[module]
    for name, layer in list(module.named_modules(remove_duplicate=False)):
        if layer in layers:
            parent, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(parent), attribute, layers[layer])
    return module
