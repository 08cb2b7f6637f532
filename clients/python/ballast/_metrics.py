"""Reads a server's /metrics page."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

_SAMPLE = re.compile(r"^(\w+)(?:\{(.*)\})? (\S+)", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


class Metrics:
    """The samples of one scrape."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._series: defaultdict[str, list[tuple[dict[str, str], float]]] = defaultdict(list)
        for name, labels, value in _SAMPLE.findall(text):
            self._series[name].append((dict(_LABEL.findall(labels)), float(value)))

    def samples(self, name: str, **labels: str) -> Iterator[tuple[dict[str, str], float]]:
        """The labels and value of each series of `name` that has these `labels`."""
        return (sample for sample in self._series[name] if labels.items() <= sample[0].items())

    def total(self, name: str, **labels: str) -> float:
        return sum(value for _, value in self.samples(name, **labels))
