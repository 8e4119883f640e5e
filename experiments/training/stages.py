"""The commands `study`, `suppress`, `train` and `measure`, once their flags are read."""

import contextlib
import logging
from collections.abc import Iterator

from etils import epath

from ...checkpoints.paths import locate
from ..analyses.translation.analysis import check_settings, measure
from ..analyses.translation.external import measure_external
from ..analyses.translation.options import External, Measuring
from ..analyses.translation.tables import WRITES
from ..harness import devices, hosts
from ..harness.folders import locking, own_manifest
from ..harness.hardware import Hardware
from ..harness.memory import reporting_out_of_memory
from .design import Design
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
            from ..reports.study import write_report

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
    lock = locking(folder) if hosts.is_leader() else contextlib.nullcontext()
    with hosts.sharing_failure(), lock, reporting_out_of_memory("Lower --runs_at_once, or else --batch_size."):
        yield folder
