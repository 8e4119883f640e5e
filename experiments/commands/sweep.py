"""Run a study for each point of a grid of flags, here or on Slurm, and compare them.

    geomjax sweep --out=out/sweep --flagfile=tatoeba --data_dir=data --grid=dropout=0.1,0.3 --grid=layers=2,4
    geomjax sweep ... --executor=slurm --slurm=partition=gpu --slurm=gpus_per_node=1 --slurm=time=480
    geomjax sweep --out=out/crossed --command=pretrain --input=book.txt --seeds=4 --grid=order_seed=0,1,2,3

Every flag of --command is taken too. With order_seed in the grid, the report tells initialisation and data order apart.
The same command skips finished studies and resumes the others.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from absl import flags

from geomjax.errors import InputError

from ..options import PAPER, flag
from . import training
from .command import Command

if TYPE_CHECKING:
    from ..training.sweeps.grid import Point

_LOG = logging.getLogger(__name__)

_NOT_PASSED_ON = ("out", "command", "grid", "executor", "slurm", "wait", "paper")
_Commands = Mapping[str, Command]
_RunLine = Callable[[Sequence[str]], int]


def command(studies: _Commands, analyses: _Commands, run_line: _RunLine) -> Command:
    """A sweep of any of `studies`, which `analyses` may follow. A job on Slurm gives its command line to `run_line`."""
    taken = {
        "command": flag("study", "What each point of the grid runs.", choices=tuple(studies)),
        "grid": flag((), "FLAG=VALUE[,VALUE...], such as dropout=0,0.1. Repeatable.", repeated=True),
        "executor": flag("local", "Where the studies run.", choices=("local", "slurm")),
        "slurm": flag(
            (), "KEY=VALUE for submitit, such as partition=gpu or time=480 (minutes); repeatable.", repeated=True
        ),
        "wait": flag(True, "Wait for Slurm's jobs. After --nowait, run again to report."),
        "paper": flag(False, PAPER),
    }
    for study in studies.values():  # Only the flags that are given are passed on, so defaults stay their own.
        taken |= {name: field for name, field in study.flags.items() if name not in taken}
    run = functools.partial(_run, studies, analyses, run_line)
    return Command(run, taken, ["out", "grid"], str(__doc__), resumes=True)


def _run(studies: _Commands, analyses: _Commands, run_line: _RunLine, flag_values: flags.FlagValues) -> None:
    from ...checkpoints.paths import is_url, locate
    from ..reports.kit.publishing import mark_out_of_date
    from ..store.folders import refuse_overwriting
    from ..training.sweeps.grid import expand, list_jobs
    from ..training.sweeps.launching import StudyJob, run_locally, run_on_slurm, slurm_options
    from ..training.sweeps.report import write_sweep_report

    out, options = locate(flag_values.out), slurm_options(flag_values.slurm)
    refuse_overwriting(out, ["manifest.json"])
    given = [flag_values[name] for name in flag_values if name not in _NOT_PASSED_ON and flag_values[name].present]
    shared = [line for one in given for line in one.serialize().splitlines()]
    points = expand(str(out), flag_values.grid, shared, flag_values.command)
    hashes: dict[object, list[str]] = {}
    points = [_checked(point, studies[flag_values.command], analyses, hashes) for point in points]
    waiting = [point for point in points if not point.is_finished()]
    _LOG.info(f"{len(points) - len(waiting)} of {len(points)} studies are finished.")
    if waiting:
        mark_out_of_date(out)
    if flag_values.executor == "local":
        run_locally(waiting)
    elif waiting:
        logs = "slurm-logs" if is_url(out) else str(out / "jobs" / "logs")
        run_on_slurm(StudyJob(run_line), waiting, logs, options, wait=flag_values.wait)
    list_jobs(out, {"command": flag_values.command, "grid": flag_values.grid})
    failed = [point.label for point in points if not point.is_finished()]
    if len(failed) < len(points):
        write_sweep_report(out, points, paper=flag_values.paper)
        _LOG.info(f"Wrote {out / 'report.html'}.")
    if failed and (flag_values.wait or flag_values.executor == "local"):
        raise InputError(f"these studies did not finish: {'; '.join(failed)}. Their own messages say why.")


def _checked(point: "Point", study: Command, analyses: _Commands, hashes: dict[object, list[str]]) -> "Point":
    """Refuses a mistake now, and not hours later in a job."""
    from ..store.user_code import code_of

    request = training.read(study.parse(point.arguments), analyses)
    files = tuple(getattr(request.settings, name, None) for name in ("task", "input", "test", "evaluate", "data_dir"))
    if files not in hashes:
        hashes[files] = list(request.design().hashes.values())
    code = code_of(*request.measuring.scheme) or {}
    return dataclasses.replace(point, inputs=[*hashes[files], *code.values()])
