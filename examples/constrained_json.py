"""Writes JSON that fits a schema, with llguidance. Usage: constrained_json.py MODEL [SERVER]"""

import json
import sys

import llguidance
import numpy as np

import ballast

SHIP = {
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "masts": {"type": "integer", "minimum": 1, "maximum": 7},
        "rig": {"enum": ["sloop", "ketch", "barque"]},
    },
    "type": "object",
    "required": ["name", "masts", "rig"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}


class Vocabulary:
    """The model's, as llguidance wants it."""

    def __init__(self, model: ballast.models.CausalLM) -> None:
        self.tokens = model.token_bytes()
        self.eos_token_id, self.bos_token_id = min(model.end_tokens), None
        self._ids = {spelling: token for token, spelling in enumerate(self.tokens)}

    def __call__(self, text: bytes) -> list[int]:
        """Spells the text that the schema leaves no choice about, here byte by byte."""
        return [self._ids[bytes([byte])] for byte in text if bytes([byte]) in self._ids]


with ballast.Client(*sys.argv[2:]) as client:
    model = ballast.models.CausalLM(client, sys.argv[1])
    vocabulary = llguidance.LLTokenizer(llguidance.TokenizerWrapper(Vocabulary(model)))
    matcher = llguidance.LLMatcher(vocabulary, llguidance.LLMatcher.grammar_from_json_schema(SHIP))

    def allowed(written: list[int]) -> np.ndarray:
        matcher.consume_tokens(written[-1:])
        return np.frombuffer(matcher.compute_bitmask(), np.int32)

    prompt = model.tokenizer.encode("A sailing ship, as JSON: ")
    text = model.generate(prompt, temperature=0.8, seed=1, mask=allowed)
    print(json.loads(model.tokenizer.decode(text)))
