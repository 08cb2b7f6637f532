"""Turns messages into a prompt, by a model's own template, run in Jinja's sandbox."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, TypeAlias

from ballast._errors import invalid
from ballast.models._file import unsupported
from ballast.models._plain_text import PlainText
from ballast.models._vocabulary import Vocabulary

Message: TypeAlias = Mapping[str, Any]


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, it keeps the keys' order and does not escape HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.cache
def _environment() -> Any:
    """With the settings, functions and tags that templates are written for."""
    try:
        from jinja2 import ext, nodes, parser, sandbox
    except ImportError as error:
        raise ImportError("chat needs jinja2: pip install 'ballast-client[text]'") from error

    class GenerationTag(ext.Extension):  # type: ignore[misc]
        """Marks the assistant's part for training, and changes nothing in the text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, source: parser.Parser) -> nodes.Node:
            line = next(source.stream).lineno
            body = source.parse_statements(("name:endgeneration",), drop_needle=True)
            return nodes.Scope(body, lineno=line)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.now().astimezone().strftime(form)
    return environment


@functools.lru_cache(maxsize=32)
def _compiled(source: str) -> Any:
    return _environment().from_string(source)


class ChatTemplate:
    """A model's templates. `path` names the model in errors."""

    def __init__(self, vocabulary: Vocabulary, encoder: Any, path: str) -> None:
        self._path = path
        self._templates = vocabulary.chat_templates()
        self._named_tokens = vocabulary.named_tokens()
        self._plain = PlainText(encoder)

    def prompt(
        self, messages: Sequence[Message], variables: Mapping[str, Any], source: str | None
    ) -> list[int]:
        """The tokens that ask for a reply. `source` stands in for the model's template."""
        _check(messages)
        source = source or self._own(bool(variables.get("tools")))
        given = [{k: v for k, v in message.items() if v is not None} for message in messages]
        context = {"tools": None, "documents": None, "add_generation_prompt": True}
        context |= self._named_tokens
        context |= self._plain.disguise({**variables, "messages": given})
        _environment()  # A missing library is not the template's fault.
        try:
            rendered = _compiled(source).render(context)
        except Exception as error:  # A template is a program, and may fail in any way.
            why = self._plain.reveal(str(error))
            raise invalid(f"the chat template of {self._path} failed: {why}") from error
        return self._plain.encode(rendered)

    def _own(self, has_tools: bool) -> str:
        name = "tool_use" if has_tools and "tool_use" in self._templates else "default"
        if not self._templates.get(name):
            how = "pass one as template=, or continue a text with generate"
            raise unsupported(f"{self._path} has no chat template: {how}")
        return self._templates[name]


def _check(messages: Sequence[Message]) -> None:
    form = 'messages are a list such as [{"role": "user", "content": "Hi"}]'
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise invalid(form)
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise invalid(f"message {index} has no role: {form}")
        content = message.get("content")
        if not isinstance(content, str | list) and not (
            content is None and "tool_calls" in message
        ):
            raise invalid(f"the content of message {index} is {content!r}, not text: {form}")
        for part in content if isinstance(content, list) else ():
            if not isinstance(part, Mapping) or part.get("type") != "text":
                raise unsupported(f"message {index} has a part that is not of type text")
