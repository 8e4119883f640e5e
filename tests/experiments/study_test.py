import csv
import json
import resource
import shutil
import time

import jax
import numpy as np
import pandas as pd
import pytest
import sacrebleu
from etils import epath

from geomjax.checkpoints import orbax_store
from geomjax.checkpoints.storage import sha256
from geomjax.checkpoints.study import Run, load_run
from geomjax.decomposition import decompose
from geomjax.errors import InputError
from geomjax.experiments import cli
from geomjax.experiments.store.folders import locking
from geomjax.experiments.training import trainer
from geomjax.experiments.training.sampling import stream_key
from geomjax.experiments.training.settings import STREAMS
from geomjax.models import Batch, Tokens
from tests.listing import check_listed
from tests.tiny_study import ROOT, finish, start, table, training_flags, two_hosts, write_corpora

pytestmark = pytest.mark.slow

RUNS = ["near-s0", "near-s1", "<far>/$x$-s0", "<far>/$x$-s1"]


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    write_corpora(data)
    return training_flags(data)


@pytest.fixture(scope="module")
def study(tmp_path_factory, flags):
    folder = tmp_path_factory.mktemp("study")
    assert cli.run(["study", f"--out={folder}", *flags]) == 0
    return folder


@pytest.fixture
def copy(study, tmp_path):
    return shutil.copytree(study, tmp_path / "copy")


def train_and_measure(folder, *flags):
    assert cli.run(["train", f"--out={folder}", *flags]) == 0
    assert cli.run(["measure", f"--study={folder}"]) == 0


def refusal(capsys, *arguments):
    assert cli.run(list(arguments)) == 2
    return capsys.readouterr().err.splitlines()[-1]


def test_a_study_writes_the_fixed_files(study):
    quality, geometry = table(study, "quality"), table(study, "geometry")
    assert list(quality) == ["task", "run", "seed", "step", "bleu", "chrf", "loss"]
    assert list(geometry)[4:] == ["decoding", "scheme", "layer", "term", "indicator", "value"]
    assert quality[["run", "step"]].values.tolist() == [[run, step] for run in RUNS for step in (10, 20, 30, 40)]
    assert len(geometry) == 16 * 2 * (5 + 3) * 2 * 4
    assert (quality.groupby("run").loss.last() < quality.groupby("run").loss.first()).all()
    manifest = json.loads((study / "manifest.json").read_text())
    assert 0 < manifest["max_reconstruction_error"] < 1e-5
    assert manifest["data"]["<far>/$x$"]["target_in_test"] > manifest["data"]["near"]["target_in_test"] >= 12
    check_listed(study)
    assert manifest["early_stopping"] == dict.fromkeys(quality["run"], True)
    assert "nw:2" in manifest["signatures"]["chrf"]
    assert "&lt;far&gt;" in (study / "report.html").read_text()


def test_the_tables_are_those_of_the_run_loaded_alone(study, monkeypatch):
    """Recomputed a sentence at a time, without padding, batching or the measuring code."""
    monkeypatch.chdir(study.parent)
    run, step = table(study, "quality").sort_values("bleu").iloc[-1][["run", "step"]]
    checkpoint, test = load_run(study.name, run, step), pd.read_parquet(study / "test.parquet")
    split = jax.jit(lambda batch: decompose(checkpoint.model, checkpoint.params, batch, "tokenwise"))
    values, losses = [], []
    for source, reference in zip(test.source, test.reference, strict=True):
        (target,) = checkpoint.tokenizer.encode([reference])
        read = Tokens.pad([[checkpoint.search.start_id, *target[:-1]]])
        found = split(Batch(read, Tokens.pad(checkpoint.tokenizer.encode([source], source=True))))
        values.append(np.asarray(found.values["cosine"])[1, 1, 0])
        chances = jax.nn.log_softmax(checkpoint.model.apply(checkpoint.params, found.embedding[0], method="logits"))
        losses += [-float(chances[place, token]) for place, token in enumerate(target)]

    unit = f"run == {run!r} and step == {step}"
    series = f"{unit} and decoding == 'forced' and layer == 1 and term == 'source' and indicator == 'cosine'"
    sentences, quality = (
        pd.read_parquet(study / "sentences").query(series),
        table(study, "quality").query(unit),
    )
    assert table(study, "geometry").query(series).value.item() == pytest.approx(np.hstack(values).mean(), abs=1e-5)
    np.testing.assert_allclose(sentences.value, [row.mean() for row in values], atol=1e-5)
    assert sentences.length.tolist() == [len(row) for row in values]
    assert quality.loss.item() == pytest.approx(np.mean(losses), abs=1e-5)
    hypotheses, references = list(sentences.hypothesis), [list(test.reference)]
    assert quality.chrf.item() == pytest.approx(sacrebleu.corpus_chrf(hypotheses, references, word_order=2).score)
    assert quality.bleu.item() > 0
    assert quality.bleu.item() == pytest.approx(sacrebleu.corpus_bleu(hypotheses, references).score)


