"""Verdicts and numbers. In most studies here, `sublayer` has an effect and `tokenwise` lacks it."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from geomjax import stats
from geomjax.experiments.analyses.translation.report import (
    corpus,
    decodings,
    matching,
    own_run,
    seeds,
    sentences,
)
from geomjax.experiments.analyses.translation.report.corpus_statistics import correlate_corpus
from geomjax.experiments.analyses.translation.report.report import answer_questions
from geomjax.experiments.analyses.translation.report.study import SERIES, read_study
from geomjax.experiments.reports.kit import Table
from geomjax.experiments.reports.kit.outline import walk
from tests.experiments.planted_study import write_sentences, write_study

pytestmark = pytest.mark.slow


def own_quality(run):
    return run.quality + run.noise(0.5)


def trend(run):
    return run.progress + run.noise(0.05)


def noise(run):
    return run.noise()


def planted(folder, sublayer, tokenwise, **options):
    return read_study(write_study(folder, {"sublayer": sublayer, "tokenwise": tokenwise}, **options), None)


def facts(section, place=0):
    """One of a section's tables of facts, with a column for each scheme or decoding."""
    tables = [block.rows for block, _ in walk([section]) if isinstance(block, Table) and "" in block.rows]
    return tables[place].set_index("")


def said(part):
    (answer,) = part.answers
    return answer.verdict


def with_chrf(folder, noise=1.0):
    quality = pd.read_csv(folder / "quality.csv")
    jitter = np.random.default_rng(2).normal(0, noise, len(quality))
    quality.assign(chrf=quality["bleu"] + jitter).to_csv(folder / "quality.csv", index=False)
    return read_study(folder, None)


def test_only_an_indicator_of_its_own_run_passes_the_own_run_test(tmp_path):
    forced = {"sublayer": lambda run, beam: trend(run), "tokenwise": lambda run, beam: beam}
    planted(tmp_path, own_quality, trend, forced=forced)
    study = with_chrf(tmp_path)
    answer = own_run.own_run(study)
    known = facts(answer.section)
    assert (said(answer), known.loc["that pass"].tolist()) == ("Yes: 3 of 6 series", [3, 0])
    assert answer.answers[0].number.startswith("0.9")
    assert known.at["answer", "forced decoding"].lower() in answer.answers[0].meaning
    assert set(known.loc["over"]) == {"new seeds, these tasks (8 runs, 20 checkpoints)"}
    assert known.loc["the control's link [95%]"].str.startswith("0.9").all()

    links = answer.tables["own_run"]
    table = study.shown.merge(study.quality)
    alone = stats.own_run_test(table, x="value", y="bleu", run="run", along="step", task="task", by=SERIES)
    pd.testing.assert_frame_equal(links.query("decoding == 'beam'")[list(alone)], alone, check_dtype=False)

    followed, signs = corpus.corpus_quality(study, answer.tables)
    exceeding = followed.tables["correlations"].query("exceeds_other_seed")
    assert set(zip(exceeding["decoding"], exceeding["scheme"], strict=True)) == {("beam", "sublayer")}
    assert said(followed) == "Yes: 6 of 6 series"
    assert facts(followed.section).loc["and do so in the next seed"].tolist() == [3, 3]
    assert (said(signs), signs.answers[0].meaning) == ("Yes", "in each of 6 series")
    assert followed.picture.table().query("link > 0.8")["scheme"].tolist() == ["sublayer"] * 3


def test_no_link_is_denied_only_by_a_study_that_would_have_found_it(tmp_path):
    def verdict(name, **design):
        planted(tmp_path / name, trend, trend, **design)
        return said(own_run.own_run(with_chrf(tmp_path / name)))

    assert verdict("small", seeds=3, steps=8) == "Too few runs to tell"
    assert verdict("large", seeds=6, steps=40) == "No"


