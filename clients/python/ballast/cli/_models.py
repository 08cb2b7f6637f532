"""The commands that run a language model."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated

import typer

from ballast._terminal import counted, printable, progress_bar, seconds, table
from ballast.cli._app import Device, Invocation
from ballast.models import CausalLM

File = Annotated[str, typer.Argument(help="A llama, qwen2 or qwen3 GGUF file on the server.")]


def _open(run: Invocation, file: str, device: str | None) -> CausalLM:
    with progress_bar(file) as progress:
        return CausalLM(run.client, file, device=device, progress=progress)


def generate(
    run: Invocation,
    file: File,
    prompt: Annotated[str, typer.Option(help="The text to continue.")],
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to write.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    top_k: Annotated[int, typer.Option(min=1, help="Sample from this many tokens.")] = 40,
    top_p: Annotated[float, typer.Option(help="Or from fewer with this much chance.")] = 1.0,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    device: Device = None,
) -> None:
    """Continue a text with a language model."""
    model = _open(run, file, device)
    prompt_ids = model.tokenizer.encode(prompt)
    ids: list[int] = []
    times = [time.perf_counter()]

    def timed_tokens() -> Iterator[int]:
        for token in model.generate(
            prompt_ids, max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
        ):
            ids.append(token)
            times.append(time.perf_counter())
            yield token

    for piece in model.tokenizer.stream(timed_tokens()):
        if not run.as_json:
            shown = printable(piece, "\n\t") if sys.stdout.isatty() else piece
            print(shown, end="", flush=True)

    # The first token's time is the prompt's.
    rate = (len(ids) - 1) / (times[-1] - times[1]) if len(ids) > 1 else None
    summary = f"\n\n{counted(len(ids), 'token')} after a prompt of {len(prompt_ids)}"
    result = {"text": model.tokenizer.decode(ids), "tokens": ids, "tokens_per_second": rate}
    run.report(result, summary + (f", {rate:.1f} tokens/s" if rate else ""))


def profile(
    run: Invocation,
    file: File,
    tokens: Annotated[int, typer.Option(min=1, help="In the step: 1 is decoding.")] = 1,
    context: Annotated[int, typer.Option(min=0, help="Tokens in the cache before it.")] = 128,
    device: Device = None,
) -> None:
    """Time each kind of op in one step of a language model."""
    model = _open(run, file, device)
    with model.workspace() as workspace:
        # The step runs twice, so that what is timed is warm.
        list(model.generate([0] * (context + tokens), 1, workspace=workspace))
        for _ in range(2):
            workspace.truncate(context)
            workspace.run(model.program, {"tokens": [0] * tokens}, profile=True)
    reply = run.client.last_reply
    assert reply is not None

    groups: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    for op in reply.profile:
        groups[op.op, op.dtype].append(op.seconds)
    total = sum(op.seconds for op in reply.profile)
    rows = [
        (*kind, len(t), seconds(sum(t) / len(t)), seconds(sum(t)), f"{sum(t) / (total or 1):.1%}")
        for kind, t in sorted(groups.items(), key=lambda group: -sum(group[1]))
    ]
    run.report(
        reply,
        table(["OP", "DTYPE", ">CALLS", ">EACH", ">TOTAL", ">SHARE"], rows),
        f"\n{seconds(total)} for {counted(tokens, 'token')} after {context} on {reply.device}",
    )
