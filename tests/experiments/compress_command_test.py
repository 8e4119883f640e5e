"""`geomjax compress` and its Python interface, on a tiny Llama folder and compressed copies of it."""

import dataclasses
import json
import pathlib
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import scipy.special
import scipy.stats
import tokenizers

import geomjax
from geomjax.compression.errors import block_errors, isotropic_shares
from geomjax.directional.edits import Edit
from geomjax.errors import InputError
from geomjax.experiments import cli
from geomjax.experiments.compressing import compress, load_compressed, split_errors
from geomjax.experiments.inference import devices
from geomjax.models import Batch, Tokens
from tests.experiments.tiny_checkpoints import tiny
from tests.stand_ins import overruled, serve

pytestmark = pytest.mark.slow

LETTERS = "abcdefghijklmnopqrstuvwxyz :\nQA"
WINDOW, COPY = 40, "<b>$my$ copy"
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": len(LETTERS),
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 64,
    "tie_word_embeddings": True,
}
SHAPES = {f"self_attn.{name}_proj": (8, 8) for name in "qkvo"} | {
    "mlp.gate_proj": (16, 8),
    "mlp.up_proj": (16, 8),
    "mlp.down_proj": (8, 16),
    "input_layernorm": (8,),
    "post_attention_layernorm": (8,),
}
DOWN, EMBEDDING = "model.layers.1.mlp.down_proj.weight", "model.embed_tokens.weight"
TEXT, CALIBRATION = ("".join(np.random.default_rng(seed).choice(list(LETTERS[:27]), 150)) for seed in (1, 2))


def weights():
    shapes = {f"layers.{layer}.{name}": shape for layer in range(2) for name, shape in SHAPES.items()}
    shapes, generator = shapes | {"embed_tokens": (len(LETTERS), 8), "norm": (8,)}, np.random.default_rng(0)
    return {
        f"model.{name}.weight": ((len(shape) == 1) + 0.4 * generator.normal(size=shape)).astype(np.float32)
        for name, shape in shapes.items()
    }


def save(folder, tensors=None, **settings):
    """As `save_pretrained` leaves a model, without its tokenizer."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    safetensors.numpy.save_file(weights() | (tensors or {}), folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("compréss ing")
    characters = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(LETTERS)}, []))
    characters.decoder = tokenizers.decoders.Fuse()
    characters.save(str(save(home / "dense") / "tokenizer.json"))
    save(home / "shrunk", {DOWN: 0.75 * weights()[DOWN]})
    (home / "test.txt").write_text(TEXT)
    (home / "valid.txt").write_text(CALIBRATION)
    (home / "other.txt").write_text(TEXT[::-1])
    questions = [{"context": TEXT[n : n + 9], "choices": ["ab", "cd", "ef"], "answer": n % 3} for n in range(20)]
    (home / "quiz.jsonl").write_text("\n".join(map(json.dumps, questions)))
    return home


@pytest.fixture(scope="module")
def dense(home):
    return geomjax.load(home / "dense")


def command(home, out, *flags):
    usual = [f"--model={home / 'dense'}", f"--input={home / 'test.txt'}", f"--window={WINDOW}", f"--out={out}"]
    usual.append("--calibration_windows=3")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "start", lambda **_: None)
        return cli.run(["compress", *overruled(usual, flags)])


def full(home):
    files = [f"--calibration={home / 'valid.txt'}", f"--choice={home / 'quiz.jsonl'}"]
    return [*files, "--methods=rtn3,wanda2:4", f"--compressed={COPY}={home / 'shrunk'}"]


@pytest.fixture(scope="module")
def out(home):
    assert command(home, home / "out", *full(home)) == 0
    return home / "out"


def windows(dense):
    """The text's four windows, of which the last is shorter."""
    (ids,) = dense.tokenizer.encode([TEXT])
    rows = [ids[start : start + WINDOW + 1] for start in range(0, len(ids), WINDOW)]
    return Tokens.pad([row[:-1] for row in rows]), Tokens.pad([row[1:] for row in rows]).ids


