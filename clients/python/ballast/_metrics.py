"""Reads a server's /metrics page."""

from __future__ import annotations

import http.client
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress

from prometheus_client.parser import text_string_to_metric_families

_Labels = tuple[tuple[str, str], ...]

_TIMEOUT_SECONDS = 10


class Metrics:
    """The samples of one scrape. Methods take the series of `name` that have all of `labels`."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._series: defaultdict[str, dict[_Labels, float]] = defaultdict(dict)
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                self._series[sample.name][tuple(sample.labels.items())] = float(sample.value)

    def samples(self, name: str, **labels: str) -> Iterator[tuple[dict[str, str], float]]:
        """The labels and the value of each."""
        for pairs, value in self._series[name].items():
            if labels.items() <= (own := dict(pairs)).items():
                yield own, value

    def total(self, name: str, **labels: str) -> float:
        return sum(value for _, value in self.samples(name, **labels))

    def quantile(self, fraction: float, name: str, **labels: str) -> float | None:
        """Of one histogram, interpolated within a bucket. None if it is empty."""
        buckets = sorted((float(of["le"]), n) for of, n in self.samples(f"{name}_bucket", **labels))
        if not buckets or buckets[-1][1] == 0:
            return None
        rank = fraction * buckets[-1][1]
        low, below = 0.0, 0.0
        for high, count in buckets:
            if count >= rank and high < math.inf:
                return low + (high - low) * (rank - below) / (count - below)
            if high < math.inf:
                low, below = high, count
        return low

    def since(self, earlier: Metrics) -> Metrics:
        """How much each counter has grown. One that shrank has started again from 0."""
        growth = Metrics("")
        for name, series in self._series.items():
            for labels, now in series.items():
                before = earlier._series[name].get(labels, 0.0)
                growth._series[name][labels] = now - before if now >= before else now
        return growth


def scrape(address: str) -> Metrics:
    """The metrics at HOST:PORT, never through a proxy. Raises OSError if there are none."""
    try:
        with closing(http.client.HTTPConnection(address, timeout=_TIMEOUT_SECONDS)) as connection:
            connection.request("GET", "/metrics")
            page = connection.getresponse().read().decode(errors="replace")
    except http.client.BadStatusLine as error:
        raise OSError(f"{address} does not speak HTTP. Is it the server's gRPC port?") from error
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise OSError(f"cannot read http://{address}/metrics: {error}") from error
    with suppress(ValueError):
        if (metrics := Metrics(page)).total("ballast_build_info"):
            return metrics
    raise OSError(f"http://{address}/metrics is not a Ballast server's")
