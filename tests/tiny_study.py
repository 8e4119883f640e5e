"""A study that takes seconds: number words from two made-up languages into English."""

import contextlib
import os
import pathlib
import random
import socket
import subprocess
import sys

import pandas as pd

ROOT = pathlib.Path(__file__).resolve().parents[1]
ENGLISH = "one two three four five six".split()  # noqa: SIM905
LANGUAGES = {"a": "ena dyo tria tessera pente exi", "b": "yksi kaksi kolme nelja viisi kuusi"}


def write_corpora(folder):
    for name, words in LANGUAGES.items():
        draw = random.Random(name)
        rows = [draw.choices(range(6), k=draw.randint(3, 5)) for _ in range(300)]
        lines = [" ".join(words.split()[i] for i in row) + "\t" + " ".join(ENGLISH[i] for i in row) for row in rows]
        (folder / f"{name}.tsv").write_text("\n".join(lines))


def training_flags(data):
    return [
        *("--task=near=a.tsv", "--task=<far>/$x$=a.tsv,b.tsv", f"--data_dir={data}", "--holdout_one_in=8"),
        *("--max_test_pairs=12", "--seeds=2", "--steps=40", "--checkpoint_every=10", "--batch_size=16"),
        *(
            "--width=16",
            "--layers=1",
            "--heads=2",
            "--feed_forward=16",
            "--learning_rate=0.005",
            "--warmup_steps=5",
        ),
        *("--source_vocabulary=60", "--target_vocabulary=40"),
    ]


def start(*arguments, devices=1, **options):
    """The command in a process of its own, on this many CPU devices. A study's figures are blank."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_NUM_CPU_DEVICES": str(devices)}
    module = "tests.undrawn" if arguments[0] in ("study", "suppress") else "geomjax.experiments"
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, **options)


def finish(process):
    try:
        _, messages = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, messages
    return messages


@contextlib.contextmanager
def two_hosts(*arguments, devices=1):
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        cluster = [f"--coordinator=127.0.0.1:{spare.getsockname()[1]}", "--process_count=2"]
    processes = [start(*arguments, *cluster, f"--process_index={n}", devices=devices) for n in range(2)]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()


def table(folder, name):
    return pd.read_csv(folder / f"{name}.csv")