def test_the_tables_hold_the_token_means_of_the_compressed_model(out, dense):
    pruned = compress(dense, "wanda2:4", calibration=CALIBRATION, window=WINDOW)
    assert isinstance(pruned, geomjax.Model)
    tokens, following = windows(dense)
    logits = np.asarray(pruned.model.apply(pruned.params, Batch(tokens)).logits, float)
    chosen = np.take_along_axis(scipy.special.log_softmax(logits, -1), following[..., None], -1)
    row = pd.read_csv(out / "compression.csv").set_index("method").loc["wanda2:4"]
    assert row["perplexity"] == pytest.approx(np.exp(-chosen[tokens.mask].mean()), rel=1e-5)

    errors = np.asarray(block_errors(dense.model, dense.params, pruned.params, tokens))
    means = np.nanmean(errors, (0, 2, 3))
    assert [row["attention_parallel"], row["mlp_perpendicular"], row["block_total"]] == pytest.approx(
        np.diag(means), rel=1e-4
    )
    found = pd.read_csv(out / "errors.csv").query("method == 'wanda2:4' and site == 'mlp'")
    found = found.set_index(["positions", "measure"])["estimate"]
    last = errors[:, 1, np.arange(4), tokens.mask.sum(1) - 1]
    assert found["last", "alpha"] == pytest.approx(last[..., 3].mean(), rel=1e-4)
    assert found["all", "parallel_share"] == pytest.approx(means[1, 0] / means[1, 2], rel=1e-4)
    assert found["all", "isotropic_parallel"] == pytest.approx(means[1, 2] * isotropic_shares(8)["parallel"], rel=1e-4)

    layers = pd.read_csv(out / "layers.csv").query("method == 'wanda2:4'").drop(columns="method")
    pd.testing.assert_frame_equal(
        layers.reset_index(drop=True).assign(note=""), split_errors(dense, pruned, TEXT, window=WINDOW)
    )


def test_a_copy_whose_last_mlp_shrank_has_only_that_parallel_error(out):
    layers = pd.read_csv(out / "layers.csv").query("method == @COPY").set_index(["layer", "site", "measure"])
    found = layers["estimate"].sort_index()
    assert not found[1].any()
    assert not found[2, "attention"].any()
    measures = ["alpha", "parallel", "perpendicular", "total"]
    np.testing.assert_allclose(found[2, "mlp"][measures], [-0.25, 0.25, 0, 0.25], atol=1e-6)


def test_correlations_are_of_the_tabled_errors_with_what_was_lost(out):
    models = pd.read_csv(out / "compression.csv").iloc[1:]
    choices = pd.read_csv(out / "scores.csv").query("method != 'dense'").groupby("metric")["change"]
    losses = {
        "loss": models["loss_change"],
        "accuracy": -choices.get_group("accuracy"),
        "answer_loss": choices.get_group("answer_loss"),
    }
    rows = pd.read_csv(out / "correlations.csv").query("positions == 'all' and coefficient == 'spearman'")
    rows = rows.query("statistic in ['parallel', 'perpendicular', 'total']")
    assert len(rows) == 3 * 3 * 3 * 2
    for row in rows.itertuples():
        expected = scipy.stats.spearmanr(models[f"{row.site}_{row.statistic}"], losses[row.quality])[0]
        assert row.estimate == pytest.approx(expected)


def test_the_report_keeps_names_as_text_and_the_manifest_counts_the_data(out):
    page = (out / "report.html").read_text()
    assert "&lt;b&gt;$my$ copy" in page
    assert COPY not in page
    manifest = json.loads((out / "manifest.json").read_text())
    data = manifest["data"]
    assert [data["scored"]["tokens"], data["calibration"]["tokens"], data["tasks"]] == [149, 120, {"quiz": 20}]
    assert len(manifest["inputs"]) == 3
    assert all((out / "measurements" / key).is_dir() for key in manifest["models"].values())


def test_a_stopped_run_resumes_and_a_folder_is_extended(home, out, tmp_path, capsys):
    again = shutil.copytree(out, tmp_path / "out")
    (again / "measurements/rtn3/text.parquet").unlink()
    assert command(home, again, *full(home)) == 0
    assert capsys.readouterr().err.count("Measuring") == 1
    assert all(file.read_bytes() == (again / file.name).read_bytes() for file in out.glob("*.csv"))

    other = save(tmp_path / "other", {DOWN: 0.5 * weights()[DOWN], EMBEDDING: weights()[EMBEDDING].round(1)})
    assert command(home, again, f"--choice={home / 'quiz.jsonl'}", f"--compressed={other}", "--extend") == 0
    log = capsys.readouterr().err
    assert log.count("Measuring") == 1
    assert "other also differs in decoder/token_embedding" in log
    models = pd.read_csv(again / "compression.csv").set_index("method")
    assert list(models.index) == ["dense", "rtn3", "wanda2:4", COPY, "other"]
    assert models.loc["other", "mlp_parallel"] == pytest.approx(2 * models.loc[COPY, "mlp_parallel"])