def test_a_study_killed_and_resumed_gives_the_tables_of_an_unbroken_one(study, flags, tmp_path):
    for pattern in (
        "checkpoints/group-0/20*",
        "measurements/*.json",
    ):  # During a save, and during measurement.
        process = start("study", f"--out={tmp_path}", *flags)
        while not any(tmp_path.glob(pattern)):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        process.kill()
        process.communicate()
        assert not (tmp_path / "quality.csv").exists()
    train_and_measure(tmp_path, *flags)
    for name in ("training", "quality", "geometry"):
        pd.testing.assert_frame_equal(table(tmp_path, name), table(study, name), check_exact=True)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "sentences"), pd.read_parquet(study / "sentences"))


def test_seeds_trained_apart_and_added_later_match_those_trained_together(study, flags, tmp_path):
    train_and_measure(tmp_path, *flags, "--seeds=1", "--runs_at_once=1")
    assert set(table(tmp_path, "quality").run) == {RUNS[0], RUNS[2]}
    train_and_measure(tmp_path, *flags)
    assert_same_within_rounding(tmp_path, study)


@pytest.mark.cluster
def test_four_devices_give_the_results_of_one(study, flags, tmp_path):
    """Three runs are padded to four devices; then the fourth run's batches are split four ways."""
    finish(start("train", f"--out={tmp_path}", *flags, "--runs_at_once=3", devices=4))
    finish(start("measure", f"--study={tmp_path}", devices=4))
    assert_same_within_rounding(tmp_path, study)


@pytest.mark.cluster
def test_two_processes_give_the_results_of_one_and_share_a_refusal(study, flags, tmp_path):
    with two_hosts("study", f"--out={tmp_path}", *flags) as processes:
        for process in processes:
            finish(process)
    assert len(json.loads((tmp_path / "manifest.json").read_text())["devices"]) == 2
    assert_same_within_rounding(tmp_path, study)
    with two_hosts("train", f"--out={tmp_path}", *flags, "--steps=50") as processes:
        for process in processes:
            assert "--steps was 40, not 50" in process.communicate(timeout=120)[1]


def assert_same_within_rounding(folder, study):
    for name in ("training", "quality", "geometry"):
        pd.testing.assert_frame_equal(table(folder, name), table(study, name), rtol=1e-4, atol=1e-4)
    mine, theirs = (load_run(where, RUNS[3]).params["params"]["decoder"] for where in (folder, study))
    np.testing.assert_allclose(mine["token_embedding"], theirs["token_embedding"], atol=1e-4)


