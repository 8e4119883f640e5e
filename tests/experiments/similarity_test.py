"""`geomjax similarity` and `Runs.measure_pairs`, on tiny models whose likeness is known."""

import dataclasses
import itertools
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.spatial import distance
from scipy.special import softmax

import geomjax
from geomjax import similarity, stats
from geomjax.checkpoints import Checkpoint
from geomjax.checkpoints.references import Found, ModelReference
from geomjax.checkpoints.vocabulary import Vocabulary, VocabularyPair
from geomjax.checkpoints.words import Words
from geomjax.errors import InputError
from geomjax.experiments import cli
from geomjax.experiments.analyses.library import Runs
from geomjax.experiments.analyses.similarity import analysis, sample
from geomjax.experiments.data.corpus import CorpusFile
from geomjax.experiments.estimates.frames import where
from geomjax.experiments.inference.terms.request import Request
from geomjax.models import HeadConfig, RelativeBias, Transformer, TransformerConfig
from geomjax.stats.forks import parent_of
from tests.random_run import SOURCES, TARGETS, random_run
from tests.renumbering import renumbered
from tests.tiny_models import stack

WORDS = tuple("abcdefghijklmnopqrs")
DECODER = stack(
    layers=2, norm_placement="before", final_norm=True, relative_bias=RelativeBias(buckets=8, max_distance=6)
)
MODEL = Transformer(TransformerConfig(decoder=DECODER, head=HeadConfig()))
TEXTS = [" ".join(np.random.default_rng(n).choice(WORDS, 6 + n % 5)) for n in range(24)]
initial_params = jax.jit(MODEL.initial_params)


def fresh(seed):
    params = jax.tree.map(np.array, initial_params(jax.random.key(seed)))
    return Checkpoint(model=MODEL, params=params, tokenizer=Words(WORDS))


def nudged(checkpoint, seed, by=0.02):
    generator = np.random.default_rng(seed)
    params = jax.tree.map(lambda x: x + generator.normal(0, by, x.shape).astype(x.dtype), checkpoint.params)
    return dataclasses.replace(checkpoint, params=params)


@pytest.fixture
def runs_of(monkeypatch):
    """Makes a set of checkpoints that are in memory. A name is TASK-SEED or TASK-SEED@STEP, and None has diverged."""
    held = {}
    monkeypatch.setattr(ModelReference, "load", lambda self, *_, **__: held[self])

    def make(checkpoints):
        if isinstance(checkpoints, list):
            checkpoints = {f"t-{n}": one for n, one in enumerate(checkpoints)}
        found = Found([], {}, True, [])
        for name, checkpoint in checkpoints.items():
            run, _, step = name.partition("@")
            one = ModelReference(
                task=run[0], run=run, seed=int(parent_of(run)[2:]), step=int(step or 9), location="", in_study=True
            )
            held[one] = checkpoint
            (found.models if checkpoint else found.failed).append(one)
        return Runs(found._replace(diverged={one.run: one.step for one in found.failed}), np.dtype("float32"))

    return make


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(TEXTS))
    return tmp_path / "text.txt"


@pytest.fixture
def passes(monkeypatch):
    """The names of the models that have been run."""
    names, run = [], analysis.Activations
    monkeypatch.setattr(analysis, "Activations", lambda name, *more: names.append(name) or run(name, *more))
    return names


def value(table, **keys):
    return where(table, **keys)["value"].item()


def test_two_runs_get_the_scores_of_their_vectors_and_no_interval(runs_of, text):
    checkpoints = [nudged(fresh(seed), seed, 0.2) for seed in (0, 1)]
    tables = geomjax.analyse("similarity", runs_of(checkpoints), input=text)
    pairs, models = tables["pairs"], [geomjax.Model.of(one) for one in checkpoints]
    assert list(pairs)[:7] == ["first", "second", "step", "layer", "term", "measure", "value"]
    assert list(tables["matches"])[:8] == ["first", "second", "step", "kind", "layer", "unit", "match", "score"]

    for term, site, layer in (("embedding", "stream", 1), ("self_attention", "self_attention", 0)):
        x, y = (np.concatenate([model.read(site, line)[layer, 1:] for line in TEXTS]) for model in models)
        found = value(pairs, layer=1, term=term, measure="procrustes")
        if term == "embedding":
            types = np.array([word for line in TEXTS for word in line.split()[1:]])
            assert found == pytest.approx(similarity.procrustes(x, y), abs=1e-5)
            expected = similarity.cka(*(similarity.in_context(one, types) for one in (x, y)))
            assert value(pairs, layer=1, term=term, measure="cka_in_context") == pytest.approx(expected, abs=1e-5)
        else:  # The term is the branch's output, less a constant.
            assert value(pairs, layer=1, term=term, measure="cka") == pytest.approx(similarity.cka(x, y), abs=1e-5)
    p, q = (softmax(np.concatenate([np.asarray(model.logits(line))[1:] for line in TEXTS]), -1) for model in models)
    assert value(pairs, measure="agreement") == pytest.approx(np.mean(p.argmax(1) == q.argmax(1)))
    expected = np.mean(distance.jensenshannon(p, q, 2, axis=1) ** 2)
    assert value(pairs, measure="divergence") == pytest.approx(expected, abs=1e-5)
    assert where(pairs, layer=0, term="feed_forward").empty
    assert tables["similarity"][["low", "high"]].isna().all(axis=None)
    assert pairs["value"].notna().all()
    assert where(pairs, term="embedding")["floor"].notna().all()


