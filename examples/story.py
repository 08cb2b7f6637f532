"""Writes a text in two turns that share one KV cache. Usage: story.py MODEL [SERVER]"""

import sys

import ballast

with ballast.Client(*sys.argv[2:]) as client:
    model = ballast.models.CausalLM(client, sys.argv[1])
    with model.workspace() as context:
        unread = []  # What the model has chosen, but not yet read.
        for cue in ("Once upon a time", "Suddenly,"):
            prompt = unread + model.tokenizer.encode(cue, start=context.length == 0)
            turn = model.generate(prompt, 32, temperature=0.7, seed=1, workspace=context)
            print(cue + model.tokenizer.decode(turn))
            unread = turn.unread
