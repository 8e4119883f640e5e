"""`geomjax decompose`, and the examples of docs/extending.md."""

import json
import pathlib
import re
import shlex
import sys

import filelock
import numpy as np
import pandas as pd
import pytest

from geomjax.checkpoints import references
from geomjax.experiments import cli
from geomjax.experiments.analyses.decompose import analysis, parts, reading, totals
from geomjax.experiments.inference import devices
from geomjax.experiments.inference.model import Model
from geomjax.stats import mean_interval
from tests.experiments.tiny_checkpoints import quick_compiling, tiny  # noqa: F401
from tests.stand_ins import overruled, serve, skip_drawing

pytestmark = pytest.mark.slow

KEYS = ["layer", "term", "indicator"]
TEXTS = ["cat", "$кот$ <s> 猫", "a", "dogs run", "the longest", "ab"]
MODELS = {"both": ("encoder", "decoder"), "decoder": ("decoder",)}


@pytest.fixture
def decompose(tmp_path, monkeypatch, capsys):
    """Runs the command in a scratch folder on `lines`. Returns its message, or None if it succeeds."""

    real_load = references.load_pretrained

    def load(name, **options):
        return tiny(*MODELS[name]) if name in MODELS else real_load(name, **options)

    def run(lines, *flags, draw=False):
        pathlib.Path("in.txt").write_text("".join(f"{line}\n" for line in lines), "utf-8")
        with monkeypatch.context() as patch:
            if not draw:
                skip_drawing(patch)
            usual = ["--model=decoder", "--input=in.txt", "--out=out", f"--heat_maps={int(draw)}"]
            status = cli.run(["decompose", *overruled(usual, flags)])
        return capsys.readouterr().err if status else None

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(references, "load_pretrained", load)
    monkeypatch.setattr(devices, "start", lambda **_: None)
    return run


def contents(out="out"):
    """The bytes of every file that is not hidden."""
    return {
        path: path.read_bytes() for path in pathlib.Path(out).rglob("*") if path.is_file() and "/." not in str(path)
    }


def per_token(texts, scheme):
    results = Model.of(tiny("decoder")).decompose(texts, scheme=scheme)
    return pd.concat([result.to_frame().assign(sentence=n) for n, result in enumerate(results)])


