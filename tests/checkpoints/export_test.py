import dataclasses
import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import geomjax
from geomjax.checkpoints import export_marian, load_pretrained
from geomjax.checkpoints.digests import model_digest
from geomjax.errors import InputError
from geomjax.experiments import cli
from tests.random_run import SOURCES, TARGETS, random_run


@pytest.fixture(scope="module")
def run():
    return random_run()


@pytest.fixture
def exported(run, tmp_path):
    export_marian(run, tmp_path / "models/run")
    return tmp_path / "models/run"


def test_an_exported_run_loads_back_unchanged(run, exported):
    back = load_pretrained(exported)
    assert (back.model, back.search) == (run.model, run.search)
    jax.tree.map(np.testing.assert_array_equal, back.params, run.params)
    assert back.tokenizer.encode(SOURCES, source=True) == run.tokenizer.encode(SOURCES, source=True)
    assert back.tokenizer.encode(TARGETS) == run.tokenizer.encode(TARGETS)
    assert [back.tokenizer.decode(ids) for ids in run.tokenizer.encode(TARGETS)] == TARGETS
    assert [path.name for path in exported.parent.iterdir()] == ["run"]


def test_nothing_is_overwritten(run, exported):
    (exported / "config.json").write_text("mine")
    with pytest.raises(InputError, match="not an empty folder"):
        export_marian(run, exported)
    assert (exported / "config.json").read_text() == "mine"


def test_what_marian_cannot_express_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"decoder\.norm_epsilon = 0\.001"):
        export_marian(random_run(norm_epsilon=1e-3), tmp_path / "run")
    assert not any(tmp_path.iterdir())


def test_stored_positions_must_be_the_sinusoids(exported):
    path, name = exported / "model.safetensors", "model.encoder.embed_positions.weight"
    path.write_bytes(safetensors.numpy.save(safetensors.numpy.load(path.read_bytes()) | {name: np.ones((40, 16))}))
    with pytest.raises(InputError, match=name):
        load_pretrained(exported)


def test_generation_settings_in_an_old_config(exported):
    (exported / "generation_config.json").unlink()
    old = {"num_beams": 6, "max_length": 512, "bad_words_ids": [[2], [4, 5]], "no_repeat_ngram_size": 3}
    config = exported / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | old))
    search = load_pretrained(exported).search
    assert (search.beam_size, search.max_length, search.banned_ids) == (6, 40, (2,))
    assert (search.rules.no_repeat_ngram_size, search.rules.sequence_bias) == (3, (((4, 5), -np.inf),))


def with_generation(folder, **settings):
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return folder


def test_a_model_that_samples_loads_but_translates_only_with_a_chosen_beam(exported):
    expected = geomjax.load(exported).translate(SOURCES[0])
    model = geomjax.load(with_generation(exported, do_sample=True))
    with pytest.raises(InputError, match=r"do_sample.*--beam_size"):
        model.translate(SOURCES[0])
    assert model.translate(SOURCES[0], beam_size=3) == expected


def test_results_from_before_a_rule_was_applied_count_as_another_models(exported):
    ruled = load_pretrained(with_generation(exported, min_length=4))
    assert model_digest(ruled) != model_digest(dataclasses.replace(ruled, search=None))
    plain = load_pretrained(with_generation(exported, min_length=0, early_stopping=False))
    assert model_digest(plain) == model_digest(dataclasses.replace(plain, search=None))


def test_the_command_names_a_missing_flag(capsys):
    assert cli.run(["export", "--study=here", "--out=there"]) == 2
    assert "--run is missing" in capsys.readouterr().err
