"""Several files as one table: what their paths say, and that each run counts once."""

import io
import json
import pathlib
import tarfile
import zipfile

import pytest

from geomjax import stats

CURVE = "step,loss\n1,2.53\n2,2.17\n3,1.94\n4,1.81\n"
OTHER = "step,loss\n1,2.55\n2,2.12\n3,1.99\n4,1.73\n"


def first(n_rows, text=CURVE):
    return "".join(text.splitlines(keepends=True)[: n_rows + 1])


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(pattern, files, **options):
        for name, content in files.items():
            pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
            pathlib.Path(name).write_text(content)
        return stats.read_table(pattern, **options)

    return read


def scores(*names):
    return {name: f"x\n{place}\n" for place, name in enumerate(names)}


@pytest.mark.parametrize(
    "layout",
    [
        "seed{seed}/step{step}.csv",
        "step{step}/seed_{seed}.csv",
        "Seed-{seed}/checkpoint-{step}/eval.csv",
        "pythia-160m-seed{seed}_global_step{step}.csv",
        "lr=0.1,seed={seed}/epoch={seed}-step={step}/eval.csv",
        "from-step7/seed{seed}/iter_{step:07}/eval.csv",
        "seed{seed}/step{step}-tokens{step}B/eval.csv",
    ],
)
def test_the_usual_spellings_of_a_seed_and_a_step(read, layout):
    places = [(seed, step) for seed in (3, 12) for step in (500, 2000)]
    table = read("**/*.csv", scores(*(layout.format(seed=seed, step=step) for seed, step in places)))
    assert table.sort_values("x")[["seed", "step"]].to_numpy().tolist() == [list(place) for place in places]
    assert table.groupby("run").seed.agg(list).sort_values().tolist() == [[3, 3], [12, 12]]


@pytest.mark.parametrize(
    ("names", "n_runs"),
    [
        (["a/step1/r.csv", "a/step2/r.csv", "b/step1/r.csv"], 2),
        (["a/checkpoint-1/r.csv", "a/final/r.csv", "a/r.csv", "b/r.csv"], 2),
        (["a/epoch1.csv", "a/epoch2.csv", "b/epoch1.csv"], 2),
        (["seed0/piqa.csv", "seed0/sciq.csv", "seed1/piqa.csv"], 2),
        (["seed42/step1.csv", "seed42/step2.csv"], 1),
        (["seed42/trial1.csv", "seed42/trial2.csv"], 2),
        (["seed42_a.csv", "seed42_b.csv"], 2),
        (["init_seed0_data_seed1.csv", "init_seed0_data_seed2.csv", "init_seed1_data_seed2.csv"], 3),
        (["warmup_step100.csv", "warmup_step200.csv"], 2),
        (["best/r.csv", "main/r.csv"], 2),
    ],
)
def test_which_paths_are_of_one_run(read, names, n_runs):
    table = read("**/*.csv", scores(*names))
    assert (len(table), table.run.nunique()) == (len(names), n_runs)


def test_experiments_that_share_seeds_are_told_apart_by_the_column_file(read):
    table = read("*/*.csv", scores("base/seed0.csv", "base/seed1.csv", "new/seed0.csv"), run="seed")
    assert table[["file", "seed", "x"]].to_numpy().tolist() == [["base", 0, 0], ["base", 1, 1], ["new", 0, 2]]


def test_the_harness_names_its_files_by_their_time_and_the_step_inside(read):
    files = {
        f"lab__{model}/results_2025-01-0{step}T10-00-0{place}.123.json": json.dumps(
            {"results": {"acc": place + step}, "config": {"model_args": f"pretrained=lab/{model},revision=step{step}"}}
        )
        for place, model in enumerate("ab")
        for step in (1, 2)
    }
    rows = read("*/*.json", files)[["run", "step", "results.acc"]].to_numpy().tolist()
    assert rows == [["lab__a", 1, 1], ["lab__a", 2, 2], ["lab__b", 1, 2], ["lab__b", 2, 3]]


def test_a_pattern_names_any_column(read):
    files = scores("1.10/gpt_small_3.csv", "1.1/gpt_12.csv")
    table = read("{version}/{model}_{seed}.csv", files).sort_values("x")
    assert table[["version", "model", "seed"]].to_numpy().tolist() == [["1.10", "gpt_small", 3], ["1.1", "gpt", 12]]
    table = read("b/{seed}/{step}/*.csv", scores("b/seed3/checkpoint-500/r.csv"))
    assert table[["seed", "step"]].to_numpy().tolist() == [[3, 500]]


