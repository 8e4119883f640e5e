"""A model's chat template, rendered as transformers renders it: in Jinja's sandbox, since it comes with the model."""

import contextlib
import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from geomjax.errors import InputError

from ...spans import Span
from ..files import ModelFiles
from .options import Options
from .special import special_text

_FILE = "chat_template.jinja"
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_LAYOUT = 'Give a text, or a list such as [{"role": "user", "content": "..."}].'
_MESSAGE, _DATE = "\ue000", "\ue001"  # Stand for what changes from one chat to the next.


class Verbatim(str):
    """A text that spells all of its special tokens, so the tokenizer adds none. What is added to it stays so."""

    __slots__ = ()

    def __add__(self, more: str) -> "Verbatim":
        return Verbatim(str.__add__(self, more))


class _Markers(NamedTuple):
    """What a template writes around its messages."""

    opening: re.Pattern[str]
    between: re.Pattern[str]
    closing: str  # Asks for a reply.
    gap: str  # The space between that and the reply.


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
        return self._render(messages, datetime.datetime.now().strftime, **variables)

    def _render(self, messages: Any, today: Callable[[str], str], /, **variables: Any) -> Verbatim:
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
            return Verbatim(_environment(today).from_string(source).render({**self.tokens, **given}))
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"the model's chat template failed: {error}") from error

    def own_spans(self, text: str) -> list[Span]:
        """Where the template's own words stand, if it wrote this text. Otherwise there are none."""
        markers = self._markers
        if markers is None or not (opening := markers.opening.match(text)) or markers.closing.rstrip() not in text:
            return []
        return [opening.span(), *(found.span() for found in markers.between.finditer(text, opening.end()))]

    def restored(self, text: str) -> str:
        """A chat that was read from a file, with the space that its end lost there. Any other text stays as it is."""
        if self._markers is None or not self.own_spans(text):
            return text
        closing = self._markers.closing
        return Verbatim(text.rstrip() + closing[len(closing.rstrip()) :] if self._awaits_reply(text) else text)

    def gap_after(self, text: str) -> str | None:
        """What stands between a chat and its reply. None unless the text ends by asking for one."""
        return self._markers.gap if self._markers and self.own_spans(text) and self._awaits_reply(text) else None

    def _awaits_reply(self, text: str) -> bool:
        return self._markers is not None and text.rstrip().endswith(self._markers.closing.rstrip())

    @functools.cached_property
    def _markers(self) -> _Markers | None:
        """Found by rendering chats of placeholders."""
        chats = []
        for roles in (["user"], ["user", "assistant", "user"], ["system", "user"]):
            messages = [{"role": role, "content": _MESSAGE} for role in roles]
            with contextlib.suppress(InputError):  # Some refuse a system turn.
                chats.append(self._render(messages, lambda _: _DATE, add_generation_prompt=True).split(_MESSAGE))
        if not chats or len(chats[0]) < 2 or not (closing := chats[0][-1]).strip():
            return None
        between = {piece for chat in chats for piece in chat[1:]}
        gaps = (piece[len(closing) :] for piece in between if piece.startswith(closing))
        return _Markers(
            _any_of({chat[0] for chat in chats}),
            _any_of({piece for piece in between if piece.strip()}),
            closing,
            next(filter(str.isspace, gaps), ""),
        )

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


def _environment(today: Callable[[str], str]) -> jinja2.Environment:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
        """Jinja's own escapes HTML."""
        return json.dumps(value, ensure_ascii=ensure_ascii, **layout)

    extensions = [_Generation, ext.loopcontrols]
    environment = sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=refuse, strftime_now=today)
    return environment


def _any_of(pieces: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of them, on any date."""
    longest_first = sorted(pieces, key=len, reverse=True)
    return re.compile("|".join(re.escape(piece).replace(_DATE, ".+?") for piece in longest_first))


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and isinstance(message.get("role"), str) and len(message) > 1
