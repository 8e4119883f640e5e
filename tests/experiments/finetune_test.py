"""`geomjax finetune` on tiny models. tests/parity/finetune_test.py holds it against transformers."""

import html
import multiprocessing
import os
import shutil
import signal

import jax
import numpy as np
import pandas as pd
import pytest

import geomjax
from geomjax.checkpoints import orbax_store
from geomjax.checkpoints.study import Run
from geomjax.errors import InputError
from geomjax.experiments import cli
from geomjax.experiments.inference import devices
from geomjax.experiments.training.finetuning.batches import PackedFeed, Packer
from geomjax.experiments.training.finetuning.encoding import UNSCORED, Encoded
from geomjax.experiments.training.finetuning.settings import FinetuneOptions
from geomjax.experiments.training.finetuning.task import read_task
from tests import tiny_finetuning
from tests.listing import check_listed
from tests.stand_ins import overruled

USUAL = ["--model=bert", "--input=train.tsv", "--test=dev.tsv", "--seeds=3", "--steps=48", "--checkpoint_every=16"]
USUAL += ["--batch_size=16", "--learning_rate=0.02"]
LONG = " ".join(["the"] * 30)


def finetune(*flags):
    cli.dispatch(["finetune", *overruled(USUAL, flags)])


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    tiny_finetuning.write_examples(folder)
    for family in tiny_finetuning.CONFIGS:
        tiny_finetuning.write_model(folder / family, family)
    return folder


@pytest.fixture(autouse=True)
def among_inputs(inputs, monkeypatch):
    monkeypatch.chdir(inputs)


@pytest.fixture(scope="module")
def study(inputs):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(inputs)
        finetune("--out=study")
    return inputs / "study"


def task_of(**flags):
    return read_task(FinetuneOptions(**{"model": "bert", "input": "train.tsv", "test": "dev.tsv"} | flags))


def with_lines(folder, name, *lines):
    path = shutil.copy(name, folder)
    with open(path, "a") as file:
        file.writelines(f"{line}\n" for line in lines)
    return path


@pytest.mark.slow
def test_the_tables_hold_what_each_loaded_run_predicts(study):
    quality, predictions = pd.read_csv(study / "quality.csv"), pd.read_parquet(study / "predictions.parquet")
    assert list(quality)[:6] == ["task", "run", "seed", "step", "accuracy", "loss"]
    assert len(quality) == 9
    last = quality.query("step == 48").set_index("run")
    assert last["accuracy"].median() > 0.9
    assert last["loss"].nunique() == 3
    model, (texts, labels) = (
        geomjax.load(study, run="sentences-s1"),
        zip(*tiny_finetuning.sentences(40, 1), strict=True),
    )
    chances = np.array([np.exp(model.logits(text)) for text in texts[:5]])
    chances /= chances.sum(1, keepdims=True)
    own = predictions.query("run == 'sentences-s1'")
    assert own["label"].tolist() == list(labels)
    assert own["prediction"].tolist()[:5] == [model.labels[best] for best in chances.argmax(1)]
    np.testing.assert_allclose(own["probability"][:5], chances.max(1), atol=1e-5)
    assert last.loc["sentences-s1", ["accuracy", "loss"]].tolist() == pytest.approx(
        [own["correct"].mean(), own["loss"].mean()]
    )


def finetune_until_killed(inputs, out):
    """SIGKILL comes as the checkpoint of step 32 begins to be written, while an earlier one may be being measured."""
    save = orbax_store.Writer.save

    def killing(writer, step, items):
        save(writer, step, items)
        if step == 32:
            os.kill(os.getpid(), signal.SIGKILL)

    orbax_store.Writer.save = killing
    os.chdir(inputs)
    finetune(f"--out={out}")


@pytest.mark.slow
def test_a_killed_study_resumes_exactly(inputs, study, tmp_path):
    process = multiprocessing.get_context("spawn").Process(target=finetune_until_killed, args=(inputs, tmp_path))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    with pytest.raises(InputError, match=r"--learning_rate was 0\.02"):
        finetune(f"--out={tmp_path}", "--learning_rate=0.01")
    finetune(f"--out={tmp_path}")
    for name in ("quality.csv", "training.csv", "predictions.parquet"):
        assert (tmp_path / name).read_bytes() == (study / name).read_bytes()
    check_listed(tmp_path)