def test_a_pattern_that_splits_a_path_in_two_ways_is_refused(read):
    files = scores("sac-dog-run.csv", "td-mpc-walk.csv")
    with pytest.raises(stats.TableError, match=r"\{method\} may be 'sac' or 'sac-dog'"):
        read("{method}-{task}.csv", files)
    table = read("{method:sac|td-mpc}-{task}.csv", files)
    assert table[["method", "task"]].to_numpy().tolist() == [["sac", "dog-run"], ["td-mpc", "walk"]]


def test_a_pattern_may_not_contradict_a_files_own_column(read):
    with pytest.raises(stats.TableError, match="its own column 'task'"):
        read("{task}.csv", {"de.csv": "task,x\nde,1\n", "fr.csv": "task,x\nru,2\n"})
    assert read("checkpoint-{step}/log.csv", {"checkpoint-4/log.csv": CURVE}).step.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["all.tar.gz", "all.zip"])
def test_a_pattern_leads_into_an_archive(read, name):
    members = scores("results/sac/walk.csv", "results/ppo/run.csv", "results/ppo/._run.csv")
    if name.endswith("zip"):
        with zipfile.ZipFile(name, "w") as archive:
            for member, content in members.items():
                archive.writestr(member, content)
    else:
        with tarfile.open(name, "w:gz") as archive:
            for member, content in members.items():
                entry = tarfile.TarInfo(f"./{member}")
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content.encode()))
    for folder in ("results/", ""):
        table = read(f"{name}/{folder}{{method}}/{{task}}.csv", {})
        assert table[["method", "task", "x"]].to_numpy().tolist() == [["ppo", "run", 1], ["sac", "walk", 0]]
    with pytest.raises(stats.TableError, match=r"archive of 2 files, such as results/sac/walk.csv. Add a pattern"):
        read(name, {})


@pytest.mark.parametrize(
    "copies",
    [
        {"a/checkpoint-1/log.csv": first(1), "a/checkpoint-3/log.csv": first(3), "a/log.csv": CURVE},
        {"early/log.csv": first(2), "a/log.csv": CURVE},
        {"a/log.csv": CURVE, "backup/log.csv": CURVE},
    ],
)
def test_files_that_hold_the_same_run_are_one_run(read, copies):
    table = read("**/log.csv", copies | {"b/log.csv": OTHER})
    assert table.groupby("run").loss.agg(list).to_dict() == {
        "a": [2.53, 2.17, 1.94, 1.81],
        "b": [2.55, 2.12, 1.99, 1.73],
    }


def test_a_seed_that_had_no_effect_is_no_further_run(read):
    assert read("*.csv", {"seed0.csv": CURVE, "seed1.csv": CURVE, "seed2.csv": OTHER}).seed.unique().tolist() == [0, 2]


def test_the_trainers_last_state_has_more_at_its_last_step(read):
    log = [{"step": step, "loss": 2.5 / step} for step in (1, 2, 3)]
    final = [*log, {"step": 3, "train_runtime": 9.5}]
    files = {"a/checkpoint-3/s.json": log, "a/s.json": final, "b/s.json": [{"step": 1, "loss": 7.5}]}
    table = read("**/s.json", {name: json.dumps({"log_history": rows}) for name, rows in files.items()})
    assert (table.run.tolist(), table.train_runtime.max()) == (["a", "a", "a", "b"], 9.5)


def test_a_link_to_a_runs_folder_is_that_run(read):
    read("*/r.csv", scores("v0/r.csv", "v1/r.csv"))
    pathlib.Path("latest").symlink_to("v1")
    assert read("*/r.csv", {}).run.tolist() == ["v0", "v1"]


@pytest.mark.parametrize(
    ("tied", "other"),
    [
        ("acc\n0.9174311926605505\n", "acc\n0.93\n"),
        ("step,lr,acc\n1,0.3,0.5\n2,0.2,0.5\n3,0.1,0.5\n", "step,lr,acc\n1,0.3,0.5\n2,0.2,0.7\n3,0.1,0.9\n"),
        ("cut,acc\n0.1,0.5\n0.2,0.5\n0.3,0.5\n", "cut,acc\n0.1,0.6\n0.2,0.7\n0.3,0.9\n"),
    ],
)
def test_runs_that_tie_are_not_copies(read, tied, other):
    assert read("*.csv", {"a.csv": tied, "b.csv": tied, "c.csv": other}).run.nunique() == 3


