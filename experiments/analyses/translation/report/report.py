"""Puts the parts together as one page."""

import collections
import functools
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
from etils import epath

from geomjax.errors import InputError

from .....checkpoints.paths import locate
from .....stats.results import NEXT_SEED
from ....conditions import without_order
from ....estimates.frames import last
from ....reports.kit import Block, Details, Page, Section, Table, count, join, save_table, write_page, write_paper
from ....reports.kit.parallel import in_parallel, keeping_workers
from ....reports.kit.publishing import publishing
from ....reports.spread import fork_cautions
from ....store.folders import refuse_overwriting
from ....store.kinds import LANGUAGE_MODEL, PRETRAINING
from .corpus import corpus_quality
from .decodings import forced_against_beam
from .learning import LEARNING_PICTURE, learning_curves, trajectories
from .methods import study_methods
from .own_run import own_run
from .part import Part
from .progress import crossed_orders, evaluation_sets, training_log, unfinished
from .seeds import seeds_against_tasks
from .sentences import sentence_quality
from .study import SERIES, Study, read_study
from .variants import compare_variants

_LOG = logging.getLogger(__name__)


def write_report(
    study: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    quality: str | None = None,
    variant: str | None = None,
    paper: bool = False,
    drop_failed: bool = False,
) -> epath.Path:
    """Writes report.html, correlations.csv, further tables and figures/, and returns the path of the page.

    Args:
        study: The folder with geometry.csv and quality.csv, and perhaps sentences/, training.csv and
            manifest.json. A question whose table is absent is left out, with a note.
        out: The folder to write to. By default, the study's own.
        quality: The column of quality.csv that indicators are compared with. By default, the first of bleu,
            chrf, comet and loss that changes during every run, and chrf for single sentences.
        variant: Of a study with several variants or conditions, the one to report on as if it were alone.
        paper: Also write paper/: LaTeX tables, figures one column wide, and a methods paragraph.
        drop_failed: Give p-values and next-seed intervals although runs diverged: of the survivors.
    """
    if variant is not None and out is None:
        raise InputError("a report on one variant needs a folder of its own. Give --out.")
    tables = read_study(study, quality, variant, drop_failed=drop_failed)
    folder = tables.folder if out is None else locate(out)
    if folder.resolve() != tables.folder.resolve():
        refuse_overwriting(folder, ["manifest.json", "jobs", "geometry.*", "quality.*"])  # A sweep has jobs/.
    folder.mkdir(parents=True, exist_ok=True)  # Fails now, if it must, and not after the work.
    _LOG.info("Reporting on %s.", _size(tables))
    with publishing(folder) as store, keeping_workers():
        page, results = _page(tables, quality, variant)
        if paper or store.has_paper:
            write_paper(page, tables.manifest, store.results)
        for name, table in results.items():
            ordered = last(last(table, NEXT_SEED), ["n_failed", "family_low", "family_high"])
            save_table(ordered, store.results / f"{name}.csv")
        path = folder / write_page(page, store.results).name
    _LOG.info("Wrote %s.", path)
    return path


def _page(tables: Study, quality: str | None, variant: str | None) -> tuple[Page, dict[str, pd.DataFrame]]:
    """With the tables behind it, by name."""
    parts = list(answer_questions(tables, quality))
    cautions = [unfinished(tables), *fork_cautions(tables.tasks), *(text for part in parts for text in part.cautions)]
    if not tables.is_measured:
        title, reading = "Training so far" if cautions[0] else "Training", []
    elif tables.grouping == "variant":
        is_suppression = tables.manifest.get("kind") == LANGUAGE_MODEL
        title, reading = "Training with suppression" if is_suppression else "Conditions of training", [_READING_PAIRS]
    else:
        title, reading = "Geometry and quality over training", [_READING + _borrowing(tables)]
    # The learning curves are the picture only if no question has one.
    pictures = sorted(filter(None, (part.picture for part in parts)), key=lambda one: one.name == LEARNING_PICTURE)
    results = {name: table for part in parts for name, table in part.tables.items()}
    page = Page(
        title,
        subtitle=f"{tables.folder.resolve().name}: {_size(tables)}.",
        answers=[answer for part in parts for answer in part.answers],
        picture=next(iter(pictures), None),
        cautions=list(filter(None, [*cautions, _HEADS if tables.omits_heads else ""])),
        sections=[*(part.section for part in parts), _about(tables, list(results), reading)],
        methods=[f"The results cover {_size(tables)}.", *study_methods(tables, results, variant)],
    )
    return page, results


