"""Results as trainers, harnesses and papers leave them, each in one command."""

import gzip
import io
import json
import pathlib
import tarfile

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from geomjax.experiments import cli

INPUTS = pathlib.Path(__file__).parents[2] / "fixtures/inputs"


@pytest.fixture
def mean(capsys, monkeypatch, tmp_path):
    """The printed table, or else the message."""

    def mean(flags, folder=tmp_path, **files):
        monkeypatch.chdir(folder)
        for name, content in files.items():
            pathlib.Path(f"{name}.csv").write_text(content)
        status = cli.run(["mean", *flags.split()])
        out, err = capsys.readouterr()
        return err if status else pd.read_csv(io.StringIO(out))

    return mean


def assert_is_students(found, values):
    interval = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    expected = [np.mean(values), *interval, len(values)]
    assert found[["estimate", "low", "high", "n_runs"]].to_numpy().tolist() == [pytest.approx(expected)]


@pytest.mark.parametrize(
    ("folder", "flags", "values"),
    [
        ("copied-runs", "--table=*/*/trainer_state.json --value=eval_loss --where=step=500", [2.5307, 2.59]),
        ("harness-results", "--table=*/*.json --value=results.piqa.acc,none --where=step=2000", [0.62, 0.63, 0.64]),
        ("comment-line", "--table=*.csv --value=r", [20, 30, 40]),
        ("curve-lists", "--table=scores.json --value=ys --run=seed --along=xs --where=xs=3000", [70, 73, 76]),
        ("trainer-text-log", "--table=*/valid.log --value=bleu --where=step=3000", [20, 21, 22]),
    ],
)
def test_each_run_counts_once(mean, folder, flags, values):
    assert_is_students(mean(flags, INPUTS / folder), values)


def test_the_checkpoints_of_a_seed_are_one_run(mean):
    assert mean("--table=*/*.json --value=results.piqa.acc,none", INPUTS / "harness-results").n_runs.item() == 3


def test_files_that_hold_several_seeds(mean):
    files = {"a": "seed,x\n0,1\n1,2\n2,6\n", "b": "seed,x\n0,3\n1,4\n2,5\n"}
    assert "--run=seed" in mean("--table=*.csv --value=x", **files)
    assert_is_students(mean("--table=*.csv --value=x --run=run"), [3, 4])
    assert_is_students(mean("--table={task}.csv --value=x --by=task").head(1), [1, 2, 6])


@pytest.mark.parametrize(("first", "second"), [("Adam", "adam"), ("gpt 2", "gpt2"), ("0.1", "0.10"), ("07", "7")])
def test_labels_that_may_be_one_are_refused_until_the_user_says(mean, first, second):
    table = f"kind,seed,x\n{first},0,1\n{first},1,2\n{second},2,6\n"
    flags = "--table=t.csv --value=x --run=seed"
    for use in ("--by=kind", f"--where=kind={second}"):
        assert "--lookalikes=same" in mean(f"{flags} {use}", t=table)
        assert_is_students(mean(f"{flags} {use} --lookalikes=same"), [1, 2, 6])
    assert sorted(mean(f"{flags} --by=kind --lookalikes=different").estimate) == [1.5, 6]
    assert mean(f"{flags} --where=kind={second} --lookalikes=different").estimate.item() == 6


@pytest.mark.parametrize(("first", "second"), [("1e-3", "0.001"), ("1", "1.0"), ("e\u0301", "é")])
def test_two_spellings_of_one_label_are_one(mean, first, second):
    table = f"kind,seed,x\n{first},0,1\n{first},1,2\n{second},2,6\n"
    for use in ("--by=kind", f"--where=kind={second}"):
        assert_is_students(mean(f"--table=t.csv --value=x --run=seed {use}", t=table), [1, 2, 6])


def test_td_mpc2_from_its_archive(mean, shared):
    folder = shared / "data/seeds/tdmpc2"
    flags = "--table=results.tar.gz/{method}/{task:dog-run|pendulum-swingup}.csv --value=reward --by=method,task"
    found = mean(f"{flags} --where=step=1000000", folder).set_index(["method", "task"])
    # Seeds 1 and 2 of the first were started again and given up; seed 3 of the second got further the second time.
    with tarfile.open(folder / "results.tar.gz") as archive:
        for task, attempt in {"dog-run": "first", "pendulum-swingup": "last"}.items():
            rows = pd.read_csv(archive.extractfile(f"results/tdmpc/{task}.csv")).query("step == 1000000")
            assert len(rows) > 3
            assert_is_students(found.loc[[("tdmpc", task)]], rows.groupby("seed").reward.agg(attempt))


def test_dreamer_v2(mean, shared):
    path = shared / "data/seeds/dreamerv2/dmc-vision-dreamerv2.json.gz"
    runs = [run for run in json.loads(gzip.decompress(path.read_bytes())) if run["task"] == "dmc_finger_turn_hard"]
    found = mean(f"--table={path} --value=ys --run=seed --where=task=dmc_finger_turn_hard --where=xs=300000")
    assert_is_students(found, [run["ys"][run["xs"].index(300_000)] for run in runs])
    tasks = mean(f"--table={path} --value=ys --run=seed --by=task").task
    assert (len(tasks), tasks.str.startswith("dmc_").all()) == (20, True)  # The file has two summaries besides.


def test_polypythias(mean, shared):
    path = shared / "data/seeds/polypythias/training_maps.tsv"
    last = pd.read_csv(path, sep="\t", index_col=0).query("step == 143000")
    assert_is_students(mean(f"--table={path} --value=score --run=seed --where=step=143000"), last.score)


@pytest.mark.parametrize("flags", ["--run=seed --where=step=300", "--run=seed --by=step"])
def test_a_run_that_diverged_and_stopped_has_failed_at_later_steps(mean, flags):
    rows = [
        f"{seed},{step},{seed + 1000 / step}" for seed in range(4) for step in (100, 200, 300) if seed or step < 200
    ]
    found = mean(f"--table=log.csv --value=loss {flags}", log="\n".join(["seed,step,loss", *rows, "0,200,nan"])).tail(1)
    assert_is_students(found, np.arange(1, 4) + 1000 / 300)
    assert found["n_failed"].item() == 1
    assert found[["p", "next_low"]].isna().all(axis=None)


def test_a_run_that_its_tracker_calls_crashed_has_failed(mean):
    runs = "seed,acc,State\n0,0.9,finished\n1,0.91,finished\n2,0.3,crashed\n3,0.92,finished"
    found = mean("--table=runs.csv --value=acc --run=seed", runs=runs)
    assert_is_students(found, [0.9, 0.91, 0.92])
    assert found["n_failed"].item() == 1


def test_steps_that_start_again_in_each_epoch_are_not_averaged_over_epochs(mean):
    rows = [f"{seed},{epoch},{step},{seed - epoch}" for seed in range(3) for epoch in (1, 2) for step in (100, 200)]
    log = "\n".join(["seed,epoch,step,loss", *rows])
    assert "--where=epoch=N" in mean("--table=log.csv --value=loss --run=seed", log=log)
    assert_is_students(mean("--table=log.csv --value=loss --run=seed --where=epoch=2"), [-2, -1, 0])


def test_files_named_by_their_steps_are_one_run(mean, tmp_path):
    for run in range(3):
        (tmp_path / f"run{run}").mkdir()
        for step in (1000, 2000):
            (tmp_path / f"run{run}/steps_{step}.json").write_text(json.dumps({"acc": run + step}))
    assert_is_students(mean("--table=*/*.json --value=acc"), [2000, 2001, 2002])
