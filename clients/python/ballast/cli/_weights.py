"""The commands that manage weights."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray
from rich.table import Table

from ballast._errors import invalid
from ballast._records import WeightInfo
from ballast._terminal import counted, progress_bar, size, table
from ballast.cli._app import Device, Invocation
from ballast.cli._grouping import Model, by_model, model_of, weight_names

Devices = Annotated[list[str] | None, typer.Option(help="Such as cuda:1. May be repeated.")]
Pin = Annotated[bool, typer.Option("--pin", help="Never evict.")]


# A file of fewer weights, such as a matrix and its bias, has them listed one by one.
_FEWEST_IN_A_FILE = 3


def _state(weight: WeightInfo) -> str:
    return "pinned" if weight.pinned else "resident" if weight.resident else "evicted"


def _table(weights: Sequence[WeightInfo]) -> Table:
    rows = [
        (w.name, w.dtype, list(w.shape), size(w.size_bytes), w.device, _state(w)) for w in weights
    ]
    return table(["NAME", "DTYPE", "SHAPE", ">SIZE", "DEVICE", "STATE"], rows)


def _model_row(model: Model, weights: Sequence[WeightInfo]) -> Sequence[object]:
    sizes: Counter[str] = Counter()
    for weight in weights:
        sizes[weight.dtype] += weight.size_bytes
    states = Counter(map(_state, weights))
    state = ", ".join(f"{n} {s}" if len(states) > 1 else s for s, n in states.most_common())
    devices = ",".join(sorted({weight.device for weight in weights}))
    dtype = sizes.most_common(1)[0][0]
    count = len({weight.name for weight in weights})
    return model.name, model.prefix, count, dtype, size(sizes.total()), devices, state


def _tables_by_model(weights: Sequence[WeightInfo]) -> list[Table | str]:
    models = {
        model: own
        for model, own in by_model(weights).items()
        if len(own) >= _FEWEST_IN_A_FILE or not own[0].path
    }
    if not models:
        return [_table(weights)]
    headers = ["MODEL", "PREFIX", ">WEIGHTS", "DTYPE", ">SIZE", "DEVICE", "STATE"]
    summary = table(headers, [_model_row(model, own) for model, own in models.items()])
    others = [weight for weight in weights if model_of(weight) not in models]
    return [summary, "", _table(others)] if others else [summary]


def _summary(weights: Sequence[WeightInfo]) -> str:
    return f"{counted(len(weights), 'weight')}, {size(sum(w.size_bytes for w in weights))}"


def load(
    run: Invocation,
    path: Annotated[str, typer.Argument(help="On the server, under one of its weights roots.")],
    prefix: Annotated[str, typer.Option(help="Put before each tensor's name.")] = "",
    tensor: Annotated[
        list[str] | None, typer.Option(help="A name, or a pattern with * and ?. May be repeated.")
    ] = None,
    device: Devices = None,
    pin: Pin = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Take names over from another file or an upload.")
    ] = False,
    quantize: Annotated[str | None, typer.Option(help="Matrices become q8_0 or q4_0.")] = None,
    keep: Annotated[
        list[str] | None, typer.Option(help="A name or pattern not to quantize. May be repeated.")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Take a quantized folder's tensors as they are stored.")
    ] = False,
) -> None:
    """Load a GGUF file, a safetensors file or a model's folder."""
    with progress_bar(path) as progress:
        loaded = run.client.load(
            path,
            prefix,
            tensors=tensor,
            device=device,
            pin=pin,
            replace=replace,
            quantize=quantize,
            keep=keep,
            raw=raw,
            progress=progress,
        )
    notes = [f"Skipped {name!r}: {why}" for name, why in loaded.skipped.items()]
    result = {"weights": loaded, "skipped": loaded.skipped}
    run.report(result, f"Loaded {_summary(loaded)}", *notes)


def _read_array(file: Path, is_raw: bool) -> NDArray[Any]:
    if is_raw:
        return np.memmap(file, mode="r") if file.stat().st_size else np.empty(0, np.uint8)
    try:
        array: NDArray[Any] = np.lib.format.open_memmap(file, mode="r")
    except ValueError:
        raise invalid(
            f"{file} is not a whole .npy file of numbers. Raw bytes need --dtype and --shape, and "
            "a GGUF or safetensors file is read by the server: see `ballast load`"
        ) from None
    return array


def upload(
    run: Invocation,
    name: str,
    file: Annotated[Path, typer.Argument(help="A .npy file, or raw bytes.")],
    dtype: Annotated[str | None, typer.Option(help="Of raw bytes, such as q4_k.")] = None,
    shape: Annotated[str | None, typer.Option(help="Of raw bytes, such as 4096,256.")] = None,
    device: Devices = None,
    pin: Pin = False,
    private: Annotated[bool, typer.Option("--private", help="For this token alone.")] = False,
) -> None:
    """Send a local file as one weight, unless the server has its bytes."""
    if shape is not None and not re.fullmatch(r"\d{1,18}([,x] ?\d{1,18})*", shape):
        raise invalid(f"shape {shape!r} is not like 4096,256")
    dimensions = None if shape is None else [int(d) for d in re.split("[,x]", shape)]
    data = _read_array(file, is_raw=dtype is not None and file.suffix != ".npy")
    with progress_bar(name) as progress:
        weight = run.client.upload(
            name,
            data,
            dtype,
            dimensions,
            pin=pin,
            device=device,
            reuse=True,
            private=private,
            progress=progress,
        )
    run.report(weight, _table([weight]))


def ls(
    run: Invocation,
    prefix: Annotated[
        str | None, typer.Argument(help="List each weight whose name starts so ('' lists all).")
    ] = None,
    device: Device = None,
) -> None:
    """List models, and the weights that belong to none."""
    weights = run.client.weights(prefix or "", device=device)
    tables = _tables_by_model(weights) if prefix is None else [_table(weights)]
    run.report(weights, *tables, "\n" + _summary(weights))


def _selecting(command_name: str, method: str, done: str, text: str) -> Callable[..., None]:
    def command(
        run: Invocation,
        names: Annotated[
            list[str] | None, typer.Argument(help="Weights or models.", show_default=False)
        ] = None,
        prefix: Annotated[str | None, typer.Option(help="Those whose names start so.")] = None,
        device: Device = None,
    ) -> None:
        if not names and prefix is None:
            raise invalid("name a weight or a model, or give --prefix ('' takes all)")
        taken = weight_names(run.client, names, device) if names else []
        count = getattr(run.client, method)(*taken, prefix=prefix, device=device)
        run.report({"count": count}, f"{done} {counted(count, 'weight')}")

    command.__name__, command.__doc__ = command_name, text
    return command


rm = _selecting("rm", "delete", "Deleted", "Delete weights or models.")
pin = _selecting("pin", "pin", "Pinned", "Make weights resident, and keep them so.")
unpin = _selecting("unpin", "unpin", "Unpinned", "Let weights be evicted again.")
prefetch = _selecting("prefetch", "prefetch", "Prefetched", "Make evicted weights resident now.")
evict = _selecting("evict", "evict", "Evicted", "Free the memory of weights until their next use.")