@pytest.mark.parametrize("size", [{"seeds": 1}, {"seeds": 3, "steps": 8}, {"seeds": 3, "steps": 20}])
def test_a_failed_control_asks_for_a_design_in_which_it_passes(tmp_path, size):
    def verdict(name, **design):
        planted(tmp_path / name, trend, trend, tasks=1, **design)
        return facts(own_run.own_run(with_chrf(tmp_path / name, noise=6)).section)["beam decoding"]

    small = verdict("small", **size)
    assert small["answer"] == "Too few runs to tell"
    n_seeds, steps = map(int, re.match(r"about (\d+) seeds a task and (\d+) checkp", small["what it takes"]).groups())
    large = verdict("large", seeds=n_seeds, steps=steps)
    assert large["that pass"] == 0
    assert float(large["the control's family p"].lstrip("< ")) <= 0.05
    assert float(large["link found four times in five"]) == pytest.approx(0.3, abs=0.08)


def test_a_mean_that_is_clear_of_zero_need_not_survive_a_change_of_seed(tmp_path):
    def fickle(run):
        return run.rng.normal(1, 1) * run.progress + run.noise(0.5)

    study = read_study(write_study(tmp_path, {"sublayer": fickle}, tasks=1, seeds=30, terms=1), None)
    known = facts(corpus.corpus_quality(study)[0].section)["sublayer"]
    assert known[["answer", "that follow it", "and do so in the next seed"]].tolist() == ["Yes", 1, 0]


def test_the_difficulty_of_sentences_is_not_a_runs_own(tmp_path):
    study = planted(tmp_path, trend, trend, steps=2, terms=1, seeds=4)
    write_sentences(tmp_path, {"sublayer": own_quality, "tokenwise": lambda run: run.length + run.noise(6)})
    answer = sentences.sentence_quality(study, None)
    assert said(answer) == "Yes: 1 of 2 series"
    assert answer.tables["own_run_sentences"].query("p_family <= 0.05")["scheme"].tolist() == ["sublayer"]
    row = answer.tables["sentence_correlations"].query("scheme == 'tokenwise' and across == 'sentences'").iloc[0]
    assert row["high"] < -0.4
    assert row["other_seed"] == pytest.approx(row["estimate"], abs=0.05)
    assert facts(answer.section, 1).at["and with another seed's", "tokenwise"] == f"{-row['other_seed']:.2f}"


@pytest.mark.parametrize(
    ("size", "verdict"),
    [
        ({"seeds": 8, "steps": 60}, "No"),
        ({"seeds": 2, "steps": 6}, "Too few runs to tell"),
        ({"seeds": 1, "steps": 20}, "Too few runs to tell"),
    ],
)
def test_no_effect_is_told_from_too_little_evidence(tmp_path, size, verdict):
    study = read_study(write_study(tmp_path, {"sublayer": noise}, **size), None)
    assert said(corpus.corpus_quality(study)[0]) == verdict


def test_the_strongest_of_many_null_series_is_not_a_finding(tmp_path):
    study = read_study(write_study(tmp_path, {"sublayer": noise}, tasks=1, seeds=5, steps=10, terms=80), None)
    answer = corpus.corpus_quality(study)[0]
    levels = answer.tables["correlations"].query("transform == 'levels'")
    assert (levels["p"] < 0.05).any()
    assert said(answer) == "Too few runs to tell"

    top = levels.loc[levels["estimate"].abs().idxmax()]
    z = np.arctanh(
        answer.tables["correlations_by_run"].query(
            "transform == 'levels' and term == @top.term", local_dict={"top": top}
        )["estimate"]
    )
    low, high = np.tanh(scipy.stats.ttest_1samp(z, 0).confidence_interval(1 - 0.05 / 80))
    assert answer.answers[0].number.endswith(f"[{low:.2f}, {high:.2f}]".replace("-", "−"))


