"""A table of models, as people type it."""

import logging
import pathlib

import pandas as pd
import pytest

from geomjax.checkpoints.references import models_in_table
from geomjax.errors import InputError

MODELS = pathlib.Path(__file__).parents[1] / "fixtures/inputs/models"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("geomjax"), "propagate", True)

    def read(*lines):
        (tmp_path / "models.csv").write_text("\n".join(lines))
        return models_in_table(tmp_path / "models.csv")

    return read


def with_steps(*steps):
    return ["task;run;step;model", *(f"t;a;{step};owner/m{number}" for number, step in enumerate(steps))]


def test_names_of_columns_may_be_capitalised_and_spaced(read):
    models = models_in_table(MODELS / "models-Revision.csv")
    assert [(model.step, model.revision) for model in models] == [(1000, "step1000"), (2000, "step2000")]
    (model,) = read("Task,RUN,Step,Model,Seed,Revision,Source language,target-language", "t,07,1,o/m,3,1.10,de,en")
    assert (model.run, model.seed, model.revision) == ("07", 3, "1.10")
    assert model.languages == {"source_language": "de", "target_language": "en"}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("revison,note", "'revison'. If that is revision"),
        ("source_lang,note", "If that is source_language"),
        ("branch,note", "'branch'. If that is revision"),
        ("shared_weights,note", "'x'. Write yes or no"),
        ("revision,Revision", "2 columns named revision"),
    ],
)
def test_a_column_that_may_choose_the_model_is_not_passed_over(read, columns, message):
    with pytest.raises(InputError, match=message):
        read(f"task,run,step,model,{columns}", "t,a,1,o/m,x,y")


def test_unread_columns_are_named(read, caplog):
    read("task,run,step,model,note,precision", "t,a,1,o/m,x,fp16")
    assert "leaving out note, precision" in caplog.text


def test_labels_that_differ_by_a_slip_are_refused(read):
    with pytest.raises(InputError, match="both the task 'Pythia' and 'pythia'"):
        read("task,run,step,model", "Pythia,a,1,o/a", "pythia,a,2,o/b")


@pytest.mark.parametrize(
    "steps", [("1000.0", "2e6"), ("1 000", "2 000 000"), ("1,000", "2,000,000"), ("1.000", "2.000.000")]
)
def test_steps_that_can_be_read_in_one_way_only(read, steps):
    assert [model.step for model in read(*with_steps(*steps))] == [1000, 2_000_000]


def test_a_step_in_doubt_is_refused(read):
    with pytest.raises(InputError, match=r"row 1: step is '1\.000', which may be 1 or 1000"):
        models_in_table(MODELS / "m3.csv")
    for step, message in {"2,500": r"2\.5 or 2500", "1.5": "not a whole", "-1": "not a whole", "": "empty"}.items():
        with pytest.raises(InputError, match=message):
            read(*with_steps(step))


def test_a_run_may_be_named_average_and_have_no_seed(read):
    models = read("task,run,seed,step,model", "t,0,0,1,o/a", "t,1,1,1,o/b", "t,average,NA,1,o/c")
    assert [(model.run, model.seed) for model in models] == [("0", 0), ("1", 1), ("average", None)]


def test_parquet(tmp_path):
    table = pd.DataFrame({"task": "t", "run": [0, 1], "seed": [4, None], "step": [1000.0, 2000.0], "model": "o/m"})
    table.to_parquet(tmp_path / "models.parquet")
    found = [(model.run, model.seed, model.step) for model in models_in_table(tmp_path / "models.parquet")]
    assert found == [("0", 4, 1000), ("1", None, 2000)]


def test_forks_are_named_as_forks(read):
    def rows(mark):
        return ["task,run,step,model,Parent", *(f"t,{p}{mark}{n},1,o/{p}{n},{p}" for p in "ab" for n in (0, 1))]

    assert len(read(*rows("-fork"))) == 4
    with pytest.raises(InputError, match=r"share a parent.*PARENT-fork0"):
        read(*rows("_"))
