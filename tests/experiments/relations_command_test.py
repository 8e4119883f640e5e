"""`geomjax relations` and `geomjax lens`, on a model with a planted relation."""

import contextlib
import dataclasses
import io
import json
import pathlib
import shutil

import jax
import pandas as pd
import pytest

from geomjax.checkpoints import load_operator
from geomjax.experiments import cli
from geomjax.experiments.analyses.relations import analysis, evaluation
from geomjax.experiments.analyses.relations import tables as summary
from geomjax.experiments.inference import devices
from geomjax.experiments.reports.kit import style
from tests.experiments.planted_relation import FACTS, KNOWN, TEMPLATE, planted
from tests.stand_ins import overruled, serve, skip_drawing

pytestmark = pytest.mark.slow

USUAL = ["--model=planted", "--trials=2", "--examples=4", "--ranks=0,99", "--betas=0", "--max_distracted=4"]


def write_relation(path, facts=FACTS, templates=(TEMPLATE,), **more):
    samples = [{"subject": subject, "object": target} for subject, target in facts]
    pathlib.Path(path).write_text(json.dumps({"prompt_templates": templates, "samples": samples, **more}))


def run(*arguments, draw=False, model=None):
    """Returns the command's message, or None if it succeeds."""
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(io.StringIO()) as errors:
        patch.setattr(devices, "start", lambda **_: None)
        serve(patch, lambda _: model or planted())
        if not draw:  # Drawing takes longer than all the rest.
            skip_drawing(patch)
        patch.setattr(style, "DPI", 30)
        return errors.getvalue() if cli.run(arguments) else None


def relations(*flags, draw=False):
    return run("relations", *overruled([*USUAL, "--out=out"], flags), draw=draw)


def scores(folder="out"):
    return pd.read_csv(f"{folder}/relations.csv").set_index(["metric", "method"])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("relations")):
        write_relation("a.json", name="$a$ <b>")
        assert relations("--relation=a.json", draw=True) is None
    return folder


@pytest.fixture
def copy(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "copy"))


def test_each_method_scores_what_was_planted(copy):
    found = scores()["estimate"]
    for method in ("lre", "lre_fixed_beta", "lre_zero_shot", "lre_embedding"):
        assert found["faithfulness", method] == 1
    assert found["faithfulness", "identity"] == found["faithfulness", "translation"] == 0
    assert 1 / 12 <= found["faithfulness", "majority"] <= 1 / 10
    assert found["causality"].to_dict() == {"lre": 1, "oracle": 1, "object_state": 0, "unembedding": 0, "unedited": 0}

    grid = pd.read_csv("out/grid.csv").query("method == 'lre'")
    assert grid.query("layer == 2 or beta == 0 or rank == 0")["estimate"].max() == 0
    assert set(grid["rank"].dropna()) == {0, planted().model.config.stack().width}
    asked = pd.read_csv("out/predictions.csv").query("role == 'test'")
    assert (asked["known"] == (asked["fact"] < KNOWN)).all()
    recall = pd.read_csv("out/distraction.csv").query("top == 1").groupby("method")["estimate"].mean()
    assert recall.to_dict() == {"model": 1, "lens": 1, "logit_lens": 0}


def test_the_folder_has_the_fixed_columns_an_operator_and_an_escaped_report(copy):
    assert list(pd.read_csv("out/relations.csv"))[:6] == ["relation", "metric", "method", "estimate", "low", "high"]
    operator = load_operator("out/operators/a-b.safetensors")
    assert (operator.layer, operator.beta, operator.relation, operator.model) == (0, 2.25, "$a$ <b>", "planted")
    assert "$a$ &lt;b&gt;" in pathlib.Path("out/report.html").read_text()
    assert "a.json" in json.loads(pathlib.Path("out/manifest.json").read_text())["inputs"]


def test_the_report_takes_the_oracle_for_no_baseline_and_names_a_choice_of_layer_0(copy):
    page = pathlib.Path("out/report.html").read_text()
    assert " for oracle" not in page
    assert '>oracle</td><td class="number">1.00' in page
    assert "edits are made at layer 0" in page