def test_seeds_that_disagree_in_sign_are_pointed_out(tmp_path):
    study = planted(tmp_path, lambda run: trend(run) * (-1 if (run.task, run.seed) == (1, 0) else 1), trend)
    signs = corpus.corpus_quality(study)[1]
    assert (said(signs), signs.answers[0].number) == ("Not always", "3 of 6")
    assert "3 of them beyond ±0.3" in signs.answers[0].meaning
    assert set(signs.tables["sign_disagreements"].query("transform == 'levels'")["task"]) == {"t1"}


def test_controls_equal_scipy_on_ragged_runs(tmp_path):
    write_study(tmp_path, {"sublayer": own_quality}, tasks=1, seeds=3, terms=1)
    quality = pd.read_csv(tmp_path / "quality.csv")
    quality.loc[(quality["seed"] == 1) & (quality["step"] > 1200), "bleu"] = np.nan
    quality.sample(frac=1, random_state=0).to_csv(tmp_path / "quality.csv", index=False)
    study = read_study(tmp_path, None)
    result = correlate_corpus(study).runs.query("transform == 'levels' and run == 't0-s0'").iloc[0]

    x = study.geometry.query("run == 't0-s0'")["value"].to_numpy()
    bleu = quality.pivot(index="seed", columns="step", values="bleu").to_numpy()

    def z(y, n):
        return np.arctanh(min(scipy.stats.spearmanr(x[:n], y[:n]).statistic, 1 - 1 / n**2))

    other, own = (z(bleu[1], 12) + z(bleu[2], 20)) / 2, (z(bleu[0], 12) + z(bleu[0], 20)) / 2
    assert result["estimate"] == pytest.approx(scipy.stats.spearmanr(x, bleu[0]).statistic)
    assert result["step_control"] == pytest.approx(scipy.stats.spearmanr(x, range(20)).statistic)
    assert result["other_seed"] == pytest.approx(np.tanh(other))
    assert result["excess"] == pytest.approx(np.tanh(own - other))


def test_rounding_noise_is_not_correlated(tmp_path):
    study = planted(tmp_path, lambda run: 1 + 1e-7 * run.progress, lambda run: 1 + 1e-4 * trend(run))
    known = facts(corpus.corpus_quality(study)[0].section)
    assert known.loc[["answer", "note"], "sublayer"].tolist() == ["Cannot tell", "the indicator is constant"]
    assert known.at["that follow it", "tokenwise"] == 3


def test_length_explains_one_sentence_effect_and_not_the_other(tmp_path):
    study = planted(tmp_path, trend, trend, steps=5, terms=1, seeds=3)
    write_sentences(tmp_path, {"sublayer": own_quality, "tokenwise": lambda run: run.length + run.noise(6)})
    answer = sentences.sentence_quality(study, None)
    known = facts(answer.section, 1)
    assert known.loc["that follow it"].tolist() == [1, 1]
    assert known.loc["that follow it, length partialled out"].tolist() == [1, 0]

    results = answer.tables["sentence_correlations"].set_index(["scheme", "across", "partial"])
    assert results.loc[("sublayer", "checkpoints", "none"), "low"] > 0.9
    assert results.loc[("sublayer", "checkpoints", "none"), "other_seed"] < 0.8
    assert abs(results.loc[("tokenwise", "checkpoints", "none"), "estimate"]) < 0.15
    last = [pd.read_parquet(path).query("scheme == 'tokenwise'") for path in tmp_path.glob("sentences/*-500.parquet")]
    z = np.mean([np.arctanh(scipy.stats.spearmanr(rows["value"], rows["chrf"]).statistic) for rows in last])
    assert results.loc[("tokenwise", "sentences", "none"), "estimate"] == pytest.approx(np.tanh(z))


