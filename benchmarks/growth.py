"""How time and memory grow with a study's input. Each figure is a whole command, in a process of its own.

python -m benchmarks.growth --pairs=rus-eng.tsv.gz [--parts=corpus,sentences,checkpoints,runs,similarity,text]
"""

import itertools
import os
import pathlib
import random
import shutil
import tempfile

from absl import app, flags

from benchmarks.commands import run_command
from geomjax.experiments.data.corpus import CorpusFile

FLAGS = flags.FLAGS
flags.DEFINE_string("pairs", "cldr:ru", "Parallel text, as for geomjax study.")
flags.DEFINE_list("parts", ["corpus", "sentences", "checkpoints", "runs", "similarity", "text"], "What to grow.")
flags.DEFINE_integer("corpus_size", 5_000_000, "Pairs in the large corpus, each made of two drawn from --pairs.")


def timed(label: str | None, *arguments: object) -> None:
    seconds, peak_mb = run_command(*arguments)
    if label:
        print(f"| {label} | {seconds:.1f} | {peak_mb:.0f} |", flush=True)


def corpus(folder: pathlib.Path, pairs: list[tuple[str, str]]) -> None:
    draw = random.Random(0)
    with (folder / "large.tsv").open("w", encoding="utf-8") as file:
        for _ in range(FLAGS.corpus_size):
            (a, x), (b, y) = draw.choices(pairs, k=2)
            file.write(f"{a} {b}\t{x} {y}\n")
    train = ["train", f"--task=large={folder / 'large.tsv'}", "--seeds=2", "--steps=5"]
    timed(f"`train`, 5 steps on {FLAGS.corpus_size:,} pairs, the first time", *train, f"--out={folder / 'first'}")
    timed("the same into a new folder", *train, f"--out={folder / 'second'}")


def sentences(folder: pathlib.Path, pairs: list[tuple[str, str]]) -> None:
    for count in (300, 3000):
        (folder / "test.tsv").write_text("".join(f"{a}\t{x}\n" for a, x in pairs[:count]), encoding="utf-8")
        _measure(folder, f"`measure`, 4 checkpoints, {count:,} sentences", 50, f"--test={folder / 'test.tsv'}")


def checkpoints(folder: pathlib.Path, pairs: list[tuple[str, str]]) -> None:
    for count in (4, 40):
        _measure(folder, f"`measure`, {count} checkpoints, 100 sentences", 200 // count, "--max_test_pairs=100")


def _measure(folder: pathlib.Path, label: str, every: int, *more: str) -> None:
    study = folder / "study"
    shutil.rmtree(study, ignore_errors=True)
    train = [f"--task=a={FLAGS.pairs}", "--size=tiny", "--seeds=1", "--steps=200", f"--checkpoint_every={every}"]
    timed(None, "train", f"--out={study}", *train, *more)
    shutil.rmtree(folder / "cache/compiled", ignore_errors=True)  # Each side compiles for itself.
    timed(label, "measure", f"--study={study}")


def runs(folder: pathlib.Path, pairs: list[tuple[str, str]]) -> None:
    train, test, study = folder / "train.txt", folder / "test.txt", folder / "twelve"
    train.write_text("".join(f"{x}\n" for _, x in pairs[200:5000]), encoding="utf-8")
    test.write_text("".join(f"{x}\n" for _, x in pairs[:200]), encoding="utf-8")
    timed(None, "suppress", f"--out={study}", f"--input={train}", "--variants=none", "--seeds=12", "--steps=10")
    for command, *more in (
        ("decompose", "--heat_maps=0"),
        ("edit", "--site=attention"),
        ("compress", "--methods=rtn4"),
    ):
        for run, label in (("none-s0", "1 run"), ("all", "12 runs")):
            shutil.rmtree(folder / "cache", ignore_errors=True)  # Each side compiles for itself.
            chosen = [f"--model={study}", f"--run={run}", f"--out={folder / command / run}"]
            timed(f"`{command}`, {label}", command, *chosen, f"--input={test}", *more)


def similarity(folder: pathlib.Path, pairs: list[tuple[str, str]]) -> None:
    train, study = folder / "train.txt", folder / "sixteen"
    train.write_text("".join(f"{x}\n" for _, x in pairs[200:5000]), encoding="utf-8")
    timed(None, "suppress", f"--out={study}", f"--input={train}", "--variants=none", "--seeds=16", "--steps=10")
    for count, command, *more in ((400, "decompose", "--heat_maps=0"), (400, "similarity"), (400_000, "similarity")):
        test = folder / f"{count}.txt"
        test.write_text("".join(f"{x}\n" for _, x in itertools.islice(itertools.cycle(pairs), count)), encoding="utf-8")
        shutil.rmtree(folder / "cache", ignore_errors=True)  # Each side compiles for itself.
        chosen = [f"--model={study}", "--run=all", f"--input={test}", f"--out={folder / f'{command}-{count}'}"]
        timed(f"`{command}`, 16 runs, {count:,} sentences", command, *chosen, *more)


def text(folder: pathlib.Path, pairs: list[tuple[str, str]]) -> None:
    draw = random.Random(0)
    for megabytes in (1, 39):
        path = folder / f"{megabytes}.txt"
        with path.open("w", encoding="utf-8") as file:
            while file.tell() < megabytes * 1e6:
                file.write(" ".join(x for _, x in draw.choices(pairs, k=20)) + "\n")
        shutil.rmtree(folder / "cache", ignore_errors=True)
        sizes = ["--site=attention", "--window=128", "--windows=4", "--audit_windows=1"]
        chosen = ["--model=openai-community/gpt2", f"--input={path}", f"--out={folder / path.stem}"]
        timed(f"`edit`, GPT-2, 4 windows drawn from {megabytes} MB", "edit", *chosen, *sizes)


def main(_: list[str]) -> None:
    pairs = [pair[1:] for pair in CorpusFile.parse(FLAGS.pairs).pairs()]
    random.Random(0).shuffle(pairs)
    print("| Command | Seconds | Peak MB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["GEOMJAX_CACHE"] = os.path.join(scratch, "cache")
        for part in (corpus, sentences, checkpoints, runs, similarity, text):
            if part.__name__ in FLAGS.parts:
                part(pathlib.Path(scratch), pairs)


if __name__ == "__main__":
    app.run(main)
