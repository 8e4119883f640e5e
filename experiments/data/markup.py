"""The sentences of corpora that come in markup: WMT's SGML and XML, TMX, XLIFF, and text between lines of tags."""

import collections
import dataclasses
import enum
import html
import itertools
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple
from xml.etree import ElementTree
from xml.parsers import expat

from geomjax.errors import InputError

from .text import ending, opening_lines, read_lines

SOURCE, REFERENCE, HYPOTHESIS = "src", "ref", "hyp"

_OPENING_LINES = 100
_UNITS_SAMPLED = 10_000
_PROLOGUE = r"\s*(?:<\?.*?\?>\s*|<!--.*?-->\s*|<!DOCTYPE[^>]*>\s*)*+"
_ATTRIBUTES = r"""(?:\s(?:"[^"<]*"|[^<>"])*?)?"""
_ATTRIBUTE = re.compile(r"""([\w:]+)\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S+))""")
_ROLES = {
    **dict.fromkeys(["srcset", "src"], SOURCE),
    **dict.fromkeys(["refset", "ref"], REFERENCE),
    **dict.fromkeys(["tstset", "hyp"], HYPOTHESIS),
}
_SEGMENT_OR_TAG = re.compile(
    rf"<!--.*?-->|<(?P<tag>/?(?:{'|'.join(_ROLES)}|doc|supplemental))(?P<about>{_ATTRIBUTES})/?>"
    rf"|<seg(?P<seg>{_ATTRIBUTES})(?:/>|>(?:(?P<text>(?:(?!<seg\b).)*?)</seg>|(?P<unclosed>)))",
    re.DOTALL | re.IGNORECASE,
)
_ESCAPE = re.compile(r"<!\[CDATA\[(.*?)\]\]>|&(?:amp|lt|gt|quot|apos|#\d+|#x[\da-fA-F]+);", re.DOTALL)
# A lone tag, or an element that describes the document.
_LINE_OF_TAGS = re.compile(
    r"\s*(</?(?!unk>)[a-z][^<>]*>|<(url|keywords|speaker|talkid|title|description|reviewer|translator)\b.*>)\s*",
    re.IGNORECASE,
)
_LINE_OF_AN_ELEMENT = re.compile(r"\s*<(\w+)\b.*</\1>\s*")
_OTHER_OPENING = re.compile(
    r"""\s*(<(\?xml|!doctype|html)\b|<\w+\s+[\w:]+=["']|WEBVTT|\d+\n[\d:,]+ --> )""", re.IGNORECASE
)
_ENDINGS = (".xml", ".sgm", ".sgml", ".html", ".htm")
_FORMATTING = {"bpt", "ept", "it", "ph", "ut"}  # Of TMX and XLIFF: these hold the original file's codes, not text.


class Kind(enum.Enum):
    TMX = enum.auto()
    XLIFF = enum.auto()
    SEGMENTS = enum.auto()
    TAGGED_LINES = enum.auto()
    OTHER = enum.auto()


# How each kind opens, after any prologue. The first that matches holds.
_OPENINGS = {
    Kind.TMX: r"<tmx\b",
    Kind.XLIFF: r"<xliff\b",
    Kind.SEGMENTS: r"<(srcset|refset|tstset|mteval|seg)\b|<(dataset|doc)\b.*<seg\b",
    Kind.TAGGED_LINES: r"<doc[\s>]|<url>|<chapter id=",
}


class Unit(NamedTuple):
    """One sentence, in each language or version that the file has of it."""

    line: int
    texts: dict[str, str]  # By the name of their column.
    name: str = ""  # Its document and number, where the file gives those.