def test_a_score_of_the_last_checkpoint_alone_serves_across_sentences(tmp_path):
    study = planted(tmp_path, trend, trend, steps=3, terms=1, seeds=2)
    write_sentences(tmp_path, {"sublayer": own_quality})
    for path in tmp_path.glob("sentences/*-300.parquet"):
        pd.read_parquet(path).eval("comet = -chrf").to_parquet(path)
    results = sentences.sentence_quality(study, "comet").tables["sentence_correlations"]
    assert (results.query("across == 'sentences'")["estimate"] < -0.9).all()
    assert results.query("across == 'checkpoints'")["estimate"].isna().all()


def test_scores_at_their_ceiling_are_pointed_out(tmp_path):
    study = planted(tmp_path, trend, trend, steps=1, terms=1, seeds=2)
    write_sentences(tmp_path, {"sublayer": own_quality}, sentences=20)
    for path in tmp_path.glob("sentences/*"):
        table = pd.read_parquet(path)
        table.assign(chrf=table["chrf"].mask(table["sentence"] >= 5, 100)).to_parquet(path)
    assert "75% of sentences tie at a chrF++ of 100" in sentences.sentence_quality(study, None).cautions[0]


def test_a_term_that_is_zero_throughout_is_left_out(tmp_path):
    geometry = pd.read_csv(write_study(tmp_path, {"sublayer": trend}, terms=2) / "geometry.csv")
    sizes = geometry.assign(indicator="norm_ratio", value=1.0 * (geometry["term"] == "term1"))
    pd.concat([geometry, sizes]).to_csv(tmp_path / "geometry.csv", index=False)
    assert set(read_study(tmp_path, None).geometry["term"]) == {"term1"}


def test_forced_against_beam(tmp_path):
    forced = {
        "sublayer": lambda run, beam: beam + 0.1 + run.noise(0.01),
        "tokenwise": lambda run, beam: run.noise(),
    }
    answer = decodings.forced_against_beam(planted(tmp_path, trend, trend, forced=forced))
    assert (facts(answer.section).loc["answer"].tolist(), said(answer)) == (["Yes", "No"], "No")
    assert answer.tables["decodings"].query("scheme == 'sublayer'")["gap"].between(0.08, 0.12).all()


def test_three_checkpoints_cannot_show_that_decodings_disagree(tmp_path):
    def swap_once(run, beam):  # Every other run has ρ = 1, which three points cap at 0.89.
        return beam[[1, 0, 2]] if (run.task, run.seed) == (0, 0) else beam

    study = write_study(tmp_path, {"sublayer": trend}, forced={"sublayer": swap_once}, steps=3, seeds=3)
    assert "Too few checkpoints" in said(decodings.forced_against_beam(read_study(study, None)))


def test_a_slower_task_differs_by_step_but_not_at_matched_quality(tmp_path):
    def quality(run):
        return 50 * run.progress / (1 + run.task) + run.noise(0.01)

    def of_quality(run):
        return np.sin(run.quality / 5) + run.noise(0.05)

    def of_task(run):
        return np.sin(run.quality / 5 + 2 * run.task) + 5 * run.task + run.noise(0.05)

    answer = seeds.seeds_against_tasks(planted(tmp_path, of_task, of_quality, quality=quality, seeds=5, steps=40))
    known = facts(answer.section).loc[["in which they are shown to be", "and at matched quality"]]
    assert (known.to_numpy().tolist(), said(answer)) == ([[3, 3], [3, 0]], "Yes: 6 of 6 series")
    shares = answer.tables["variance_shares"].query("matched_on == 'quality'").groupby("scheme")["low"]
    assert shares.min()["sublayer"] > 0.9
    assert shares.max()["tokenwise"] < 0.1


@pytest.mark.parametrize(("n", "least_p"), [(2, "0.333"), (7, "< 0.001")])
def test_seeds_against_tasks_without_an_effect(tmp_path, n, least_p):
    study = read_study(write_study(tmp_path, {"sublayer": trend}, seeds=n), None)
    answer = seeds.seeds_against_tasks(study)
    assert (said(answer), facts(answer.section).at["smallest possible p", "sublayer"]) == (
        "Too few runs to tell",
        least_p,
    )


