import collections
import json

import numpy as np
import pandas as pd
import pytest

import geomjax
from geomjax.checkpoints.study import Run
from geomjax.checkpoints.vocabulary import END_ID, Vocabulary
from geomjax.experiments import cli
from geomjax.experiments.training.language import invented_facts
from geomjax.experiments.training.language.settings import LanguageModelOptions
from geomjax.experiments.training.language.windows import windows
from geomjax.experiments.training.sweeps import launching
from tests.feeds import batches_of
from tests.listing import check_listed
from tests.tiny_study import ROOT, table

pytestmark = pytest.mark.slow

SMALL = [
    *(f"--input={ROOT / 'tests/fixtures/counting.txt'}", "--holdout_one_in=4", "--vocabulary=40", "--context=16"),
    *("--width=16", "--layers=1", "--feed_forward=16", "--warmup_steps=5", "--seeds=3"),
]


def test_a_masked_model_learns_from_context_and_is_dissected_over_seeds(tmp_path):
    flags = [*SMALL, "--objective=masked", "--steps=600", "--checkpoint_every=600", "--analysis=dissect"]
    assert cli.run(["pretrain", f"--out={tmp_path}", *flags]) == 0
    unigram = json.loads((tmp_path / "manifest.json").read_text())["test"]["unigram_loss"]
    assert table(tmp_path, "quality").loss.max() < 0.8 * unigram
    checkpoint = geomjax.load(tmp_path, run="text-s0").checkpoint
    assert checkpoint.tokenizer.pieces([checkpoint.mask_id]) == ["[MASK]"]
    shares = table(tmp_path / "dissect", "by_run").query("table == 'importance' and layer == 1")
    np.testing.assert_allclose(shares.groupby("run").value.sum(), [1, 1, 1], atol=1e-4)
    page = (tmp_path / "report.html").read_text()
    assert "Learning curves" in page
    assert "beam decoding" not in page
    check_listed(tmp_path)


def test_masking_has_bert_s_shares_and_each_line_stands_alone():
    ids = np.tile([END_ID, *range(10, 16)], 3000).astype(np.int32)
    settings = LanguageModelOptions(objective="masked", context=50, batch_size=400)
    first, second = batches_of(windows(ids, settings, (3, 1000), [Run("text", 0)], row_multiple=3), range(1, 3))
    tokens, labels, scored = first.batch.tokens, first.labels, first.scored
    words = tokens.mask & (labels != END_ID)
    assert scored[words].mean() == pytest.approx(0.15, abs=0.01)
    assert not scored[~words].any()
    assert (tokens.ids == labels)[~scored].all()
    shown = tokens.ids[scored]
    assert [np.mean(shown == 3), np.mean(shown == labels[scored])] == pytest.approx([0.8, 0.1], abs=0.025)
    np.testing.assert_array_equal(tokens.positions == 0, labels == END_ID)
    later = tokens.sequences > 1
    np.testing.assert_array_equal(tokens.positions[later & words], labels[later & words] - 9)
    assert (np.diff(tokens.sequences) == (labels == END_ID)[..., 1:])[tokens.mask[..., 1:]].all()
    assert not np.array_equal(scored, second.scored)


def test_neither_name_says_anything_of_the_control_s_object():
    relations = invented_facts.relations()

    def objects_by(name, part):
        found = collections.defaultdict(collections.Counter)
        for subject, target in relations[name]:
            found[subject.split()[part]][target] += 1
        return [sorted(counts.values()) for counts in found.values()]

    assert objects_by("control", 0) == objects_by("control", 1) == [[2] * 8] * 16
    assert objects_by("home", 1) == objects_by("language", 0) == [[16]] * 16
    lines = invented_facts.text().splitlines()[:3000]
    assert [len(ids) - 1 for ids in Vocabulary.train(lines, 200, whole_words=True).encode(lines)] == [
        len(line.split()) for line in lines
    ]
    assert "The game of {} is {}".format(*relations["control"][5]) in invented_facts.text().splitlines()


def test_a_sweep_of_language_models_crosses_initialisations_with_orders(tmp_path, monkeypatch):
    def in_this_process(points):
        for point in points:
            assert cli.run(point.arguments) == 0
            point.mark_finished()

    monkeypatch.setattr(launching, "run_locally", in_this_process)
    flags = [*SMALL, "--command=pretrain", "--steps=10", "--checkpoint_start", "--grid=order_seed=0,1"]
    assert cli.run(["sweep", f"--out={tmp_path}", *flags]) == 0
    quality = table(tmp_path, "sweep_quality")
    first, last = (quality.query(f"step == {n}").pivot(index="seed", columns="study", values="loss") for n in (0, 10))
    assert (first.nunique(axis=1) == 1).all()
    assert last.stack().is_unique
    shares = table(tmp_path, "sweep_crossed").set_index("factor").share
    assert list(shares.index) == ["initialisation", "data order", "their interaction"]
    assert shares.sum() == pytest.approx(1)
    pd.testing.assert_series_equal(
        table(tmp_path, "sweep_means").estimate, pd.Series(last.mean().values), check_names=False
    )
