"""Whole commands against the same commands of a released checkout. Run it on a quiet machine:

git worktree add ../release 0e4ba47
python -m benchmarks.release --release=../release --pairs=rus-eng.tsv.gz

Each command starts with an empty cache, so it compiles everything. `benchmarks.speed` times single steps.
"""

import os
import pathlib
import shutil
import tempfile
from collections.abc import Callable

import pandas as pd
from absl import app, flags

from benchmarks.commands import Cost, run_command
from benchmarks.racing import ROOT
from geomjax import stats

FLAGS = flags.FLAGS
flags.DEFINE_string("release", None, "A checkout of the release.", required=True)
flags.DEFINE_string("pairs", "cldr:ru", "Parallel text for the train and measure rows, as for geomjax study.")
flags.DEFINE_list("rows", ["train", "measure", "demo"], "What to time.")
flags.DEFINE_integer("rounds", 1, "Timings of each side.")
flags.DEFINE_string("trained", None, "A folder in which the measure row keeps its study, to train it only once.")

Command = Callable[[pathlib.Path], list[str]]  # Prepares a folder, and returns the arguments that work in it.


def train(scratch: pathlib.Path) -> Command:
    """`train`, four `small` runs for 48 steps"""
    sizes = ["--size=small", "--seeds=4", "--max_length=48", "--steps=48", "--checkpoint_every=16"]
    return lambda out: ["train", f"--task=a={FLAGS.pairs}", f"--out={out}", *sizes]


def measure(scratch: pathlib.Path) -> Command:
    """`measure`, 24 checkpoints"""
    trained = FLAGS.trained or scratch / "trained"
    sizes = ["--size=tiny", "--seeds=4", "--steps=600", "--checkpoint_every=100"]
    run_command("train", f"--task=a={FLAGS.pairs}", f"--out={trained}", *sizes, checkout=pathlib.Path(FLAGS.release))
    return lambda out: ["measure", f"--study={shutil.copytree(trained, out)}"]


def demo(scratch: pathlib.Path) -> Command:
    """`make demo`, once installed"""
    return lambda out: ["study", f"--out={out}"]


def cold(command: Command, out: pathlib.Path, checkout: pathlib.Path) -> Cost:
    os.environ["GEOMJAX_CACHE"] = f"{out}-cache"
    return run_command(*command(out), checkout=checkout)


def largest_difference(one: pathlib.Path, other: pathlib.Path, file: str, value: str) -> float:
    tables = [pd.read_csv(folder / file) for folder in (one, other)]
    keys = [name for name in tables[1] if name in ("run", "step", "decoding", "scheme", "layer", "term", "indicator")]
    first, second = (table.set_index(keys)[value] for table in tables)
    if set(first.index) != set(second.index):
        raise SystemExit(f"the two sides' {file} have different rows.")
    return float((first - second).abs().max())


def last_bleu(study: pathlib.Path) -> str:
    """The mean over runs, with its 95% interval."""
    table = pd.read_csv(study / "quality.csv").query("step == step.max()")
    found = stats.mean_interval(table, value="bleu", run="run", task="task").iloc[0]
    return f"{found['estimate']:.1f} [{found['low']:.1f}, {found['high']:.1f}]"


def _measured_alike(new: pathlib.Path, old: pathlib.Path) -> str:
    return (
        f"indicators {largest_difference(new, old, 'geometry.csv', 'value'):.0e}, "
        f"loss {largest_difference(new, old, 'quality.csv', 'loss'):.0e}, "
        f"BLEU {largest_difference(new, old, 'quality.csv', 'bleu'):.0e}"
    )


# Where each side trains its own weights, it has its own rounding and dropout masks.
COMPARISONS: dict[Callable[..., Command], Callable[[pathlib.Path, pathlib.Path], str]] = {
    train: lambda new, old: f"loss {largest_difference(new, old, 'training.csv', 'loss'):.0e}",
    measure: _measured_alike,
    demo: lambda new, old: f"last BLEU {last_bleu(new)} and {last_bleu(old)}",
}


def main(_: list[str]) -> None:
    print("| Command | Seconds | The release's | Ratio | Peak MB | The release's | Largest differences |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        scratch = pathlib.Path(name)
        os.environ["GEOMJAX_CACHE"] = str(scratch / "cache")
        for row in (row for row in COMPARISONS if row.__name__ in FLAGS.rows):
            command = row(scratch)
            for number in range(FLAGS.rounds):
                new, old = (scratch / f"{row.__name__}-{side}-{number}" for side in ("new", "old"))
                now, before = cold(command, new, ROOT), cold(command, old, pathlib.Path(FLAGS.release))
                differences = COMPARISONS[row](new, old)
                times = f"{now.seconds:.1f} | {before.seconds:.1f} | {before.seconds / now.seconds:.2f}"
                print(
                    f"| {row.__doc__} | {times} | {now.peak_mb:.0f} | {before.peak_mb:.0f} | {differences} |",
                    flush=True,
                )


if __name__ == "__main__":
    app.run(main)
