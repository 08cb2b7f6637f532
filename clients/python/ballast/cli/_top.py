"""The command that shows a server's metrics live."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated

import typer
from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ballast._metrics import Metrics, scrape
from ballast._terminal import printable, seconds, size, table
from ballast.cli._app import Invocation

_METRICS_PORT = 9051
_BAR_CELLS = 10
_REQUEST_TIME = "ballast_request_duration_seconds"
_KERNEL_TIME = "ballast_kernel_duration_seconds"


@dataclass
class _Device:
    device: str
    budget_bytes: float
    resident_bytes: dict[str, float]
    queue_depth: float
    mean_batch: float | None
    hit_ratio: float | None
    evictions_per_second: float
    prefix_hit_ratio: float | None
    swapped_bytes: float


@dataclass
class _Rpc:
    rpc: str
    per_second: float
    errors_per_second: float
    p50_seconds: float | None
    p99_seconds: float | None
    mean_seconds: dict[str, float | None]


@dataclass
class _Kernel:
    device: str
    op: str
    dtype: str
    p50_seconds: float | None
    p99_seconds: float | None
    samples: int


@dataclass
class _View:
    """What happened between two scrapes."""

    devices: list[_Device]
    requests: list[_Rpc]
    kernels: list[_Kernel]


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _mean(grown: Metrics, name: str, **labels: str) -> float | None:
    return _ratio(grown.total(f"{name}_sum", **labels), grown.total(f"{name}_count", **labels))


def _devices(now: Metrics, grown: Metrics, elapsed: float) -> Iterator[_Device]:
    for of, budget in now.samples("ballast_budget_bytes"):
        hits = grown.total("ballast_cache_hits_total", **of)
        appended = grown.total("ballast_appended_tokens_total", **of)
        yield _Device(
            of["device"],
            budget,
            {kind["kind"]: used for kind, used in now.samples("ballast_resident_bytes", **of)},
            now.total("ballast_queue_depth", **of),
            _mean(grown, "ballast_batch_requests", **of),
            _ratio(hits, hits + grown.total("ballast_cache_misses_total", **of)),
            grown.total("ballast_cache_evictions_total", **of) / elapsed,
            _ratio(grown.total("ballast_prefix_hit_tokens_total", **of), appended),
            now.total("ballast_swapped_bytes", **of),
        )


def _requests(grown: Metrics, elapsed: float) -> Iterator[_Rpc]:
    for rpc in sorted({of["rpc"] for of, n in grown.samples("ballast_requests_total") if n}):
        count = grown.total("ballast_requests_total", rpc=rpc)
        phases = ("queue", "copy", "compute")
        yield _Rpc(
            rpc,
            count / elapsed,
            (count - grown.total("ballast_requests_total", rpc=rpc, code="OK")) / elapsed,
            grown.quantile(0.5, _REQUEST_TIME, rpc=rpc, phase="total"),
            grown.quantile(0.99, _REQUEST_TIME, rpc=rpc, phase="total"),
            {phase: _mean(grown, _REQUEST_TIME, rpc=rpc, phase=phase) for phase in phases},
        )


def _kernels(grown: Metrics) -> Iterator[_Kernel]:
    for of, count in grown.samples(f"{_KERNEL_TIME}_count"):
        if count:
            p50, p99 = (grown.quantile(fraction, _KERNEL_TIME, **of) for fraction in (0.5, 0.99))
            yield _Kernel(of["device"], of["op"], of["dtype"], p50, p99, int(count))


def _watch(address: str, interval: float) -> Iterator[_View]:
    earlier, then = scrape(address), time.monotonic()
    # Programs are timed only now and then, so each kernel keeps the last interval that had it.
    latest: dict[tuple[str, str, str], _Kernel] = {}
    while True:
        time.sleep(interval)
        now, elapsed = scrape(address), time.monotonic() - then
        grown = now.since(earlier)
        earlier, then = now, then + elapsed
        latest.update(((k.device, k.op, k.dtype), k) for k in _kernels(grown))
        kernels = sorted(latest.values() or _kernels(now), key=lambda k: -(k.p50_seconds or 0))
        yield _View([*_devices(now, grown, elapsed)], [*_requests(grown, elapsed)], kernels)


def _cell(value: float | None, form: Callable[[float], str] = seconds) -> str:
    return "-" if value is None else form(value)


def _bar(fraction: float) -> str:
    full = round(min(fraction, 1) * _BAR_CELLS)
    return f"{'█' * full}{'░' * (_BAR_CELLS - full)} {fraction:4.0%}"


def _tables(view: _View) -> list[Table | str]:
    kinds = ("weights", "workspaces", "scratch")
    memory = [
        (
            d.device,
            _cell(_ratio(sum(d.resident_bytes.values()), d.budget_bytes), _bar),
            size(d.budget_bytes),
            *(size(d.resident_bytes.get(kind, 0)) for kind in kinds),
        )
        for d in view.devices
    ]
    work = [
        (
            d.device,
            f"{d.queue_depth:.0f}",
            _cell(d.mean_batch, "{:.1f}".format),
            _cell(d.hit_ratio, "{:.1%}".format),
            f"{d.evictions_per_second:.1f}",
            _cell(d.prefix_hit_ratio, "{:.1%}".format),
            size(d.swapped_bytes),
        )
        for d in view.devices
    ]
    requests = [
        (
            r.rpc,
            f"{r.per_second:.1f}",
            f"{r.errors_per_second:.1f}",
            *map(_cell, (r.p50_seconds, r.p99_seconds, *r.mean_seconds.values())),
        )
        for r in view.requests
    ]
    kernels = [
        (k.device, k.op, k.dtype, _cell(k.p50_seconds), _cell(k.p99_seconds), k.samples)
        for k in view.kernels
    ]
    return [
        table(["DEVICE", "MEMORY", ">BUDGET", ">WEIGHTS", ">WORKSPACES", ">SCRATCH"], memory),
        "",
        table(
            [
                "DEVICE",
                ">QUEUED",
                ">BATCH",
                ">CACHE HITS",
                ">EVICTIONS/S",
                ">PREFIX HITS",
                ">SWAPPED",
            ],
            work,
        ),
        "",
        table(
            ["RPC", ">CALLS/S", ">ERRORS/S", ">P50", ">P99", ">QUEUE", ">COPY", ">COMPUTE"],
            requests,
        ),
        "",
        table(["DEVICE", "OP", "DTYPE", ">P50", ">P99", ">SAMPLES"], kernels),
    ]


def _default_address(server: str) -> str:
    first = server.split(",")[0].removeprefix("dns:///")
    host = "127.0.0.1" if first.startswith("unix:") else first.rpartition(":")[0] or first
    return f"{host}:{_METRICS_PORT}"


def top(
    run: Invocation,
    metrics: Annotated[
        str | None, typer.Option(help="HOST:PORT of its --metrics_listen. By default port 9051.")
    ] = None,
    interval: Annotated[float, typer.Option(min=0.05, help="Seconds between updates.")] = 2.0,
    once: Annotated[
        bool, typer.Option("--once", help="Show one interval, as a pipe gets.")
    ] = False,
) -> None:
    """Watch memory, requests and kernels live."""
    address = metrics or _default_address(run.server)
    address = address.removeprefix("http://").removesuffix("/metrics")
    views = _watch(address, interval)
    title = Text(printable(f"{address}, every {interval:g} s. Ctrl-C quits.\n", "\n"))
    live = Live(title, screen=True, auto_refresh=False)
    if once or run.as_json or not live.console.is_terminal:
        view = next(views)
        run.report(view, *_tables(view))
        return
    with live:
        for view in views:
            live.update(Group(title, *_tables(view)), refresh=True)
