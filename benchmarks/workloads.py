"""The inputs that all contenders of a row share."""

import random
import tempfile
from typing import Any

from geomjax.checkpoints.study import Run, StudyCheckpoints
from geomjax.experiments.data.parallel import CorpusFile
from geomjax.experiments.data.test_pairs import hold_out
from geomjax.experiments.data.text import read_lines
from geomjax.experiments.training.sampling import DataOrder, stream_key
from geomjax.experiments.training.settings import STREAMS
from geomjax.experiments.training.translation.preparation import Inputs, prepare
from geomjax.experiments.training.translation.settings import Training
from geomjax.experiments.training.translation.token_store import TokenStore

VOCABULARY = 3474  # Rows of every embedding table and of the softmax, for all contenders.


def tokenised(pairs: str) -> tuple[Training, dict[str, TokenStore]]:
    settings = Training(task=(f"task={pairs}",), size="small", max_length=48)
    with tempfile.TemporaryDirectory() as nowhere:
        return settings, prepare(Inputs.find(settings), settings, StudyCheckpoints(nowhere)).stores


def training_batches(pairs: str, runs: int, steps: int) -> list[Any]:
    """The very pairs that geomjax's runs draw, by seed and step."""
    settings, stores = tokenised(pairs)
    store = stores["task"]

    def ids(pair: int) -> list[list[int]]:
        return [side.ids[side.starts[pair] : side.starts[pair + 1]].tolist() for side in (store.source, store.target)]

    def of_run(seed: int) -> list[Any]:
        order = DataOrder(stream_key(Run("task", seed), "order", STREAMS), store.file_sizes, settings.temperature)
        return [list(map(ids, order.examples(step, settings.batch_size))) for step in range(1, steps + 1)]

    return [of_run(seed) for seed in range(runs)]


def held_out_sources(pairs: str) -> list[str]:
    return [pair.source for pair in hold_out([CorpusFile.parse(pairs)], 40, 1000)]


def paragraphs(path: str, count: int) -> list[str]:
    """A seeded sample of WikiText's lines, without headings and blank ones."""
    lines = [line.strip() for _, line in read_lines(path) if line.strip() and not line.startswith(" =")]
    return random.Random(0).sample(lines, count)