def test_a_diverged_seed_is_named_and_the_others_go_on(study, flags, tmp_path, monkeypatch):
    real_step, start = trainer.train_step, stream_key(Run("near", 0), "dropout", STREAMS)

    def spoil_first_run(objective, state, batch, key, *others):
        spoilt = (state.progress.step == 24) & (jax.random.key_data(key) == start).all()
        params = jax.tree.map(lambda x: jax.numpy.where(spoilt, np.inf, x), state.params)
        return real_step(objective, state._replace(params=params), batch, key, *others)

    monkeypatch.setattr(trainer, "train_step", spoil_first_run)
    assert cli.run(["study", f"--out={tmp_path}", *flags]) == 0
    assert json.loads((tmp_path / "manifest.json").read_text())["diverged"] == {"near-s0": 25}
    expected = table(study, "quality")
    expected.loc[(expected.run == "near-s0") & (expected.step >= 25), ["bleu", "chrf", "loss"]] = np.nan
    pd.testing.assert_frame_equal(table(tmp_path, "quality"), expected)
    assert table(tmp_path, "training").query("run == 'near-s0'").loss.isna().tolist() == [False, False, True, True]
    assert "diverged" in (tmp_path / "report.html").read_text()
    with pytest.raises(InputError, match="diverged at step 25"):
        load_run(tmp_path, "near-s0")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--dropout=0.2", "--dropout was 0.1, not 0.2"),
        ("--beam_size=2", "--beam_size was 4, not 2"),
        ("--seeds=1", "may rise but not fall"),
        ("--task=more=b.tsv", "--task was"),
        ("--test=b.tsv", "--test was its default, not b.tsv"),
    ],
)
def test_other_flags_in_the_same_folder_are_refused(copy, flags, capsys, flag, message):
    before = (copy / "manifest.json").read_bytes()
    assert message in refusal(capsys, "study", f"--out={copy}", *flags, flag)
    assert (copy / "manifest.json").read_bytes() == before


def test_a_study_does_not_go_on_once_its_quotes_are_read_otherwise(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("geomjax.experiments.training.training_stage.train_group", lambda *_: None)
    pairs = pd.read_csv(ROOT / "tests/fixtures/numbers.tsv", sep="\t")
    pairs.to_csv(tmp_path / "numbers.tsv", sep="\t", index=False, quoting=csv.QUOTE_ALL)
    flags = [
        f"--flagfile={ROOT / 'tests/fixtures/study_v1.flags'}",
        f"--data_dir={tmp_path}",
        f"--out={tmp_path / 'out'}",
    ]
    assert cli.run(["train", *flags]) == 0
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["data"]["numbers"].pop("files_unquoted") == 1
    (tmp_path / "out/manifest.json").write_text(json.dumps(manifest))
    assert "other training examples" in refusal(capsys, "train", *flags)


def test_a_stored_study_goes_on_once_its_languages_are_named(stored_study, tmp_path, capsys):
    """As the second release left one whose corpus has this header, which it read from left to right."""
    corpus, manifest = tmp_path / "numbers.tsv", stored_study / "manifest.json"
    corpus.write_text("el\ten\n" + (ROOT / "tests/fixtures/numbers.tsv").read_text())
    manifest.write_text(manifest.read_text().replace(sha256(ROOT / "tests/fixtures/numbers.tsv"), sha256(corpus)))
    flags = [line for line in (ROOT / "tests/fixtures/study_v1.flags").read_text().splitlines() if line[0] != "#"][1:]
    command = ["train", f"--out={stored_study}", *flags]
    assert "--task was" in refusal(capsys, *command, f"--task=numbers={corpus}:en+el")
    for _ in range(2):
        assert cli.run([*command, f"--task=numbers={corpus}:el+en"]) == 0


def test_a_study_is_measured_but_not_trained_under_brackets(stored_study, tmp_path, capsys):
    assert "Orbax takes the [ in that path" in refusal(capsys, "train", f"--out={tmp_path / 'new [1]'}")
    assert not (tmp_path / "new [1]").exists()
    moved = stored_study.rename(tmp_path / "old [1]")
    assert "--beam_size was 4, not 2" in refusal(capsys, "measure", f"--study={moved}", "--beam_size=2")
    assert load_run(moved, "numbers-s0").search is not None


def test_corpora_may_move_but_not_change(copy, flags, tmp_path, capsys):
    write_corpora(tmp_path)
    command = ["train", f"--out={copy}", *flags, f"--data_dir={tmp_path}"]
    assert cli.run(command) == 0
    (tmp_path / "b.tsv").write_text("uusi\tnew\n")
    assert "b.tsv differs" in refusal(capsys, *command)


def test_deleting_old_checkpoints_loses_no_row(copy, study, flags):
    shutil.rmtree(copy / "checkpoints/group-0/10")
    train_and_measure(copy, *flags)
    for name in ("training.csv", "quality.csv", "geometry.csv"):
        assert (copy / name).read_text() == (study / name).read_text()


def test_runs_that_saved_nothing_are_regrouped(flags, tmp_path, monkeypatch):
    monkeypatch.setattr("geomjax.experiments.training.training_stage.train_group", lambda *_: None)
    for at_once, groups in ((2, 3), (4, 2)):
        assert cli.run(["train", f"--out={tmp_path}", *flags, "--task=b=a.tsv", f"--runs_at_once={at_once}"]) == 0
        assert len(list(tmp_path.glob("checkpoints/group-*"))) == groups


def test_groups_are_as_large_as_memory_allows(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("geomjax.experiments.training.training_stage.train_group", lambda *_: None)
    command, groups = ["train", f"--out={tmp_path}", *flags, "--seeds=20"], []
    for memory in (2**30, 2**23):
        monkeypatch.setattr("geomjax.experiments.inference.devices.device_memory", lambda memory=memory: memory)
        assert cli.run(command) == 0
        groups.append(len(list(tmp_path.glob("checkpoints/group-*"))))
    assert 1 == groups[0] < groups[1]
    monkeypatch.setattr("geomjax.experiments.inference.devices.device_memory", lambda: 2**16)
    assert "Lower --batch_size" in refusal(capsys, *command)


def test_a_folder_in_use_is_refused_naming_its_holder(copy, flags, capsys):
    with locking(epath.Path(copy)):
        assert "in use by process" in refusal(capsys, "train", f"--out={copy}", *flags)


def test_a_truncated_checkpoint_is_named_and_training_resumes_before_it(copy, study, flags):
    last = copy / "checkpoints/group-0/40"
    for file in filter(lambda path: path.is_file(), last.glob("weights/**/d/*")):
        file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(InputError, match="group-0/40 is damaged"):
        load_run(copy, RUNS[0])
    shutil.rmtree(last)
    assert cli.run(["train", f"--out={copy}", *flags]) == 0
    jax.tree.map(np.testing.assert_array_equal, load_run(copy, RUNS[0]).params, load_run(study, RUNS[0]).params)


def test_a_failed_background_save_surfaces_and_loses_nothing(copy, flags):
    """A limit on file size stands in for a full disk."""
    shutil.rmtree(copy / "checkpoints/group-0/40")
    process = start("train", f"--out={copy}", *flags)
    while "training pairs" not in process.stderr.readline():
        assert process.poll() is None
    # The manifest must fit, so that it is the checkpoint that fails.
    limit = 2 * (copy / "manifest.json").stat().st_size
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, limit))
    _, messages = process.communicate()
    assert process.returncode == 2, messages
    assert "cannot save a checkpoint" in messages
    assert "Traceback" not in messages
    assert orbax_store.saved_steps(epath.Path(copy / "checkpoints/group-0")) == [10, 20, 30]
    assert cli.run(["train", f"--out={copy}", *flags]) == 0


