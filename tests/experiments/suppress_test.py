"""Studies of language models. Most tests share one, trained with the flags of the stored fixture."""

import functools
import json
import re
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.stats

import geomjax
from geomjax.checkpoints.study import Run, load_run
from geomjax.checkpoints.vocabulary import END_ID
from geomjax.experiments import cli
from geomjax.experiments.analyses.evaluate.likelihood import Continuation, log_likelihoods
from geomjax.experiments.study_report import write_report
from geomjax.experiments.training import trainer
from geomjax.experiments.training.language.settings import LanguageModelOptions
from geomjax.experiments.training.language.windows import windows as windows_of
from geomjax.models import Batch
from tests.feeds import batches_of
from tests.tiny_study import ROOT, finish, start, table

pytestmark = pytest.mark.slow

FIXTURES = ROOT / "tests/fixtures"
STORED = FIXTURES / "suppression_v1"
TEXT = FIXTURES / "counting.txt"
FLAGS = [line for line in (FIXTURES / "suppression_v1.flags").read_text().splitlines() if line[:2] == "--"][1:]


def suppress(folder, *flags, text=TEXT):
    return cli.run(["suppress", f"--out={folder}", f"--input={text}", *FLAGS, *flags])


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "study")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder, and for each variant the weights that it began with and every batch that it saw."""
    folder, seen, real_train = tmp_path_factory.mktemp("suppress"), {}, trainer.Trainer.train

    def watch(self, state, *rest):
        start = jax.tree.map(np.array, (state.params["params"], self._keys))
        seen[self.runs[0].variant] = [start, *batches_of(self.feed, range(1, 41))]
        return real_train(self, state, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer.Trainer, "train", watch)
        assert suppress(folder, "--variants=gated,value,residual,none") == 0
    return folder, seen


def test_variants_share_initial_weights_and_batches_and_seeds_do_not(trained):
    folder, seen = trained
    assert list(seen) == ["none", "residual", "value", "gated"]
    for variant in list(seen)[1:]:
        jax.tree.map(np.testing.assert_array_equal, seen[variant], seen["none"])
    (weights, _), first_batch, *rest = seen["none"]
    assert len(rest) == 39
    assert not np.array_equal(*weights["decoder"]["token_embedding"])
    assert not np.array_equal(*first_batch.labels)
    assert table(folder, "quality").loss.is_unique  # So each variant did something.


def test_it_writes_its_tables_and_learns(trained):
    quality, geometry = (table(trained[0], name) for name in ("quality", "geometry"))
    assert list(quality) == ["task", "run", "variant", "seed", "step", "loss"]
    assert (quality.groupby("run").loss.diff().dropna() < 0).all()
    assert set(geometry.term) == {"attention", "mlp", "block", "value", "exclude_self"}
    assert (geometry.query("indicator == 'parallel_ratio'").value > 0.01).all()  # Read before it is suppressed.
    assert np.abs(load_run(trained[0], "gated-s0").intervention.parallel.weights).min() > 0
    assert "gated − none" in (trained[0] / "report.html").read_text()
    assert not (trained[0] / "correlations.csv").exists()


@pytest.mark.parametrize("run", ["value-s1", "gated-s0"])
def test_a_stored_run_gives_its_loss_under_evaluation(run):
    """Through the code of `edit`, which shares nothing with the study's own measurement."""
    checkpoint = load_run(STORED, run)
    (ids,) = checkpoint.tokenizer.encode(["\n".join(pd.read_parquet(STORED / "test.parquet").reference) + "\n"])
    windows = [Continuation(ids[first : first + 16], 1) for first in range(0, len(ids) - 1, 15)]
    loss = -log_likelihoods(checkpoint, windows).sums.sum() / (len(ids) - 1)
    assert loss == pytest.approx(table(STORED, "quality").query("run == @run").loss.iloc[-1], abs=1e-5)


def test_the_stored_study_resumes_and_gains_a_variant(stored, trained):
    for gone in ("checkpoints/group-2/40", "measurements"):
        shutil.rmtree(stored / gone)
    assert suppress(stored, "--variants=none,residual,value,gated") == 0
    for name in ("training", "quality", "geometry"):
        now, then = table(stored, name), table(STORED, name)
        old_runs = now.query("variant != 'residual'").reset_index(drop=True)
        pd.testing.assert_frame_equal(old_runs[list(then)], then, atol=1e-4)
        pd.testing.assert_frame_equal(now, table(trained[0], name), atol=1e-4)


@pytest.mark.cluster
def test_four_devices_give_the_results_of_one(tmp_path):
    """Two runs on four devices split their batches, here with a row of padding."""
    for devices in (1, 4):
        flags = [f"--out={tmp_path / str(devices)}", f"--input={TEXT}", *FLAGS, "--variants=gated", "--batch_size=5"]
        finish(start("suppress", *flags, devices=devices))
    pd.testing.assert_frame_equal(table(tmp_path / "4", "quality"), table(tmp_path / "1", "quality"), atol=1e-4)