def test_a_tilde_that_the_shell_left_means_the_home_folder(decompose, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert decompose(["cat"], "--input=~/in.txt", "--out=~/results") is None
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.txt", "results"]


def test_a_streamed_corpus_gives_token_weighted_means(decompose, monkeypatch):
    monkeypatch.setattr(reading, "WINDOW", 4)
    monkeypatch.setattr(parts, "_PART_BYTES", 4000)
    assert decompose(["", *TEXTS], "--per_token") is None
    tokens = per_token(TEXTS, "sublayer").astype({"value": float})

    geometry = pd.read_csv("out/geometry.csv")
    pd.testing.assert_frame_equal(geometry, tokens.groupby(KEYS, sort=False).value.mean().reset_index(), atol=1e-5)
    assert geometry.query("layer == 0 and term == 'feed_forward' and indicator == 'cosine'").value.isna().all()

    assert len(list(pathlib.Path("out/sentences").iterdir())) > 1
    sentences = pd.read_parquet("out/sentences")
    expected = tokens.groupby(["sentence", *KEYS]).value.mean()
    np.testing.assert_allclose(sentences.set_index(["sentence", *KEYS]).value.sort_index(), expected, atol=1e-5)
    about = sentences.groupby("sentence")[["line", "length"]].first().to_numpy().tolist()
    assert about == [[n + 2, len(text) + 1] for n, text in enumerate(TEXTS)]
    assert len(pd.read_parquet("out/tokens")) == len(tokens)

    last = sentences.query("layer == 1 and term == 'input' and indicator == 'importance'")
    interval = mean_interval(last, value="value", weight="length", sentence="sentence").iloc[0]
    share = pd.read_csv("out/shares.csv").query("layer == 1 and term == 'input'").iloc[0]
    assert share[["estimate", "low", "high"]].tolist() == pytest.approx(interval[["estimate", "low", "high"]].tolist())

    manifest = json.loads(pathlib.Path("out/manifest.json").read_text())
    assert 0 < manifest["max_reconstruction_error_over_terms"] <= manifest["max_reconstruction_error"] < 1e-5
    assert manifest["data"] == {"sentences": 6, "tokens": sum(len(text) + 1 for text in TEXTS)}


def test_a_position_that_a_sentence_lacks_is_a_zero_term(decompose, monkeypatch):
    monkeypatch.setattr(totals, "MOST_BUNDLES", 4)
    texts = ["a longer one", "cat"] * 3
    assert decompose(texts, "--scheme=tokens", "--vectors", "--batch_size=2") is None
    saved = [np.load(f"out/vectors/sentence-{n:06d}.npz") for n in (0, 1)]
    assert saved[1]["terms"].tolist() == ["target.0", "target.1", "target.2", "target.3", "bias"]
    z = np.concatenate([saved[0]["vectors"][-1, 5], np.zeros((4, 8))])
    e = np.concatenate([one["embeddings"][-1] for one in saved])
    size, dot = np.linalg.norm(z, axis=1), (z * e).sum(1)
    expected = {
        "cosine": np.mean(dot[5:13] / (size * np.linalg.norm(e, axis=1))[5:13]),
        "norm_ratio": np.mean(size / np.linalg.norm(e, axis=1)),
        "importance": np.mean(dot / (e * e).sum(1)),
        "distance": np.mean(np.linalg.norm(z - e, axis=1)),
    }
    geometry = pd.read_csv("out/geometry.csv")
    assert geometry.term.unique().tolist() == [*(f"target.{n}" for n in range(13)), "bias"]
    found = geometry.query("layer == 1 and term == 'target.5'").set_index("indicator").value
    assert found.to_dict() == pytest.approx(expected, abs=1e-5)
    np.testing.assert_allclose(geometry.query("indicator == 'importance'").groupby("layer").value.sum(), 1, 1e-5)
    assert pd.read_parquet("out/sentences").query("sentence == 1").term.nunique() == 5

    own = np.concatenate([np.diagonal(one["vectors"][-1]).T for one in saved])
    shares = pd.read_csv("out/shares.csv").query("layer == 1").set_index("term").estimate
    assert shares["own token"] == pytest.approx(np.mean((own * e).sum(1) / (e * e).sum(1)), abs=1e-5)
    assert shares.sum() == pytest.approx(1, abs=1e-5)


def test_a_corpus_is_read_as_a_study_reads_it(decompose):
    assert decompose(["cat\tdog", "a\tb"], "--model=both") is None
    expected = pathlib.Path("out/geometry.csv").read_text()
    pd.DataFrame({"en": ["dog", "", "b"], "de": ["cat", "", "a"]}).to_parquet("in.parquet")
    pathlib.Path("in.de").write_text("cat\na")
    pathlib.Path("in.en").write_text("dog\nb")
    for number, name in enumerate(["in.txt", "in.de+in.en", "in.parquet:de+en"]):
        lines = ["deu\teng\tcat\tdog", "deu\teng\ta\tb"]
        assert decompose(lines, "--model=both", f"--input={name}", f"--out=out{number}") is None
        assert pathlib.Path(f"out{number}/geometry.csv").read_text() == expected
    assert "another --input" in decompose([], "--model=both", "--input=in.parquet:en+de", "--out=out2")


@pytest.mark.filterwarnings("error:Glyph")
def test_the_report_of_an_encoder_decoder(decompose):
    assert decompose([f"{TEXTS[1]}\t$a$ <b>"], "--model=both", "--scheme=heads", draw=True) is None
    page = pathlib.Path("out/report.html").read_text("utf-8")
    assert "$кот$ &lt;s&gt; 猫 → $a$ &lt;b&gt;" in page
    assert "<s>" not in page
    shares = pd.read_csv("out/shares.csv").query("layer == 1")
    assert re.search(f'"plain">{shares.term[shares.estimate.idxmax()]}.*\n.*>{shares.estimate.max():.3f}', page)
    figures = {path.stem for path in pathlib.Path("out/figures").iterdir()}
    assert figures >= {"shares", "parts", "sentence-1", "sentence-1-source"}


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        (["", " "], [], "in.txt is empty"),
        (["a", "", "b" * 60], [], "in.txt, line 3 has 61 tokens"),
        (["a\tb", "b" * 60 + "\ta"], ["--model=both"], "line 2: the source has 61 tokens"),
        (["a\tb", "c\t"], ["--model=both"], "line 2 has no target"),
        (["a", "b\tc"], ["--model=both"], "line 2 has a target"),
        (["a\tb", "\tc"], ["--model=both"], "line 2 has no source"),
        (["a\tb\tc"], ["--model=both"], "line 1: cannot tell which of 3 columns"),
        (["a"], ["--decoding=beam"], "for the decoder of an encoder-decoder"),
        (["a"], ["--indicator=absent:peak"], "cannot import the indicator"),
        (["a", "b" * 40], ["--memory_gb=1e-5"], "line 2, at 41 tokens, needs about"),
        (["a"], ["--input=absent.txt"], "there is no file absent.txt"),
        (["a"], ["--out=in.txt"], "is a file"),
    ],
)
def test_bad_input_is_refused_before_any_work(decompose, monkeypatch, lines, flags, message):
    monkeypatch.setattr(analysis, "Splitter", None)
    assert message in decompose(lines, *flags)
    assert not pathlib.Path("out").exists()