@pytest.mark.parametrize("seed", range(3))
def test_matching_recovers_a_renumbering(runs_of, text, seed):
    original = nudged(fresh(seed), seed, 0.2)
    copy, orders = renumbered(original, seed)
    tables = geomjax.analyse("similarity", runs_of([copy, original]), input=text)
    for kind, name in (("head", "self_attention"), ("neuron", "neurons")):
        matches = where(tables["matches"], kind=kind)
        alive = matches["score"].to_numpy() > 0
        assert alive.mean() > 0.9
        assert (matches["match"].to_numpy() == orders["decoder", name].ravel())[alive].all()
        np.testing.assert_allclose(matches["score"][alive], 1, atol=1e-4)
    pairs = tables["pairs"]
    np.testing.assert_allclose(pairs["value"], pairs["measure"] != "divergence", atol=1e-4)


def test_renumbering_changes_no_result_over_runs(runs_of, text):
    checkpoints = [nudged(fresh(seed), seed, 0.2) for seed in range(4)]
    before = geomjax.analyse("similarity", runs_of(checkpoints), input=text)
    after = geomjax.analyse("similarity", runs_of([renumbered(one, 7)[0] for one in checkpoints]), input=text)
    pd.testing.assert_frame_equal(before["similarity"], after["similarity"], atol=1e-4)
    keys = ["run", "kind", "layer", "score"]
    units = (one["universal"].sort_values(keys, ignore_index=True).drop(columns="unit") for one in (before, after))
    pd.testing.assert_frame_equal(*units, atol=1e-4)


def test_untrained_seeds_stand_at_the_floor_and_have_almost_no_universal_units(runs_of, text):
    tables = geomjax.analyse("similarity", runs_of([fresh(seed) for seed in range(8)]), input=text)
    assert (tables["universal"].groupby("kind")["universal"].mean() < 0.02).all()
    means = where(tables["similarity"], term="embedding", measure="cka")
    assert (abs(means["estimate"] - means["floor"]) < 0.08).all()
    assert ((means["low"] < means["floor_high"]) & (means["floor_low"] < means["high"])).all()


def test_forks_of_one_parent_have_one_vote_on_what_is_universal(runs_of, text):
    def tables(forks):
        named = {f"t-{seed}-fork{n}": nudged(fresh(seed), n, 0.001) for seed, many in forks for n in range(many)}
        return geomjax.analyse("similarity", runs_of(named), input=text)

    units = tables([(0, 4), (1, 1), (2, 1)])["universal"]
    assert set(units["n_runs"]) == {3}
    assert units["universal"].mean() < 0.02  # Counted as runs, three of a fork's five others would match it.
    assert "universal" not in tables([(0, 3)])


def test_a_planted_head_is_found_four_times_in_five(runs_of, text):
    found, others = [], []
    for trial in range(5):
        checkpoints, heads = [fresh(10 * trial + n) for n in range(4)], np.random.default_rng(trial).integers(4, size=4)
        for checkpoint, head in zip(checkpoints, heads, strict=True):
            checkpoint.params["params"]["decoder"]["relative_bias"][1, head] += 3  # It looks at the token before.
        options = {"input": text, "seed": trial, "match": "heads"}
        units = geomjax.analyse("similarity", runs_of(checkpoints), **options)["universal"]
        is_planted = units["unit"] == units["run"].map({f"t-{n}": head for n, head in enumerate(heads)})
        best = units.groupby(["run", "layer"])["score"].transform("max") == units["score"]
        found.append((units["universal"] & best)[is_planted].all())
        others.append(units["universal"][~is_planted].mean())
    assert np.mean(found) >= 0.8
    assert np.mean(others) < 0.2


