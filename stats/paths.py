"""What the paths of a table's files say: the seed, the step, and which files are of one run."""

import dataclasses
import os
import re
from collections.abc import Sequence

from .clustering import is_named_like_a_run
from .sources import Source

_SEED = re.compile(r"(?<![a-z])seed[-_=]?(\d+)", re.IGNORECASE)
_STEP = re.compile(
    r"(?<![a-z])(?<!max[-_])(?<!warmup[-_])"  # Those are settings.
    r"(?:epoch[-_=]?\d+[-_])?(?:global[-_]?)?(?:steps?|checkpoint(?:_\d+(?=_\d))?|ckpt|iter|iteration|update)[-_=]?"
    r"(?P<count>\d+)(?P<unit>[km])?(?![a-z\d]|\.\d)(?:-tokens\d+[bt])?",
    re.IGNORECASE,
)
_UNITS = {"": 1, "k": 1_000, "m": 1_000_000}
_EPOCH = re.compile(r"(?<![a-z])(?<!max[-_])epoch[-_=]?(\d+)(?![a-z\d]|\.\d)", re.IGNORECASE)
_BARE_NUMBER = re.compile(r"(?<![\d.])\d+(?!\d|\.\d)")
_SETTING = re.compile(r"(max|warmup)[-_][a-z]*[-_=]?$", re.IGNORECASE)
_ROUND = 50
_LAST_CHECKPOINT = re.compile(r"(?<![^/])(checkpoint[-_])?(final|last|latest|best|main)([-_](model|checkpoint))?/")


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a file comes from."""

    labels: dict[str, str]  # The columns that the pattern names.
    found: dict[str, int]  # The seed, step and epoch, where the path spells them in a usual way.
    file: str  # What tells the file from the others.
    name: str  # The same without the checkpoint and the labels: equal for the files of one run.
    series: str  # The same without the seed: equal for the seeds of one experiment.


def origins(sources: Sequence[Source], revisions: Sequence[str | None]) -> list[Origin]:
    """`revisions` are the checkpoints that lm-evaluation-harness scored, whose files are named only by their time."""
    whole = [os.path.abspath(source.path) for source in sources]
    unlabelled = [os.path.abspath(_without_fields(source)) for source in sources]
    unlabelled = [
        path if revision is None else re.sub(r"_\d{4}-\d\d-\d\dT[\d.-]+(?=\.json)", "", path) + f"/{revision}/"
        for path, revision in zip(unlabelled, revisions, strict=True)
    ]
    # A folder that holds every file says nothing of any, even if it is named seed1.
    shared = len(os.path.commonpath([os.path.dirname(path) for path in unlabelled]))
    own_parts = [path[shared:] for path in unlabelled]
    found, runs = zip(*map(_numbers_in_path, own_parts), strict=True)
    if any(source.fields.keys() & {"step"} for source in sources) or any({"step", "epoch"} & set(one) for one in found):
        runs = [_LAST_CHECKPOINT.sub("", path) for path in runs]
    series = [_SEED.sub("", path) for path in runs]
    columns = (distinct_parts(paths) for paths in (whole, runs, series))
    return [Origin(source.labels, *rest) for source, *rest in zip(sources, found, *columns, strict=True)]


def number_in(label: str, column: str) -> str:
    """3, where {seed} matched seed3; 500, where {step} matched checkpoint-500 or 00500."""
    if column in ("seed", "step") and label.isascii() and label.isdecimal():
        return str(int(label))
    return str(_numbers_in_path(label)[0].get(column, label))


def numbered_like_steps(names: Sequence[str]) -> tuple[str, str] | None:
    """Two names that differ only in a bare number, where most such numbers are as round as a checkpoint's.

    model_1000.json and model_2000.json may be two steps of a run, or two seeds.
    """
    alike: dict[tuple[str, str], dict[int, str]] = {}
    for name in names:
        for number in _BARE_NUMBER.finditer(name):
            before, after = name[: number.start()], name[number.end() :]
            word = re.split(r"[\W_]", before.rstrip("-_=/"))[-1]
            if not is_named_like_a_run(word) and not _SETTING.search(before):
                alike.setdefault((before, after), {})[int(number[0])] = name
    for by_number in alike.values():
        # Steps that count from 0 end in 999.
        are_round = [number for number in sorted(by_number) if number % _ROUND in (0, _ROUND - 1)]
        if len(are_round) >= max(2, len(by_number) - 1) and are_round[-1] >= 2 * _ROUND - 1:
            return by_number[are_round[0]], by_number[are_round[1]]
    return None


def distinct_parts(paths: Sequence[str]) -> list[str]:
    """The parts of each path that tell it from the others: version_0, of logs/version_0/metrics.csv."""
    parts = [[part for part in path.split("/") if part] or [""] for path in paths]
    for end in (0, -1):
        while min(map(len, parts)) > 1 and len({pieces[end] for pieces in parts}) == 1:
            parts = [pieces[1:] if end == 0 else pieces[:-1] for pieces in parts]
    return ["/".join(pieces) for pieces in parts]


def _without_fields(source: Source) -> str:
    path = source.path
    for _, (start, end) in sorted(source.fields.items(), key=lambda field: field[1], reverse=True):
        path = f"{path[:start]}_{path[end:]}"
    return path


def _numbers_in_path(path: str) -> tuple[dict[str, int], str]:
    """Its seed, step and epoch; and the path without the last two."""
    found = {}
    if len(seeds := set(map(int, _SEED.findall(path)))) == 1:  # init_seed1_data_seed2 has no one seed.
        found["seed"] = seeds.pop()
    # An earlier step in the path, as in from-step1000/checkpoint-500, is where the run started.
    if steps := list(map(_step, _STEP.finditer(path))):
        found["step"] = steps[-1]
        path = _STEP.sub(lambda match: "" if _step(match) == steps[-1] else match[0], path)
    elif epochs := _EPOCH.findall(path):
        found["epoch"] = int(epochs[-1])
        path = _EPOCH.sub("", path)
    return found, path


def _step(match: re.Match[str]) -> int:
    return int(match["count"]) * _UNITS[(match["unit"] or "").lower()]
