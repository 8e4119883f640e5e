"""What a translation study is asked to do. Each field is a flag. Loads nothing heavy."""

import dataclasses

from ...options import flag
from ..settings import RecipeOptions, sized

# width, layers, heads, feed_forward, learning_rate, warmup_steps, source_vocabulary, target_vocabulary
_SIZES = {
    "tiny": (48, 2, 2, 96, 8e-3, 100, 1000, 500),
    "small": (96, 2, 4, 256, 3e-3, 300, 2000, 1500),
    "medium": (256, 4, 4, 1024, 7e-4, 2000, 8000, 8000),
    "base": (512, 6, 8, 2048, 3e-4, 16000, 32000, 32000),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Corpora:
    task: tuple[str, ...] = flag(
        (),
        "NAME=FILE[,FILE...]: a task and its parallel text; repeat the flag for each task. A FILE is TSV, CSV, "
        "JSON Lines, Parquet, WMT's XML, TMX or XLIFF; FILE:SOURCE+TARGET chooses its columns, and FILE+FILE names two "
        "line-aligned or .sgm files. With no task, the demo runs.",
        repeated=True,
    )
    test: str | None = flag(None, "The test pairs of all tasks. Default: held out from the first.", kind=str)
    data_dir: str | None = flag(None, "The folder that the files of --task and --test are in.", kind=str)
    holdout_one_in: int = flag(40, "Without --test, hold out one target sentence in this many.", least=2)
    max_test_pairs: int = flag(1000, "Hold out no more pairs than this.", least=1)
    max_length: int = flag(64, "Training pairs with more tokens on a side are dropped, and counted.", least=2)
    check_languages: bool = flag(
        True, "Refuse a task whose sources or targets seem to be in another language than the test's.", decides=False
    )
    temperature: float = flag(5.0, "A task's files are drawn in proportion to size ** (1 / this).", least=0.01)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TranslationOptions(RecipeOptions, _Corpora):
    """What decides the runs' weights."""

    SIZED = (*RecipeOptions.SIZED, "source_vocabulary", "target_vocabulary")
    SIZES = _SIZES

    encoder_layers: int | None = flag(None, "Blocks in the encoder. Default: --layers.", kind=int, least=1)
    source_vocabulary: int = sized("Pieces in each task's source vocabulary.", least=8)
    target_vocabulary: int = sized("Pieces in the shared target vocabulary.", least=8)
