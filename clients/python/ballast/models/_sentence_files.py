"""Reads the files that sentence-transformers saves beside a model, in their old and new layouts.

Each key is applied, has no effect, or is refused by name. The files of the modules that follow the
Transformer are read in _sentence_head.py.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ballast._errors import invalid
from ballast.models._file import ModelFile, unsupported
from ballast.models._settings import Settings

_PACKAGE = "sentence_transformers."
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]


class Module(NamedTuple):
    kind: str
    """Such as "Pooling"."""
    folder: str


def read_settings(file: ModelFile, name: str, *, needed: bool = False) -> Settings:
    """The keys of one of the folder's JSON files: none, if it is absent."""
    if name in file.documents:
        return Settings(file.document(name), f"{name} of {file.path}")
    if needed:
        raise invalid(f"there is no {name} beside {file.path}")
    return Settings({}, f"{name} of {file.path}")


def positive(settings: Settings, key: str) -> int | None:
    value = settings.get(key, int)
    if value is not None and value < 1:
        raise settings.malformed(key, "positive")
    return value


class SentenceFiles:
    """`kind` is known at once, so that a folder for another job can be told so before `read`.

    Attributes:
        kind: The class that saved the folder, such as "CrossEncoder", if it says.
        modules: Those after the Transformer, or None without a modules.json.
        tokenizer_settings: Keys that override those of tokenizer_config.json.
    """

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        self._model = read_settings(file, "config_sentence_transformers.json")
        self.kind = self._model.get("model_type", str)
        self.is_listed = "modules.json" in file.documents

    def read(self, *, classifies: bool) -> None:
        self.modules = _modules(self._file) if self.is_listed else None
        self._read_model(classifies)
        present = (name for name in _TRANSFORMER_FILES if name in self._file.documents)
        transformer = read_settings(self._file, next(present, _TRANSFORMER_FILES[0]))
        self._read_text_settings(transformer)
        _check_task(transformer, classifies)
        transformer.finish()

    def prompt(self, name: str | None, text: str | None) -> str:
        """What goes before each text."""
        if name is not None and text is not None:
            raise invalid("give a prompt or a prompt_name, not both")
        if text is not None:
            return text
        name = self._default_prompt if name is None else name
        if name is not None and name not in self.prompts:
            raise invalid(f"{self._file.path} has no prompt {name!r}, only {list(self.prompts)}")
        return "" if name is None else self.prompts[name]

    def _read_model(self, classifies: bool) -> None:
        model = self._model
        prompts = model.section("prompts")
        named = {name: prompts.get(name, str, "") for name in model.get("prompts", dict, {})}
        self.prompts: dict[str, str] = (
            named if classifies else {"query": "", "document": ""} | named
        )
        self._default_prompt = model.get("default_prompt_name", str)
        if self._default_prompt not in (None, *self.prompts):
            raise model.malformed("default_prompt_name", "one of its prompts")
        self.truncate_dim = None if classifies else positive(model, "truncate_dim")
        model.ignore("__version__", "requirements", "similarity_fn_name", "keep_in_fp32_modules")
        if classifies:
            model.ignore("activation_fn")  # A score is the logit before it.
        model.finish()

    def _read_text_settings(self, transformer: Settings) -> None:
        self.lower_case = transformer.get("do_lower_case", bool, False)
        self.tokenizer_settings: dict[str, Any] = {
            **transformer.get("processor_kwargs", dict, {}),
            **transformer.get("tokenizer_args", dict, {}),
        }
        for key in ("trust_remote_code", "use_fast"):
            self.tokenizer_settings.pop(key, None)
        text = transformer.section("processing_kwargs").section("text")
        text.choice("truncation", "longest_first", True)
        text.ignore("padding", "pad_to_multiple_of")
        limits = (
            positive(text, "max_length"),
            positive(Settings(self.tokenizer_settings, transformer.source), "model_max_length"),
            positive(transformer, "max_seq_length"),
        )
        self.max_tokens = next(filter(None, limits), None)


def _check_task(transformer: Settings, classifies: bool) -> None:
    """Refuses any output but the last hidden states or the logits, of plain text."""
    task, output, name = (
        ("sequence-classification", "logits", "scores")
        if classifies
        else ("feature-extraction", "last_hidden_state", "token_embeddings")
    )
    transformer.choice("transformer_task", task)
    transformer.choice("module_output_name", name)
    text = transformer.section("modality_config").section("text")
    text.choice("method", "forward")
    text.choice("method_output_name", output)
    for key in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
        transformer.section(key).ignore("trust_remote_code", "*dtype", "attn_implementation")
    transformer.ignore("unpad_inputs")


def _modules(file: ModelFile) -> list[Module]:
    listed = file.document("modules.json")
    if not isinstance(listed, list) or not listed:
        raise invalid(f"modules.json of {file.path} is not a list of modules")
    modules = []
    for number, entry in enumerate(listed):
        settings = Settings(entry, f"modules.json of {file.path}")
        name = settings.need("type", str)
        if not name.startswith(_PACKAGE):
            raise unsupported(f"{file.path} has the module {name}, whose code is not run")
        kind = name.rpartition(".")[2]
        modules.append(
            Module(kind, settings.get("path", str, f"{number}_{kind}" if number else ""))
        )
        settings.choice("kwargs", [])
        settings.ignore("idx", "name")
        settings.finish()
    first, *rest = modules
    if first.kind != "Transformer" or first.folder not in ("", "."):
        where = f" in {first.folder}" if first.folder else ""
        raise unsupported(
            f"{file.path} starts with the module {first.kind}{where}, not a Transformer"
        )
    return rest
