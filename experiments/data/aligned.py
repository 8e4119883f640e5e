"""Pairs from two files, one of sources and one of targets."""

import itertools
from collections.abc import Iterator, Sequence

from geomjax.errors import InputError

from .columns import Columns, Wanted
from .markup import Kind, Markup, Unit
from .text import read_lines

_Lines = Iterator[tuple[int, str]]
_Pairs = Iterator[tuple[int, str, str]]


def aligned(paths: Sequence[str], chosen: Sequence[str]) -> _Pairs:
    """Each pair after the line of its source. `chosen` is empty, or has a column for each file."""
    source, target = (Columns(path, tuple(chosen[side : side + 1]), Wanted.TEXT) for side, path in enumerate(paths))
    if source.markup and target.markup and source.markup.kind is target.markup.kind is Kind.SEGMENTS:
        return _by_name(paths, _units(source, source.markup, paths), _units(target, target.markup, paths))
    return _in_order(paths, _lines(source, paths), _lines(target, paths))


def _lines(side: Columns, paths: Sequence[str]) -> _Lines:
    if side.markup:
        return ((unit.line, _text(unit)) for unit in _units(side, side.markup, paths))
    if side.chosen or side.has_names:
        return ((line, text) for line, (text,) in side)
    return read_lines(side.path)  # Blank lines and tabs too, since every line has its partner.


def _units(side: Columns, markup: Markup, paths: Sequence[str]) -> Iterator[Unit]:
    if not side.chosen and len(names := markup.columns()) > 1:
        raise InputError(
            f"{side.path} has several texts of each sentence: {', '.join(names)}. Choose one from each file, by name "
            f"or by number from 1, as {'+'.join(paths)}:1+1."
        )
    return side.units(markup)


def _text(unit: Unit) -> str:
    (text,) = unit.texts.values()
    return text


def _by_name(paths: Sequence[str], sources: Iterator[Unit], targets: Iterator[Unit]) -> _Pairs:
    """Documents may come in another order in each file."""
    waiting = {unit.name: unit for unit in targets}
    for unit in sources:
        if unit.name not in waiting:
            raise _unmatched(paths[0], unit, paths[1])
        yield unit.line, _text(unit), _text(waiting.pop(unit.name))
    if waiting:
        raise _unmatched(paths[1], next(iter(waiting.values())), paths[0])


def _unmatched(path: str, unit: Unit, other: str) -> InputError:
    return InputError(f"{path}, line {unit.line}: {other} has no {unit.name}. Check that both are of one test set.")


def _in_order(paths: Sequence[str], sources: _Lines, targets: _Lines) -> _Pairs:
    counts = [0, 0]  # Up to each file's last line of text: blank lines after that misalign nothing.
    lengths = [0, 0]
    for lines in itertools.zip_longest(sources, targets):
        for side, line in enumerate(lines):
            if line is not None:
                lengths[side] += 1
                counts[side] = lengths[side] if line[1].strip() else counts[side]
        if None not in lines:
            yield lines[0][0], lines[0][1].strip(), lines[1][1].strip()
    if lengths[0] != lengths[1] and counts[0] != counts[1]:
        raise InputError(
            f"{paths[0]} has {lengths[0]} lines but {paths[1]} has {lengths[1]}, so they are misaligned at "
            f"or before line {min(lengths) + 1}. Aligned files need a line each for every pair."
        )
