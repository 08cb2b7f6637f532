"""Models, as programs that the client builds. The server knows no architecture."""

from ballast.models._causal_lm import CausalLM
from ballast.models._encoder import Encoder
from ballast.models._generation import Generation, Generations
from ballast.models._reranker import Reranker
from ballast.models._tokenizer import Tokenizer

__all__ = ["CausalLM", "Encoder", "Generation", "Generations", "Reranker", "Tokenizer"]