@pytest.mark.slow
def test_forks_that_keep_their_parents_streams_reproduce_them(study, tmp_path):
    cli.dispatch(["finetune", f"--fork={study}", "--fork_step=32", "--seeds=1", "--vary=", f"--out={tmp_path}"])
    forks, parents = (pd.read_csv(folder / "quality.csv").query("step == 48") for folder in (tmp_path, study))
    assert forks["run"].tolist() == [f"{run}-fork0" for run in parents["run"]]
    assert forks["loss"].tolist() == parents["loss"].tolist()
    check_listed(tmp_path)


@pytest.mark.slow
def test_forks_are_not_measured_on_what_their_parents_trained_on(study, tmp_path):
    seen = with_lines(tmp_path, "dev.tsv", "\t".join(tiny_finetuning.sentences(1, 0)[0]))
    with pytest.raises(InputError, match="--test differs from the parents"):
        cli.dispatch(["finetune", f"--fork={study}", "--fork_step=32", f"--test={seen}", f"--out={tmp_path / 'out'}"])


@pytest.mark.slow
def test_the_report_names_a_run_at_chance_and_the_examples_in_dispute(study, tmp_path):
    folder = shutil.copytree(study, tmp_path / "study")
    quality, predictions = pd.read_csv(folder / "quality.csv"), pd.read_parquet(folder / "predictions.parquet")
    quality.loc[quality["seed"] == 2, ["accuracy", "p_chance"]] = 0.5, 1
    quality.to_csv(folder / "quality.csv", index=False)
    manifest = (folder / "manifest.json").read_text()
    checksum = next(line for line in manifest.splitlines() if '"quality.csv":' in line).split('"')[3]
    (folder / "manifest.json").write_text(manifest.replace(checksum, "edited"))
    predictions["prediction"] = predictions["label"].mask(predictions.eval("seed == 2 and example in (3, 7)"), "<b>")
    predictions.to_parquet(folder / "predictions.parquet")
    cli.dispatch(["report", f"--study={folder}"])
    page, disputed = (folder / "report.html").read_text(), pd.read_csv(folder / "disagreements.csv")
    assert "Never left chance: sentences-s2." in page
    assert f"On {2 / 40 * 2 / 3:.1%} of examples" in page
    assert html.escape("<b>") in page
    assert disputed[["example", "n_commonest", "n_runs"]].to_numpy().tolist() == [[3, 2, 3], [7, 2, 3]]
    assert disputed["text"].tolist() == [tiny_finetuning.sentences(40, 1)[n][0] for n in (3, 7)]


@pytest.mark.slow
def test_words_are_learnt_under_adapters_and_crossed_orders_and_export(tmp_path):
    study, run = tmp_path / "study", "words+order_seed=1-s0"
    adapted = ["--adapter_rank=2", "--adapt=feed_forward", "--condition=order_seed=0,1", "--checkpoint_every=48"]
    finetune("--input=train.conll", "--test=dev.conll", "--seeds=2", *adapted, f"--out={study}")
    assert pd.read_csv(study / "quality.csv")["f1"].min() > 0.7  # Calling every word a name gives 0.3.
    assert "data order" in pd.read_csv(study / "crossed.csv")["factor"].tolist()
    cli.dispatch(["export", f"--study={study}", f"--run={run}", f"--out={tmp_path / 'model'}"])
    ours, exported = geomjax.load(study, run=run), geomjax.load(tmp_path / "model")
    check_listed(study)
    check_listed(tmp_path / "model")
    assert exported.model.config == ours.model.config
    jax.tree.map(np.testing.assert_array_equal, ours.params, exported.params)


@pytest.mark.parametrize(
    ("flag", "name", "lines", "message"),
    [
        ("test", "dev.tsv", ["the film\tso-so"], "dev.tsv, line 42 has the label 'so-so', which no training example"),
        (
            "input",
            "train.tsv",
            [f"{LONG}\tbad"],
            "1 of the 201 training examples have more than 24 .* line 202, with 32",
        ),
        ("input", "train.tsv", ["the film\tGood"], "line 202 has the label 'Good', and an earlier line 'good'"),
        ("input", "train.tsv", [f"the film\t{n / 7}" for n in range(12)], "there is no regression"),
        ("test", "dev.pairs.tsv", [], "only one has pairs"),
    ],
)
def test_bad_examples_are_refused_before_anything_is_written(flag, name, lines, message, tmp_path):
    with pytest.raises(InputError, match=message):
        finetune(f"--{flag}={with_lines(tmp_path, name, *lines)}", f"--out={tmp_path / 'out'}")
    assert not (tmp_path / "out").exists()


