"""The rates of a mixture of experts."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import peer
import random_mixture
import speed
from figures import Figures
from served import Serve
from sizes import Sizes, random_tokens

import ballast
from ballast.models import CausalLM
from ballast.v1 import program_pb2

_CLIENTS = 64


def measure(
    serve: Serve, sizes: Sizes, figures: Figures, peer_program: Path, peer_device: str | None
) -> None:
    """On a server of its own, which then leaves the GPU's memory to the peer."""
    with serve() as served:
        file = served.program.with_name("mixture.gguf")
        random_mixture.write(file, sizes.mixture)
        model = CausalLM(served.client, file.name, prefix="mixture/")
        program = served.save("mixture", model.program)
        for name, clients, steps in (("", 1, sizes.steps), ("_64", _CLIENTS, sizes.steps // 2)):
            rate, times = speed.decode(served, program, clients, sizes.keys, steps)
            figures.add(f"moe_decode{name}_tok_s", rate, times)
        figures.add("moe_prefill_tok_s", *speed.prefill(served, program, sizes))
        figures.add("moe_experts_used_percent", 100 * _experts_used(model, sizes))
        logits = {} if peer_device is None else peer.reference_logits(model, sizes)
    if peer_device is not None:
        peer.measure_mixture(peer_program, peer_device, file, sizes, logits, figures)
    file.unlink()


def _experts_used(model: CausalLM, sizes: Sizes) -> float:
    """The share of a layer's experts that 64 generated tokens choose. An even 8 of 128 is 98%."""
    message = program_pb2.Program.FromString(model.program.serialize())
    message.outputs[:] = [op.outputs[1] for op in message.ops if op.HasField("top_k")]
    with model.workspace() as context:
        text = list(model.generate(random_tokens(sizes.keys), _CLIENTS, workspace=context, stop=()))
        context.truncate(sizes.keys)
        chosen = context.run(ballast.Program.parse(message.SerializeToString()), {"tokens": text})
    return (
        float(np.mean([len(np.unique(each)) for each in chosen.values()])) / sizes.mixture.experts
    )
