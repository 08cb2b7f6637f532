"""Runs a whole PyTorch module on a server, as one program."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ballast._client import Client
from ballast._errors import Error, invalid
from ballast.torch._dynamic_shapes import openings
from ballast.torch._structure import Arguments
from ballast.torch._traced_module import TracedModule, sendable, trace_module
from ballast.torch._upload import Upload, check_format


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
        self, traces: Sequence[TracedModule], signature: inspect.Signature, example: Arguments
    ) -> None:
        super().__init__()
        self.training = False
        self._traces = traces
        self._signature = signature
        self._example = example

    def __deepcopy__(self, _: object) -> RemoteModule:
        return RemoteModule(self._traces, self._signature, self._example)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = Arguments(self._signature, args, kwargs).tensors_like(self._example)
        traced = self._trace_for(tensors)
        results = traced.run(tensors)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            results = [
                _WithoutGradient.apply(y, *tensors) if torch.is_tensor(y) else y for y in results
            ]
        return traced.result.put_together(results)

    def _trace_for(self, tensors: Sequence[Any]) -> TracedModule:
        """One that is right for these tensors. The error says why the general one is not."""
        for (name, example), tensor in zip(self._example.tensors.items(), tensors, strict=True):
            if tensor.dtype != example.dtype:
                raise invalid(f"{name} is {tensor.dtype}, but was compiled for {example.dtype}")
        errors = []
        for traced in self._traces:
            try:
                traced.sizes.check([tensor.shape for tensor in tensors], [*self._example.tensors])
            except Error as error:
                errors.append(error)
            else:
                return traced
        raise errors[0]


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
    traces = trace_module(module, example, openings(dynamic_shapes, example))
    weights = {key: tensor for traced in traces for key, tensor in traced.weights.items()}
    upload = Upload(
        client,
        {key: sendable(tensor) for key, tensor in weights.items()},
        type(module).__name__,
        quantize=quantize,
        matrices={key for traced in traces for key in traced.matrices},
        device=device,
    )
    for traced in traces:
        traced.register(upload)
    example.forget_values()
    return RemoteModule(traces, signature, example)