def test_one_baseline_may_serve_under_two_labels(read):
    assert len(read("{task}/r.csv", {"a/r.csv": CURVE, "b/r.csv": CURVE})) == 8


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (first(3) + "4,1.77\n", "begin with the same numbers"),
        ("step,loss\n5,1.71\n6,1.62\n", "begins only at step 5"),
        ("step,loss\n4,1.81\n5,1.71\n", "begins only at step 4"),
    ],
)
def test_a_fork_or_a_continuation_is_refused_until_the_runs_are_named(read, second, message):
    files = {"logs/v0/log.csv": CURVE, "logs/v1/log.csv": second}
    with pytest.raises(stats.TableError, match=rf"{message}.*\{{run\}}"):
        read("logs/*/log.csv", files)
    assert read("logs/{run}/log.csv", files).run.unique().tolist() == ["v0", "v1"]
    assert read("{run}/*/log.csv", files).run.unique().tolist() == ["logs"]


def log(*rows):
    return {"log.csv": "seed,step,x\n" + "".join(f"0,{step},{x}\n" for step, x in rows) + "1,0,9\n1,1,8\n"}


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([(0, 1), (1, 2), (2, 3), (1, 4), (2, 5), (3, 6)], [1, 4, 5, 6]),  # Resumed.
        ([(0, 1), (1, 2), (0, 3), (1, 4), (2, 5)], [3, 4, 5]),  # Started again.
        ([(0, 1), (1, 2), (2, 3), (0, 4), (1, 5)], [1, 2, 3]),  # Started again, and given up.
    ],
)
def test_a_run_keeps_the_attempt_that_got_furthest(read, rows, expected):
    assert read("log.csv", log(*rows), run="seed").x.tolist() == [*expected, 9, 8]
    assert len(read("log.csv", log(*rows), run="seed", repeats="keep")) == len(rows) + 2


@pytest.mark.parametrize(
    "files",
    [
        log((0, 1), (1, 2), (0, 3), (1, 4)),  # Both got as far.
        log((0, 1), (1, "nan"), (0, 3), (1, 4), (2, 5)),  # The first failed.
        log((0, 1), (1, 2), (2, 3), (1, 4)),  # A stray row.
        log((2, 1), (3, 2), (0, 3), (1, 4)),  # Out of order.
        {"log.csv": "seed,lr,step,x\n0,0.1,0,1\n0,0.1,1,2\n0,0.2,0,3\n0,0.2,1,4\n0,0.2,2,5\n"},
    ],
)
def test_rows_that_may_be_anything_else_are_kept(read, files):
    assert len(read("log.csv", files, run="seed")) == files["log.csv"].count("\n") - 1


@pytest.mark.parametrize(("choice", "expected"), [("first", [1, 2]), ("last", [3, 6]), ("mean", [2, 4])])
def test_the_user_may_settle_repeated_steps(read, choice, expected):
    table = read("log.csv", log((0, 1), (1, 2), (0, 3), (1, 6)), repeats=choice)
    assert table.to_numpy().tolist() == [[0, 0, expected[0]], [0, 1, expected[1]], [1, 0, 9], [1, 1, 8]]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.json", ["model_1000.json", "model_2000.json", "model_3000.json"]),
        ("*.json", ["model_0.json", "model_50.json", "model_100.json", "model_137.json"]),
        ("*.json", ["gpt2-999.json", "gpt2-1999.json"]),
        ("*/*.json", [f"{run}/eval_{step}.json" for run in "ab" for step in (500, 1000)]),
        ("*/*.json", [f"seed{seed}/model_{step}.json" for seed in (0, 1) for step in (500, 1000)]),
        ("*/*.json", ["500/scores.json", "1000/scores.json"]),
    ],
)
def test_bare_round_numbers_may_be_steps_or_runs(read, pattern, names):
    with pytest.raises(stats.TableError, match=r"may be checkpoints of one run.*\{step\} or \{run\}"):
        read(pattern, {name: json.dumps({"x": place}) for place, name in enumerate(names)})


def test_the_pattern_says_what_bare_numbers_are(read):
    files = scores("model_1000.csv", "model_2000.csv")
    table = read("model_{step}.csv", files)
    assert (table["step"].tolist(), table["run"].nunique()) == ([1000, 2000], 1)
    assert read("model_{run}.csv", files)["run"].nunique() == read("model_{seed}.csv", files)["run"].nunique() == 2


@pytest.mark.parametrize(
    "files",
    [
        scores("model_0.csv", "model_1.csv", "model_2.csv"),
        scores("model_42.csv", "model_100.csv", "model_1234.csv", "model_2000.csv"),
        scores("run_100.csv", "run_200.csv"),
        scores("seed100.csv", "seed200.csv"),
        scores("n1000_a.csv", "n1000_b.csv"),
        {"model_100.csv": CURVE, "model_200.csv": OTHER},
    ],
)
def test_other_numbered_files_are_runs(read, files):
    assert read("*.csv", files)["run"].nunique() == len(files)