@pytest.mark.drawing
def test_tasks_steps_and_a_failed_run(runs_of, text, tmp_path):
    checkpoints = {"a-4@5": fresh(99), "a-4@9": None}
    for (task, start), seed in itertools.product({"a": 0, "b": 1}.items(), range(4)):
        checkpoints[f"{task}-{seed}@5"] = early = nudged(fresh(start), seed + 10 * start)
        checkpoints[f"{task}-{seed}@9"] = nudged(early, 100 + seed + 10 * start, 0.002)
    runs, out = runs_of(checkpoints), tmp_path / "out"
    keys = {"step": 9, "layer": 2, "term": "embedding", "measure": "cka"}
    tables = geomjax.analyse("similarity", runs, input=text, out=out)
    assert where(tables["similarity"], condition="a", **keys)[["n_runs", "n_failed"]].values.tolist() == [[4, 1]]
    assert where(tables["tasks"], **keys)["p"].isna().all()
    assert "a-4 failed" in (out / "report.html").read_text()
    assert '>b</td><td class="word">cka</td><td class="word">Yes<' in (out / "report.html").read_text()
    assert set(tables["map"]["run"].dropna()) >= {f"{task}-{seed}" for task in "ab" for seed in range(4)}
    history = where(tables["history"], **keys | {"step": 5})
    assert len(history) == 8
    assert (history["value"] > 0.98).all()

    tests = geomjax.analyse("similarity", runs, input=text, out=out, drop_failed=True, paper=True)["tasks"]
    for measure, sign in (("cka", 1), ("divergence", -1)):
        (test,) = where(tests, **keys | {"measure": measure}).to_dict("records")
        assert test["p"] == pytest.approx(1 / 35)
        assert sign * (test["within"] - test["across"]) == pytest.approx(test["estimate"])
        assert test["within"] > 0
    methods = (out / "paper/methods.tex").read_text()
    assert "over new seeds" in methods
    assert "weights fixed" not in methods
    assert {"terms.pdf", "map.pdf", "history.pdf"} <= {path.name for path in (out / "figures").iterdir()}


def test_each_model_runs_once_and_a_folder_resumes(runs_of, text, tmp_path, passes, monkeypatch):
    monkeypatch.setattr(analysis, "_TILE", 2)
    checkpoints, options = [fresh(seed) for seed in range(5)], {"input": text, "out": tmp_path / "out"}
    geomjax.analyse("similarity", runs_of(checkpoints[:4]), **options)
    assert len(passes) == len(set(passes)) == 4 + 4
    geomjax.analyse("similarity", runs_of(checkpoints[:4]), **options)
    assert len(passes) == 8
    extended = geomjax.analyse("similarity", runs_of(checkpoints), **options)
    assert sorted(passes[8:]) == [f"t-{n} at step 9" for n in range(5)]
    for name, table in geomjax.analyse("similarity", runs_of(checkpoints), input=text).items():
        pd.testing.assert_frame_equal(table, extended[name])
    with pytest.raises(InputError, match="other weights for t-0"):
        geomjax.analyse("similarity", runs_of([fresh(9), *checkpoints[1:]]), **options)
    with pytest.raises(InputError, match="--tokens"):
        geomjax.analyse("similarity", runs_of(checkpoints), tokens=50, **options)


