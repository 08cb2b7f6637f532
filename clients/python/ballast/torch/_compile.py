"""Runs a whole PyTorch module on a server, as one program."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ballast._client import Client
from ballast._errors import invalid
from ballast.torch._dynamic_shapes import openings
from ballast.torch._structure import Arguments
from ballast.torch._traced_module import TracedModule
from ballast.torch._upload import check_format


class _WithoutGradient(torch.autograd.Function):
    """Makes a backward pass fail, where it would otherwise stop here without a word."""

    @staticmethod
    def forward(_: Any, result: Any, *inputs: Any) -> Any:
        return result.clone()

    @staticmethod
    def backward(_: Any, *gradients: Any) -> Any:
        raise RuntimeError("a module from ballast.torch.compile has no gradient")


class RemoteModule(torch.nn.Module):
    """Takes a module's arguments and gives its results in one round trip. Threads may share it."""

    def __init__(
        self, traced: TracedModule, signature: inspect.Signature, example: Arguments
    ) -> None:
        super().__init__()
        self.training = False
        self._traced = traced
        self._signature = signature
        self._example = example

    def __deepcopy__(self, _: object) -> RemoteModule:
        return RemoteModule(self._traced, self._signature, self._example)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._traced.result.put_together(self._run(self._checked(args, kwargs)))

    def _checked(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The call's tensors, if the program is right for them."""
        tensors = Arguments(self._signature, args, kwargs).tensors_like(self._example)
        for (name, example), tensor in zip(self._example.tensors.items(), tensors, strict=True):
            if tensor.dtype != example.dtype:
                raise invalid(f"{name} is {tensor.dtype}, but was compiled for {example.dtype}")
        self._traced.sizes.check([tensor.shape for tensor in tensors], [*self._example.tensors])
        return tensors

    def _run(self, tensors: Sequence[Any]) -> list[Any]:
        results = self._traced.run(tensors)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return [
                _WithoutGradient.apply(y, *tensors) if torch.is_tensor(y) else y for y in results
            ]
        return results


def compile(
    module: Any,
    client: Client,
    example_inputs: Any,
    dynamic_shapes: Any = None,
    quantize: str | None = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    device: str | None = None,
) -> RemoteModule:
    """Traces `module` for inference, sends its weights, and returns a module that calls the server.

    The result holds the weights as they are now. What cannot run on the server is an error.

    Args:
        example_inputs: The arguments of one call: a tuple, or a dict of keyword arguments.
        dynamic_shapes: The axes that may have other sizes, as for `torch.export.export`.
        quantize: "q8_0" or "q4_0", for the Linear layers whose input width is a multiple of 32.
        example_kwargs: Keyword arguments, beside a tuple of positional ones.
    """
    check_format(quantize)
    if not isinstance(module, torch.nn.Module):
        raise invalid(f"compile takes a torch.nn.Module, not a {type(module).__name__}")
    args, kwargs = example_inputs, dict(example_kwargs or {})
    if isinstance(args, Mapping):
        args, kwargs = (), {**example_inputs, **kwargs}
    signature = inspect.signature(module.forward)
    example = Arguments(signature, args if isinstance(args, tuple | list) else (args,), kwargs)
    example.refuse_objects()
    traced = TracedModule(module, example, openings(dynamic_shapes, example))
    traced.send(client, quantize, device)
    example.forget_values()
    return RemoteModule(traced, signature, example)