@dataclasses.dataclass(frozen=True)
class Markup:
    path: str
    kind: Kind

    @classmethod
    def of(cls, path: str) -> "Markup | None":
        """Goes by how the file opens, since such files have all sorts of names. None for any other file."""
        lines = opening_lines(path, _OPENING_LINES)
        opening = "\n".join(lines)
        body = re.sub(rf"\A{_PROLOGUE}", "", opening, flags=re.DOTALL | re.IGNORECASE)
        kind = next((kind for kind, mark in _OPENINGS.items() if re.match(mark, body, re.DOTALL | re.IGNORECASE)), None)
        if kind is Kind.TAGGED_LINES:
            texts = (line for line in lines if not _LINE_OF_TAGS.fullmatch(line))
            kind = Kind.OTHER if any(map(_LINE_OF_AN_ELEMENT.fullmatch, texts)) else kind
        elif kind is None and (_OTHER_OPENING.match(opening) or (ending(path) in _ENDINGS and body.startswith("<"))):
            kind = Kind.OTHER
        return cls(path, kind) if kind else None

    def units(self) -> Iterator[Unit]:
        if self.kind is Kind.OTHER:
            raise InputError(
                f"{self.path} is markup, but not WMT's SGML or XML, TMX or XLIFF. Save its sentences one to a line; "
                f"or to read every line with its tags, write {self.path}:0."
            )
        readers = {Kind.TMX: _tmx, Kind.XLIFF: _xliff, Kind.SEGMENTS: _segments, Kind.TAGGED_LINES: _between_tags}
        return readers[self.kind](self.path)

    def columns(self) -> list[str]:
        sampled = itertools.islice(self.units(), _UNITS_SAMPLED)
        names = list(dict.fromkeys(name for unit in sampled for name in unit.texts))
        if not names:
            raise InputError(f"{self.path} is markup with no sentences in it. Check that it is the file you meant.")
        return names

    def sources_and_targets(self, columns: Collection[str]) -> tuple[list[str], list[str]]:
        """The columns that the file marks as each. A system's output is a target only where there is no reference."""
        if self.kind is Kind.TMX:
            _, header = next(_elements(self.path, {"header"}), (0, None))
            language = "" if header is None else header.get("srclang", "").lower()
            sources = [name for name in columns if name == language]
            return sources, [name for name in columns if name != language] if sources else []
        sources, references, hypotheses = (
            [name for name in columns if name.partition(".")[0] == role] for role in (SOURCE, REFERENCE, HYPOTHESIS)
        )
        return sources, references or hypotheses


class _Version(NamedTuple):
    """Whose text a segment is."""

    role: str
    language: str = ""
    author: str = ""


def _segments(path: str) -> Iterator[Unit]:
    """WMT's, NIST's and IWSLT's test sets. No XML parser reads them all: many have a bare & or < in a sentence."""
    text = "\n".join(line for _, line in read_lines(path))
    outermost = re.findall(r"<(/?)(?:srcset|refset|tstset|dataset)[\s>]", text, re.IGNORECASE)
    if outermost.count("") > outermost.count("/"):
        raise InputError(f"{path} ends before its last tags, so it is cut short. Fetch it again.")
    found: dict[str, tuple[int, dict[_Version, str]]] = {}
    seen: collections.Counter[tuple[str, _Version]] = collections.Counter()
    for line, name, version, sentence in _scanned(path, text):
        seen[name, version] += 1  # Where an id recurs, its occurrences are matched in order.
        times = seen[name, version]
        _, texts = found.setdefault(name if times == 1 else f"occurrence {times} of {name}", (line, {}))
        texts[version] = sentence
    columns = _column_names({version for _, texts in found.values() for version in texts})
    for name, (line, texts) in found.items():
        yield Unit(line, {columns[version]: sentence for version, sentence in texts.items()}, name)


def _scanned(path: str, text: str) -> Iterator[tuple[int, str, _Version, str]]:
    """Each segment's line, name, version and text. As in sacreBLEU, test suites are no part of a test set."""
    version, document, author = _Version(SOURCE), "", ""
    is_test_suite = is_supplement = False
    line, place, segments = 1, 0, 0
    for match in _SEGMENT_OR_TAG.finditer(text):
        line, place = line + text.count("\n", place, match.start()), match.start()
        tag, about = (match["tag"] or "").lower(), _attributes(match["about"] or match["seg"] or "")
        if tag in _ROLES:
            who = about.get("translator") or about.get("refid") or about.get("system") or about.get("sysid", "")
            version, segments = _Version(_ROLES[tag], about.get("lang", ""), who), 0
        elif tag == "doc":
            document, segments = about.get("docid") or about.get("id", ""), 0
            author, is_test_suite = about.get("sysid", ""), "testsuite" in about
        elif tag.endswith("supplemental"):
            is_supplement = tag == "supplemental" and not match[0].endswith("/>")
        elif match["unclosed"] is not None:
            raise InputError(f"{path}, line {line}: a <seg> is not closed. End it with </seg>.")
        elif match["seg"] is not None and not is_test_suite and not is_supplement:
            segments += 1
            name = f"segment {about.get('id', segments)}" + (f" of the document {document}" if document else "")
            attributed = version if version.author or version.role == SOURCE else version._replace(author=author)
            yield line, name, attributed, _on_one_line(_unescaped(match["text"] or ""))


