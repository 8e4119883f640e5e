"""Scores a model on every task under every edit, then writes the tables and the report."""

import dataclasses
import logging
from collections.abc import Sequence

import jax
from tqdm import tqdm

from geomjax.errors import InputError

from ...checkpoints.bundle import Checkpoint
from ..digests import digest
from ..evaluating.likelihood import check_language_model
from ..evaluating.options import Evaluation
from ..evaluating.perplexity import evenly_spaced
from ..evaluating.tasks import TEXT, Data, Task, make_tasks
from ..files import save_table
from ..folders import claiming
from ..reporting import write_page
from . import geometry
from .grid import UNEDITED, Setting, group_sizes, make_grid, scale_pairs
from .journal import WRITES, Journal, open_journal
from .options import Editing
from .report import make_page
from .tables import make_tables

_LOG = logging.getLogger(__name__)


def sweep(options: Evaluation) -> None:
    """`geomjax edit` if the options are `Editing`; otherwise `geomjax evaluate`, a sweep without edits."""
    editing = options if isinstance(options, Editing) else None
    command = "edit" if editing else "evaluate"
    if options.extend and options.overwrite:
        raise InputError("--extend keeps the results in --out, and --overwrite discards them. Give only one.")
    if editing:
        scale_pairs(editing)  # Refuses a mistyped scale before the model loads.
    data = Data.read(options)
    with claiming(options.out, command, WRITES) as (out, earlier):
        checkpoint = options.load().checkpoint
        check_language_model(checkpoint)
        checkpoint = dataclasses.replace(checkpoint, params=jax.device_put(checkpoint.params))
        stack = checkpoint.model.config.stack()
        grid, sizes = (make_grid(editing, stack), group_sizes(editing, stack)) if editing else ([], [1])
        tasks = make_tasks(checkpoint, data, options)
        windows = next((task.units for task in tasks if task.name == TEXT), [])
        audited = evenly_spaced(windows, editing.audit_windows) if editing else []
        fingerprints = {task.name: digest(*task.units) for task in tasks}
        fingerprints |= {"the audit": digest(*audited)} if audited else {}
        journal, settings = open_journal(
            out, earlier, command, options, checkpoint, grid=grid, tasks=fingerprints, inputs=data.digests
        )

        _score(checkpoint, tasks, [UNEDITED, *grid], journal, options.seed)
        for size in sizes if windows else ():
            if journal.find("parts", str(size), UNEDITED) is None:
                _LOG.info("Measuring the parts of each update, with heads in groups of %d.", size)
                found = geometry.measure_windows(checkpoint, windows, size, options.batch_size)
                journal.add("parts", str(size), {UNEDITED: found})
        waiting = [one for one in grid if not one.changes_nothing and journal.find("audit", TEXT, one) is None]
        if audited and waiting:
            _LOG.info("Auditing the size of each edit.")
            found = geometry.audit_windows(checkpoint, audited, waiting, options.seed, options.batch_size)
            journal.add("audit", TEXT, found)

        tables = make_tables(journal.stores, settings, options.seed)
        for name, table in tables.items():
            save_table(table, out / f"{name}.csv")
        write_page(make_page(options, tables, journal.stores), out)
    _LOG.info("Wrote %s.", out / "report.html")


def _score(
    checkpoint: Checkpoint, tasks: Sequence[Task], settings: Sequence[Setting], journal: Journal, seed: int
) -> None:
    """The unedited model comes first, since scales of (1, 1) add exactly nothing and so take its scores."""
    waiting = [(one, task) for one in settings for task in tasks if journal.find(task.kind, task.name, one) is None]
    depth = checkpoint.model.config.stack().layers
    with tqdm(waiting, unit=" scores", mininterval=1, disable=not waiting) as progress:
        for setting, task in progress:
            progress.set_description(f"{task.name}, {setting.edit}", refresh=False)
            scores = journal.find(task.kind, task.name, UNEDITED) if setting.changes_nothing else None
            if scores is None:
                scores = task.score(intervention=setting.intervention(depth, seed))
            journal.add(task.kind, task.name, {setting: scores})
