"""A language model whose weights and activations are in BF16, or in FP8."""

from __future__ import annotations

import speed
from figures import Figures
from served import Served
from sizes import Sizes

from ballast.models import CausalLM


def bf16(served: Served, sizes: Sizes, figures: Figures) -> None:
    import random_folder  # It needs the `torch` extra.

    folder = served.program.with_name("bf16")
    random_folder.write(folder, sizes.shape, "bfloat16")
    program = served.save("floats", CausalLM(served.client, folder.name, prefix="bf16/").program)
    figures.add("bf16_decode_tok_s", *speed.decode(served, program, 1, sizes.keys, sizes.steps))
    rate = speed.decode(served, program, 64, sizes.keys, sizes.steps // 2)
    figures.add("bf16_decode_64_tok_s", *rate)
    figures.add("bf16_prefill_tok_s", *speed.prefill(served, program, sizes))
    served.discard(folder, "bf16/")


def fp8(served: Served, sizes: Sizes, figures: Figures) -> None:
    import random_folder  # It needs the `torch` extra.

    folder = served.program.with_name("fp8")
    random_folder.write(folder, sizes.shape, "bfloat16", fp8=True)
    for name, rounds, dtype in (
        ("fp8_weights_prefill_tok_s", False, None),
        ("fp8_prefill_tok_s", True, None),
        ("fp8_bf16_prefill_tok_s", True, "bf16"),
    ):
        model = CausalLM(
            served.client, folder.name, prefix="fp8/", dtype=dtype, fp8_activations=rounds
        )
        figures.add(name, *speed.prefill(served, served.save("floats", model.program), sizes))
    served.discard(folder, "fp8/")
