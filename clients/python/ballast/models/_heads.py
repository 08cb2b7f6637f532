"""What a step makes of its logits: the end of its program, and the inputs that this takes."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ballast._op import Sampling
from ballast._program import Program, Value
from ballast._shapes import SEQUENCES, TOKENS

_OURS = "sampling."  # So that no hook chooses the same names.
NEXT, LOGITS = "next", f"{_OURS}logits"
SETTINGS, SEEDS, MASK = f"{_OURS}settings", f"{_OURS}seeds", f"{_OURS}mask"
PROMPT, WRITTEN, NEXT_WRITTEN = f"{_OURS}prompt", f"{_OURS}written", f"{_OURS}next_written"
LOGPROB, TOP_LOGPROBS, TOP_TOKENS = f"{_OURS}logprob", f"{_OURS}top", f"{_OURS}top_tokens"


def is_of_head(name: str) -> bool:
    return name == NEXT or name.startswith(_OURS)


def mask_words(vocabulary_size: int) -> int:
    return -(-vocabulary_size // 32)


class Head(NamedTuple):
    """The fields from `masks` on are for the kind "sample"."""

    kind: Literal["logits", "argmax", "sample"]
    each_token: bool = False
    """Otherwise it is for the last token of each sequence."""
    masks: bool = False
    prompt_room: int = 0
    written_room: int = 0
    """The lengths of the lists for the penalties, if there are any."""
    logprobs: int | None = None
    """Of how many likeliest tokens, besides the drawn one."""
    loops: bool = False
    """It also returns the next step's list of written tokens."""

    def add_to(self, p: Program, logits: Value, vocabulary_size: int) -> None:
        if self.kind == "logits":
            p.output(**{LOGITS: logits})
        elif self.kind == "argmax":
            p.output(**{NEXT: p.argmax(logits)})
        else:
            self._add_sampling(p, logits, vocabulary_size)

    def feed(self) -> dict[str, str]:
        """How a loop goes from one step to the next."""
        return {NEXT: "tokens"} | ({NEXT_WRITTEN: WRITTEN} if self.loops else {})

    def _add_sampling(self, p: Program, logits: Value, vocabulary_size: int) -> None:
        rows = TOKENS if self.each_token else SEQUENCES

        def optional(name: str, columns: int) -> Value | None:
            return p.input(name, "i32", (rows, columns)) if columns else None

        settings = p.input(SETTINGS, "f32", (rows, len(Sampling._fields)))
        seeds = p.input(SEEDS, "i64", (rows,))
        mask = optional(MASK, mask_words(vocabulary_size) if self.masks else 0)
        prompt, written = optional(PROMPT, self.prompt_room), optional(WRITTEN, self.written_room)
        token, logprob, log_sum = p.sample(
            logits, settings, seeds, mask=mask, prompt=prompt, written=written
        )
        p.output(**{NEXT: token})
        if self.loops:
            shifted = p.concat([p.slice(written, 1), p.unsqueeze(token, 1)])
            p.output(**{NEXT_WRITTEN: shifted})
        if self.logprobs is not None:
            p.output(**{LOGPROB: logprob})
        if self.logprobs:
            best, tokens = p.top_k(logits, self.logprobs)
            p.output(**{TOP_LOGPROBS: best - p.unsqueeze(log_sum, 1), TOP_TOKENS: tokens})


GREEDY = Head("argmax")
LAST_LOGITS, ALL_LOGITS = Head("logits"), Head("logits", each_token=True)
