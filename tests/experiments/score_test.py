import json

import pandas as pd
import pytest

from geomjax.checkpoints.storage import sha256
from geomjax.experiments import cli
from tests.tiny_study import table

RUNS, STEPS = ("numbers-s0", "numbers-s1"), (20, 40, 60)


def add(study, text):
    (study.parent / "scores.csv").write_text(text)
    return cli.run(["score", f"--study={study}", f"--table={study.parent / 'scores.csv'}"])


def per_sentence(sentences=range(12)):
    rows = [f"{sentence},{step},{RUNS[1]},{step + sentence}" for step in STEPS[1:] for sentence in sentences]
    return "\n".join(["sentence,step,run,judge", *rows[::-1]])


def test_scores_of_checkpoints_are_joined_by_label_and_survive_measuring(stored_study):
    before = table(stored_study, "quality")
    assert add(stored_study, "step;run;metric x\n60;numbers-s1;0,25\n20;numbers-s0;0,5\n") == 0
    assert add(stored_study, "step;run;metric x\n60;numbers-s1;0,75\n") == 0
    assert cli.run(["measure", f"--study={stored_study}"]) == 0
    after = table(stored_study, "quality")
    pd.testing.assert_frame_equal(after[list(before)], before, check_exact=True)
    assert after["metric x"].fillna(-1).tolist() == [0.5, -1, -1, -1, -1, 0.75]


def test_scores_of_sentences_reach_both_levels_and_can_be_replaced(stored_study, capsys):
    assert add(stored_study, per_sentence()) == 0
    assert cli.run(["measure", f"--study={stored_study}"]) == 0
    assert "damaged" not in capsys.readouterr().err
    files = [path for name in ("measurements", "sentences") for path in (stored_study / name).rglob("*.*")]
    listed = json.loads((stored_study / "manifest.json").read_text())["checksums"]
    assert {str(path.relative_to(stored_study)): sha256(path) for path in files}.items() <= listed.items()
    sentences = pd.read_parquet(stored_study / "sentences")
    scored = (sentences.run == RUNS[1]) & (sentences.step > 20)
    assert (sentences.judge == sentences.step + sentences.sentence)[scored].all()
    assert sentences.judge[~scored].isna().all()
    assert table(stored_study, "quality").judge.dropna().tolist() == [45.5, 65.5]

    assert add(stored_study, "run,step,judge\nnumbers-s0,20,1\n") == 0
    assert "judge" not in pd.read_parquet(stored_study / "sentences")
    assert table(stored_study, "quality").judge.dropna().tolist() == [1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("run,step,x\nnumbers-s7,20,1\n", "run numbers-s7, step 20, which the study has not measured"),
        ("run,step,x\nnumbers-s0,20,1\nnumbers-s0,20,2\n", "two values of x"),
        ("run,step,x,bleu\nnumbers-s0,20,1,2\n", "cannot be named 'bleu'"),
        ("run,stp,x\nnumbers-s0,20,1\n", "stp"),
        ("run,step,x,y\nnumbers-s0,20,1,2\nnumbers-s0,40,1,oops\n", "data row 2 has 'oops'"),
        (per_sentence(range(1, 13)), "numbered from 0 to 11"),
        (per_sentence(range(5)), "5 of the 12 sentences"),
    ],
    ids=range(7),
)
def test_a_bad_table_is_refused_and_changes_nothing(stored_study, capsys, text, message):
    before = (stored_study / "quality.csv").read_bytes()
    assert add(stored_study, text) == 2
    assert message in capsys.readouterr().err
    assert (stored_study / "quality.csv").read_bytes() == before


def test_without_comet_the_message_says_what_to_install(stored_study, capsys):
    assert cli.run(["score", f"--study={stored_study}", "--comet=any.ckpt"]) == 2
    assert "Install unbabel-comet" in capsys.readouterr().err
