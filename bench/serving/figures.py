"""The benchmark's output."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike


class Figures(dict[str, float]):
    """Prints each figure as it comes, and keeps it by name.

    It also writes it into `tsv`, in place of any earlier row of that name.
    """

    def __init__(self, tsv: Path | None = None) -> None:
        super().__init__()
        self._tsv = tsv
        self._checks: list[Callable[[], None]] = []
        self._write("line", "value", "p50_ms", "p99_ms")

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
        line, median, tail = f"{name} {value:.5g}", "", ""
        if seconds is not None:
            median, tail = (f"{t * 1e3:.4g}" for t in np.percentile(np.asarray(seconds), [50, 99]))
            line += f" p50={median}ms p99={tail}ms"
        print(line, flush=True)
        self._write(name, f"{value:.5g}", median, tail)

    def add_ratio(self, name: str, numerator: str, denominator: str) -> None:
        """Unless one of the two was not measured, or there is nothing to divide by."""
        if numerator in self and self.get(denominator, 0) > 0:
            self.add(name, self[numerator] / self[denominator])

    def _write(self, name: str, *fields: str) -> None:
        if self._tsv is None:
            return
        earlier = self._tsv.read_text("utf-8-sig").splitlines() if self._tsv.exists() else []
        rows = {row.partition("\t")[0]: row for row in earlier}
        rows[name] = "\t".join([name, *fields])
        self._tsv.write_text("".join(f"{row}\n" for row in rows.values()), "utf-8")
