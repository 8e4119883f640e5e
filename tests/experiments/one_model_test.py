"""What `geomjax.load` returns goes to every public function that takes a model, and never loses its edit."""

import dataclasses
import importlib
import inspect
import pathlib
import re

import jax
import numpy as np
import pytest

import geomjax
from geomjax.checkpoints import Checkpoint, export_marian, load_pretrained
from geomjax.checkpoints.references import find_models
from geomjax.directional import Edit
from geomjax.errors import InputError
from geomjax.experiments import compressing, dissection, relating
from geomjax.experiments.inference.stacking import stacked_weights
from geomjax.models import Batch, Intervention
from tests.experiments.tiny_checkpoints import quick_compiling  # noqa: F401

ROOT = pathlib.Path(__file__).parents[2]
TRANSLATION, SUPPRESSION = ROOT / "tests/fixtures/study_v1", ROOT / "tests/fixtures/suppression_v1"
WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
SOURCES = [line.split("\t")[0] for line in (ROOT / "tests/fixtures/numbers.tsv").read_text().splitlines()]
BATCH = Batch.from_ids(np.array([[0, 5, 6, 7]]))
QUICK = {"trials": 1, "epochs": 1, "seeds": 2}


@pytest.fixture(scope="module")
def translator():
    return geomjax.load(TRANSLATION, run="numbers-s0")


@pytest.fixture(scope="module")
def gated():
    return geomjax.load(SUPPRESSION, run="gated-s0")


def logits(model):
    return np.asarray(model.apply(BATCH).logits)


def test_these_are_all_the_public_functions_that_take_a_model():
    """The pure functions take a `Transformer` and `params` instead. `GeomjaxLM` is tested with the harness."""
    modules = re.findall(r"^## (geomjax\.[\w.]+)$", (ROOT / "docs/python.md").read_text("utf-8"), re.MULTILINE)
    public = [getattr(module, name) for module in map(importlib.import_module, modules) for name in module.__all__]
    functions = [
        one for one in [*public, *(getattr(geomjax, name) for name in geomjax._HOMES)] if inspect.isfunction(one)
    ]
    taking = {
        one.__name__
        for one in functions
        if "params" not in (names := inspect.signature(one).parameters)
        and {"model", "models", "checkpoint", "dense"} & set(names)
    }
    called = set(re.findall(r"(\w+)[(,)]", pathlib.Path(__file__).read_text()))
    assert "compress" in taking
    assert taking - called == set()


def test_export_marian(translator, tmp_path):
    export_marian(translator, tmp_path / "marian")
    np.testing.assert_allclose(
        geomjax.Model.of(load_pretrained(tmp_path / "marian")).logits("ena", "one"),
        translator.logits("ena", "one"),
        atol=1e-5,
    )


@pytest.mark.slow
def test_compressing(gated, tmp_path):
    text = " ".join(WORDS * 3)
    pruned = compressing.compress(gated, "wanda50", calibration=text, window=8, calibration_windows=2)
    assert isinstance(pruned, geomjax.Model)
    jax.tree.map(np.testing.assert_array_equal, pruned.intervention, gated.intervention)
    errors = compressing.split_errors(gated, pruned, text, window=8)
    assert errors.query("measure == 'total'").estimate.min() > 0
    with pytest.raises(InputError, match="suppression"):
        compressing.load_compressed(tmp_path, gated)


@pytest.mark.slow
def test_relating():
    model, template = geomjax.load(SUPPRESSION, run="none-s0"), "{} two"
    relation = relating.Relation(name="next", templates=(template,), facts=tuple(zip(WORDS, WORDS[2:], strict=False)))
    operator = relating.estimate_operator(model, relation, layer=0, examples=2)
    assert operator.model == str(SUPPRESSION)
    assert len(relating.predict_objects(model, operator, template, ["one"])) == 1
    assert isinstance(
        relating.generate_edited(model, operator, template, subject="one", target="six", rank=2, tokens=2), str
    )
    assert isinstance(relating.attribute_lens(model, operator, "one two"), relating.Lens)