def test_a_stopped_sweep_resumes_to_the_same_tables(copy, monkeypatch):
    evaluate, calls = evaluation.Trial.evaluate, []

    def stop_once(trial, *arguments):
        calls.append(trial.number)
        if calls == [0, 1]:
            raise KeyboardInterrupt
        return evaluate(trial, *arguments)

    monkeypatch.setattr(evaluation.Trial, "evaluate", stop_once)
    assert "stopped" in relations("--relation=a.json", "--out=again")
    assert relations("--relation=a.json", "--out=again") is None
    assert calls == [0, 1, 1]
    for name in ("relations.csv", "grid.csv", "distraction.csv"):
        assert pathlib.Path("again", name).read_bytes() == pathlib.Path("out", name).read_bytes()
    weights = [load_operator(f"{folder}/operators/a-b.safetensors").weight for folder in ("out", "again")]
    assert (weights[0] == weights[1]).all()


def test_trials_of_other_weights_under_the_same_name_are_not_mixed_in(copy):
    other = dataclasses.replace(planted(), params=jax.tree.map(lambda x: 2 * x, planted().params))
    flags = ["relations", *USUAL, "--out=out", "--relation=a.json", "--trials=3"]
    for _ in range(2):
        assert "planted had other weights" in run(*flags, model=other)
    assert not list(pathlib.Path("out").rglob("trial2-*"))
    assert run(*flags) is None


def test_the_papers_selection_runs_no_model_once_the_trials_are_there(copy, monkeypatch):
    monkeypatch.setattr(analysis, "Trial", None)
    assert relations("--relation=a.json", "--selection=paper") is None
    assert set(scores()["selection"]) == {"paper"}
    assert set(pd.read_csv("out/settings.csv")["reported_facts"]) == {"all"}


def test_templates_and_numbers_of_examples_are_swept_from_a_table(copy):
    pd.DataFrame(FACTS).to_csv("mine.tsv", sep="\t", index=False, header=False)
    flags = ["--relation=mine.tsv", "--noheader", "--template={} so so", f"--template={TEMPLATE}", "--examples=4,1"]
    assert relations(*flags, "--trials=1") is None
    assert pd.read_csv("out/screening.csv")[["facts", "examples", "trials_evaluated"]].values.tolist() == [
        [16, 4, 0],
        [16, 1, 0],
        [16, 4, 1],
        [16, 1, 1],
    ]
    assert set(pd.read_csv("out/variants.csv")["examples"]) == {1, 4}
    assert scores()[["template", "examples"]].drop_duplicates().values.tolist() == [[TEMPLATE, 4]]


def test_a_folder_is_screened_past_relations_that_are_small_or_unknown(copy):
    write_relation("few.json", FACTS[:3])
    write_relation("unknown.json", [(subject, f"is {target}"[::-1]) for subject, target in FACTS])
    write_relation("alike.json", [(subject, f"{FACTS[0][1]} {target}") for subject, target in FACTS])
    assert relations("--relation=.", "--screen_only", draw=True) is None
    screening = pd.read_csv("out/screening.csv").set_index("relation")
    assert screening["trials_evaluated"].to_dict() == {"$a$ <b>": 2, "alike": 0, "unknown": 0, "few": 0}
    assert screening.loc[["$a$ <b>", "alike"], "collisions"].tolist() == [0, 1]
    assert screening.loc["few", "note"].startswith("too few facts: 3")


def test_a_relation_with_no_pair_to_edit_still_has_its_faithfulness(copy, monkeypatch):
    monkeypatch.setattr(evaluation.trials, "edit_targets", lambda *_: {})
    assert relations("--relation=a.json", "--compare_with=out", "--overwrite", draw=True) is None
    assert all(gap in pathlib.Path("out/report.html").read_text() for gap in ("No causality.", "No correlation."))
    assert set(scores().index.get_level_values("metric")) == {"faithfulness"}
    assert load_operator("out/operators/a-b.safetensors").rank is None