def _attributes(text: str) -> dict[str, str]:
    return {name.lower(): _unescaped("".join(values)) for name, *values in _ATTRIBUTE.findall(text)}


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda match: html.unescape(match[0]) if match[1] is None else match[1], text)


def _column_names(versions: Collection[_Version]) -> dict[_Version, str]:
    """Its role, and whatever tells it from others of that role: ref, or ref.A and ref.B."""
    names = {}
    for version in versions:
        alike = [other for other in versions if other.role == version.role]
        differing = [part for part, *every in zip(version, *alike, strict=True) if len(set(every)) > 1]
        names[version] = ".".join([version.role, *filter(None, differing)])
    return names


def _tmx(path: str) -> Iterator[Unit]:
    for line, unit in _elements(path, {"tu"}):
        texts: dict[str, str] = {}
        for variant in unit.iterfind("tuv"):
            language = variant.get("xml:lang") or variant.get("lang")
            if not language:
                raise InputError(f"{path}, line {line}: a <tuv> does not give its language. Add xml:lang.")
            texts.setdefault(language.lower(), _text_of(variant.find("seg")))
        yield Unit(line, texts)


def _xliff(path: str) -> Iterator[Unit]:
    """A sentence is a trans-unit in version 1, and a segment in version 2."""
    for line, unit in _elements(path, {"trans-unit", "segment"}):
        sides = {SOURCE: unit.find("source"), REFERENCE: unit.find("target")}
        yield Unit(line, {name: _text_of(side) for name, side in sides.items() if side is not None})


def _between_tags(path: str) -> Iterator[Unit]:
    """IWSLT's training text, Europarl's source files and WikiExtractor's output."""
    return (Unit(number, {SOURCE: line}) for number, line in read_lines(path) if not _LINE_OF_TAGS.fullmatch(line))


def _elements(path: str, tags: Collection[str]) -> Iterator[tuple[int, ElementTree.Element]]:
    """Streams each element that has one of these tags, after its line, which expat knows and ElementTree does not."""
    parser = expat.ParserCreate()
    opened: list[tuple[int, ElementTree.TreeBuilder]] = []
    closed: list[tuple[int, ElementTree.Element]] = []

    def start(tag: str, attributes: dict[str, str]) -> None:
        if tag in tags:
            opened.append((parser.CurrentLineNumber, ElementTree.TreeBuilder()))
        if opened:
            opened[-1][1].start(tag, attributes)

    def data(text: str) -> None:
        if opened:
            opened[-1][1].data(text)

    def end(tag: str) -> None:
        if opened:
            element = opened[-1][1].end(tag)
            if tag in tags:
                closed.append((opened.pop()[0], element))

    parser.StartElementHandler, parser.CharacterDataHandler, parser.EndElementHandler = start, data, end
    try:
        for _, line in read_lines(path):
            parser.Parse(f"{line}\n", False)
            yield from closed
            closed.clear()
        parser.Parse("", True)
    except expat.ExpatError as error:
        raise InputError(
            f"{path}, line {error.lineno}: the XML is malformed or cut short: {expat.ErrorString(error.code)}."
        ) from error
    yield from closed


def _text_of(element: ElementTree.Element | None) -> str:
    def parts(element: ElementTree.Element) -> Iterator[str]:
        yield element.text or ""
        for child in element:
            if child.tag not in _FORMATTING:
                yield from parts(child)
            yield child.tail or ""

    return "" if element is None else _on_one_line("".join(parts(element)))


def _on_one_line(text: str) -> str:
    """In markup, line breaks and indentation are layout."""
    return " ".join(filter(None, (line.strip() for line in text.split("\n"))))