def test_a_model_is_dropped_or_replaced_only_by_overwriting(home, out, tmp_path, capsys):
    again, quiz = shutil.copytree(out, tmp_path / "out"), f"--choice={home / 'quiz.jsonl'}"
    assert command(home, again, quiz, "--methods=rtn3") == 2
    assert "pass --extend to add to them" in capsys.readouterr().err
    for name in (COPY, "rtn3"):
        assert command(home, again, quiz, f"--compressed={name}={home / 'dense'}", "--extend") == 2
        assert f"other weights for {name}" in capsys.readouterr().err

    assert command(home, again, quiz, "--methods=rtn3", "--overwrite") == 0
    assert list(pd.read_csv(again / "compression.csv")["method"]) == ["dense", "rtn3"]
    assert sorted(path.name for path in (again / "measurements").iterdir()) == ["dense", "rtn3"]
    assert pd.read_csv(again / "correlations.csv").empty


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--windows=2"], "--windows was its default, not 2"),
        (["--group_size=4"], "--group_size was 128, not 4"),
        (["--input={home}/other.txt"], "another --input"),
        (["--calibration={home}/other.txt"], "another --calibration"),
        (["--calibration_windows=4"], "only 3 of the 4 calibration windows"),
        (["--calibration={home}/test.txt"], "all of the calibration text is in the evaluation text"),
        (["--calibration="], "--calibration is missing. Give running text other than --input, for wanda2:4"),
        (["--methods=wanda2:5"], "prunes in groups of 5"),
        (["--compressed=rtn3={home}/shrunk"], "the name 'rtn3' is taken"),
        (["--compressed={home}/dense"], "the name 'dense' is taken"),
        (["--out={home}/test.txt"], "is a file"),
    ],
)
def test_mistakes_are_named_and_nothing_is_lost(home, out, flags, message, capsys):
    before = {path: path.read_bytes() for path in out.rglob("[!.]*.*")}
    assert command(home, out, *overruled(full(home), [flag.format(home=home) for flag in flags])) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in out.rglob("[!.]*.*")} == before


def test_a_file_of_the_users_own_is_never_replaced(home, tmp_path, capsys):
    (tmp_path / "errors.csv").write_text("mine")
    assert command(home, tmp_path, "--methods=rtn3", "--overwrite") == 2
    assert "holds other results (errors.csv)" in capsys.readouterr().err


def test_a_second_copy_that_cannot_fit_is_refused(home, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        "geomjax.experiments.inference.memory_budget.free_memory",
        lambda: 0.9 * sum(x.nbytes for x in weights().values()),
    )
    assert command(home, tmp_path, "--methods=rtn3", "--window=4") == 2
    assert "a second copy of the weights" in capsys.readouterr().err


def test_other_weights_and_encoders_are_refused(home, out, dense, monkeypatch, capsys):
    for checkpoint, message in [(compress(dense, "rtn3"), "other weights"), (tiny("encoder"), "is an encoder")]:
        serve(monkeypatch, lambda _, checkpoint=checkpoint: checkpoint)
        assert command(home, out, *full(home)) == 2
        assert message in capsys.readouterr().err


def test_an_unchanged_copy_has_no_error_and_still_a_report(home, tmp_path):
    untied = save(tmp_path / "same", {"lm_head.weight": weights()[EMBEDDING]}, tie_word_embeddings=False)
    assert command(home, tmp_path / "out", f"--compressed={untied}") == 0
    same = pd.read_csv(tmp_path / "out/compression.csv").set_index("method").loc["same"]
    assert same["block_total"] == 0
    assert same["perplexity_ratio"] == pytest.approx(1)
    assert "No block has any error" in (tmp_path / "out/report.html").read_text()
    assert json.loads((tmp_path / "out/manifest.json").read_text())["warnings"] == {}


