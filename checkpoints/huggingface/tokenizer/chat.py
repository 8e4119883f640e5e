"""A model's chat template, rendered as transformers renders it: in Jinja's sandbox, since it comes with the model."""

import dataclasses
import datetime
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from geomjax.errors import InputError

from ..files import ModelFiles
from .options import Options
from .special import special_text

_FILE = "chat_template.jinja"
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_LAYOUT = 'Give a text, or a list such as [{"role": "user", "content": "..."}].'


class Verbatim(str):
    """A text that spells all of its special tokens, so the tokenizer adds none. What is added to it stays so."""

    __slots__ = ()

    def __add__(self, more: str) -> "Verbatim":
        return Verbatim(str.__add__(self, more))


@dataclasses.dataclass(frozen=True, eq=False)
class ChatTemplate:
    source: Any  # A template, or a list of them by name. It is checked when used, so a bad one does not stop a load.
    tokens: Mapping[str, str]

    @classmethod
    def read(cls, files: ModelFiles, model_type: str, options: Options) -> "ChatTemplate | None":
        source = files.text(_FILE) if _FILE in files else options.values.get("chat_template")
        tokens = {f"{role}_token": text for role in _ROLES if (text := special_text(options, model_type, role))}
        return None if source is None else cls(source, tokens)

    def render(self, messages: Any, **variables: Any) -> Verbatim:
        listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        if not isinstance(listed, list | tuple) or not listed or not all(map(_is_message, listed)):
            raise InputError(f"these are no messages: {messages!r:.60}. {_LAYOUT}")
        listed = [{key: value for key, value in message.items() if value is not None} for message in listed]
        try:  # The template gets plain data, with no methods of the caller's objects to call.
            given = json.loads(json.dumps({"tools": None, "documents": None, **variables, "messages": listed}))
        except (TypeError, ValueError) as error:
            raise InputError(f"a chat template takes only texts, numbers, lists and dicts: {error}.") from error
        source = self._chosen(has_tools=given["tools"] is not None)
        try:
            return Verbatim(_environment().from_string(source).render({**self.tokens, **given}))
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"the model's chat template failed: {error}") from error

    def _chosen(self, *, has_tools: bool) -> str:
        listed = self.source if isinstance(self.source, list) else [{"name": "default", "template": self.source}]
        named = {one.get("name"): one.get("template") for one in listed if isinstance(one, dict)}
        source = named.get("tool_use" if has_tools and "tool_use" in named else "default")
        if not isinstance(source, str):
            raise InputError("tokenizer_config.json has no default chat template. Write the prompt out yourself.")
        return source


class _Generation(ext.Extension):
    """Templates mark the model's own turns for training. Here the marks do nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
        """Jinja's own escapes HTML."""
        return json.dumps(value, ensure_ascii=ensure_ascii, **layout)

    extensions = [_Generation, ext.loopcontrols]
    environment = sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.datetime.now().strftime(form))
    return environment


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and isinstance(message.get("role"), str) and len(message) > 1
