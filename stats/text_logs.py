"""Reads the scores in a trainer's log: Marian's, fairseq's, or any that prints names and numbers beside a step."""

import collections
import re
from typing import TypeAlias

_NUMBER = r"[-+]?(?:\d{1,3}(?:,\d{3})+(?![\d.])|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)"
_MARIAN = re.compile(r"\bEp\. (?P<epoch>[\d.]+) : Up\. (?P<step>\d+) : (?P<rest>.*)")
_MARIAN_SCORE = re.compile(rf"(\S+) : ({_NUMBER})(?: :|\s*$)", re.IGNORECASE)
_MARIAN_PROGRESS = re.compile(rf"(?<!\S)(Cost|gNorm|L\.r\.) ({_NUMBER})", re.IGNORECASE)
_MARIAN_NAMES = {"cost": "cost", "gnorm": "gnorm", "l.r.": "lr"}
_PAIR = re.compile(
    r"""(?<![\w./@-])(?P<name>[a-z][\w./@-]*)['"]?(?:\s*[=:]\s*|\s+)(?:['"\[]|(?:tensor|array)\(|np\.float\d+\()?"""
    rf"(?P<number>{_NUMBER})(?:m?s)?(?!\w|[.,:-]\d)(?P<of>\s?/\s*\d)?",
    re.IGNORECASE,
)
_POSITION = re.compile(
    r"(?:(?:train|valid|global)[_/])?(?:(?P<step>step|iter|iteration|update|num_updates)|epoch)", re.IGNORECASE
)
_SPLIT = re.compile(r"\b(train_inner|train|training|valid|validation|val|dev|eval|evaluation|test)\b", re.IGNORECASE)
_NOISE = re.compile(r"\b(INFO|DEBUG|WARNING)\b|\bvalid on\b|\bsubset\b|\x1b\[[\d;]*m")

_Position: TypeAlias = tuple[tuple[str, float], ...]  # The step, the epoch, or both.
_Score: TypeAlias = tuple[str, str, float]  # The words that lead up to it, its name, and its value.


def is_log_line(line: str) -> bool:
    return all(_parsed(line))


def log_records(text: str) -> list[dict[str, float]]:
    """A record for each step. Lines that name no step or epoch are passed over."""
    lines = [(position, scores) for position, scores in map(_parsed, text.splitlines()) if position and scores]
    leads = collections.defaultdict(set)
    for position, scores in lines:
        for lead, name, _ in scores:
            leads[position, _with_split(lead, name)].add(lead)
    # One name for several things at one step, as the BLEU of two languages, needs the words before it.
    ambiguous = {name for (_, name), found in leads.items() if len(found) > 1}

    def column(lead: str, name: str) -> str:
        return "_".join([*lead.split(), name]) if _with_split(lead, name) in ambiguous else _with_split(lead, name)

    records: list[dict[str, float]] = []
    latest: dict[_Position, dict[str, float]] = {}
    for position, scores in lines:
        logged = {column(lead, name): value for lead, name, value in scores}
        if position not in latest or logged.keys() & latest[position].keys():
            if position in latest and latest[position] is not records[-1]:
                latest.clear()  # The run went back, so what follows belongs to no earlier record.
            latest[position] = dict(position)
            records.append(latest[position])
        latest[position] |= logged
    return records


def _with_split(lead: str, name: str) -> str:
    splits = _SPLIT.findall(lead)
    split = splits[-1].lower() if splits else ""
    return name if not split or _SPLIT.match(name.replace("_", " ")) else f"{split}_{name}"


def _parsed(line: str) -> tuple[_Position, list[_Score]]:
    line = " ".join(line.split())
    if marian := _MARIAN.search(line):
        position = ("step", int(marian["step"])), ("epoch", _number(marian["epoch"]))
        if score := _MARIAN_SCORE.match(marian["rest"]):
            return position, [("", score[1], _number(score[2]))]
        progress = _MARIAN_PROGRESS.findall(marian["rest"])
        return position, [("", _MARIAN_NAMES[name.lower()], _number(number)) for name, number in progress]

    line = _NOISE.sub(" | ", line)
    position, scores, lead, end = {}, [], "", 0
    for pair in _PAIR.finditer(line):
        words = re.findall(r"(?<!\w)[^\W\d_]\w*", line[end : pair.start()])
        lead, end = " ".join(words) or lead, pair.end()
        kind, number = _POSITION.fullmatch(pair["name"]), _number(pair["number"])
        if kind is None and not pair["of"]:  # 45/50 is no score of 45.
            scores.append((lead, pair["name"], number))
        elif kind and (not kind["step"] or number % 1 == 0):  # A time per step is no step.
            position.setdefault("step" if kind["step"] else "epoch", number)
    return tuple(sorted(position.items(), reverse=True)), scores


def _number(text: str) -> float:
    text = text.replace(",", "")
    return int(text) if text.isdecimal() and len(text) < 19 else float(text)
