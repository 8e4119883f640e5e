"""The inputs that all contenders of a row share."""

import random
import tempfile
from typing import Any

from geomjax.checkpoints.study import Run, StudyCheckpoints
from geomjax.experiments.data.corpus import CorpusFile
from geomjax.experiments.data.test_pairs import hold_out
from geomjax.experiments.data.text import read_lines
from geomjax.experiments.training.sampling import DataOrder, stream_keys
from geomjax.experiments.training.translation.batches import Batches
from geomjax.experiments.training.translation.preparation import Inputs, prepare
from geomjax.experiments.training.translation.settings import TranslationOptions
from geomjax.experiments.training.translation.token_store import TokenStore

VOCABULARY = 3474  # Rows of every embedding table and of the softmax, for all contenders.


def tokenised(pairs: str) -> tuple[TranslationOptions, dict[str, TokenStore]]:
    settings = TranslationOptions(task=(f"task={pairs}",), size="small", max_length=48)
    with tempfile.TemporaryDirectory() as nowhere:
        return settings, prepare(Inputs.find(settings), settings, StudyCheckpoints(nowhere)).stores


def training_batches(pairs: str, runs: int, steps: int) -> list[Any]:
    """The very pairs that geomjax's runs draw, by seed and step."""
    settings, stores = tokenised(pairs)
    store = stores["task"]

    def ids(pair: int) -> list[list[int]]:
        return [side.ids[side.starts[pair] : side.starts[pair + 1]].tolist() for side in (store.source, store.target)]

    def of_run(seed: int) -> list[Any]:
        order = DataOrder(
            stream_keys([Run("task", seed)], "order", settings)[0], store.file_sizes, settings.temperature
        )
        return [list(map(ids, of_step)) for of_step in order.of_steps(range(1, steps + 1), settings.batch_size)]

    return [of_run(seed) for seed in range(runs)]


def step_operations(pairs: str, runs: int) -> float:
    """Multiplications and additions in the matrix products of one run's step. The backward pass has twice as many."""
    settings, stores = tokenised(pairs)
    batches = Batches([Run("task", seed) for seed in range(runs)], stores, settings)
    (source, target), width = batches.widths, settings.width

    def attention(queries: int, keys: int) -> int:
        return 2 * (queries + keys) * width**2 + 2 * queries * keys * width

    feed_forward = 2 * (source + target) * width * settings.feed_forward
    layer = attention(source, source) + attention(target, target) + attention(target, source) + feed_forward
    return 3 * 2 * batches.usual_rows * (settings.layers * layer + target * width * VOCABULARY)


def held_out(pairs: str, side: str = "source") -> list[str]:
    return [getattr(pair, side) for pair in hold_out([CorpusFile.parse(pairs)], 40, 1000)]


def paragraphs(path: str, count: int) -> list[str]:
    """A seeded sample of WikiText's lines, without headings and blank ones."""
    lines = [line.strip() for _, line in read_lines(path) if line.strip() and not line.startswith(" =")]
    return random.Random(0).sample(lines, count)
