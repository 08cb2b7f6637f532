"""The vocabulary in a GGUF file's metadata. Each key is applied, has no effect, or is refused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from ballast._errors import invalid
from ballast.models._decoding import Decoding
from ballast.models._file import unsupported
from ballast.models._settings import Settings
from ballast.models._vocabulary import (
    SPACE,
    Codec,
    byte_level_text,
    end_spellings,
    import_tokenizers,
    sentence_piece_text,
)
from ballast.models._word_styles import STYLES, Style

_T = TypeVar("_T")

# The values of tokenizer.ggml.token_type.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE = 1, 2, 3, 4, 6

_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}
_SENTENCE_PIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# The tokens that end a text, besides those known by their spelling. The last three close a gap in
# code, and are spelled in these ways if no key names them.
_ENDS = {
    "eos": (),
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_IDLE_IDS = ("cls", "mask", "fim_pre", "fim_suf", "fim_mid", "prefix", "suffix", "middle")
_IDLE_KEYS = (
    *(f"ggml.{name}_token_id" for name in _IDLE_IDS),
    *("ggml.token_type_count", "ggml.add_sep_token"),  # For pairs of texts.
    "ggml.clean_spaces",  # Decoding gives the spaces that the model wrote.
    *("ggml.added_tokens", "huggingface.json", "chat_templates"),  # Copies of other keys.
)
# These are for `codec`, which refuses the values that it cannot apply.
_SWITCHED_OFF: dict[str, object] = {
    "ggml.add_padding_token": False,
    "ggml.add_unknown_token": False,
    "ggml.remove_extra_whitespaces": False,
    "ggml.precompiled_charsmap": [],
    "ggml.normalizer.lowercase": False,
    "ggml.normalizer.strip_accents": False,
    "ggml.metaspace.prepend_scheme": None,
}
_CODEC_KEYS = (
    *("ggml.pre", "ggml.scores", "ggml.merges", "ggml.token_type", "ggml.normalizer.nfc"),
    *("ggml.add_bos_token", "ggml.add_eos_token", "ggml.add_space_prefix", *_SWITCHED_OFF),
)


class GgufVocabulary:
    """A `Vocabulary`. `style` stands in for the file's tokenizer.ggml.pre."""

    def __init__(self, metadata: Mapping[str, Any], source: str, style: str | None) -> None:
        if style is not None and style not in STYLES:
            raise invalid(f"unknown tokenizer style {style!r}: choose from {', '.join(STYLES)}")
        self._settings = settings = Settings(metadata, source, "tokenizer.")
        self._style_name = style
        self._model_name = str(metadata.get("general.name")).lower()
        self._kind = settings.get("ggml.model", str)
        self._tokens = settings.items("ggml.tokens", str) or []
        self._ids = {name: self._id(name) for name in (*_NAMED.values(), *_ENDS)}
        self._listed_ends = settings.items("ggml.eos_token_ids", int) or []
        self._suppressed = tuple(settings.items("ggml.suppress_tokens", int) or ())
        self._templates = {
            key.partition(".")[2] or "default": settings.get(key, str, "")
            for key in settings.as_dict()
            if key.partition(".")[0] == "chat_template"
        }
        settings.ignore(*_IDLE_KEYS, *_CODEC_KEYS)
        settings.finish()

    def decoding(self) -> Decoding:
        spellings = end_spellings(self._tokens)
        spellings.update(s for name, each in _ENDS.items() if self._ids[name] is None for s in each)
        ends = {index for index, token in enumerate(self._tokens) if token in spellings}
        ends.update(index for name in _ENDS if (index := self._ids[name]) is not None)
        return Decoding(frozenset(ends).union(self._listed_ends), self._suppressed)

    def chat_templates(self) -> Mapping[str, str]:
        return self._templates

    def named_tokens(self) -> Mapping[str, Any]:
        ids = {name: self._ids[key] for name, key in _NAMED.items()}
        return {f"{name}_token": self._tokens[i] for name, i in ids.items() if i is not None}

    def codec(self) -> Codec:
        settings, tokens = self._settings, self._tokens
        if self._kind not in ("llama", "gpt2", "gemma4") or not tokens:
            found = f"the vocabulary of {settings.source} is {self._kind!r}"
            raise unsupported(f"{found}, not llama, gpt2 or gemma4 with tokens")
        for key, value in _SWITCHED_OFF.items():
            settings.choice(key, value)
        types = self._types()
        style = self._style() if self._kind == "gpt2" else None
        adds_space = self._kind == "llama" and settings.get("ggml.add_space_prefix", bool, True)
        if self._kind != "llama":
            settings.choice("ggml.add_space_prefix", False)
        encoder = self._byte_level(style) if style else self._sentence_piece(types, adds_space)
        self._add_whole_tokens(encoder, types)

        def spell(index: int) -> bytes:
            token, kind = tokens[index], types[index]
            if kind in (_CONTROL, _UNKNOWN) or (style and kind == _USER_DEFINED):
                return token.encode()
            if kind not in (_NORMAL, _USER_DEFINED, _BYTE):
                return b""
            return byte_level_text(token) if style and kind != _BYTE else sentence_piece_text(token)

        before = self._added("bos", style is None or style.adds_start)
        return Codec(encoder, spell, len(tokens), before, self._added("eos", False), adds_space)

    def _id(self, name: str) -> int | None:
        """Files write "none" as a number beyond the vocabulary."""
        default = _SENTENCE_PIECE_IDS.get(name) if self._kind == "llama" else None
        for index in (self._settings.get(f"ggml.{name}_token_id", int), default):
            if index is not None and index >= 0 and (index < len(self._tokens) or not self._tokens):
                return index
        return None

    def _added(self, name: str, default: bool) -> list[int]:
        index = self._ids[name]
        wanted = self._settings.get(f"ggml.add_{name}_token", bool, default)
        return [index] if wanted and index is not None else []

    def _per_token(self, key: str, kind: type[_T], default: _T) -> list[_T]:
        values = self._settings.items(key, kind) or [default] * len(self._tokens)
        if len(values) < len(self._tokens):
            raise self._settings.malformed(key, f"a list of {len(self._tokens)}, as the tokens are")
        return values[: len(self._tokens)]

    def _types(self) -> list[int]:
        """With the control tokens that the file does not mark. </s> may be HTML, so it is left."""
        types = self._per_token("ggml.token_type", int, _NORMAL)
        marks = end_spellings(self._tokens) - {"</s>"} | {"<|im_start|>", "<start_of_turn>"}
        return [
            _CONTROL if t in marks else kind for t, kind in zip(self._tokens, types, strict=True)
        ]

    def _style(self) -> Style:
        name = self._style_name or self._settings.get("ggml.pre", str) or "default"
        if name not in STYLES:
            found = f"tokenizer.ggml.pre of {self._settings.source} is {name!r}"
            how = f"name its style with tokenizer_style= or --tokenizer-style ({', '.join(STYLES)})"
            raise unsupported(f"{found}, so how it cuts text into words is not known: {how}")
        return STYLES[name]

    def _bpe(self, merges: list[tuple[str, str]], **options: object) -> Any:
        library = import_tokenizers()
        ids = {token: index for index, token in enumerate(self._tokens)}
        usable = [(a, b) for a, b in merges if a in ids and b in ids and a + b in ids]
        return library.Tokenizer(library.models.BPE(ids, usable, **options))

    def _listed_merges(self) -> list[tuple[str, str]]:
        self._settings.need("ggml.merges", list)
        merges = self._settings.items("ggml.merges", str) or []
        return [(m[:cut], m[cut + 1 :]) for m in merges if (cut := m.find(" ", 1)) > 0]

    def _scored_merges(self, types: list[int]) -> list[tuple[str, str]]:
        """SentencePiece lists no merges: any two tokens that spell a third merge, by its score."""
        scores = self._per_token("ggml.scores", float, 0.0)
        known = set(self._tokens)
        best_first = sorted(range(len(scores)), key=lambda index: -scores[index])
        return [
            (token[:cut], token[cut:])
            for token in (self._tokens[i] for i in best_first if types[i] != _CONTROL)
            for cut in range(len(token) - 1, 0, -1)
            if token[:cut] in known and token[cut:] in known
        ]

    def _composition(self, default: bool) -> list[Any]:
        composes = self._settings.get("ggml.normalizer.nfc", bool, default)
        return [import_tokenizers().normalizers.NFC()] if composes else []

    def _byte_level(self, style: Style) -> Any:
        library = import_tokenizers()
        cutters = library.pre_tokenizers
        encoder = self._bpe(self._listed_merges(), ignore_merges=style.whole_words)
        steps = [cutters.Split(library.Regex(pattern), "isolated") for pattern in style.patterns]
        encoder.pre_tokenizer = cutters.Sequence(
            [*steps, cutters.ByteLevel(False, use_regex=False)]
        )
        encoder.normalizer = library.normalizers.Sequence(self._composition(style.composes))
        return encoder

    def _sentence_piece(self, types: list[int], adds_space: bool) -> Any:
        normalizers = import_tokenizers().normalizers
        merges = self._scored_merges(types) if self._kind == "llama" else self._listed_merges()
        unknown = self.named_tokens().get("unk_token")
        encoder = self._bpe(merges, byte_fallback=True, unk_token=unknown)
        steps = self._composition(False) + [normalizers.Prepend(SPACE)] * adds_space
        encoder.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
        return encoder

    def _add_whole_tokens(self, encoder: Any, types: list[int]) -> None:
        # Phi-3's marks of a turn swallow the spaces after them, which only its name tells.
        is_phi_3 = "phi-3" in self._model_name or "phi3" in self._model_name
        whole = import_tokenizers().AddedToken
        encoder.add_tokens(
            [
                whole(
                    token,
                    normalized=False,
                    special=kind != _USER_DEFINED,
                    rstrip=is_phi_3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
                )
                for token, kind in zip(self._tokens, types, strict=True)
                if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
            ]
        )
