"""The commands that train and measure a study, once their flags are read."""

import logging
from collections.abc import Callable

from etils import epath

from ...checkpoints.references import models_in_study
from ..analyses.translation.external import measure_external
from ..analyses.translation.measurer import StudyMeasurer, check_measurable, check_settings
from ..analyses.translation.options import ExternalOptions, MeasureOptions
from ..analyses.translation.sets import WRITES
from ..inference import devices, hosts
from ..inference.hardware import Hardware
from ..store.folders import own_manifest
from .alongside import Measurer, MeasuringAlongside, add_quality, drop_measured_weights
from .curves import Curves
from .design import Design
from .study_folder import leader_changing_tables, working_in
from .training_stage import train

_LOG = logging.getLogger(__name__)


def run_study(out: str, design: Design, measuring: MeasureOptions, hardware: Hardware, *, paper: bool) -> None:
    devices.start_training(hardware, design.runs_together)
    with working_in(out) as folder:
        with hosts.leader_first():
            own_manifest(folder, design.kind, WRITES)
            check_settings(folder, measuring)
        train_and_measure(folder, design, hardware, lambda: StudyMeasurer(folder, measuring))
        devices.forget_programs()
        if hosts.is_leader():
            from ..analyses.translation.report import write_report

            write_report(out, paper=paper)
        hosts.wait_for_all()


def run_training(out: str, design: Design, hardware: Hardware) -> None:
    devices.start_training(hardware, design.runs_together)
    with working_in(out) as folder, leader_changing_tables(folder):
        train(
            folder, design, hardware, lambda group, step: None, Curves(folder) if design.settings.tensorboard else None
        )
    _LOG.info(f"Trained. Next: geomjax measure --study={out}")


def run_measuring(study: str, measuring: MeasureOptions, hardware: Hardware, external: ExternalOptions) -> None:
    devices.start(hardware)
    with working_in(study) as folder, leader_changing_tables(folder):
        if external == ExternalOptions():
            check_measurable(folder)
            curves = Curves(folder) if (folder / "tensorboard").exists() else None
            _measure(folder, StudyMeasurer(folder, measuring), curves)
        else:
            measure_external(folder, external, measuring)
    _LOG.info(f"Measured. Next: geomjax report --study={study}")


def train_and_measure(folder: epath.Path, design: Design, hardware: Hardware, measurer: Callable[[], Measurer]) -> None:
    """`measurer` is called only once the study's folder is laid out."""
    curves = Curves(folder) if design.settings.tensorboard else None
    with leader_changing_tables(folder):
        with MeasuringAlongside(folder, measurer, curves) as alongside:
            train(folder, design, hardware, alongside.saved, curves)
        hosts.wait_for_all()
        _measure(folder, measurer(), curves)


def _measure(folder: epath.Path, measurer: Measurer, curves: Curves | None) -> None:
    measurer.measure(models_in_study(folder)[0])
    hosts.wait_for_all()
    if hosts.is_leader():
        measurer.gather()
    add_quality(curves, measurer)
    drop_measured_weights(folder, measurer)
