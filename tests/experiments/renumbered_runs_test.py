"""No result over runs depends on the numbers of heads, neurons and experts, or on the axes of the stream."""

import dataclasses
import functools
import html
import json
import pathlib

import numpy as np
import pandas as pd
import pytest

import geomjax
from geomjax.checkpoints import Checkpoint
from geomjax.checkpoints.digests import model_digest
from geomjax.checkpoints.references import find_models
from geomjax.errors import InputError
from geomjax.experiments.analyses import Analysis, AnalysisOptions, driver
from geomjax.experiments.analyses.numbering import numbering_of
from geomjax.experiments.analyses.translation.report.study import SERIES, read_study
from geomjax.experiments.reports.kit import write_page
from geomjax.experiments.store.manifest import update_manifest, write_manifest
from tests.experiments.tiny_checkpoints import PIECES, Characters, quick_compiling  # noqa: F401
from tests.release import pin
from tests.renumbering import renumbered
from tests.stand_ins import serve, skip_drawing
from tests.tiny_models import MIXTURE, random_model

TEXTS = ["a cat sat", "the dog ran", "some birds", "we sing", "fly south", "at dawn"]
_STACK = dataclasses.replace(
    MIXTURE.decoder, vocabulary_size=len(PIECES), layers=2, key_value_heads=2, max_positions=32
)
CONFIG = dataclasses.replace(MIXTURE, decoder=_STACK)


@functools.cache
def model_and_orders(name):
    """The model 1-0 is seed 1, and 1-2 is its second renumbering."""
    seed, renumbering = map(int, name.split("-"))
    model, params = random_model(CONFIG, seed=seed)
    checkpoint = Checkpoint(model=model, params=params, tokenizer=Characters())
    return renumbered(checkpoint, [seed, renumbering])


def table_of(*models, start=""):
    rows = "".join(f"t,r{number},1,{model},{start}\n" for number, model in enumerate(models))
    pathlib.Path("models.csv").write_text(f"task,run,step,model,start\n{rows}")
    return "models.csv"


def heads(models, **options):
    return geomjax.analyse("heads", models, input="prompts.jsonl", methods="direct", **options)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    serve(monkeypatch, lambda name: model_and_orders(name)[0])
    skip_drawing(monkeypatch)
    pathlib.Path("texts.txt").write_text("\n".join(TEXTS))
    prompts = [{"text": text, "answer": "e", "versus": "t", "other": text[::-1]} for text in TEXTS]
    pathlib.Path("prompts.jsonl").write_text("\n".join(map(json.dumps, prompts)))


class Activity(Analysis):
    name, Options = "activity", AnalysisOptions

    def work(self):
        return enumerate(TEXTS)

    def measure(self, piece):
        total = geomjax.Model.of(self.checkpoint).read("neurons", piece[1]).sum(1)
        layer, neuron = np.indices(total.shape).reshape(2, -1)
        keys = {"layer": layer + 1, "neuron": neuron, "unit": piece[0]}
        return pd.DataFrame({**keys, "total": total.ravel(), "weight": len(piece[1])})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("analysis", "options", "part"),
    [
        ("heads", {"input": "prompts.jsonl", "methods": "direct,mean,gradient"}, "head"),
        ("decompose", {"input": "texts.txt", "scheme": "heads"}, "head"),
        ("decompose", {"input": "texts.txt", "scheme": "experts"}, "expert"),
        ("edit", {"input": "texts.txt", "site": "value", "window": 16, "audit_windows": 2}, None),
        (Activity, {}, "neuron"),
    ],
    ids=["heads", "terms of heads", "terms of experts", "edit", "a user's"],
)
def test_renumbering_the_runs_changes_no_result(analysis, options, part):
    first, second = (geomjax.analyse(analysis, table_of(f"0-{n}", f"1-{n}", f"2-{n}"), **options) for n in (0, 1))
    columns = [name for name in first["variance"] if name != "note"]
    pd.testing.assert_frame_equal(first["variance"][columns], second["variance"][columns], atol=1e-4)
    np.testing.assert_allclose(first["by_run"]["value"], second["by_run"]["value"], atol=1e-4, rtol=1e-5)
    if part:
        assert (first["variance"]["rank"].min(), part in first["variance"]) == (1, False)
        assert (first["by_run"][part] != second["by_run"][part]).any()


@pytest.mark.drawing
def test_copies_of_a_model_agree_on_its_strongest_head_and_none_lies_apart(monkeypatch):
    monkeypatch.setattr(driver, "write_page", write_page)
    found = heads(table_of("0-0", "0-1", "0-2", "0-3"), out="out")
    first = found["by_run"].query("rank == 1 and layer == 2")
    assert np.ptp(first["value"]) < 1e-5
    orders = [model_and_orders(f"0-{n}")[1]["decoder", "self_attention"][1] for n in range(4)]
    assert len({order[head] for order, head in zip(orders, first["head"], strict=True)}) == 1
    page = html.unescape(pathlib.Path("out/report.html").read_text())
    assert "pooled by rank" in page
    assert found["outliers"].empty
    assert "No run lies further from the others" in page


def test_receivers_are_not_named_by_number_in_runs_of_different_starts():
    with pytest.raises(InputError, match="--receivers names single heads"):
        geomjax.analyse("heads", table_of("0-0", "1-0"), input="prompts.jsonl", methods="path_queries", receivers="2.1")


