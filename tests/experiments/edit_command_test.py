"""`geomjax edit` and `geomjax evaluate`, on a tiny model."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from geomjax.directional.edits import Edit
from geomjax.experiments import cli
from geomjax.experiments.analyses.edit import grid
from geomjax.experiments.analyses.edit.options import EditOptions
from geomjax.experiments.analyses.evaluate import likelihood
from tests.experiments.tiny_checkpoints import tiny
from tests.experiments.tiny_language_model import CHECKPOINT, TEXT, log_probability
from tests.stand_ins import overruled, serve

pytestmark = pytest.mark.slow

MODELS = {
    "tiny": CHECKPOINT,
    "other": dataclasses.replace(CHECKPOINT, params=jax.tree.map(lambda x: x * 2, CHECKPOINT.params)),
    "suppressed": dataclasses.replace(CHECKPOINT, intervention=Edit.of("attention", 2)),
    "encoder": tiny("encoder"),
}
SWEEP = ("--site=attention,exclude_self", "--parallel=0,0.5,1", "--perpendicular=0,1", "--layers=2")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("édits")
    (folder / "the text.txt").write_text(TEXT * 3 + "\n")
    questions = [{"context": f"{n} is", "choices": ["odd", "even"], "answer": 1 - n % 2} for n in range(6)]
    (folder / "parity.jsonl").write_text("\n".join(map(json.dumps, questions)))
    with pytest.MonkeyPatch.context() as patch:
        serve(patch, MODELS.get)
        yield folder


def run(files, out, *flags, command="edit"):
    return cli.run([command, *overruled(["--model=tiny", f"--input={files / 'the text.txt'}", f"--out={out}"], flags)])


@pytest.fixture(scope="module")
def swept(files):
    read, traced = likelihood._read, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(likelihood, "_read", lambda *arguments: traced.append(1) or read(*arguments))
        assert run(files, files / "out", *SWEEP) == 0
    assert 0 < len(traced) <= 3  # Unedited, and once for each site.
    return files / "out"


@pytest.fixture
def copy(swept, tmp_path):
    return shutil.copytree(swept, tmp_path / "out")


def perplexity(intervention):
    (ids,) = CHECKPOINT.tokenizer.encode([TEXT * 3])
    total = log_probability(ids[:257], 1, intervention) + log_probability(ids[256:], 1, intervention)
    return np.exp(-total / (len(ids) - 1))


def test_edits_csv_has_a_row_for_each_point_of_the_grid(swept):
    edits = pd.read_csv(swept / "edits.csv")
    assert len(edits.drop_duplicates(["site", "parallel", "perpendicular"])) == len(edits) == 12
    for row in edits.itertuples():
        edit = Edit.of(row.site, 2, parallel=row.parallel, perpendicular=row.perpendicular, layers=[2])
        assert_allclose(row.perplexity, perplexity(edit), rtol=1e-5)
    assert_allclose(edits["perplexity"] / edits["perplexity_ratio"], perplexity(None), rtol=1e-5)
    assert "Does removing the parallel part raise" in (swept / "report.html").read_text()
    assert json.loads((swept / "manifest.json").read_text())["flags"]["layers"] == ["2"]


def test_contrasts_are_differences_of_the_edits_losses(swept):
    loss = np.log(pd.read_csv(swept / "edits.csv", index_col="edit")["perplexity"])
    contrasts = pd.read_csv(swept / "contrasts.csv")
    assert contrasts["contrast"].value_counts().to_dict() == {"site": 5, "part": 2}
    assert_allclose(contrasts["estimate"], loss[contrasts["edit"]].to_numpy() - loss[contrasts["against"]], atol=1e-9)
    p = contrasts.sort_values("p")
    assert_allclose(p["p_adjusted"], np.minimum(np.maximum.accumulate(p["p"] * np.arange(7, 0, -1)), 1))


def test_the_audit_of_a_removal_is_the_measured_parallel_share(swept):
    audit = pd.read_csv(swept / "audit.csv").set_index(["edit", "measure"])["estimate"]
    parts = pd.read_csv(swept / "parts.csv").set_index(["site", "layer", "measure"])["estimate"]
    share = parts["attention", 2, "parallel_energy"]
    assert_allclose(audit["attention (0, 1), layers 2", "removed_energy"], share, rtol=1e-4)
    assert_allclose(audit["attention (1, 0), layers 2", "removed_energy"], 1 - share, rtol=1e-4)


def test_a_stopped_sweep_resumes_and_scores_nothing_twice(files, swept, copy, monkeypatch):
    records = {json.loads(path.read_text())["setting"]["edit"]: path for path in copy.glob("units/text-*.json")}
    records["exclude_self (1, 1), layers 2"].unlink()
    lay_out, calls = likelihood._arrays, []
    monkeypatch.setattr(likelihood, "_arrays", lambda *arguments: calls.append(1) or lay_out(*arguments))
    assert run(files, copy, *SWEEP) == 0
    assert calls == []  # It takes the unedited model's scores.
    records["exclude_self (1, 0), layers 2"].unlink()
    assert run(files, copy, *SWEEP) == 0
    assert calls == [1]
    for name in ("edits.csv", "units/text.parquet"):
        assert (copy / name).read_bytes() == (swept / name).read_bytes()


def test_a_sweep_is_extended_only_when_asked(files, copy, capsys):
    more = (
        "--site=attention",
        "--parallel=0",
        f"--choice={files / 'parity.jsonl'}",
        f"--choice=again={files / 'parity.jsonl'}",
    )
    assert run(files, copy, *more) == 2
    assert "--site was attention,exclude_self, not attention" in capsys.readouterr().err
    assert run(files, copy, *more, "--extend") == 0
    assert len(pd.read_csv(copy / "edits.csv")) == 13
    accuracy = pd.read_csv(copy / "scores.csv").query("metric == 'accuracy' and site == 'attention'")
    assert accuracy.set_index("task")["units"].to_dict() == {"parity": 6, "again": 6, "all questions": 12}
    assert run(files, copy, *more, "--overwrite") == 0
    assert len(pd.read_csv(copy / "edits.csv")) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model=other"], "other weights"),
        (["--model=suppressed", "--extend"], "other weights"),
        (["--window=100", "--extend"], "other data for text"),
        (["--seed=1", "--extend"], "--seed was 0, not 1"),
        (["--model=encoder"], "Choose a decoder-only one"),
        (["--layers=0-2", "--overwrite"], "numbered 1 to 2"),
        (["--layers=first"], "or ranges such as"),
        (["--parallel=nan"], "finite numbers"),
        (["--heads_per_group=3"], "Choose from 1, 2, 4"),
        (["--window=999"], "256 positions"),
        (["--retrieval=4k"], "lengths in tokens"),
        (["--site=block"], "--site cannot be 'block'"),
    ],
)
def test_a_mistake_is_named_and_loses_nothing(files, swept, copy, capsys, flags, message):
    assert run(files, copy, *SWEEP, *flags) == 2
    assert message in capsys.readouterr().err
    assert (copy / "edits.csv").read_bytes() == (swept / "edits.csv").read_bytes()


def test_evaluate_applies_the_suppression_and_spares_other_results(files, copy, tmp_path):
    assert run(files, copy, "--overwrite", command="evaluate") == 2
    assert run(files, tmp_path / "new", "--model=suppressed", command="evaluate") == 0
    loss = pd.read_csv(tmp_path / "new/scores.csv")["estimate"].item()
    assert_allclose(np.exp(loss), perplexity(MODELS["suppressed"].intervention), rtol=1e-5)
    parts = pd.read_csv(tmp_path / "new/parts.csv").query("measure == 'parallel_energy'")
    assert (parts["estimate"] < 1e-10).tolist() == (parts["site"] == "attention").tolist()


def test_flags_become_interventions():
    flags = {"site": ("value", "diagonal_renormalised"), "heads_per_group": ("all",), "layers": ("1:3:2",)}
    stack = dataclasses.replace(CHECKPOINT.model.config.stack(), layers=3)
    removal, control, perpendicular, _, diagonal = grid.make_grid(EditOptions(**flags, control=True), stack)
    assert control.edit == "value (0, 1), layers 1,3, 4 heads a group, random"
    assert removal.intervention(3, 0).random_key is None
    assert control.intervention(3, 0).random_key is not None
    edit = perpendicular.intervention(3, 0)
    assert (edit.parallel.tolist(), edit.perpendicular.tolist(), edit.heads_per_group) == ([1, 1, 1], [0, 1, 0], 4)
    assert diagonal.intervention(3, 0).chosen.tolist() == [True, False, True]
    assert diagonal.intervention(3, 0).renormalise