def test_scales_folded_into_a_norm_are_no_error(dense, tmp_path):
    """AWQ's own checkpoints are stored so."""
    scales, mlp = np.geomspace(0.2, 5, 8, dtype=np.float32), "model.layers.0.mlp.{}_proj.weight"
    norm = "model.layers.0.post_attention_layernorm.weight"
    folded = {mlp.format(name): weights()[mlp.format(name)] * scales for name in ("gate", "up")}
    copy = load_compressed(save(tmp_path / "copy", folded | {norm: weights()[norm] / scales}), dense)
    assert split_errors(dense, copy, TEXT, window=WINDOW)["estimate"].abs().max() < 1e-5


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({}, {"quantization_config": {"quant_method": "awq"}}, r"packed as awq.*layer\(I\)"),
        ({}, {"quantization_config": {"quant_method": "bitsandbytes"}}, r"packed as bitsandbytes.*dequantize\(\)"),
        ({}, {"quantization": {"bits": 4}}, "packed as MLX"),
        ({DOWN.replace("weight", "qweight"): np.zeros(2, np.int32)}, {}, "packed as AWQ or GPTQ.*down_proj.qweight"),
        ({f"{DOWN}_packed": np.zeros(2, np.int32)}, {}, "packed as compressed-tensors.*CompressedTensorsConfig"),
        ({DOWN: np.zeros((8, 16), np.int8)}, {}, "packed as integers.*down_proj"),
        ({DOWN: np.nan * weights()[DOWN]}, {}, "down/kernel holds a value that is not finite"),
        ({}, {"num_hidden_layers": 1}, "its layers is 1, but the model's is 2"),
        ({}, {"architectures": ["LlamaForSequenceClassification"]}, "no language-model head"),
        ({EMBEDDING: np.roll(weights()[EMBEDDING], 1, 1)}, {}, "without rotating the stream"),
    ],
)
def test_unreadable_copies_are_refused_by_name(dense, tmp_path, tensors, settings, message):
    with pytest.raises(InputError, match=f"cannot use the compressed copy .*{message}"):
        load_compressed(save(tmp_path / "copy", tensors, **settings), dense)


def test_gguf_is_refused_as_a_file_or_a_folder(dense, tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for place in (tmp_path, tmp_path / "model-Q4_K_M.gguf"):
        with pytest.raises(InputError, match=r"packed as GGUF.*gguf_file"):
            load_compressed(place, dense)


def test_a_model_trained_with_suppression_is_diagnosed_with_it(home, dense):
    suppressed = dataclasses.replace(
        dense, intervention=Edit(np.zeros(2, "float32"), np.ones(2, "float32"), "attention")
    )
    pruned = compress(suppressed, "wanda2:4", calibration=CALIBRATION, window=WINDOW)
    assert pruned.intervention is suppressed.intervention
    errors = block_errors(dense.model, suppressed.params, pruned.params, windows(dense)[0])
    plain = dataclasses.replace(dense, params={"params": pruned.params["params"]})
    found, ignoring = (
        split_errors(*pair, TEXT, window=WINDOW).query("measure == 'total' and site == 'attention'")["estimate"]
        for pair in [(suppressed, pruned), (dense, plain)]
    )
    np.testing.assert_allclose(found, np.nanmean(errors[:, 0, ..., 2], (1, 2)), rtol=1e-4)
    assert not np.allclose(found, ignoring, rtol=1e-3)
    with pytest.raises(InputError, match="trained with suppression"):
        load_compressed(home / "shrunk", suppressed)


def test_the_python_interface_takes_text_and_not_paths(dense):
    with pytest.raises(InputError, match="read it first"):
        compress(dense, "awq4", calibration=pathlib.Path("valid.txt"))
    with pytest.raises(InputError, match="differ in architecture"):
        split_errors(dense, tiny("decoder"), TEXT)


def test_a_folder_without_calibration_is_extended_by_a_method_that_needs_it(home, tmp_path):
    assert command(home, tmp_path, f"--compressed={home / 'shrunk'}") == 0
    assert command(home, tmp_path, "--methods=wanda2:4", f"--calibration={home / 'valid.txt'}", "--extend") == 0
    assert list(pd.read_csv(tmp_path / "compression.csv")["method"]) == ["dense", "shrunk", "wanda2:4"]


def test_a_model_loaded_in_bfloat16_is_compressed_in_float32(home):
    narrow = geomjax.load(home / "dense", dtype="bfloat16")
    rounded = compress(narrow, "rtn3")
    assert {weight.dtype.name for weight in jax.tree.leaves(rounded.params)} == {"float32"}
    copy = load_compressed(home / "dense", narrow)
    assert 0 < split_errors(narrow, copy, TEXT, window=WINDOW)["estimate"].abs().max() < 0.05