def test_a_table_may_say_that_its_runs_share_a_start():
    found = heads(table_of("0-0", "1-0", start="base"))
    alone = [heads(name)["heads"]["estimate"] for name in ("0-0", "1-0")]
    by_head = found["variance"].dropna(subset="head")
    assert by_head["head"].tolist() == [0, 1, 2, 3] * 2
    np.testing.assert_allclose(by_head["estimate"], np.mean(alone, 0))


def test_a_study_knows_which_of_its_runs_share_a_start(tmp_path):
    pin.link_fixtures(tmp_path)

    def numbering(study, runs):
        return numbering_of(find_models(study, runs=runs, steps="all"))

    every = numbering("suppression_v1", "all")
    assert every.is_by_rank
    assert (every.share_a_start("none-s1", "value-s1"), every.share_a_start("none-s0", "none-s1")) == (True, False)
    assert numbering("suppression_v1", "none-s0").keeps_numbers
    assert numbering("suppression_v1", "none-s1,value-s1").keeps_numbers

    pathlib.Path("orders").mkdir()
    pathlib.Path("orders/checkpoints").symlink_to(tmp_path / "suppression_v1/checkpoints")
    pathlib.Path("orders/manifest.json").write_bytes(pathlib.Path("suppression_v1/manifest.json").read_bytes())
    update_manifest("orders", flags={"vary": ["order"]})
    assert numbering("orders", "all").keeps_numbers


@pytest.mark.parametrize(("vary", "terms"), [(["initialisation"], 1), (["order"], 2)])
def test_a_studys_report_does_not_pool_heads_by_number(vary, terms):
    rows = [
        (run, 1, "forced", "heads", 1, term, "cosine", 0.5) for run in "ab" for term in ("bias", "self_attention.1.0")
    ]
    pd.DataFrame(rows, columns=["run", "step", "decoding", *SERIES, "value"]).to_csv("geometry.csv", index=False)
    write_manifest(".", flags={"vary": vary}, inputs={})
    study = read_study(".", None)
    assert (study.geometry["term"].nunique(), study.omits_heads) == (terms, terms == 1)


def write_matches():
    """The true matches of three copies of one model, with each pair in one direction only."""
    orders = [model_and_orders(f"0-{n}")[1]["decoder", "self_attention"] for n in range(3)]
    rows = [
        (f"r{a}", f"r{b}", 1, "head", layer + 1, unit, list(orders[b][layer]).index(orders[a][layer, unit]), 0.9)
        for a, b in [(0, 1), (0, 2), (1, 2)]
        for layer, unit in np.ndindex(2, 4)
    ]
    columns = ["first", "second", "step", "kind", "layer", "unit", "match", "score"]
    pathlib.Path("similar").mkdir()
    pd.DataFrame(rows, columns=columns).to_csv("similar/matches.csv", index=False)


def test_matched_heads_are_followed_through_the_runs_without_measuring_again():
    write_matches()
    models, alone = table_of("0-0", "0-1", "0-2"), heads("0-1")["heads"]
    heads(models, out="out")
    measured = pathlib.Path("out/runs/r0/step-1/heads.csv").stat().st_mtime_ns
    every = heads(models, out="out", matches="similar", follow="r1")["variance"].dropna(subset="head")
    np.testing.assert_allclose(every["estimate"], alone["estimate"], atol=1e-5)
    assert pathlib.Path("out/runs/r0/step-1/heads.csv").stat().st_mtime_ns == measured

    one = heads(models, out="out", matches="similar/matches.csv", follow="r1:2.3")["by_run"].dropna(subset="head")
    np.testing.assert_allclose(one["value"], [alone["estimate"].iloc[-1]] * 3, atol=1e-5)
    assert one["match_score"].tolist() == [0.9, 1, 0.9]
    orders = [model_and_orders(f"0-{n}")[1]["decoder", "self_attention"][1] for n in range(3)]
    assert [order[match] for order, match in zip(orders, one["match"], strict=True)] == [orders[1][3]] * 3


def test_matches_of_other_weights_under_the_same_names_are_refused():
    write_matches()
    settings = {"weights for r1 at step 1": model_digest(model_and_orders("0-1")[0])}
    write_manifest("similar", flags={"dtype": "float32"}, inputs={}, settings=settings)
    assert "match" in heads(table_of("0-0", "0-1"), matches="similar")["by_run"]
    with pytest.raises(InputError, match="r1 at step 1 had other weights"):
        heads(table_of("0-0", "1-1"), matches="similar")


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        (3, {"follow": "r0"}, "--follow needs --matches"),
        (3, {"matches": "absent"}, "there is no absent"),
        (3, {"matches": "models.csv"}, "lacks the column first"),
        (3, {"matches": "similar", "follow": "r7:1.0"}, "names no run"),
        (3, {"matches": "similar", "follow": "r0:0.1"}, "no head 1 in layer 0"),
        (3, {"matches": "similar", "run": "r0"}, "through several runs"),
        (4, {"matches": "similar"}, "matches no head of r0 in r3"),
    ],
)
def test_mistakes_in_following_are_named(runs, options, message):
    write_matches()
    with pytest.raises(InputError, match=message):
        heads(table_of(*(f"0-{n}" for n in range(runs))), **options)
