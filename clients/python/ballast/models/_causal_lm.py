"""Text generation, with each text's KV cache in a workspace."""

from __future__ import annotations

import copy
import functools
import numbers
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import NDArray

from ballast import _tensors
from ballast._client import Client
from ballast._errors import invalid
from ballast._program import Program, Value
from ballast._weights import Progress
from ballast._workspace import Workspace
from ballast.models._adapter import Adapter
from ballast.models._adapter_files import AdapterSource, read_adapter
from ballast.models._chat import ChatTemplate, Message
from ballast.models._choosing import Choosing, Each, for_each_prompt, for_each_text
from ballast.models._decoding import Decoding
from ballast.models._drafting import Lookup, Understudy
from ballast.models._dtypes import check_dtype, settle_dtype
from ballast.models._edits import Hook, edits_for
from ballast.models._file import ModelFile
from ballast.models._folder_vocabulary import FolderVocabulary
from ballast.models._generation import Generation, Generations, pieces_of, spell, tokens_of
from ballast.models._gguf_vocabulary import GgufVocabulary
from ballast.models._heads import ALL_LOGITS, GREEDY, LOGITS, Head, is_of_head
from ballast.models._lora import read_lora
from ballast.models._open_decoder import is_folder, open_decoders
from ballast.models._placement import Placement, Split, Whole, places_of
from ballast.models._rounds import Rounds
from ballast.models._sampling import Sampler, checked_count
from ballast.models._steps import Outputs, Steps, build, joined, shared_length, text_length
from ballast.models._stopping import StopStrings
from ballast.models._text import Text
from ballast.models._tokenizer import Tokenizer
from ballast.models._vocabulary import Vocabulary
from ballast.models._writing import write_all

if TYPE_CHECKING:
    from typing_extensions import Unpack