def test_matching_reads_a_falling_loss_at_its_first_crossing():
    quality = pd.DataFrame({"task": "t", "run": list("aaaaabbbbb"), "step": [1, 2, 3, 4, 5] * 2})
    quality["loss"] = [9, 5, 7, 3, 1, 8, 7, 6, 4, 4.5]
    geometry = quality.assign(scheme="s", layer=1, term="t", indicator="i", value=quality["step"])
    matched = matching.at_matched_quality(geometry, quality, "loss").query("level in (0, 19)")
    assert matched["score"].tolist() == [8, 4, 8, 4]
    assert matched["value"].tolist() == [1.25, 3.75, 1, 4]
    apart = quality.assign(loss=quality["loss"] + 20 * (quality["run"] == "a"))
    assert matching.at_matched_quality(geometry, apart, "loss").empty


@pytest.mark.parametrize("drop_failed", [False, True])
def test_a_diverged_run_is_named_cuts_no_other_short_and_bars_every_test(tmp_path, drop_failed):
    write_study(
        tmp_path, {"sublayer": own_quality}, terms=1, steps=8, forced={"sublayer": lambda run, beam: beam + run.noise()}
    )
    for name in ("geometry.csv", "quality.csv"):
        pd.read_csv(tmp_path / name).query("run != 't0-s1' or step < 300").to_csv(tmp_path / name, index=False)
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": 1, "diverged": {"t0-s1": 250}}))
    write_sentences(tmp_path, {"sublayer": own_quality}, sentences=12)
    study = read_study(tmp_path, None, drop_failed=drop_failed)
    trained, _, *asked = answer_questions(study, None)
    assert trained.answers[0].meaning == "over 7 runs, at step 800"
    assert "1 run diverged: t0-s1 at step 250" in trained.cautions[0]
    assert "at step 800" in asked[-1].section.blocks[0].caption

    tables = {name: table for part in asked for name, table in part.tables.items()}
    tested = {
        name for name, table in tables.items() if table.filter(regex="^(excess_)?p($|_adj|_fam)|^next_").count().any()
    }
    assert len(tested) == 9 * drop_failed
    assert tables["correlations"]["exceeds_other_seed"].notna().any() == drop_failed
    assert [said(part) for part in asked].count("Cannot tell: runs failed") == (0 if drop_failed else 5)


def test_the_last_layer_of_the_published_study(shared, tmp_path):
    geometry = pd.read_csv(shared / "published" / "geometry.csv.gz").query("layer == 6")
    geometry.to_parquet(tmp_path / "geometry.parquet")
    (tmp_path / "quality.csv.gz").symlink_to(shared / "published" / "quality.csv.gz")
    study = read_study(tmp_path, None)

    expected = pd.read_csv(shared / "published" / "expected-spearman-bleu.csv").query("layer == 6")
    runs = correlate_corpus(study).runs.query("decoding == 'beam'")
    both = expected.melt([*SERIES, "run", "checkpoints"], var_name="transform").merge(runs)
    assert len(both) == 96 * 3
    np.testing.assert_allclose(both["estimate"], both["value"], atol=1e-3)

    agreement = decodings.forced_against_beam(study).tables["decodings_by_run"].query("transform == 'levels'")
    assert agreement["estimate"].min() > 0.98
    assert agreement["estimate"].median() == pytest.approx(0.999, abs=5e-4)

    answer = seeds.seeds_against_tasks(study)
    by_step = answer.tables["seeds_against_tasks"].query("matched_on == 'step'")
    assert by_step.query("estimate > 0")["scheme"].value_counts().to_dict() == {"sublayer": 7, "tokenwise": 1}
    assert np.isclose(by_step.query("scheme == 'sublayer'")["p"], 0.05).sum() == 4
    assert set(facts(answer.section).loc["answer"]) == {"Too few runs to tell"}