def test_the_advice_on_memory_is_enough(decompose, monkeypatch):
    (flag,) = re.findall(r"--memory_gb=[^,]+", decompose(["cat"], "--memory_gb=1e-6"))
    assert decompose(["cat"], flag) is None
    monkeypatch.setattr("geomjax.experiments.inference.memory_budget.free_memory", lambda: 1000)
    message = decompose(["cat"], "--vectors", "--out=other")
    assert "Leave out --vectors" in message
    assert "--memory_gb" not in message


@pytest.mark.parametrize("name", ["geometry.csv", "checkpoints/model.json", "report.html", "figures/shares.pdf"])
def test_other_results_are_never_replaced(decompose, name):
    path = pathlib.Path("out", name)
    path.parent.mkdir(parents=True)
    path.write_text("precious")
    assert "holds other results" in decompose(["cat"], "--overwrite", draw="figures" in name)
    assert {one: text for one, text in contents().items() if one.name != "manifest.json"} == {path: b"precious"}


def test_an_earlier_decomposition_is_replaced_only_on_purpose_and_whole(decompose, monkeypatch):
    assert decompose(["cat"], "--per_token") is None
    pathlib.Path("out/notes.txt").write_text("mine")
    before = contents()
    assert "--scheme was sublayer, not tokenwise" in decompose(["cat"], "--per_token", "--scheme=tokenwise")
    assert "another --input" in decompose(["dog"], "--per_token")
    with filelock.FileLock("out/.lock"):
        assert "is in use by" in decompose(["cat"], "--per_token")
    with monkeypatch.context() as patch:
        patch.setattr(totals.Shares, "table", lambda _: pathlib.Path("absent").read_text())
        assert decompose(["dog"], "--overwrite")
    assert contents() == before
    assert decompose(["cat"], "--per_token") is None
    assert decompose(["dog"], "--overwrite") is None
    assert {path.name for path in contents() if "units" not in path.parts} == {
        *("notes.txt", "manifest.json", "geometry.csv", "shares.csv", "report.html", "part-000000.parquet")
    }
    assert not pathlib.Path("out/tokens").exists()


def test_the_examples_of_the_docs_run(decompose, monkeypatch, tmp_path):
    page = (pathlib.Path(__file__).parents[2] / "docs" / "extending.md").read_text("utf-8").split("## An analysis")[0]
    module, *uses = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    pathlib.Path("my_terms.py").write_text(module)
    monkeypatch.syspath_prepend(tmp_path)
    model, names = Model.of(tiny("decoder", layers=2)), {}
    serve(monkeypatch, lambda _: model.checkpoint)
    exec("\n".join(uses), names)
    result = names["result"]
    assert result.error.max() < 1e-5
    _, early, late, _ = result.indicators["norm_ratio"].sum(-1).T > 0
    assert (early.tolist(), late.tolist()) == ([False, True, True], [False, False, True])
    assert names["share"] == pytest.approx(result.table().loc["late"].mean(), abs=1e-5)
    assert np.isfinite(names["gradient"]["params"]["decoder"]["token_embedding"]).all()

    (command,) = re.findall(r"geomjax decompose (.*?)```", page, re.DOTALL)
    assert (
        decompose(["Act your age."], *overruled(shlex.split(command.replace("\\\n", "")), ["--input=in.txt"])) is None
    )
    table = pd.read_csv("out/halves/geometry.csv").set_index(KEYS).value
    assert table[2, "late", "peak"] == pytest.approx(result.table("peak").loc["late"].mean(), abs=1e-5)
    del sys.modules["my_terms"]


def test_the_golden_marian_table(decompose, shared):
    golden = shared / "golden"
    assert decompose([], f"--model={golden / 'marian-rus-eng'}", f"--input={golden / 'pairs.tsv'}") is None
    found, expected = pd.read_csv("out/geometry.csv"), pd.read_csv(golden / "marian-sublayer.csv")
    pd.testing.assert_frame_equal(found[KEYS], expected[KEYS])
    scale = expected.value.where((expected.indicator == "distance") & (expected.value > 0), 1)
    np.testing.assert_allclose(found.value / scale, expected.value / scale, rtol=0, atol=1e-4)


def test_the_golden_marian_translations(decompose, shared):
    golden = shared / "golden"
    lines = (golden / "pairs.tsv").read_text("utf-8").splitlines()[2:4]
    assert decompose(lines, f"--model={golden / 'marian-rus-eng'}", "--decoding=beam") is None
    hypotheses = pd.read_parquet("out/sentences").groupby("sentence").hypothesis.first()
    assert hypotheses.tolist() == (golden / "marian-beam4.txt").read_text("utf-8").splitlines()[2:4]