class CausalLM:
    """A language model on the server: a GGUF file or a Hugging Face folder. Threads may share one.

    Args:
        client, device: With a list of either or both, the model is split by layers over them.
        layers: How many each of those gets. By default their weights are about equal in size.
        prefix: Of the weights' names. By default one that the file is loaded under, or "PATH/".
        dtype: Of the activations: "f32", "f16" or "bf16". By default a 16-bit folder's own, and
            otherwise "f32". If it is 16 bits, a folder's floats are rounded to it as they load.
        cache_dtype: Of the KV cache. By default `dtype`, if that is given. Otherwise "f32" for a
            folder that runs with F32 weights, and "f16" for any other model. "q8_0" takes about
            half as much as "f16", and is less exact.
        fp8_activations: For an FP8 folder, lets the server round the inputs of its Linears to FP8.
            That is faster for many tokens at once, and less exact.
        quantize: "q8_0" or "q4_0" has the server quantize the matrices as it loads them.
        traced: Whether a folder is traced by PyTorch. By default only if it is not built in.
        tokenizer_style: How a GGUF vocabulary cuts text into words, if its file does not say.
        chunk_tokens: The most tokens of a prompt that one request carries. By default 8192 on one
            GPU, and otherwise 512.
        progress: Called while the file loads, with the bytes done and in all.

    Attributes:
        metadata: The file's.
        layer_count: How many layers can have hooks.
        trained_length: The most tokens of a text, if the model says.
        program: One greedy step, from "tokens" [tokens] to "next" [sequences], both I32.
    """

    def __init__(
        self,
        client: Client | Sequence[Client],
        path: str | os.PathLike[str],
        *,
        prefix: str | None = None,
        device: str | Sequence[str] | None = None,
        layers: Sequence[int] | None = None,
        dtype: str | None = None,
        cache_dtype: str | None = None,
        fp8_activations: bool = False,
        quantize: str | None = None,
        traced: bool | None = None,
        tokenizer_style: str | None = None,
        chunk_tokens: int | None = None,
        progress: Progress | None = None,
    ) -> None:
        if chunk_tokens is not None and chunk_tokens < 1:
            raise invalid(f"chunk_tokens is {chunk_tokens}, not positive")
        check_dtype("dtype", dtype)
        check_dtype("cache_dtype", cache_dtype, "q8_0")
        places = places_of(client, device)
        file = ModelFile(places[0].client, path, prefix, places[0].device, quantize=quantize)
        if fp8_activations:
            file.round_activations()
        cache_dtype = cache_dtype or dtype or ("f16" if quantize else _own_cache_dtype(file))
        dtype = settle_dtype(file, dtype) if is_folder(file) else dtype or "f32"
        decoders = open_decoders(file, cache_dtype, dtype, traced)
        if fp8_activations:
            file.check_rounds(build(decoders[0], GREEDY))
        placement: Placement = Whole(file, places[0])
        if len(places) > 1 or layers is not None:
            placement = Split(file, places, [build(each, GREEDY) for each in decoders], layers)
        self._file, self._place = file, places[0]
        self._steps = Steps(file, decoders, placement, chunk_tokens)
        self._vocabulary = _vocabulary(file, self._steps.vocabulary_size, tokenizer_style)
        file.load(progress)
        self.metadata = file.metadata
        self.layer_count = decoders[0].layer_count
        self.trained_length = self._steps.trained_length
        self.program = self._steps.program(GREEDY)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """Built from the model's vocabulary. It needs the `text` extra."""
        return Tokenizer(self._vocabulary.codec())

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        """Those that end a text or a turn."""
        return self._decoding.end_tokens

    def with_adapter(
        self,
        adapter: AdapterSource,
        config: object = None,
        *,
        scale: float = 1.0,
        dtype: str | None = None,
    ) -> CausalLM:
        """This model with a LoRA adapter added, which is on the server while the result lives.

        Args:
            adapter: A PEFT folder or a GGUF file, here or else on the server. Or PEFT's tensors.
            config: For tensors: a `peft.LoraConfig`, or a dict as in adapter_config.json.
            scale: Multiplies the low-rank updates.
            dtype: Rounds their matrices to "f16" or "bf16". By default they stay as they are.
        """
        check_dtype("dtype", dtype)
        lora = read_lora(read_adapter(adapter, config, self._place))
        fitted = Adapter(lora, self._file, self._steps.decoder, scale, dtype)
        return self._variant(self._steps.edited(fitted.edits, fitted))

    def with_hooks(self, hooks: Mapping[int, Hook]) -> CausalLM:
        """This model with `hook(p, h)` after some layers, which count from 0 or back from -1.

        `p` is the program being built, and `h` the residual stream, [tokens, width]. A hook returns
        the value to go on with, or None for the same. It may declare inputs and outputs.
        """
        return self._variant(self._steps.edited(edits_for(hooks, self.layer_count)))

    def unembed(self, p: Program, h: Value) -> Value:
        """For a hook: the logits that the final norm and the head make of the residual stream."""
        return self._steps.decoder.logits(p, h)

    def workspace(self) -> Workspace:
        """An empty context, for `generate`, `chat` and `logits` to continue from call to call."""
        return self._steps.workspace()

    def token_bytes(self) -> list[bytes]:
        """What each token spells, as grammar libraries want it. A control token spells nothing."""
        tokenizer, size = self.tokenizer, self._steps.vocabulary_size
        spelled = [*map(tokenizer._bytes, range(min(size, tokenizer._codec.size)))]
        return spelled + [b""] * (size - len(spelled))

    @overload
    def generate(
        self,
        tokens: Sequence[int],
        max_tokens: int = ...,
        *,
        n: None = None,
        workspace: Workspace | None = ...,
        inputs: Mapping[str, Any] | None = ...,
        **choosing: Unpack[Choosing],
    ) -> Generation[int]: ...

    @overload
    def generate(
        self,
        tokens: Sequence[int],
        max_tokens: Each[int] = ...,
        *,
        n: int,
        workspace: Workspace | None = ...,
        inputs: Mapping[str, Any] | None = ...,
        **choosing: Unpack[Choosing],
    ) -> Generations: ...

    @overload
    def generate(
        self,
        tokens: Sequence[Sequence[int]],
        max_tokens: Each[int] = ...,
        *,
        n: int | None = None,
        workspace: Workspace | None = ...,
        inputs: Mapping[str, Any] | None = ...,
        **choosing: Unpack[Choosing],
    ) -> Generations: ...

    def generate(
        self,
        tokens: Sequence[int] | Sequence[Sequence[int]],
        max_tokens: Each[int] = 256,
        *,
        n: int | None = None,
        workspace: Workspace | None = None,
        inputs: Mapping[str, Any] | None = None,
        **choosing: Unpack[Choosing],
    ) -> Generation[int] | Generations:
        """Yields the tokens that follow `tokens`, each as soon as it is known.

        An end token is not yielded, nor is a token that holds any part of a stop string. For a list
        of prompts, or with `n`, it returns `Generations`: so many samples of each prompt in turn.

        Args:
            workspace: A context to continue. One text leaves it holding the prompt and what was
                yielded, but for the result's `unread`. Several texts leave it as it was.
            inputs: For the model's hooks, the same at each step.
        """
        given: Any = tokens if isinstance(tokens, str) else list(tokens)
        several = isinstance(given, list) and bool(given) and _is_list(given[0])
        prompts = [self._prompt(each, workspace) for each in (given if several else [given])]
        samples = 1 if n is None else checked_count("n", n, 1)
        texts = self._texts(prompts, samples, max_tokens, inputs, choosing)
        rounds = self._rounds(choosing.get("draft"), texts)

        def spelled(text: Text) -> str:
            return "".join(spell(text, iter(text.written), self.tokenizer))

        if n is None and not several:
            return Generation(texts[0], tokens_of(rounds, texts[0], workspace), spelled)
        for first in range(0, len(texts), samples):
            texts[first].twins = texts[first + 1 : first + samples]
        return Generations(texts, write_all(rounds, texts[::samples], workspace), spelled)

    def chat(
        self,
        messages: Sequence[Message],
        max_tokens: int = 256,
        *,
        variables: Mapping[str, Any] | None = None,
        template: str | None = None,
        workspace: Workspace | None = None,
        inputs: Mapping[str, Any] | None = None,
        **choosing: Unpack[Choosing],
    ) -> Generation[str]:
        """Yields the reply to `messages`, piece by piece. Their text is never a control token.

        Args:
            messages: The whole conversation, such as [{"role": "user", "content": "Hi"}].
            variables: For the template, such as `tools` or `enable_thinking`.
            template: Jinja source to use in place of the model's own.
            workspace: Keeps the conversation's cache, so that only what has changed is read.
        """
        prompt = self._prompt(self.chat_prompt(messages, variables=variables, template=template))
        held = 0 if workspace is None else shared_length(workspace._tokens, prompt[:-1])
        (reply,) = self._texts([prompt[held:]], 1, max_tokens, inputs, choosing)
        rounds = self._rounds(choosing.get("draft"), [reply])
        if workspace is not None and held < text_length(workspace):
            self._steps.rewind(workspace, held)
        tokenizer = self.tokenizer

        def spelled(text: Text) -> str:
            whole = "".join(spell(text, iter(text.written), tokenizer))
            return whole.removeprefix(" " if tokenizer._codec.adds_space else "")

        tokens = tokens_of(rounds, reply, workspace)
        return Generation(reply, pieces_of(reply, tokens, tokenizer), spelled)

    def chat_prompt(
        self,
        messages: Sequence[Message],
        *,
        variables: Mapping[str, Any] | None = None,
        template: str | None = None,
    ) -> list[int]:
        """The tokens that `chat` continues."""
        return self._chat_template.prompt(messages, variables or {}, template)

    def logits(
        self,
        tokens: Sequence[int],
        *,
        workspace: Workspace | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> NDArray[np.float32]:
        """[tokens, vocabulary]: the scores for what follows each of `tokens`."""
        chunks = self._read(tokens, ALL_LOGITS, workspace, inputs)
        return np.concatenate([outputs[LOGITS] for outputs in chunks])

    def outputs(
        self,
        tokens: Sequence[int],
        *,
        logits: bool = False,
        workspace: Workspace | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> dict[str, NDArray[Any]]:
        """What the model's hooks output for `tokens`, by name, and if asked for, "logits"."""
        names = [name for name in self.program._outputs if not is_of_head(name)]
        if not names and not logits:
            raise invalid("no hook of the model has an output")
        if logits and "logits" in names:
            raise invalid("a hook of the model has an output named 'logits' already")
        every = joined(self._read(tokens, ALL_LOGITS if logits else GREEDY, workspace, inputs))
        return {name: every[name] for name in names} | ({"logits": every[LOGITS]} if logits else {})

    def _variant(self, steps: Steps) -> CausalLM:
        model = copy.copy(self)
        model._steps, model.program = steps, steps.program(GREEDY)
        return model

    def _read(
        self,
        tokens: Sequence[int],
        head: Head,
        workspace: Workspace | None,
        inputs: Mapping[str, Any] | None,
    ) -> list[Outputs]:
        prompt = self._prompt(tokens, workspace)
        with self.workspace() if workspace is None else nullcontext(workspace) as context:
            return self._steps.feed(context, head, prompt, inputs or {})

    @functools.cached_property
    def _decoding(self) -> Decoding:
        return self._vocabulary.decoding()

    @functools.cached_property
    def _chat_template(self) -> ChatTemplate:
        return ChatTemplate(self._vocabulary, self.tokenizer._codec.encoder, self._file.path)

    def _prompt(self, tokens: Sequence[int], workspace: Workspace | None = None) -> list[int]:
        """`tokens`, checked before any of them can reach a cache."""
        if isinstance(tokens, str):
            raise invalid("a prompt is token ids, not text: use model.tokenizer.encode(text)")
        if not isinstance(tokens, Iterable):
            raise invalid(f"a prompt is one or more token ids, not {tokens!r}")
        array = _tensors.as_value(list(tokens), "i32")
        if array.ndim != 1 or array.size == 0:
            raise invalid(f"a prompt is one or more token ids, not an array of shape {array.shape}")
        self._check_tokens(array.min(), array.max())
        self._steps.band_for(len(array) + (0 if workspace is None else text_length(workspace)))
        return list(array.tolist())

    def _check_tokens(self, *tokens: int) -> None:
        size = self._steps.vocabulary_size
        for token in tokens:
            if not 0 <= token < size:
                raise invalid(f"token {token} is outside a vocabulary of {size}")

    def _texts(
        self,
        prompts: Sequence[list[int]],
        samples: int,
        max_tokens: Each[int],
        inputs: Mapping[str, Any] | None,
        choosing: Choosing,
    ) -> list[Text]:
        arguments: dict[str, Any] = {**choosing, "max_tokens": max_tokens}
        arguments.pop("draft", None)
        ends, strings = self._stops(arguments.pop("stop", None))
        fed = for_each_prompt(inputs or {}, self.program, len(prompts))
        texts = []
        for index, own in enumerate(for_each_text(arguments, len(prompts), samples)):
            count = checked_count("max_tokens", own.pop("max_tokens"))
            sampler = Sampler(self._steps.vocabulary_size, self._decoding, **own)
            finder = StopStrings(strings, self.tokenizer) if strings else None
            which = index // samples
            texts.append(Text(sampler, prompts[which], count, ends, finder, fed[which]))
        return texts

    def _rounds(self, draft: object, texts: Sequence[Text]) -> Rounds:
        if draft is None:
            return Rounds(self._steps)
        if any(text.sampler.decides for text in texts):
            raise invalid(
                "a draft needs the server to choose, and cannot go with a function that does"
            )
        if isinstance(draft, CausalLM):
            return Rounds(self._steps, Understudy(draft._steps))
        if draft != "lookup":
            raise invalid(f"draft is {draft!r}, not a CausalLM or 'lookup'")
        return Rounds(self._steps, Lookup())

    def _stops(self, stop: str | Collection[int | str] | None) -> tuple[Collection[int], list[str]]:
        """The tokens and the strings that end a text."""
        if stop is None:
            return self.end_tokens, list(self._decoding.stop_strings)
        whole = isinstance(stop, str | bytes | numbers.Number)
        items: list[Any] = [stop] if whole else list(stop)
        strings = [item for item in items if isinstance(item, str) and item]
        tokens = [int(item) for item in items if isinstance(item, numbers.Integral)]
        if len(strings) + len(tokens) < len(items):
            raise invalid(f"stop takes token ids, and strings that are not empty, not {stop!r}")
        self._check_tokens(*tokens)
        if strings and not tokens:
            return self.end_tokens, [*strings, *self._decoding.stop_strings]
        return frozenset(tokens), strings


def _is_list(item: object) -> bool:
    return isinstance(item, Sequence) or bool(getattr(item, "ndim", 0))


def _own_cache_dtype(file: ModelFile) -> str:
    matrices = {file.dtypes[name] for name, shape in file.shapes.items() if len(shape) == 2}
    return "f32" if is_folder(file) and matrices == {"f32"} else "f16"


def _vocabulary(file: ModelFile, size: int, style: str | None) -> Vocabulary:
    if not is_folder(file):
        return GgufVocabulary(file.metadata, file.path, style)
    if style is not None:
        raise invalid(f"tokenizer_style is for GGUF files, and {file.path} is a folder")
    return FolderVocabulary(file, size)
