"""The commands that run a language model."""

import contextlib
import importlib
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from ballast._errors import Error
from ballast._terminal import counted, printable, progress_bar, seconds, table
from ballast.cli._app import Device, Invocation
from ballast.models import CausalLM, Generation

Model = Annotated[str, typer.Argument(help="A GGUF file or a Hugging Face folder on the server.")]
Quantize = Annotated[str | None, typer.Option(help="Load it as q8_0 or q4_0.")]
Style = Annotated[
    str | None, typer.Option(help="For a GGUF vocabulary that does not name its own.")
]
Devices = Annotated[
    list[str] | None, typer.Option(help="Such as cuda:1. Repeat it to split the model.")
]
MaxTokens = Annotated[int, typer.Option(min=1, help="The most tokens to write.")]
Temperature = Annotated[float, typer.Option(min=0, help="0 is greedy.")]
TopK = Annotated[int, typer.Option(min=0, help="Sample from this many tokens; 0 is all.")]
TopP = Annotated[float, typer.Option(help="Or from fewer with this much chance.")]
MinP = Annotated[float, typer.Option(help="Drop those below this share of the best one's chance.")]
Seed = Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, typer.Option(help="End at this text. May be repeated.")]

_ENDINGS = {
    "end_token": "ended by the model",
    "stop_string": "ended at a stop string",
    "max_tokens": "cut off by --max-tokens",
    "trained_length": "cut off at the length that the model was trained for",
    None: "interrupted",
}


def _open(run: Invocation, path: str, **options: Any) -> CausalLM:
    with progress_bar(path) as progress:
        return CausalLM(run.client, path, progress=progress, **options)


def _print_as_it_comes(run: Invocation, pieces: Iterable[str]) -> None:
    for piece in pieces:
        if not run.as_json:
            print(printable(piece, "\n\t") if sys.stdout.isatty() else piece, end="", flush=True)


def _result(text: Generation[Any]) -> dict[str, object]:
    return {"text": text.text, "tokens": text.tokens, "reason": text.reason}


def generate(
    run: Invocation,
    model: Model,
    prompt: Annotated[str, typer.Option(help="The text to continue.")],
    max_tokens: MaxTokens = 256,
    temperature: Temperature = 0.0,
    top_k: TopK = 40,
    top_p: TopP = 1.0,
    min_p: MinP = 0.0,
    seed: Seed = None,
    stop: Stop = None,
    quantize: Quantize = None,
    tokenizer_style: Style = None,
    device: Devices = None,
) -> None:
    """Continue a text with a language model."""
    lm = _open(
        run, model, device=device or None, quantize=quantize, tokenizer_style=tokenizer_style
    )
    ids = lm.tokenizer.encode(prompt)
    text = lm.generate(
        ids,
        max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        stop=stop or None,
    )
    times: list[float] = []

    def timed_tokens() -> Iterator[int]:
        for token in text:
            times.append(time.perf_counter())
            yield token

    _print_as_it_comes(run, lm.tokenizer.stream(timed_tokens()))
    _print_as_it_comes(run, [text.text[len(lm.tokenizer.decode(text.tokens)) :]])

    # The first token's time is the prompt's.
    rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None
    written = f"{counted(len(times), 'token')} after a prompt of {len(ids)}"
    summary = f"\n\n{written}, {_ENDINGS[text.reason]}" + (f", {rate:.1f} tokens/s" if rate else "")
    run.report(_result(text) | {"tokens_per_second": rate}, summary)


def chat(
    run: Invocation,
    model: Model,
    system: Annotated[str | None, typer.Option(help="Instructions for the model.")] = None,
    max_tokens: MaxTokens = 2048,
    temperature: Temperature = 0.0,
    top_k: TopK = 40,
    top_p: TopP = 1.0,
    min_p: MinP = 0.0,
    seed: Seed = None,
    stop: Stop = None,
    quantize: Quantize = None,
    tokenizer_style: Style = None,
    device: Devices = None,
) -> None:
    """Talk with a language model, one line a message. Ctrl-C stops a reply, and Ctrl-D ends."""
    lm = _open(
        run, model, device=device or None, quantize=quantize, tokenizer_style=tokenizer_style
    )
    messages = [] if system is None else [{"role": "system", "content": system}]
    lm.chat_prompt([*messages, {"role": "user", "content": "Hi"}])  # To fail before one has typed.
    choosing: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    choosing |= {"min_p": min_p, "seed": seed, "stop": stop or None}
    with lm.workspace() as context:
        for line in _lines():
            asked = [*messages, {"role": "user", "content": line}]
            try:
                reply = lm.chat(asked, max_tokens, workspace=context, **choosing)
                _show_reply(run, reply)
            except Error as error:
                if not sys.stdin.isatty():
                    raise
                print(f"ballast: {printable(str(error))}", file=sys.stderr)
            else:
                messages = [*asked, {"role": "assistant", "content": reply.text}]


def _lines() -> Iterator[str]:
    """The user's messages."""
    at_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if at_terminal:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # Which gives `input` editing and history.
    while True:
        try:
            line = input("> " if at_terminal else "").removeprefix("\N{BOM}").rstrip("\r")
        except EOFError:
            return
        if line.strip():
            yield line


def _show_reply(run: Invocation, reply: Generation[str]) -> None:
    with contextlib.closing(reply), contextlib.suppress(KeyboardInterrupt):
        _print_as_it_comes(run, reply)
    run.report(_result(reply), "\n")
    if reply.reason not in ("end_token", "stop_string") and not run.as_json:
        print(f"({_ENDINGS[reply.reason]})", file=sys.stderr)


def profile(
    run: Invocation,
    model: Model,
    tokens: Annotated[int, typer.Option(min=1, help="In the step: 1 is decoding.")] = 1,
    context: Annotated[int, typer.Option(min=0, help="Tokens in the cache before it.")] = 128,
    quantize: Quantize = None,
    device: Device = None,
) -> None:
    """Time each kind of op in one step of a language model."""
    lm = _open(run, model, device=device, quantize=quantize)
    with lm.workspace() as workspace:
        list(lm.generate([0] * max(context, 1), 1, workspace=workspace))
        for _ in range(2):  # So that what is timed is warm.
            workspace.truncate(context)
            workspace.run(lm.program, {"tokens": [0] * tokens}, profile=True)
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