def test_memory_does_not_grow_with_the_text(tmp_path):
    reader, peaks = sample.Reader(fresh(0), Request.of(MODEL.config, "sublayer"), "", None), []
    for lines in (4_000, 16_000):
        words = np.random.default_rng(0).choice(WORDS, (lines, 200))
        (path := tmp_path / f"{lines}.txt").write_text("\n".join(map(" ".join, words.tolist())))
        tracemalloc.start()
        drawn = sample.draw_sample(CorpusFile.parse(str(path)), [reader], 1000, 0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert (len(drawn.texts[0]), drawn.n_lines) == (5, lines)
    assert peaks[1] < 1.2 * peaks[0]


class Doubling(Words):
    """Gives every word two tokens."""

    def encode(self, texts, *, source=False):
        return [np.repeat(ids, 2).tolist() for ids in super().encode(texts)]

    def spans(self, text, *, source=False):
        return [span for span in super().spans(text) for _ in range(2)]


def test_other_tokenizers_and_depths_are_compared_by_word(runs_of, text):
    deep = Transformer(TransformerConfig(decoder=dataclasses.replace(DECODER, layers=4, width=8), head=HeadConfig()))
    params = jax.jit(deep.initial_params)(jax.random.key(0))
    checkpoints = [fresh(0), Checkpoint(model=deep, params=params, tokenizer=Doubling(WORDS[::-1]))]
    pairs = geomjax.analyse("similarity", runs_of(checkpoints), input=text, untrained=2)["pairs"]
    first, second = ([geomjax.Model.of(one).read("stream", line) for line in TEXTS] for one in checkpoints)
    x = np.concatenate([one[1, 1:] for one in first])
    y = np.concatenate([(one[2, 2::2] + one[2, 3::2]) / 2 for one in second])
    found = value(pairs, layer=1, second_layer=2, term="embedding", measure="cka")
    assert found == pytest.approx(similarity.cka(x, y), abs=1e-5)
    assert "agreement" not in set(pairs["measure"])


def test_translation_tasks_read_their_own_sources(runs_of, tmp_path):
    def write(name, sources):
        (tmp_path / name).write_text("".join(f"{a}\t{b}\n" for a, b in zip(sources, TARGETS, strict=False)), "utf-8")
        return tmp_path / name

    original, russian, other = random_run(), write("ru.tsv", SOURCES[:3]), write("xx.tsv", SOURCES[2::-1])
    runs, options = runs_of({"a-0": original, "b-0": original}), {"input": russian, "untrained": 2}
    same = geomjax.analyse("similarity", runs, **options)
    assert set(same["matches"]["attention"].dropna()) == {"self_attention", "cross_attention"}
    assert value(same["pairs"], layer=1, term="cross_attention", measure="cka") == pytest.approx(1)
    apart = geomjax.analyse("similarity", runs, sources=[f"b={other}"], **options)["pairs"]
    assert value(apart, layer=0, term="embedding", measure="cka") == pytest.approx(1)
    assert value(apart, layer=1, term="cross_attention", measure="cka") < 0.95

    with pytest.raises(InputError, match="lacks the target"):
        geomjax.analyse("similarity", runs, sources=[f"b={write('few.tsv', SOURCES[:2])}"], **options)
    foreign = VocabularyPair(Vocabulary.train(TARGETS, 60, alphabet="".join(TARGETS)), original.tokenizer.target)
    runs = runs_of({"a-0": original, "b-0": dataclasses.replace(original, tokenizer=foreign)})
    with pytest.raises(InputError, match="--sources=TASK=FILE"):
        geomjax.analyse("similarity", runs, **options)


@pytest.mark.parametrize(
    ("n_runs", "content", "options", "message"),
    [
        (1, "a b", {}, "one run alone"),
        (2, "\n \n", {}, "is empty"),
        (2, "a b c d e f g h i j k l m n\n" * 9, {}, "too little text"),
        (2, "a b", {"scheme": "heads"}, "another number in each run"),
        (2, "a b", {"scheme": "tokens"}, "a term for each token"),
        (2, "a b", {"sources": "u=x.tsv"}, "TASK=FILE"),
    ],
)
def test_refusals(runs_of, text, n_runs, content, options, message):
    text.write_text(content)
    with pytest.raises(InputError, match=message):
        geomjax.analyse("similarity", runs_of([fresh(seed) for seed in range(n_runs)]), input=text, **options)


def test_the_command_refuses_a_model_that_is_given_twice(text, tmp_path, capsys):
    assert cli.run(["similarity", "--model=a/b", "--model=a/b", f"--input={text}", f"--out={tmp_path / 'out'}"]) != 0
    assert "given twice" in capsys.readouterr().err


def test_a_users_measure_of_pairs_gets_the_interval(runs_of):
    def size(model):
        prepared.append(model)
        return float(np.linalg.norm(model.params["params"]["decoder"]["token_embedding"]))

    checkpoints, prepared = [fresh(seed) for seed in range(4)], []
    runs = runs_of([*checkpoints, None])
    table = runs.measure_pairs(lambda a, b: abs(a - b), prepare=size)
    assert len(prepared) == 4
    pd.testing.assert_frame_equal(table, runs.measure_pairs(lambda a, b: abs(size(a) - size(b))))
    (row,) = stats.pair_interval(table, value="value", by="step").to_dict("records")
    assert row["estimate"] == pytest.approx(distance.pdist([[size(one)] for one in checkpoints]).mean())
    assert (row["n_runs"], row["n_failed"], row["low"] < row["high"]) == (4, 1, True)
    with pytest.raises(InputError, match="one run alone"):
        runs_of(checkpoints[:1]).measure_pairs(max)
