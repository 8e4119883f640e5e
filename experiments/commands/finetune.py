"""Fine-tune a trained model over many seeds, and score every checkpoint.

    geomjax finetune --model=bert-base-uncased --input=train.tsv --test=dev.tsv --seeds=8 --out=out/sentiment
    geomjax finetune --model=bert-base-cased --input=train.conll --too_long=cut --out=out/entities
    geomjax finetune --model=gpt2 --input=train.txt --adapter_rank=8 --out=out/adapted

Writes quality.csv (accuracy, loss, and F1 or BLEU), predictions.parquet (each run's last; predictions/ has every
checkpoint's), test.parquet, disagreements.csv, training.csv, report.html and figures/. The same command resumes.
"""

from absl import flags

from ..inference.hardware import Hardware
from ..options import PAPER, flag
from ..store.kinds import FINETUNING
from ..training.finetuning.settings import FinetuneOptions
from .command import Command, flags_of, read_options
from .training import FOLDERS, read_earlier

_FLAGS = FOLDERS | flags_of(FinetuneOptions, Hardware) | {"paper": flag(False, PAPER)}


def run(flag_values: flags.FlagValues) -> None:
    original, defaults, fork = read_earlier(flag_values, FINETUNING)
    settings, hardware = read_options(FinetuneOptions, flag_values, defaults), read_options(Hardware, flag_values)

    from ..training.finetuning.stages import finetune

    finetune(flag_values.out, settings, hardware, original=original, fork=fork, paper=flag_values.paper)


COMMAND = Command(run, _FLAGS, ["model|manifest|fork", "input|manifest|fork", "out"], str(__doc__), resumes=True)
