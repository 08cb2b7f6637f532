"""Reads `dynamic_shapes`, which has the form that `torch.export` gives it.

Its ranges are not handed to `torch.export`, which refuses one that is wider than the module allows,
as a `Dim` without a maximum usually is. The trace finds the module's range, and both are applied.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ballast._errors import invalid
from ballast.torch._structure import Arguments

_UNBOUNDED = 2**40


class Opening(NamedTuple):
    """What the caller asks of an open axis."""

    name: str | None  # Axes of one name have one size.
    least: int
    most: int | None
    is_required: bool


def openings(dynamic_shapes: Any, arguments: Arguments) -> list[dict[int, Opening]]:
    """For each of the arguments' tensors, by axis."""
    if isinstance(dynamic_shapes, Sequence):
        if len(dynamic_shapes) > len(arguments.given):
            count = len(arguments.given)
            raise invalid(f"dynamic_shapes has {len(dynamic_shapes)} entries for {count} arguments")
        dynamic_shapes = dict(zip(arguments.given, dynamic_shapes, strict=False))
    return list(_walk(arguments.given, dynamic_shapes, "dynamic_shapes"))


def _walk(value: Any, entry: Any, place: str) -> Iterator[dict[int, Opening]]:
    if isinstance(value, torch.Tensor):
        axes = _entries(entry, range(-value.dim(), value.dim()), place).items()
        found = {axis % value.dim(): _opening(dim, f"{place}[{axis}]") for axis, dim in axes}
        yield {axis: opening for axis, opening in found.items() if opening}
    elif isinstance(value, Mapping | list | tuple):
        items = value if isinstance(value, Mapping) else dict(enumerate(value))
        entries = _entries(entry, items.keys(), place)
        for key, item in items.items():
            yield from _walk(item, entries.get(key), f"{place}[{key!r}]")
    elif entry is not None:
        raise invalid(f"{place} is about a {type(value).__name__}: only a tensor has open axes")


def _entries(entry: Any, keys: Any, place: str) -> Mapping[Any, Any]:
    if not isinstance(entry, Mapping | list | tuple | None):
        raise invalid(f"{place} is {entry!r}, not a dict, a list or None")
    entries = entry if isinstance(entry, Mapping) else dict(enumerate(entry or ()))
    if unknown := [key for key in entries if key not in keys]:
        raise invalid(f"{place} has an entry for {unknown[0]!r}, which the example lacks")
    return entries


def _opening(dim: Any, place: str) -> Opening | None:
    kind = getattr(getattr(dim, "type", None), "name", None)  # Of Dim.AUTO and its like.
    if dim is None or isinstance(dim, int) or kind == "STATIC":
        return None
    if kind is None and not isinstance(dim, torch.export.Dim):
        raise invalid(f"{place} is {dim!r}, not a torch.export.Dim or None")
    most = None if dim.max is None or dim.max > _UNBOUNDED else int(dim.max)
    return Opening(None if kind else dim.__name__, int(dim.min or 0), most, kind != "AUTO")
