"""A classifier on text: a new head, and its logits as terms. tests/parity holds it against transformers."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from geomjax import Model
from geomjax.errors import InputError
from geomjax.experiments.inference.language_model import check_language_model
from geomjax.models import TransformerConfig
from geomjax.models.head import redrawn
from tests.experiments.tiny_checkpoints import quick_compiling, tiny  # noqa: F401

LABELS = ["no", "maybe", "yes"]


def classifier(stack, per_token=False):
    model = Model.of(tiny(stack)).with_labels(LABELS, per_token=per_token)
    generator = np.random.default_rng(1)
    head = jax.tree.map(lambda x: generator.normal(0, 0.5, x.shape).astype(x.dtype), model.params["params"])
    return dataclasses.replace(model, params={"params": head})


@pytest.mark.parametrize(("stack", "position"), [("encoder", 0), ("decoder", 5)])
def test_a_sentences_logit_splits_into_terms(stack, position):
    model = classifier(stack)
    no, _, yes = logits = model.logits("a cat")
    split = model.attribute("a cat", "yes", versus="no", by="branch")
    assert (split.of, split.position) == (("yes", "no"), position)
    assert split.contributions.sum() == pytest.approx(yes - no, abs=1e-5)
    terms = model.decompose(["the dog", "a cat"], logits=True)[1].logits  # Packed in one row.
    assert (terms.positions, terms.chosen) == ((position,), (LABELS[logits.argmax()],))
    assert terms.contributions.sum() == pytest.approx(logits.max() - logits.mean(), abs=1e-5)
    with pytest.raises(InputError, match="classifies whole texts"):
        model.attribute("a cat", "yes", position=2)
    with pytest.raises(InputError, match=r"Give one of \['no', 'maybe', 'yes'\]"):
        model.attribute("a cat", "Yes")
    with pytest.raises(InputError, match="is a classifier"):
        check_language_model(model)


def test_a_tokens_logit_splits_into_terms():
    model = classifier("encoder", per_token=True)
    logits = model.logits("a cat")
    assert logits.shape == (6, 3)
    split = model.attribute("a cat", "maybe", position=2, by="term")
    assert split.contributions.sum() == pytest.approx(logits[2, 1] - logits[2].mean(), abs=1e-5)
    with pytest.raises(InputError, match="Give position"):
        model.attribute("a cat", "maybe")


@pytest.mark.parametrize("by", ["branch", "token"])
def test_no_mean_is_taken_from_logits_that_stand_alone(by):
    model = classifier("encoder")
    config = model.transformer.config
    config = dataclasses.replace(config, classifier=dataclasses.replace(config.classifier, softmax=False))
    alone = dataclasses.replace(model, model=model.transformer.clone(config=config))
    split = alone.attribute("a cat", "yes", by=by)
    np.testing.assert_allclose([split.logit, split.contributions.sum()], model.logits("a cat")[2], atol=1e-5)
    assert "mean" not in repr(split)
    if by == "token":
        assert "Contribution to the logit</b>" in alone.explain("a cat", by=by)._repr_html_()


def test_heads_are_not_scanned_by_prompts():
    with pytest.raises(InputError, match="is a classifier"):
        classifier("decoder").estimate_patching({"text": "a", "answer": "yes", "other": "b"})


def test_only_the_new_head_is_drawn():
    base = Model.of(tiny("encoder"))
    model = base.with_labels(LABELS, seed=3)
    assert (base.labels, model.labels) == (None, tuple(LABELS))
    assert model.params["params"]["encoder"] is base.params["params"]["encoder"]
    again, other = (redrawn(model.params, model.untrained, jax.random.key(seed)) for seed in (3, 4))
    jax.tree.map(np.testing.assert_array_equal, again, model.params)
    for layer, weights in model.params["params"]["classifier"].items():
        assert (other["params"]["classifier"][layer]["kernel"] != weights["kernel"]).all()
    config = model.transformer.config
    assert TransformerConfig.from_dict(json.loads(json.dumps(dataclasses.asdict(config)))) == config
    for labels in ("ab", ["a"], ["a", "b", "a"]):
        with pytest.raises(InputError, match="two labels or more"):
            base.with_labels(labels)