def test_one_class_and_too_many_seeds_are_refused(tmp_path, monkeypatch):
    (tmp_path / "one.tsv").write_text("text\tlabel\na film\tgood\nthe film\tgood\n")
    with pytest.raises(InputError, match="one class only, 'good'"):
        finetune(f"--input={tmp_path / 'one.tsv'}", f"--out={tmp_path / 'out'}")
    monkeypatch.setattr(devices, "device_memory", lambda: 2**20)
    with pytest.raises(InputError, match="500 runs at once need over"):
        finetune("--seeds=500", "--runs_at_once=500", f"--out={tmp_path / 'out'}")
    assert not (tmp_path / "out").exists()


def test_long_texts_are_cut_or_skipped_and_test_texts_are_not_trained_on(tmp_path):
    leaked = tiny_finetuning.sentences(1, 1)[0][0].replace(" ", "  ").upper()  # It has the same tokens.
    path = with_lines(tmp_path, "train.tsv", f"{leaked}\tbad", f"good {LONG}\tgood")
    cut, skipped = (task_of(input=path, too_long=fate).training for fate in ("cut", "skip"))
    assert [cut.counts[name] for name in ("examples", "cut", "in_test")] == [201, 1, 1]
    assert [skipped.counts[name] for name in ("examples", "skip", "in_test")] == [200, 1, 1]
    assert [tiny_finetuning.PIECES[n] for n in cut.encoded[-1].ids] == ["[CLS]", "good", *["the"] * 21, "[SEP]"]


def test_a_word_is_read_at_its_first_piece_and_counts_even_if_cut_off(tmp_path):
    path = with_lines(tmp_path, "dev.conll", "anns\tB-name", "\u200b\tO", *["the\tO"] * 20, "bobs\tB-name")
    task = task_of(input="train.conll", test=path, too_long="cut")
    one = task.sets["test"].encoded[-1]
    assert task.model.labels == ("O", "B-name")
    assert one.places.tolist() == [1, UNSCORED, *range(3, 23), UNSCORED]
    assert one.labels.tolist() == [UNSCORED, 1, UNSCORED, *[0] * 20, UNSCORED]


def test_running_text_is_predicted_once_and_its_end_is_held_out():
    task, lines = task_of(model="gpt2", input="train.txt", test=None), tiny_finetuning.sentences(200, 0)
    words = " ".join(text for text, _ in lines[180:]).split()
    windows = task.sets["test"].encoded
    assert [tiny_finetuning.PIECES[n] for one in windows for n in one.labels if n != UNSCORED] == words[1:]
    assert [tiny_finetuning.PIECES[n] for one in windows for n in one.ids[1:]] == words[:-1]


def test_a_masked_model_is_scored_on_hidden_tokens_alone():
    encoder, ids = task_of(input="train.txt", test="dev.txt").encoder, np.full(20_000, 9)
    shown = encoder.hidden(Encoded(ids, ids), np.random.default_rng(0))
    scored = shown.labels != UNSCORED
    assert (shown.ids[~scored] == 9).all()
    assert (shown.labels[scored] == 9).all()
    assert [scored.mean(), (shown.ids[scored] == 4).mean()] == pytest.approx([0.15, 0.8], abs=0.02)


def test_an_epoch_has_each_example_once_with_little_padding():
    lengths = np.random.default_rng(0).gamma(4, 6, 1024).astype(int) + 2
    encoded = [Encoded(np.full(length, n), np.r_[n, np.full(length - 1, UNSCORED)]) for n, length in enumerate(lengths)]
    feed = PackedFeed(Packer(encoded, 32), task_of().encoder, FinetuneOptions(), [Run("task", 0), Run("task", 1)])
    parts = [draw for steps in (range(1, 12), range(12, 33)) for _, draw in feed.draws(steps)]
    first, second = (np.concatenate([part.labels[run][part.scored[run]] for part in parts]) for run in range(2))
    assert sorted(first) == sorted(second) == list(range(1024))
    assert set(first[:32]) != set(second[:32])
    assert 2 * lengths.sum() / sum(part.labels.size for part in parts) > 0.88
