"""What suppression adds to a forward pass and to a training step, at GPT-2's width. Run it on a quiet machine:

python -m benchmarks.suppression
python -m benchmarks.suppression --layers=12 --vocabulary=50257 --context=1024 --batch_size=8  # On an accelerator.

The defaults have few blocks and a small vocabulary. Each block costs the same, and a real output layer would only
dilute the share. `none` runs twice, so that the table shows what noise alone does.
"""

import json
import os
import pathlib
import platform
import sys
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from absl import app, flags

from geomjax import stats
from geomjax.experiments.language.settings import VARIANTS

from .racing import Contender, Timing, race

FLAGS = flags.FLAGS
flags.DEFINE_list("rows", ["forward", "training"], "What to time.")
flags.DEFINE_integer("rounds", 15, "Timings of each contender, after one to warm up.", lower_bound=2)
flags.DEFINE_integer("layers", 3, "Blocks. From three on they are scanned, as in a deep model.")
flags.DEFINE_integer("vocabulary", 256, "Rows of the embedding and of the softmax.")
flags.DEFINE_integer("context", 256, "Tokens in a window.")
flags.DEFINE_integer("batch_size", 2, "Windows in a batch.")
flags.DEFINE_string("out", "out/benchmarks", "The folder for raw timings.")


def contenders(row: str) -> Iterator[Contender]:
    shape = {name: FLAGS[name].value for name in ("layers", "vocabulary", "context", "batch_size")}
    for label, variant in [*zip(VARIANTS, VARIANTS, strict=True), ("none, again", "none")]:
        yield Contender(label, sys.executable, "suppressed", row, [{"variant": variant, **shape}])


def table_lines(row: str, timings: Sequence[Timing]) -> Iterator[str]:
    """The geometric mean of each round's ratio to `none`, with a t interval over rounds."""
    for timing in timings:
        added = ""
        if timing is not timings[0]:
            ratios = pd.DataFrame({"log": np.log(np.divide(timing.seconds, timings[0].seconds))})
            mean = np.expm1(stats.mean_interval(ratios, value="log")[["estimate", "low", "high"]].iloc[0])
            added = "{:+.1%} [{:+.1%}, {:+.1%}]".format(*mean)
        yield f"| {row} | {timing.label} | {1e3 * timing.median:.0f} | {added} |"


def main(_: list[str]) -> None:
    if unknown := set(FLAGS.rows) - {"forward", "training"}:
        raise app.UsageError(f"there is no row {', '.join(unknown)}. Choose from forward, training.")
    out = pathlib.Path(FLAGS.out)
    out.mkdir(parents=True, exist_ok=True)
    print(f"{len(os.sched_getaffinity(0))} cores, {platform.platform()}\n")
    print("| Work | Variant | ms, median | Time added [95%] |\n|---|---|---|---|")
    for row in FLAGS.rows:
        timings = race(list(contenders(row)), FLAGS.rounds)
        (out / f"timings-suppression-{row}.json").write_text(json.dumps({one.label: one.seconds for one in timings}))
        print(*table_lines(row, timings), sep="\n", flush=True)


if __name__ == "__main__":
    app.run(main)
