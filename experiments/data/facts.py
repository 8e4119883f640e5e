"""Relations as users give them: the published JSON format, or a table of two columns with a template."""

import dataclasses
import itertools
import json
import os
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from etils import epath

from geomjax.errors import InputError

from ...checkpoints.paths import locate
from ...stats.delimited import split_cells
from ...stats.errors import TableError
from .corpus import CorpusFile
from .text import read_lines

SLOT = "{}"


class Fact(NamedTuple):
    subject: str
    object: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Relation:
    """Facts, and templates that ask for their objects. Repeated facts count once.

    >>> Relation(name="capital", facts=[("France", "Paris")], templates=["The capital of {} is"]).facts
    (Fact(subject='France', object='Paris'),)

    Attributes:
        name: Names it in tables.
        facts: Pairs of a subject and its object.
        templates: For few-shot prompts. `{}` stands for the subject, and the object comes next.
        zero_shot_templates: For the prompts that repeat a falsehood. By default, `templates`.
        group: The kind of relation, such as "factual".
    """

    name: str
    facts: Sequence[Any] = dataclasses.field(repr=False)
    templates: Sequence[str]
    zero_shot_templates: Sequence[str] = ()
    group: str = ""

    def __post_init__(self) -> None:
        templates = checked_templates(self.templates)
        if not templates:
            raise InputError(f"{self.name} has no template. Give one, such as 'The capital of {SLOT} is'.")
        facts = tuple(dict.fromkeys(_fact(pair, number) for number, pair in enumerate(self.facts, 1)))
        object.__setattr__(self, "facts", facts)
        object.__setattr__(self, "templates", templates)
        object.__setattr__(self, "zero_shot_templates", checked_templates(self.zero_shot_templates) or templates)


def read_relation(path: str | os.PathLike[str], *, templates: Sequence[str] = (), header: bool = True) -> Relation:
    """Reads one relation.

    Args:
        path: A JSON file in the format of Hernandez et al. (2024), or a CSV or TSV table. A table has columns
            named subject and object; choose others as `FILE:country+capital`.
        templates: Needed for a table. For a JSON file, they replace its own.
        header: False if the first row of a table is a fact. Its two columns are then the subject and the object.
    """
    templates, given = checked_templates(templates), CorpusFile.parse(path)
    if len(given.paths) != 1 or len(given.columns) not in (0, 2):
        raise InputError(f"{path} cannot be read as a relation. Give one file, as FILE or FILE:SUBJECT+OBJECT.")
    file = locate(given.paths[0])
    text = "\n".join(line for _, line in read_lines(file))
    name = file.name.removesuffix(".gz")
    stem = name.rpartition(".")[0] or name
    try:
        if name.lower().endswith(".json") or text.lstrip().startswith("{"):
            if given.columns:
                raise InputError("a JSON file names its own subjects and objects. Leave out the choice of columns.")
            return _from_json(text, stem, templates)
        if not templates:
            raise InputError(f"a table needs a template, such as --template='The capital of {SLOT} is'.")
        return Relation(name=stem, facts=_table_rows(text, given, header, templates), templates=templates)
    except (InputError, TableError) as error:
        raise InputError(f"{path}: {error}") from None


def find_files(paths: Sequence[str]) -> list[epath.Path]:
    """The given files, and the JSON files at any depth in the given folders."""
    files = []
    for path in (locate(given) for given in paths):
        found = _json_files(path) if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path} holds no .json file. Give a relation's file, or a folder of them.")
        files += found
    return list(dict.fromkeys(files))


def _json_files(folder: epath.Path) -> list[epath.Path]:
    files = []
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
        if not path.is_dir():
            if path.suffix.lower() == ".json":
                files.append(path)
        elif not (path / "manifest.json").exists():  # Results may be written beside their inputs.
            files += _json_files(path)
    return files


