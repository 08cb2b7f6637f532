"""The one table from ATen's ops to the rules that lower them. The _aten_*.py files fill it.

A rule takes the op's arguments, under their names in its schema, with nodes for tensors and SymPy
expressions for open sizes. If it has the keyword `shape`, it gets that of the result too. What it
returns is cast to the result's dtype. It raises CannotLowerError for a use that it cannot lower.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

_Rule = TypeVar("_Rule", bound=Callable[..., Any])

_RULES: dict[str, Callable[..., Any]] = {}


def lowers(*names: str) -> Callable[[_Rule], _Rule]:
    """A name is an op's, such as "max", or one overload's, such as "max.dim", which comes first."""

    def register(rule: _Rule) -> _Rule:
        for name in names:
            assert name not in _RULES, name
            _RULES[name] = rule
        return rule

    return register


def rule_for(op: Any) -> Callable[..., Any] | None:
    overload = str(op).removeprefix("aten.")
    return _RULES.get(overload) or _RULES.get(overload.rpartition(".")[0])
