"""Mends, for the time of an export, the shapes that older releases of PyTorch get wrong."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import _meta_registrations
from torch._decomp import decompositions
from torch._subclasses import fake_impls
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false

_FIRST_KNOWN_RIGHT = "2.16"


@contextlib.contextmanager
def mended_shapes() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if torch.__version__ < _FIRST_KNOWN_RIGHT:
            slices = {torch.ops.aten.slice.Tensor: _slice}
            stack.enter_context(mock.patch.dict(fake_impls.op_implementations_dict, slices))
            layer = _with_states_like_the_first(decompositions.one_layer_lstm)
            stack.enter_context(mock.patch.object(decompositions, "one_layer_lstm", layer))
            # Theirs fixes the remainder of a pooled axis by its stride.
            stack.enter_context(
                mock.patch.object(_meta_registrations, "div_rtn", operator.floordiv)
            )
        yield


def _slice(
    _: Any, __: Any, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    """Their size of x[:2] is unknown if x may be shorter, as if it depended on its values."""
    shape, strides = [*x.shape], [*x.stride()]
    first = 0 if start is None else _inside(start, shape[dim])
    last = shape[dim] if end is None else _inside(end, shape[dim])
    offset = x.storage_offset() + first * strides[dim]
    shape[dim] = (_not_negative(last - first) + step - 1) // step
    strides[dim] *= step
    return x.as_strided(shape, strides, offset)


def _inside(index: Any, size: Any) -> Any:
    if isinstance(index, int) and index == sys.maxsize:
        return size
    if not free_unbacked_symbols(index) and index < 0:
        return _not_negative(index + size)
    if guard_or_false(index <= size):
        return index
    return size if guard_or_false(index > size) else torch.sym_min(index, size)


def _not_negative(n: Any) -> Any:
    return n if guard_or_false(n >= 0) else torch.sym_max(n, 0)


def _with_states_like_the_first(layer: Any) -> Any:
    """Their LSTM's last states have an axis too many."""

    def mended(x: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
        y, last = layer(x, first, *args, **kwargs)
        return y, tuple(state.view_as(like) for state, like in zip(last, first, strict=True))

    return mended
