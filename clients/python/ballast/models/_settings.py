"""A ledger of what a model's file says, so that nothing in it is passed over in silence.

A reader takes each key that it applies, and names those that have no effect. `finish` then refuses
whatever is left.
"""

from __future__ import annotations

import fnmatch
import math
import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar, overload

from ballast._errors import Error, invalid
from ballast.models._file import unsupported

_T = TypeVar("_T")
_Default = TypeVar("_Default")
_Number = TypeVar("_Number", int, float)

_MOST_NAMED = 8
_KINDS: dict[type, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}


class Settings:
    """The keys of `values` that start with `prefix`, by the rest of their names.

    A key whose value is null counts as absent. `source` names the file in errors.
    """

    def __init__(self, values: Mapping[str, Any], source: str, prefix: str = "") -> None:
        if not isinstance(values, Mapping):
            raise invalid(f"{source} holds {reprlib.repr(values)}, not an object")
        self.source = source
        self._prefix = prefix
        self._values = {
            k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)
        }
        self._unread = {key for key, value in self._values.items() if value is not None}
        self._sections: list[Settings] = []

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def as_dict(self) -> dict[str, Any]:
        """All of it, for a ledger of its own."""
        return dict(self._values)

    @overload
    def get(self, key: str, kind: type[_T]) -> _T | None: ...
    @overload
    def get(self, key: str, kind: type[_T], default: _Default) -> _T | _Default: ...
    def get(self, key: str, kind: type[Any], default: object = None) -> Any:
        """Takes a key that the caller applies. With `object` for its kind, it may be anything."""
        self._unread.discard(key)
        value = self._values.get(key)
        if value is None:
            return default
        if kind is float and type(value) is int:
            return float(value)
        if kind not in (object, type(value)) or (kind is float and not math.isfinite(value)):
            raise self.malformed(key, _KINDS[kind])
        return value

    def need(self, key: str, kind: type[_T]) -> _T:
        """As `get`, for a key without a default."""
        value = self.get(key, kind)
        if value is None:
            raise invalid(f"{self.source} lacks the key {self._prefix}{key}")
        return value

    def positive(self, key: str, kind: type[_Number], default: _Number | None = None) -> _Number:
        """Takes a size or a rate. Without a default, it must be there."""
        value = self.need(key, kind) if default is None else self.get(key, kind, default)
        if value <= 0:
            raise self.malformed(key, "positive")
        return value

    def items(self, key: str, kind: type[_T]) -> list[_T] | None:
        """Takes a list whose items are all of one kind."""
        values = self.get(key, list)
        allowed = {float, int} if kind is float else {kind}
        if values is not None and not allowed.issuperset(map(type, values)):
            raise self.malformed(key, f"a list in which each item is {_KINDS[kind]}")
        return values

    def choice(self, key: str, *supported: _T) -> _T:
        """Takes a key, and refuses any value but these. The first is its default."""
        value: Any = self.get(key, object, supported[0])
        if value not in supported:
            raise self.refusal(key, f"only {' or '.join(map(repr, supported))} is supported")
        return supported[supported.index(value)]

    def section(self, key: str) -> Settings:
        """The object under `key`, or an empty one. `finish` covers it too."""
        values = {f"{self._prefix}{key}.{k}": v for k, v in self.get(key, dict, {}).items()}
        self._sections.append(Settings(values, self.source, f"{self._prefix}{key}."))
        return self._sections[-1]

    def ignore(self, *patterns: str) -> None:
        """Names keys that are known to have no effect on a result. Patterns may have * and ?."""
        for pattern in patterns:
            self._unread.difference_update(fnmatch.filter(self._unread, pattern))

    def finish(self, what: str = "setting") -> None:
        """Refuses the keys that were neither taken nor ignored."""
        left = self._left()
        if left:
            more = f" and {len(left) - _MOST_NAMED} more" if len(left) > _MOST_NAMED else ""
            counted = f"a {what} that is" if len(left) == 1 else f"{what}s that are"
            names = ", ".join(left[:_MOST_NAMED]) + more
            raise unsupported(f"{self.source} has {counted} not understood: {names}")

    def refusal(self, key: str, why: str) -> Error:
        """The error for a value that is well formed, but cannot be applied."""
        return unsupported(f"{self._quote(key)}: {why}")

    def malformed(self, key: str, expected: str) -> Error:
        return invalid(f"{self._quote(key)}, which is not {expected}")

    def _left(self) -> list[str]:
        own = [self._prefix + key for key in sorted(self._unread)]
        return own + [key for section in self._sections for key in section._left()]

    def _quote(self, key: str) -> str:
        return f"{self.source} has {self._prefix}{key} = {reprlib.repr(self._values.get(key))}"
