"""A gated MLP block as a program: seven ops in one round trip. Usage: mlp.py [SERVER]"""

import sys

import numpy as np

import ballast

p = ballast.Program()
x = p.input("x", "f32", (ballast.TOKENS, 256))
h = p.normalize("rms", x)
h = p.linear(h, "mlp/gate").silu() * p.linear(h, "mlp/up")
p.output(y=x + p.linear(h, "mlp/down"))

rng = np.random.default_rng(0)
with ballast.Client(*sys.argv[1:]) as client:
    for name, shape in {"gate": (1024, 256), "up": (1024, 256), "down": (256, 1024)}.items():
        client.upload(f"mlp/{name}", rng.normal(0, 0.03, shape).astype(np.float16))
    y = client.run(p, {"x": rng.standard_normal((8, 256), np.float32)})["y"]
    print(y.shape, client.last_reply)