def _from_json(text: str, stem: str, templates: Sequence[str]) -> Relation:
    try:
        content = json.loads(text)
    except ValueError as error:
        raise InputError(f"this is not valid JSON: {error}.") from None
    samples = content.get("samples") if isinstance(content, dict) else None
    if not isinstance(samples, list) or not all(isinstance(sample, dict) for sample in samples):
        raise InputError('a relation needs "samples": a list of {"subject": ..., "object": ...}.')
    properties = content.get("properties")
    return Relation(
        name=str(content.get("name") or stem).strip(),
        facts=[(sample.get("subject"), sample.get("object")) for sample in samples],
        templates=templates or content.get("prompt_templates") or (),
        zero_shot_templates=() if templates else content.get("prompt_templates_zs") or (),
        group=str(properties.get("relation_type") or "") if isinstance(properties, dict) else "",
    )


def _table_rows(text: str, file: CorpusFile, header: bool, templates: Sequence[str]) -> list[tuple[str, ...]]:
    cells = split_cells(text.encode())
    names, body = [column.casefold() for column in cells.header], cells.rows()
    if file.columns:
        columns = [_column(chosen, names) for chosen in file.columns]
        if columns[0] == columns[1]:
            raise InputError("the subjects and the objects are one column. Choose two.")
        is_named = any(chosen.casefold() in names for chosen in file.columns)
    elif is_named := {"subject", "object"} <= set(names):
        columns = [names.index("subject"), names.index("object")]
    else:
        # A column that is empty throughout is a spreadsheet's margin.
        columns = [index for index in range(len(names)) if any(row[index] for row in body)]
        if len(columns) != 2:
            raise InputError(
                f"its columns are {', '.join(cells.header)}. Keep two of them, or choose two as {file}:SUBJECT+OBJECT."
            )
    first = tuple(cells.header[index] for index in columns)
    if header and not is_named and not any(_asks_for(template, *first) for template in templates):
        raise InputError(
            f"cannot tell whether {first[0]!r} and {first[1]!r} are a fact or the names of columns. If they are a "
            f"fact, pass --noheader; if not, write {file.paths[0]}:{first[0]}+{first[1]}, with the subjects first."
        )
    rows = [] if header or is_named else [first]
    for line, row in zip(cells.lines, body, strict=True):
        rows.append(tuple(row[index] for index in columns))
        if not all(map(str.strip, rows[-1])):
            raise InputError(f"line {line} lacks its subject or its object. Complete or remove it.")
    return rows


def _column(chosen: str, names: Sequence[str]) -> int:
    if names.count(chosen.casefold()) == 1:
        return names.index(chosen.casefold())
    if chosen.isdecimal() and 1 <= int(chosen) <= len(names):
        return int(chosen) - 1
    raise InputError(f"{chosen} does not name one of its columns: {', '.join(names)}. Choose by name, or from 1.")


def _asks_for(template: str, subjects: str, objects: str) -> bool:
    """Whether a template shows that these name the columns, as "The capital of {} is" does of country and capital."""
    words, opening = (re.findall(r"\w+", part.casefold()) for part in (template, template.partition(SLOT)[0]))
    return (objects.casefold(), "of") in itertools.pairwise(opening) and subjects.casefold() not in words


def _fact(pair: Any, number: int) -> Fact:
    parts = [] if isinstance(pair, str) else [str(part) if type(part) is int else part for part in pair]
    if len(parts) != 2 or not all(isinstance(part, str) and part.strip() for part in parts):
        raise InputError(f"fact {number} is {pair!r}. It needs a subject and an object, both as text.")
    # Models write composed accents, which would never match the decomposed ones that some systems save.
    return Fact(*(unicodedata.normalize("NFC", part.strip()) for part in parts))


def checked_templates(given: Any) -> tuple[str, ...]:
    templates = given if isinstance(given, list | tuple) else [given]
    for template in templates:
        if not isinstance(template, str) or SLOT not in template:
            raise InputError(
                f"the template {template!r} has no subject slot. Put {SLOT} where the subject goes, "
                f"as in 'The capital of {SLOT} is'."
            )
    # The space before the object belongs to the object's first token.
    return tuple(dict.fromkeys(template.strip(" ") for template in templates))
