"""Finds likely continuations by beam search. Usage: beam_search.py MODEL [SERVER]

Each beam is a fork of the one that it grew from, so they share the KV cache of their common past.
"""

import sys

import numpy as np

import ballast

BEAMS, STEPS, CUE = 4, 12, "The capital of France is"

with ballast.Client(*sys.argv[2:]) as client:
    model = ballast.models.CausalLM(client, sys.argv[1])
    prompt = model.tokenizer.encode(CUE)
    beams = [
        (0.0, prompt, model.workspace())
    ]  # Log-probability, text, and all of it that was read.
    for _ in range(STEPS):
        candidates = []
        for score, text, context in beams:
            logits = model.logits(text[context.length :], workspace=context)[-1]
            scores = score + logits - np.logaddexp.reduce(logits)
            best = np.argsort(-scores)[:BEAMS].tolist()
            candidates += [(float(scores[token]), [*text, token], context) for token in best]
        candidates.sort(key=lambda candidate: -candidate[0])
        grown = [(score, text, context.fork()) for score, text, context in candidates[:BEAMS]]
        for _, _, context in beams:
            context.close()
        beams = grown
    for score, text, _ in beams:
        print(f"{score:7.2f}  {CUE}{model.tokenizer.decode(text[len(prompt) :])}")
