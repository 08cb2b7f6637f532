"""The benchmark's output."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike


class Figures(dict[str, float]):
    """Prints each figure as it comes, and keeps it by name."""

    def __init__(self) -> None:
        super().__init__()
        self._checks: list[Callable[[], None]] = []

    @contextmanager
    def checking(self, check: Callable[[], None]) -> Iterator[None]:
        """Calls `check` before each figure that is added meanwhile, and at the end."""
        self._checks.append(check)
        try:
            yield
            check()
        finally:
            self._checks.remove(check)

    def add(self, name: str, value: float, seconds: ArrayLike | None = None) -> None:
        for check in self._checks:
            check()
        self[name] = value
        line = f"{name} {value:.5g}"
        if seconds is not None:
            median, tail = np.percentile(np.asarray(seconds), [50, 99]) * 1e3
            line += f" p50={median:.4g}ms p99={tail:.4g}ms"
        print(line, flush=True)

    def add_ratio(self, name: str, numerator: str, denominator: str) -> None:
        """Unless one of the two was not measured, or there is nothing to divide by."""
        if numerator in self and self.get(denominator, 0) > 0:
            self.add(name, self[numerator] / self[denominator])