@pytest.mark.slow
def test_dissection(translator, tmp_path):
    for function in (dissection.importance, dissection.linearity, dissection.bias_rank, dissection.anisotropy):
        assert len(function(translator, SOURCES))
    assert not dissection.compare_models({"a": translator, "b": translator}, SOURCES).estimate.any()
    labelled = ("".join(f"{word}\t{len(word) % 2}\n" for word in source.split()) for source in SOURCES[:40])
    (tmp_path / "words.conll").write_text("\n".join(labelled))
    dissection.probe_labels(translator, tmp_path / "words.conll", **QUICK)
    senses = [
        f'<text><sentence><instance id="i{n}" lemma="x" pos="NOUN">{source}</instance></sentence></text>'
        for n, source in enumerate(SOURCES[:40])
    ]
    (tmp_path / "a.data.xml").write_text("\n".join(["<corpus>", *senses, "</corpus>"]))
    (tmp_path / "a.gold.key.txt").write_text("\n".join(f"i{n} x%{n % 2}" for n in range(40)))
    dissection.probe_senses(translator, tmp_path / "a.data.xml", **QUICK)
    with pytest.raises(InputError, match="mask"):
        dissection.probe_masked_words(translator, SOURCES, **QUICK)


@pytest.mark.slow
def test_analyse(gated, tmp_path):
    (tmp_path / "text.txt").write_text("one two three\nfour five\n")
    tables = geomjax.analyse("decompose", gated, input=tmp_path / "text.txt")
    assert "intervention" in set(tables["geometry"].term)


def test_what_is_no_model_gets_one_message(gated):
    with pytest.raises(InputError, match="load returns, not a Transformer"):
        geomjax.Model.of(gated.transformer)


def test_a_model_is_its_own_checkpoint(gated):
    assert isinstance(gated, Checkpoint)
    assert gated.checkpoint is geomjax.Model.of(gated) is gated


def test_a_copy_with_other_weights_has_the_edit_still(gated):
    bare = {"params": gated.params["params"]}
    copy, parted = dataclasses.replace(gated, params=bare), dataclasses.replace(gated, params=bare, intervention=None)
    np.testing.assert_allclose(logits(copy), logits(gated), atol=1e-5)
    assert np.abs(logits(parted) - logits(gated)).max() > 0.01
    halved = Edit.of("attention", gated.transformer.config.stack().layers, parallel=0.5)  # It comes on top of the gate.
    np.testing.assert_allclose(*(one.apply(BATCH, intervention=halved).logits for one in (copy, gated)), atol=1e-5)
    with pytest.raises(InputError, match="Give it to each call"):
        dataclasses.replace(gated, intervention=Intervention())


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_the_edit_is_not_rounded_with_the_weights(gated, dtype):
    model = geomjax.load(SUPPRESSION, run="gated-s0", dtype=dtype)
    assert model.dtype == (np.float64 if dtype == "float64" else np.float32)
    jax.tree.map(np.testing.assert_array_equal, model.intervention, gated.intervention)


def test_stacked_weights_give_each_runs_own_logits():
    runs = geomjax.load_runs(SUPPRESSION, runs=["gated-s1", "gated-s0"])
    models = [geomjax.load(SUPPRESSION, run=run, step=20) for run in runs.table.query("step == 20").run]
    out = jax.jit(jax.vmap(lambda params: models[0].transformer.apply(params, BATCH, scheme="sublayer")))(
        runs.stacked(step=20)
    )
    np.testing.assert_allclose(out.logits, [logits(model) for model in models], atol=1e-5)
    assert np.abs(out.logits[0] - out.logits[1]).max() > 0.01
    assert out.decomposition.names[-1] == "intervention"
    assert out.decomposition.error.max() < 1e-5


@pytest.mark.parametrize(
    ("runs", "step", "message"),
    [
        (["gated-s0"], None, "checkpoints at 20, 40"),
        (["gated-s0"], 30, "no checkpoint at 30"),
        (["value-s0", "none-s0"], 20, "the edit that they were trained under"),
    ],
)
def test_runs_that_cannot_be_stacked_are_refused(runs, step, message):
    with pytest.raises(InputError, match=message):
        geomjax.load_runs(SUPPRESSION, runs=runs).stacked(step)


def test_a_run_that_had_diverged_is_not_left_out_of_a_stack_unnoticed():
    found = find_models(SUPPRESSION, runs=["gated-s0", "gated-s1"], steps="all")
    *whole, lost = found.models
    found = found._replace(models=whole, failed=[lost], diverged={lost.run: 25})
    with pytest.raises(InputError, match="gated-s1 diverged at step 25"):
        stacked_weights(found, 40, np.dtype("float32"))
    assert {len(weight) for weight in jax.tree.leaves(stacked_weights(found, 20, np.dtype("float32")))} == {2}
