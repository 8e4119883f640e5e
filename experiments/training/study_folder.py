"""Holds a study's folder while its hosts work in it."""

import contextlib
from collections.abc import Iterator

from etils import epath

from ...checkpoints.paths import PathLike, locate
from ...checkpoints.study import StudyCheckpoints
from ..inference import hosts
from ..inference.memory_budget import reporting_out_of_memory
from ..reports.kit.publishing import changing_tables
from ..store.checksums import list_files
from ..store.folders import locking
from .curves import event_files


def leader_changing_tables(study: epath.Path) -> contextlib.AbstractContextManager[None]:
    """`changing_tables` on the first host, which alone writes them."""
    return changing_tables(study) if hosts.is_leader() else contextlib.nullcontext()


@contextlib.contextmanager
def working_in(path: PathLike) -> Iterator[epath.Path]:
    """Locks a study. Checkpoints and curves come and go as it trains, so they are listed when the work is done."""
    folder = locate(path)
    lock = locking(folder) if hosts.is_leader() else contextlib.nullcontext()
    with hosts.sharing_failure(), lock, reporting_out_of_memory("Lower --runs_at_once, or else --batch_size."):
        yield folder
        if hosts.is_leader():
            list_files(folder, [*StudyCheckpoints(folder).files(), *event_files(folder)])