def test_differences_are_paired_t_tests_adjusted_for_all_pairs(tmp_path):
    draw, shifts = np.random.default_rng(0), {"none": 0, "residual": 0.03, "value": -0.02, "gated": 0}
    of_seed = draw.normal(3, 0.5, 6)  # Far larger than any shift, so that only pairing can find one.
    losses = {variant: of_seed + shift + draw.normal(0, 0.003, 6) for variant, shift in shifts.items()}
    rows = [
        ("text", f"{variant}-s{seed}", variant, seed, step, losses[variant][seed] + (step == 1))
        for variant in shifts
        for seed in range(6)
        for step in (1, 2)
        if (variant, seed, step) != ("gated", 5, 2)
    ]
    columns = ["task", "run", "variant", "seed", "step", "loss"]
    pd.DataFrame(rows, columns=columns).to_csv(tmp_path / "quality.csv", index=False)
    manifest = {"format_version": 1, "kind": "language-model study", "diverged": {"gated-s5": 2}}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    page = write_report(tmp_path, drop_failed=True).read_text()

    found = table(tmp_path, "variant_differences")
    assert found.n_runs.tolist() == [6, 6, 5, 6, 5, 5]
    for row in found.itertuples():
        test = scipy.stats.ttest_rel(losses[row.condition][: row.n_runs], losses[row.baseline][: row.n_runs])
        assert (row.low, row.high) == pytest.approx(test.confidence_interval(0.95))
        assert (row.joint_low, row.joint_high) == pytest.approx(test.confidence_interval(1 - 0.05 / 6))
        assert row.p == pytest.approx(test.pvalue)
    assert found.p_adjusted.min() == pytest.approx(6 * found.p.min())
    said = dict(re.findall(r"Does (\w+) differ from none.*\n.*?>(Yes: \w+|No)", page))
    assert said == {"value": "Yes: lower", "residual": "Yes: higher", "gated": "No"}
    assert "gated-s5 at step 2" in page


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--variants=none", "may be added to but not dropped"),
        ("--context=8", "--context was 16, not 8"),
        (f"--test={TEXT}", "--test was its default"),
    ],
)
def test_other_flags_in_the_same_folder_are_refused(stored, capsys, flag, message):
    assert suppress(stored, flag) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "flag", "message"),
    [
        ("\n \n", "--seeds=2", "is empty"),
        ("one\n", "--holdout_one_in=1000", "too few lines"),
        (None, "--context=9000", "too few for one window"),
        (None, f"--test={TEXT}", "none is left to train on"),
        (None, "--variants=exclude_self", "--variants cannot be"),
        (None, "--heads=16", "must be even"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, capsys, content, flag, message):
    (tmp_path / "text").write_text(content or TEXT.read_text())
    assert suppress(tmp_path / "out", flag, text=tmp_path / "text") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_what_cannot_apply_the_suppression_refuses_it(stored, tmp_path, capsys):
    assert cli.run(["measure", f"--study={stored}", "--scheme=sublayer"]) == 2
    assert "not defined for runs trained with suppression" in capsys.readouterr().err
    assert cli.run(["export", f"--study={stored}", "--run=value-s0", f"--out={tmp_path / 'marian'}"]) == 2
    assert "only translation runs" in capsys.readouterr().err
    assert cli.run(["lens", "--prompt=one", f"--model={stored}", "--run=value-s0", f"--out={tmp_path / 'lens'}"]) == 2
    assert "trained with suppression" in capsys.readouterr().err


def test_suppression_is_a_term_of_its_own(stored):
    model = geomjax.load(stored, run="value-s0")
    result = model.decompose("one two three", vectors=True)
    assert result.terms[-1] == "intervention"
    assert np.abs(result.vectors[-1, -1]).max() > 1e-3
    batch = Batch.from_ids(np.array(model.checkpoint.tokenizer.encode(["one two three"])))
    np.testing.assert_allclose(result.vectors[-1].sum(0), model.apply(batch).embedding[0], atol=1e-5)


def test_no_held_out_line_is_trained_on(trained):
    test = set(pd.read_parquet(trained[0] / "test.parquet").reference)
    kept = [line for line in TEXT.read_text().splitlines() if line not in test]
    counts = json.loads((trained[0] / "manifest.json").read_text())["data"]["text"]
    assert len(test) < counts["in_test"] == 300 - len(kept)  # Some lines recur.
    seen = np.concatenate([examples.labels[0] for examples in trained[1]["none"][1:]])
    whole_lines = {line for ids in seen for line in tokenizer().decode([*ids]).split("\n")[1:-1]}
    assert len(whole_lines) > 20
    assert whole_lines <= set(kept)


@pytest.mark.parametrize(("context", "batch_size", "row_multiple"), [(2, 1, 1), (9, 5, 2), (4, 2, 3)])
def test_an_epoch_of_windows_predicts_each_token_once(context, batch_size, row_multiple):
    settings = LanguageModelOptions(input=("text",), context=context, batch_size=batch_size)
    windows = windows_of(np.arange(4 * batch_size * context + 2), settings, None, [Run("text", 0)], row_multiple)
    epoch = jax.tree.map(lambda *steps: np.concatenate(steps), *batches_of(windows, range(1, 5)))
    real = epoch.batch.tokens.mask
    assert real.shape[1] % row_multiple == 0
    assert sorted(epoch.labels[real]) == list(range(1, 4 * batch_size * context + 1))
    np.testing.assert_array_equal(epoch.batch.tokens.ids[real] + 1, epoch.labels[real])


@functools.cache
def tokenizer():
    return load_run(STORED, "none-s0").tokenizer


def test_a_line_break_is_a_token_and_blank_lines_are_not():
    text = "one two\r\n\n \nsix\nnine"
    (ids,), spans = tokenizer().encode([text]), tokenizer().spans(text)
    assert [text[slice(*span)] for token, span in zip(ids, spans, strict=True) if token == END_ID] == ["", "\n", "\n"]
    assert "".join(text[slice(*span)] for span in spans).replace(" ", "") == "onetwo\nsix\nnine"
    assert tokenizer().decode(ids) == "one two\nsix\nnine"
    assert tokenizer().encode(["", text + "\n"]) == [[END_ID], [*ids, END_ID]]
