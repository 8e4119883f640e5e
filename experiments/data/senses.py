"""Word senses in the format of SemCor and the Senseval sets, as unified by Raganato and others (2017)."""

import os
from xml.parsers import expat

from geomjax.errors import InputError

from ...checkpoints.paths import PathLike
from .sentences import Sentence
from .text import read_lines

_Keys = dict[str, tuple[int, tuple[str, ...]]]  # An instance's line, and its senses.


def keys_beside(path: PathLike) -> str:
    head, found, tail = os.fspath(path).rpartition(".data.xml")
    if not found:
        raise InputError(f"{path} is not named X.data.xml, so its keys cannot be found. Name their file too.")
    return f"{head}.gold.key.txt{tail}"


def read_senses(path: PathLike, keys: PathLike | None = None) -> list[Sentence]:
    """corpus > text > sentence > wf or instance. Each line of `keys` is an instance's id, then its senses."""
    reader = _Reader(path, keys or keys_beside(path))
    try:
        for _, line in read_lines(path):
            reader.parser.Parse(line + "\n", False)
        reader.parser.Parse("", True)
    except expat.ExpatError as error:
        raise InputError(
            f"{path}, line {error.lineno}: the XML is malformed: {expat.ErrorString(error.code)}."
        ) from error
    if not reader.seen:
        raise InputError(f"{path} has no <instance> inside a <sentence>. Check that it is in SemCor's format.")
    for instance, (line, _) in reader.keys.items():
        if instance not in reader.seen:
            raise InputError(f"{reader.keys_path}, line {line}: {path} has no instance {instance}. Check both files.")
    return reader.sentences


def _read_keys(path: PathLike) -> _Keys:
    keys: _Keys = {}
    for number, line in read_lines(path):
        if not line.strip():
            continue
        instance, *senses = line.split()
        if not senses:
            raise InputError(f"{path}, line {number}: {instance} has no sense. Put its senses after it.")
        if keys.setdefault(instance, (number, tuple(senses)))[1] != tuple(senses):
            raise InputError(f"{path}, line {number}: {instance} has other senses on line {keys[instance][0]}.")
    return keys


class _Reader:
    """Expat's handlers, which unlike ElementTree know their line."""

    def __init__(self, path: PathLike, keys_path: PathLike) -> None:
        self.keys_path, self.keys = keys_path, _read_keys(keys_path)
        self.sentences: list[Sentence] = []
        self.seen: set[str] = set()
        self._path, self._document, self._first_line = path, 0, 0
        self._words: list[tuple[str, tuple[str, ...], str]] | None = None
        self._text: list[str] = []
        self._word: tuple[tuple[str, ...], str] = (), ""
        self.parser = expat.ParserCreate()
        self.parser.StartElementHandler, self.parser.EndElementHandler = self._start, self._end
        self.parser.CharacterDataHandler = self._text.append

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "text":
            self._document += 1
        elif tag == "sentence":
            if self._words is not None:
                raise self._mistake("a <sentence> begins inside another")
            self._words, self._first_line = [], self.parser.CurrentLineNumber
        elif tag in ("wf", "instance"):
            self._text.clear()
            self._word = self._instance(attributes) if tag == "instance" else ((), "")

    def _instance(self, attributes: dict[str, str]) -> tuple[tuple[str, ...], str]:
        instance, lemma = attributes.get("id"), attributes.get("lemma")
        if not instance or not lemma:
            raise self._mistake("an <instance> needs an id and a lemma")
        if instance in self.seen:
            raise self._mistake(f"the id {instance} is used twice")
        if instance not in self.keys:
            raise self._mistake(f"{self.keys_path} has no sense for {instance}")
        self.seen.add(instance)
        return self.keys[instance][1], f"{lemma.lower()} {attributes.get('pos', '')}"

    def _end(self, tag: str) -> None:
        if tag in ("wf", "instance"):
            text = " ".join("".join(self._text).split())
            if self._words is None:
                raise self._mistake(f"a <{tag}> stands outside any <sentence>")
            if not text and tag == "instance":
                raise self._mistake("an <instance> has no text")
            self._words += [(text, *self._word)] if text else []
        elif tag == "sentence":
            sentence = Sentence.from_words(self._words or [], self._path, self._first_line, self._document)
            self.sentences += [sentence] if sentence.words else []
            self._words = None

    def _mistake(self, what: str) -> InputError:
        return InputError(f"{self._path}, line {self.parser.CurrentLineNumber}: {what}. Mend it, or remove it.")
