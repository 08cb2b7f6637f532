"""Writes a text in two turns that share one KV cache. Usage: story.py FILE.gguf [SERVER]"""

import sys

import ballast

with ballast.Client(*sys.argv[2:]) as client:
    model = ballast.models.CausalLM(client, sys.argv[1])
    with model.workspace() as context:
        last = []
        for cue in ("Once upon a time", "Suddenly,"):
            prompt = last + model.tokenizer.encode(cue, start=context.length == 0)
            tokens = list(model.generate(prompt, 32, temperature=0.7, seed=1, workspace=context))
            print(cue + model.tokenizer.decode(tokens))
            last = tokens[-1:]  # The model has chosen this one, but not yet read it.
