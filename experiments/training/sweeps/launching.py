"""Runs a sweep's studies, here or on Slurm. A study resumes by itself, so surviving pre-emption is running again."""

import dataclasses
import importlib
import logging
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from geomjax.errors import InputError

from .grid import Point

_LOG = logging.getLogger(__name__)

_MOST_TIMEOUTS = 100
_POLL_SECONDS = 2


def run_locally(points: Sequence[Point]) -> None:
    """One after another, each in a process of its own, since JAX chooses its devices once."""
    for number, point in enumerate(points, 1):
        _LOG.info(f"Study {number} of {len(points)}: {point.label}")
        if subprocess.run([sys.executable, "-m", "geomjax.experiments", *point.arguments]).returncode == 0:
            point.mark_finished()


def run_on_slurm(
    study: "StudyJob", points: Sequence[Point], logs: str, options: Mapping[str, Any], *, wait: bool
) -> None:
    """One job array. A study whose job from an earlier call is still queued or running is not submitted again."""
    submitit = _submitit()
    earlier = [(point, submitit.SlurmJob(logs, job)) for point in points if (job := point.recall("job"))]
    active = {point.label: job for point, job in earlier if job.state in ("PENDING", "RUNNING", "REQUEUED")}
    waiting = [point for point in points if point.label not in active]
    executor = submitit.SlurmExecutor(logs, max_num_timeout=_MOST_TIMEOUTS)
    try:
        executor.update_parameters(**{"job_name": "geomjax", "time": 240, **options})
        jobs = executor.map_array(study, waiting) if waiting else []
    except (ValueError, submitit.core.utils.FailedJobError) as error:
        raise InputError(f"Slurm did not take the jobs. Check --slurm: {error}") from error
    for point, job in zip(waiting, jobs, strict=True):
        point.remember("job", job.job_id)
    _LOG.info(f"Submitted {len(jobs)} studies; {len(active)} were already in the queue. Logs are in {logs}.")
    while wait and not all(job.done() for job in [*jobs, *active.values()]):
        time.sleep(_POLL_SECONDS)


@dataclasses.dataclass(frozen=True)
class StudyJob:
    run: Callable[[Sequence[str]], int]  # Runs a command line, and returns its status.

    def __call__(self, point: Point) -> None:
        if status := self.run(point.arguments):
            raise RuntimeError(f"the study ended with status {status}")
        point.mark_finished()

    def checkpoint(self, point: Point) -> Any:
        """What submitit queues again after pre-emption or a time-out."""
        return _submitit().helpers.DelayedSubmission(self, point)


def _submitit() -> Any:
    if shutil.which("sbatch") is None:
        raise InputError("there is no sbatch here. Run this on a Slurm login node, or use --executor=local.")
    try:
        return importlib.import_module("submitit")
    except ImportError as error:
        raise InputError("--executor=slurm needs submitit. Install geomjax with its slurm extra.") from error
