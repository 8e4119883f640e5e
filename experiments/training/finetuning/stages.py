"""`geomjax finetune`, once its flags are read: train, measure and report."""

from typing import Any

from ...inference import devices, hosts
from ...inference.hardware import Hardware
from ...store.folders import own_manifest
from ...store.kinds import FINETUNING
from ..forks import forked
from ..rerun import check_same_inputs
from ..stages import train_and_measure
from ..study_folder import working_in
from .design import finetuning_design
from .measurer import FinetuningMeasurer
from .report import write_report
from .settings import FinetuneOptions
from .task import read_task

_WRITES = ("predictions", "predictions.parquet", "test.parquet", "texts", "evaluations", "evaluations.csv")


def finetune(
    out: str,
    settings: FinetuneOptions,
    hardware: Hardware,
    *,
    original: dict[str, Any] | None,
    fork: dict[str, Any] | None,
    paper: bool,
) -> None:
    """`original` is the manifest of a study that is run again or forked, and `fork` holds the arguments of `forked`."""
    runs = len(settings.runs([FINETUNING]))
    devices.start_training(hardware, min(runs, hardware.runs_at_once or runs))
    with working_in(out) as folder:
        with hosts.leader_first():
            earlier = own_manifest(folder, FINETUNING, _WRITES)
            task = read_task(settings)
        design = finetuning_design(settings, task, earlier["flags"] if earlier else {})
        if original:
            check_same_inputs(original, design)
        if fork:
            design = forked(design, **fork)
        train_and_measure(folder, design, hardware, lambda: FinetuningMeasurer(folder, task))
        if hosts.is_leader():
            write_report(out, paper=paper)
        hosts.wait_for_all()
