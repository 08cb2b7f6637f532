"""Takes a module's arguments and results apart into tensors, and puts them together again."""

from __future__ import annotations

import enum
import inspect
import io
import pickle
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree

from ballast._errors import invalid

_SETTINGS = (type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device)
_HELD_BY_REFERENCE = (type, types.FunctionType)


class Arguments:
    """The arguments of one call, by the names that `forward` has for them.

    Attributes:
        given: The positional ones first. Those for `*args` are one tuple.
        tensors: Each tensor in them, by a name such as "batch['ids']".
    """

    def __init__(
        self, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._positional = signature.bind_partial(*args)
        signature.bind(*args, **kwargs)
        self.given = {**self._positional.arguments, **kwargs}
        paths, self._structure = _pytree.tree_flatten_with_path(self.given)
        self._leaves = {path[0].key + _pytree.keystr(path[1:]): leaf for path, leaf in paths}
        self.tensors = {k: x for k, x in self._leaves.items() if isinstance(x, torch.Tensor)}

    def call(self, module: Any, tensors: Sequence[Any]) -> Any:
        """Calls the module with these in place of `self.tensors`."""
        leaves = self._leaves | dict(zip(self.tensors, tensors, strict=True))
        given = _pytree.tree_unflatten(leaves.values(), self._structure)
        positional = self._positional.signature.bind_partial()
        positional.arguments.update({name: given.pop(name) for name in self._positional.arguments})
        return module(*positional.args, **given)

    def forget_values(self) -> None:
        """For an example, which need not keep its tensors alive."""
        self.tensors = {name: x.to("meta") for name, x in self.tensors.items()}
        self._leaves |= self.tensors
        self.given.clear()
        self._positional.arguments.clear()

    def tensors_like(self, example: Arguments) -> list[Any]:
        """The tensors in the example's order, if all else is as it was there."""
        if self.tensors.keys() != example.tensors.keys():
            wanted, found = [*example.tensors], [*self.tensors]
            raise invalid(f"the module was compiled for the tensors {wanted}, not {found}")
        for name in (self._leaves.keys() | example._leaves.keys()) - self.tensors.keys():
            now, then = self._setting(name), example._setting(name)
            if now is not then and (type(now) is not type(then) or now != then):
                raise invalid(f"the module was compiled for {name} = {then!r}, not {now!r}")
        return [self.tensors[name] for name in example.tensors]

    def refuse_objects(self) -> None:
        """What is not a tensor becomes part of the program, so it must not hide one, or change."""
        for name, x in self._leaves.items():
            if not isinstance(x, (torch.Tensor, *_SETTINGS)):
                allowed = "tensors, numbers and text, or lists, tuples and dicts of those"
                raise invalid(f"{name} is a {type(x).__name__}, but arguments are {allowed}")

    def _setting(self, name: str) -> Any:
        parameter = self._positional.signature.parameters.get(name)
        return self._leaves.get(name, parameter and parameter.default)


class Result:
    """Whatever a module returned, with holes where its tensors and open sizes were."""

    def __init__(self) -> None:
        self._pickled = b""
        self._kept: list[Any] = []

    def take_apart(self, result: Any) -> list[Any]:
        taken: dict[int, tuple[int, Any]] = {}
        kept = self._kept = []

        class Pickler(pickle.Pickler):
            def persistent_id(self, x: Any) -> tuple[bool, int] | None:
                if isinstance(x, torch.Tensor | torch.SymInt):
                    return True, taken.setdefault(id(x), (len(taken), x))[0]
                if isinstance(x, _HELD_BY_REFERENCE):
                    kept.append(x)
                    return False, len(kept) - 1
                return None

        file = io.BytesIO()
        Pickler(file).dump(result)
        self._pickled = file.getvalue()
        return [x for _, x in taken.values()]

    def put_together(self, values: Sequence[Any]) -> Any:
        kept = self._kept

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: tuple[bool, int]) -> Any:
                return (values if place[0] else kept)[place[1]]

        return Unpickler(io.BytesIO(self._pickled)).load()
