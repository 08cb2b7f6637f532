"""Steers a model, and watches each layer through a logit lens. Usage: steering.py MODEL [SERVER]"""

import sys

import ballast

with ballast.Client(*sys.argv[2:]) as client:
    model = ballast.models.CausalLM(client, sys.argv[1])
    encode, decode = model.tokenizer.encode, model.tokenizer.decode
    middle = (model.layer_count - 1) // 2

    # The direction is the difference between two texts' activations.
    reader = model.with_hooks({middle: lambda p, h: p.output(h=h)})
    love, hate = (reader.outputs(encode(text))["h"][-1] for text in ("I love it", "I hate it"))
    direction = client.upload("steering/love", love - hate, private=True).name

    def steer(p, h):
        return h + p.input("strength", "f32", (ballast.SEQUENCES, 1)) * direction

    def lens(layer):
        """What the model would say next if it ended at this layer."""
        return lambda p, h: p.output(**{f"lens{layer}": p.argmax(model.unembed(p, h))})

    lenses = {layer: lens(layer) for layer in range(model.layer_count)}
    steered = model.with_hooks({middle: steer}).with_hooks(lenses)
    prompt = encode("I think that this film is")
    for strength in (0.0, 2.0):
        text = steered.generate(prompt, 16, inputs={"strength": [[strength]]})
        print(f"strength {strength}: {decode(text)!r}")
        guesses = [text.outputs[f"lens{layer}"][len(prompt) - 1] for layer in lenses]
        print("  first token by layer:", [decode([token]) for token in guesses])
    client.delete(direction)