def answer_questions(study: Study, quality: str | None) -> Iterator[Part]:
    if not study.is_measured:
        yield training_log(study)
        return
    if study.grouping == "variant":  # The other questions take runs to be independent, and paired runs are not.
        if len({without_order(variant) for variant in study.quality["variant"]}) > 1:
            yield compare_variants(study)
        yield from filter(None, [crossed_orders(study), learning_curves(study), evaluation_sets(study)])
        yield trajectories(study)
        return
    translates = study.manifest.get("kind") != PRETRAINING  # A language model also has only one task.
    # The sentences come first, and so stay in this process, which shares their loop with the same workers.
    questions = [functools.partial(sentence_quality, asked=quality), _of_corpus]
    questions += [forced_against_beam, seeds_against_tasks] if translates else []
    sentences, of_corpus, *others = in_parallel(_ask, [(question, study) for question in questions])
    yield from filter(None, [learning_curves(study), evaluation_sets(study)])
    yield trajectories(study)
    yield from of_corpus
    if translates or sentences.has_evidence:
        yield sentences
    yield from others


def _of_corpus(study: Study) -> list[Part]:
    first = own_run(study)
    return [first, *corpus_quality(study, first.tables)]


def _ask(question: Callable[[Study], Any], study: Study) -> Any:
    """A worker imports this, and with it every question, before it is given one."""
    return question(study)


_HEADS = (
    "The terms of single heads and experts are in the study's geometry.csv, but not on this page, since their numbers "
    "are accidents of a seed. To pool them by rank, give geomjax decompose this study, --run=all and the same --scheme."
)
_READING = (
    "A series is one indicator of one term at one layer; ρ is Spearman's, and brackets hold 95% intervals. "
    "Counts are adjusted for the number of series tried (a false discovery rate of 5%), and a series picked "
    "as the strongest or weakest gets a second interval, which allows for that. An interval of the mean "
    "narrows as seeds are added. The next-seed interval does not: it holds what one new seed would give, averaged "
    "over the tasks, and assumes that no rare kind of run is missing from these."
)
_READING_PAIRS = (
    "Loss is in nats a token, and lower is better. Brackets hold 95% intervals: of the mean over seeds, and of what "
    "the next seed would give. A difference that is not "
    "shown may still exist, at any size within its interval. Nothing here speaks of larger models or longer training."
)


def _borrowing(study: Study) -> str:
    seeds = collections.Counter(study.tasks.values())
    lone = [task for task, n in seeds.items() if n == 1]
    if not 0 < len(lone) < len(seeds):
        return ""
    return f" Tasks with a single run ({join(lone)}) are taken to vary between seeds as much as the others do."


def _size(study: Study) -> str:
    if not study.is_measured:
        return f"{count(len(set(study.training['task'])), 'task')}, {count(len(set(study.training['run'])), 'run')}"
    parts = [count(len(set(study.tasks.values())), study.grouping), count(len(study.tasks), "run")]
    steps = (study.geometry if len(study.geometry) else study.quality).groupby("run")["step"].nunique().tolist()
    fewest = f"{min(steps):,} to " if min(steps) < max(steps) else ""
    parts.append(f"{fewest}{count(max(steps), 'checkpoint')} a run")
    if len(study.geometry):
        distinct = study.shown.groupby([*SERIES, "run"])["value"].nunique().reset_index()
        total, varying = (len(rows.drop_duplicates(SERIES)) for rows in (distinct, distinct.query("value > 1")))
        constant = f" and {total - varying} that do not" if varying < total else ""
        parts.append(f"{varying} series that change over training{constant}")
    return ", ".join(parts)


def _about(study: Study, tables: list[str], reading: list[str]) -> Section:
    blocks: list[Block] = [*reading]
    if files := [f"{name}.csv" for name in tables]:
        blocks.append(f"The numbers behind this page are saved beside it, in {join(files, most=len(files))}.")
    manifest = study.manifest
    if not manifest:
        blocks.append("The study has no manifest.json, so its settings are not known.")
    if isinstance(error := manifest.get("max_reconstruction_error"), int | float):
        blocks.append(f"The terms sum to their embedding with a relative error of at most {error:.1e}.")
    titles = {
        "data": "Data",
        "flags": "Flags",
        "signatures": "Signatures of the scores",
        "inputs": "Inputs (SHA-256)",
        "versions": "Versions",
    }
    for key, title in titles.items():
        if isinstance(entries := manifest.get(key), dict) and entries:
            rows = pd.DataFrame({"name": list(entries), "value": [_spelt(value) for value in entries.values()]})
            blocks.append(Details(title, [Table(rows, f"{title}, as the study recorded them.")]))
    return Section("About this study", blocks)


def _spelt(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_spelt(entry)}" for key, entry in value.items())
    return "; ".join(map(_spelt, value)) if isinstance(value, list) else str(value)
