"""The commands `study`, `train` and `measure`, once their flags are read."""

import contextlib
import logging
from collections.abc import Iterator

from etils import epath

from .. import devices
from .external import measure_external
from .guards import holding
from .measuring_stage import check_settings, measure
from .settings import External, Hardware, Measuring, Training
from .training_stage import train

_LOG = logging.getLogger(__name__)


def run_study(out: str, training: Training, measuring: Measuring, hardware: Hardware) -> None:
    with _working_in(out, hardware, training.seeds * len(training.task)) as folder:
        check_settings(folder, measuring)
        train(folder, training, hardware)
        devices.wait_for_all("trained")
        measure(folder, measuring)
        if devices.is_leader():
            from ..study_report import write_report

            write_report(out)
        devices.wait_for_all("reported")


def run_training(out: str, training: Training, hardware: Hardware) -> None:
    with _working_in(out, hardware, training.seeds * len(training.task)) as folder:
        train(folder, training, hardware)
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
    folder = epath.Path(path).expanduser()
    with holding(folder) if devices.is_leader() else contextlib.nullcontext():
        yield folder
