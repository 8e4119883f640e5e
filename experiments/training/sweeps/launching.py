"""Runs a sweep's studies, here or on Slurm. A study resumes by itself, so surviving pre-emption is running again."""

import contextlib
import dataclasses
import getpass
import importlib
import json
import logging
import math
import re
import shlex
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
_SQUEUE_SECONDS = 60  # It asks the controller, which every user shares.
_IN_QUEUE = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "REQUEUED", "RESIZING", "SUSPENDED")
# The parameters of submitit that it does not simply pass to sbatch as text.
_COMMANDS = ("setup", "teardown")
_COUNTS = ("nodes", "ntasks_per_node", "array_parallelism", "signal_delay_s")
_SWITCHES = ("use_srun", "stderr_to_stdout")
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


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
    _check_tasks(points, options)
    earlier = [(point, submitit.SlurmJob(logs, job)) for point in points if (job := point.recall("job"))]
    # Accounting may be off, and calls a job PREEMPTED whether or not it has been queued again.
    listed = _queue() if any(job.state not in _IN_QUEUE for _, job in earlier) else set()
    if listed is None:
        raise InputError("squeue does not say which studies are still queued, so none was submitted. Try again later.")
    active = {point.label: job for point, job in earlier if job.state in _IN_QUEUE or job.job_id in listed}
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
    if wait:
        _wait_for([*jobs, *active.values()])


def _wait_for(jobs: Sequence[Any]) -> None:
    """submitit takes a suspended job for a finished one, and would wait for ever for one that pre-emption cancelled."""
    while jobs := [job for job in jobs if not job.done() or job.state == "SUSPENDED"]:
        if any(job.state != "PREEMPTED" for job in jobs):
            time.sleep(_POLL_SECONDS)
        elif (listed := _queue()) is None or any(job.job_id in listed for job in jobs):
            time.sleep(_SQUEUE_SECONDS)
        else:
            return


def _queue() -> set[str] | None:
    """The ids of this user's jobs that wait or run. None if Slurm does not answer."""
    command = ["squeue", "--noheader", "--all", "--array", "--format=%i", f"--user={getpass.getuser()}"]
    try:
        return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    except (OSError, subprocess.CalledProcessError):
        return None


def slurm_options(texts: Sequence[str]) -> dict[str, Any]:
    """The parameters of submitit, from the KEY=VALUE of each --slurm.

    `setup`, `teardown`, `srun_args` and `additional_parameters` gather all their values, which may also be JSON.
    For any other key the last value counts.
    """
    options: dict[str, Any] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        key = key.strip().lstrip("-").replace("-", "_")
        if not (key and equals and value):
            raise InputError(f"--slurm={text} is not KEY=VALUE. For example: --slurm=partition=gpu.")
        try:
            if key in _COMMANDS:
                options.setdefault(key, []).extend(_json_texts(value) or [value])
            elif key == "srun_args":
                options.setdefault(key, []).extend(_json_texts(value) or shlex.split(value))
            elif key == "additional_parameters":
                options.setdefault(key, {}).update(_sbatch_flags(value))
            else:
                options[key] = _single_value(key, value)
        except ValueError as error:
            raise InputError(f"--slurm={text} cannot be read: {error}.") from error
    return options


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


def _json_texts(value: str) -> list[str] | None:
    with contextlib.suppress(ValueError):  # A shell command may open with a bracket too.
        if isinstance(items := json.loads(value), list):
            return list(map(str, items))
    return None


def _sbatch_flags(value: str) -> dict[str, Any]:
    """Of NAME=VALUE, of a NAME that takes no value, or of a JSON object."""
    if value.startswith("{"):
        return json.loads(value)
    name, equals, setting = value.lstrip("-").partition("=")
    return {name: setting if equals else True}


def _single_value(key: str, value: str) -> int | bool | str | None:
    if key == "time":
        return _minutes(value)
    if key in _SWITCHES:
        if value.lower() not in _TRUTH:
            raise ValueError("give true or false")
        return _TRUTH[value.lower()]
    if key == "exclusive" and value.lower() in _TRUTH:  # It may also be "user". sbatch has no --exclusive=False.
        return _TRUTH[value.lower()] or None
    if re.fullmatch(r"0|[1-9][0-9]*", value):
        return int(value)
    if key in _COUNTS:
        raise ValueError("give a whole number")
    return value


def _minutes(value: str) -> int:
    """sbatch takes text, but submitit computes with the limit when a job is stopped, and would fail to requeue it."""
    if match := re.fullmatch(r"(\d+)-(\d+)(?::(\d+))?(?::(\d+))?", value):
        parts = match.groups("0")
    elif match := re.fullmatch(r"(?:(\d+):(?=\d+:))?(\d+)(?::(\d+))?", value):
        parts = ("0", *match.groups("0"))
    else:
        raise ValueError("give minutes, HOURS:MINUTES:SECONDS or DAYS-HOURS")
    days, hours, minutes, seconds = map(int, parts)
    return (24 * days + hours) * 60 + minutes + math.ceil(seconds / 60)


def _check_tasks(points: Sequence[Point], options: Mapping[str, Any]) -> None:
    tasks = options.get("nodes", 1) * options.get("ntasks_per_node", 1)
    if tasks > 1 and any("--coordinator=auto" not in point.flags for point in points):
        raise InputError(f"each study would be started {tasks} times. Add --coordinator=auto to join those tasks.")


def _submitit() -> Any:
    if shutil.which("sbatch") is None:
        raise InputError("there is no sbatch here. Run this on a Slurm login node, or use --executor=local.")
    try:
        return importlib.import_module("submitit")
    except ImportError as error:
        raise InputError("--executor=slurm needs submitit. Install geomjax with its slurm extra.") from error