def test_mistakes_get_one_message_and_lose_nothing(copy):
    write_relation("few.json", FACTS[:8])
    write_relation("changed.json", FACTS[1:], name="$a$ <b>")
    write_relation("unknown.json", templates=["{} so so"])
    before = {path: path.read_bytes() for path in pathlib.Path("out").rglob("*.*") if path.is_file()}
    for message, flags in {
        "has no subject slot": ["--relation=a.json", "--template=of is"],
        "few has too few facts: 8, where a trial needs 4 as examples and 5 to test": ["--relation=few.json"],
        "planted does not know unknown: it predicts at most 0 of 12": ["--relation=unknown.json", "--out=other"],
        "--seed was 0, not 1": ["--relation=a.json", "--seed=1"],
        "other facts for a-b": ["--relation=changed.json"],
        "2 relations are called a-b": ["--relation=a.json", "--relation=changed.json"],
        "no layer 3": ["--relation=a.json", "--layers=3", "--out=never"],
        "holds no finished results": ["--relation=a.json", "--compare_with=."],
        "there is no file absent.json": ["--relation=absent.json"],
    }.items():
        assert message in relations(*flags)
    assert "holds other results" in run("lens", "--model=planted", "--prompt=a", "--out=out")
    assert all(path.read_bytes() == content for path, content in before.items())
    assert not pathlib.Path("never").exists()


def test_facts_may_be_added_to_a_relation_that_had_too_few_for_a_trial(copy):
    for facts in (FACTS[:3], FACTS):
        write_relation("b.json", facts)
        assert relations("--relation=a.json", "--relation=b.json", "--screen_only") is None
    assert pd.read_csv("out/screening.csv")["trials_known"].tolist() == [2, 2]


def test_a_share_is_a_mean_over_trials_whose_interval_also_counts_the_facts():
    summariser = summary.Summariser(selection="held_out", beta=1, seed=0)

    def share(hits_by_trial):
        rows = [(trial, fact, hit) for trial, hits in enumerate(hits_by_trial) for fact, hit in enumerate(hits)]
        return summariser.shares([pd.DataFrame(rows, columns=["trial", "fact", "hit"]).assign(x=0)], ["x"]).iloc[0]

    assert share([[True] * 2, [False] * 8])[["estimate", "low", "high", "n_facts"]].tolist() == [0.5, 0, 1, 8]
    # Trials that repeat one another add nothing to the binomial error of 100 facts.
    assert share([[True, False] * 50] * 3)["high"] == pytest.approx(0.5 + 1.984 * 0.05, abs=0.005)


def test_correlations_pair_relations_by_name():
    def table(names, faithfulness, causality):
        pieces = [("faithfulness", "lre", faithfulness), ("faithfulness", "lre_fixed_beta", causality)]
        return pd.concat(
            pd.DataFrame({"relation": list(names), "metric": metric, "method": method, "estimate": values})
            for metric, method, values in [*pieces, ("causality", "lre", causality)]
        )

    ours = table("abcd", [0.1, 0.2, 0.3, 0.4], [0.1, 0.3, 0.2, 0.4])
    other = table("xcba", [0.9, 0.5, 0.6, 0.7], [0.9, 0.4, 0.6, 0.2])
    found = summary.correlations(ours, pd.DataFrame(columns=["varied", "value"]), {"other": other}, 0)
    pearson = found[found["coefficient"] == "pearson"]
    assert pearson["estimate"].tolist() == pytest.approx([1, 0.8, -1, 1])
    assert pearson["n_relations"].tolist() == [4, 4, 3, 3]


def test_the_lens_command_writes_a_table_and_a_page(copy):
    pathlib.Path("prompts.txt").write_bytes("\r\n$ < s02 $\r\n".encode("utf-16"))
    flags = ["--model=planted", "--operator=out/operators/a-b.safetensors", "--prompt=of s01 is", "--input=prompts.txt"]
    assert run("lens", *flags, "--out=lens", "--top=1", draw=True) is None
    table = pd.read_csv("lens/lens.csv").query("lens == 'attribute' and layer == 0 and token.str.contains('s0')")
    assert table[["prompt", "prediction"]].values.tolist() == [[0, " o01"], [1, " o02"]]
    assert "$ &lt; s02 $" in pathlib.Path("lens/report.html").read_text()