def test_an_unknown_format_version_is_refused(copy, capsys):
    (copy / "manifest.json").write_text('{"format_version": 99}')
    assert "format_version 99" in refusal(capsys, "measure", f"--study={copy}")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--step=3", "Did you mean: steps"),
        ("--seeds=0", "--seeds=0 is out of range"),
        ("--dropout=nan", "--dropout=nan is out of range"),
        ("--heads=3", "multiple of --heads"),
        ("--vary=weights", "--vary cannot be 'weights'"),
        ("--scheme=tokens", "differ by sentence"),
        ("--max_length=2", "Raise --max_length"),
        ("--task=bad=absent.tsv", "no file"),
        ("--flagfile=absent", "absent"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(flags, tmp_path, capsys, flag, message):
    long = tmp_path / "long.tsv"
    long.write_text("ena dyo ena dyo\tone two one two\n")
    assert message in refusal(capsys, "study", f"--out={tmp_path / 'out'}", *flags, f"--task=long={long}", flag)
    assert not (tmp_path / "out").exists()


def test_a_test_sentence_too_long_for_the_model_is_refused_by_line(flags, tmp_path, capsys):
    (tmp_path / "test.tsv").write_text("ena\tone\n" + "dyo " * 600 + "\ttwo\n")
    message = refusal(capsys, "train", f"--out={tmp_path / 'out'}", *flags, f"--test={tmp_path / 'test.tsv'}")
    assert "test.tsv, line 2 has" in message
    assert "512 positions" in message
