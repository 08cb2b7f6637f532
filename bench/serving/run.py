"""Measures a whole model through the public API, on loopback TCP.

Prints `name value`, and beside it the median and 99th percentile of the times behind the value.
"""

from __future__ import annotations

import argparse
import functools
import tempfile
from pathlib import Path

import custom
import experts
import families
import floats
import loops
import pages
import peer
import random_llama
import sampling
import scaling
import served
import speed
from figures import Figures
from sizes import FULL, SMALL

PARTS = (
    "model",
    "transport",
    "sampling",
    "custom",
    "loops",
    "qwen3",
    "experts",
    "traced",
    "pages",
    "bf16",
    "fp8",
    "encoders",
    "scaling",
)


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", type=Path, default="build/bin/ballastd")
    parser.add_argument("--devices", default="cuda:0")
    parser.add_argument("--parts", default=",".join(PARTS), help="some of %(default)s")
    parser.add_argument("--small", action="store_true", help="toy sizes, to try it on a CPU")
    parser.add_argument("--peer", metavar="DEVICE", help="also measure ggml, on its CUDA0 or CPU")
    parser.add_argument("--peer_program", type=Path, help="by default ballast_peer, by the server")
    parser.add_argument("--tsv", type=Path, metavar="FILE", help="also write the lines into it")
    flags = parser.parse_args()

    flags.parts = set(flags.parts.split(",")) - {""}
    if unknown := flags.parts.difference(PARTS):
        parser.error(f"'{min(unknown)}' is not one of: {', '.join(PARTS)}")
    flags.server = flags.server.absolute()
    flags.peer_program = (flags.peer_program or flags.server.with_name("ballast_peer")).absolute()
    if flags.peer is not None:
        if not flags.peer_program.is_file():
            parser.error(f"--peer needs {flags.peer_program}, which is built if CMake finds ggml")
        if (flags.peer.upper() == "CPU") != flags.devices.startswith("cpu"):
            parser.error("--peer and --devices must both name GPUs, or both the CPU")
    return flags


def main() -> None:
    flags = parse_flags()
    sizes = SMALL if flags.small else FULL
    figures = Figures(flags.tsv)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.gguf")
        random_llama.write(file, sizes.shape)
        sharing = functools.partial(served.serve, flags.server, flags.devices, file)
        serve = pages.without_hits(sharing, figures)
        with serve() as ballast:
            if "transport" in flags.parts:
                speed.transport(ballast, sizes, figures)
            if "model" in flags.parts:
                speed.metrics_cost(ballast, sizes, figures)
                speed.model(ballast, sizes, figures)
            if "sampling" in flags.parts:
                sampling.measure(ballast, sizes, figures)
            if "custom" in flags.parts:
                custom.measure(ballast, sizes, figures)
            if "loops" in flags.parts:
                loops.measure(ballast, sizes, figures)
            if "qwen3" in flags.parts:
                families.qwen3(ballast, sizes, figures)
            if "traced" in flags.parts:
                families.traced(ballast, sizes, figures)
            if "bf16" in flags.parts:
                floats.bf16(ballast, sizes, figures)
            if "fp8" in flags.parts:
                floats.fp8(ballast, sizes, figures)
            if "encoders" in flags.parts:
                import encoders  # It needs the `torch` extra.

                encoders.measure(ballast, sizes, figures, flags.devices.partition(":")[0])
            logits = {} if flags.peer is None else peer.reference_logits(ballast.model, sizes)
        if flags.peer is not None:
            peer.measure(flags.peer_program, flags.peer, file, sizes, logits, figures)
        if "experts" in flags.parts:
            experts.measure(serve, sizes, figures, flags.peer_program, flags.peer)
        if "pages" in flags.parts:
            pages.measure(sharing, sizes, figures)
        if "scaling" in flags.parts:
            scaling.measure(serve, sizes, figures)


if __name__ == "__main__":
    main()
