"""The commands `study`, `suppress`, `train` and `measure`, once their flags are read."""

import contextlib
import logging
from collections.abc import Iterator

import jax
from etils import epath

from geomjax.errors import InputError

from ...checkpoints.paths import locate
from .. import devices, hosts
from ..folders import holding, own_manifest
from .design import Design
from .external import measure_external
from .measuring_stage import check_settings, measure
from .settings import External, Hardware, Measuring
from .tables import WRITES
from .training_stage import train

_LOG = logging.getLogger(__name__)


def run_study(out: str, design: Design, measuring: Measuring, hardware: Hardware) -> None:
    with _working_in(out, hardware, design.runs_together) as folder:
        with hosts.leader_first():
            own_manifest(folder, design.kind, WRITES)
            check_settings(folder, measuring)
        train(folder, design, hardware)
        hosts.wait_for_all()
        measure(folder, measuring)
        if hosts.is_leader():
            from ..study_report import write_report

            write_report(out)
        hosts.wait_for_all()


def run_training(out: str, design: Design, hardware: Hardware) -> None:
    with _working_in(out, hardware, design.runs_together) as folder:
        train(folder, design, hardware)
    _LOG.info(f"Trained. Next: geomjax measure --study={out}")


def run_measuring(study: str, measuring: Measuring, hardware: Hardware, external: External) -> None:
    with _working_in(study, hardware, None) as folder:
        if external == External():
            measure(folder, measuring)
        else:
            measure_external(folder, external, measuring)
    _LOG.info(f"Measured. Next: geomjax report --study={study}")


@contextlib.contextmanager
def _working_in(path: str, hardware: Hardware, runs: int | None) -> Iterator[epath.Path]:
    devices.start(hardware, runs)
    folder = locate(path)
    with hosts.sharing_failure(), holding(folder) if hosts.is_leader() else contextlib.nullcontext():
        try:
            yield folder
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise InputError("the device ran out of memory. Lower --runs_at_once, or else --batch_size.") from error
