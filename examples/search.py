"""Ranks sentences by their likeness to a question. Usage: search.py FOLDER [SERVER]

FOLDER holds an embedding model on the server, such as sentence-transformers/all-MiniLM-L6-v2.
"""

import sys

import ballast

QUESTION = "What keeps a ship steady?"
SENTENCES = [
    "Bread rises because yeast makes gas.",
    "Water in the hull's tanks stops a vessel from rolling over.",
    "The train to the coast leaves at noon.",
]

with ballast.Client(*sys.argv[2:]) as client:
    encoder = ballast.models.Encoder(client, sys.argv[1], normalize=True)
    question, *sentences = encoder.embed([QUESTION, *SENTENCES])
    for score, text in sorted(zip(sentences @ question, SENTENCES, strict=True), reverse=True):
        print(f"{score:5.2f} {text}")
