"""Runs the manual's examples, a page at a time and in order, on stand-ins and at a small size."""

import shutil

import pandas as pd
import pytest

from geomjax.experiments import cli
from geomjax.experiments.reports.kit import style
from tests import manual

_SMALL_MODEL = ["--width=8", "--layers=1", "--heads=1", "--feed_forward=8", "--batch_size=4"]
SMALL = {
    "study": [*_SMALL_MODEL, "--max_test_pairs=4", "--scheme=sublayer", "--checkpoint_every=500", "--beam_size=2"],
    "suppress": [*_SMALL_MODEL, "--steps=4", "--checkpoint_every=2", "--seeds=2"],
    "pretrain": [*_SMALL_MODEL, "--holdout_one_in=10", "--steps=4", "--checkpoint_every=2", "--seeds=2"],
    "finetune": ["--steps=4", "--checkpoint_every=4", "--seeds=2", "--batch_size=4", "--max_length=24"],
    "probe": ["--trials=2", "--epochs=1"],
    "relations": ["--trials=2", "--layers=10", "--ranks=4", "--betas=1", "--max_distracted=0"],
    "edit": ["--window=32", "--windows=2", "--audit_windows=1"],
    "evaluate": ["--window=32", "--windows=2", "--examples=1"],
    "compress": ["--window=16"],
}
# These need a cluster, a download or COMET. tests/manual_test.py still checks their flags.
NOT_RUN = (
    *("--coordinator", "--comet", "--models=", "out/pythia", 'revision="step'),
    *(
        "data/tatoeba",
        "out/tatoeba-short",
        "english.txt",
        "wiki.",
        "out/reanalysis",
        "$FLAGS",
        "multi30k",
        "--flagfile=relations",
    ),
    "out/sst2",
    "lm_eval",  # Its tasks come from the Hub. tests/parity/lm_eval_test.py runs one from a file.
    "out/check",  # tests/experiments/check_test.py runs it.
)
# It defines modules for its own examples, so decompose_command_test.py and over_runs_test.py run them.
ELSEWHERE = ("extending.md",)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    assert cli.run(["study", f"--out={folder}", *SMALL["study"], "--seeds=2", "--steps=8", "--checkpoint_every=2"]) == 0
    return folder


def write_scores(study):
    pd.read_csv(f"{study}/quality.csv").eval("bleurt = -loss")[["run", "step", "bleurt"]].to_csv(
        "bleurt.csv", index=False
    )


@pytest.mark.parametrize(
    "page",
    [page for page in manual.PAGES if manual.blocks(page) and page.name not in ELSEWHERE],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, files, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(style, "DPI", 30)
    for path in files.iterdir():
        (tmp_path / path.name).symlink_to(path)
    if any("out/demo" in code and not code.startswith("make") for _, code in manual.blocks(page)):
        shutil.copytree(request.getfixturevalue("demo"), "out/demo")
    names = {}
    for language, code in manual.blocks(page):
        if language == "python":
            exec("\n".join(line for line in code.splitlines() if not any(x in line for x in NOT_RUN)), names)
        for arguments in manual.command_lines(code) if language == "sh" else ():
            if any(x in argument for x in NOT_RUN for argument in arguments):
                continue
            if "--table=bleurt.csv" in arguments:
                write_scores("out/mine")
            short = ["--checkpoint_every=150"] * ("--steps=400" in arguments or "--steps=600" in arguments)
            assert cli.run([*arguments, *SMALL.get(arguments[0], []), *short]) == 0, arguments
