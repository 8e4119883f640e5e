"""Reading, ablating, patching and attributing from text, and `geomjax heads`."""

import json

import numpy as np
import pandas as pd
import pytest

from geomjax.errors import InputError
from geomjax.experiments import cli
from geomjax.experiments.analyses.heads.confirming import Strongest
from geomjax.experiments.inference.model import Model
from geomjax.interventions import Replace, chain
from tests.experiments.tiny_checkpoints import quick_compiling, tiny  # noqa: F401
from tests.stand_ins import serve, skip_drawing

pytestmark = pytest.mark.slow

PROMPTS = [
    {"text": "abca", "answer": "b", "versus": "c", "other": "acba"},
    {"text": "to be", "answer": "x", "versus": "y", "other": "be to"},
    {"text": "no", "answer": "n", "versus": "o", "other": "on"},
]


@pytest.fixture(scope="module")
def model():
    return Model.of(tiny("decoder", layers=2))


def difference(model, prompt, intervention=None):
    logits = model.logits(prompt["text"], intervention=intervention)[len(prompt["text"]) - 1]
    return logits[model.token_id(prompt["answer"])] - logits[model.token_id(prompt["versus"])]


@pytest.mark.parametrize("by", ["term", "branch", "head", "token"])
def test_an_attribution_sums_to_the_edited_models_difference(model, by):
    edit = model.ablation("heads", layers=1, heads=0)
    found = model.attribute("abca", "b", versus="c", by=by, position=3, intervention=edit)
    expected = difference(model, PROMPTS[0], edit)
    assert abs(expected - difference(model, PROMPTS[0])) > 1e-3
    np.testing.assert_allclose([found.logit, found.to_frame().contribution.sum()], expected, atol=1e-5)


def test_an_attribution_is_drawn_with_tokens_as_typed(model, tmp_path):
    found = model.attribute("a$<b$", "<", by="token")
    assert found.save(tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    assert "logit(&lt;)" in found._repr_html_()
    with pytest.raises(InputError, match=r"\.png or \.pdf"):
        found.save(tmp_path / "a.svg")


def test_mean_ablation_gives_the_mean_over_the_tokens_of_other_texts(model):
    texts = ["abc", "to be or"]
    edit = model.ablation("feed_forward", layers=1, mean_of=texts)
    values = [model.read("feed_forward", text)[0] for text in texts]
    first, rest = np.mean([own[0] for own in values], 0), np.concatenate([own[1:] for own in values]).mean(0)
    np.testing.assert_allclose(model.read("feed_forward", "xy", intervention=edit)[0], [first, rest, rest], atol=1e-6)


def test_patching_the_whole_stream_gives_the_other_texts_logits(model):
    patch = model.patch("stream", "acba", layers=1)
    np.testing.assert_allclose(model.logits("abca", intervention=patch), model.logits("acba"), atol=1e-5)
    with pytest.raises(InputError, match="has 3 tokens, but the one to patch from has 5"):
        model.logits("ab", intervention=patch)
    with pytest.raises(InputError, match="no position 7: the text has 3 tokens"):
        model.decompose("ab", intervention=model.ablation("stream", positions=7))


def test_an_edit_of_the_encoder_reaches_the_decoder():
    model = Model.of(tiny("encoder", "decoder"))
    patch = model.patch("stream", "кот", layers=1, stack="encoder")
    np.testing.assert_allclose(model.logits("ток", "ab", intervention=patch), model.logits("кот", "ab"), atol=1e-5)
    with pytest.raises(InputError, match="give a target"):
        model.decompose("ток", intervention=patch)


@pytest.fixture
def heads(model, tmp_path, monkeypatch):
    serve(monkeypatch, lambda _: model.checkpoint)

    def run(prompts, *flags):
        (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, prompts)))
        return cli.run(
            ["heads", "--model=tiny", f"--input={tmp_path / 'p.jsonl'}", f"--out={tmp_path / 'out'}", *flags]
        )

    return run


def test_the_command_gives_the_means_of_what_python_gives_for_each_prompt(model, heads, tmp_path):
    assert heads(PROMPTS, "--methods=direct,zero,patch", "--batch_size=2") == 0
    table = pd.read_csv(tmp_path / "out/heads.csv").set_index(["method", "layer", "head"])
    for layer, head in [(1, 1), (2, 0)]:
        where, expected = {"layers": layer, "heads": head}, []
        for prompt in PROMPTS:
            last = len(prompt["text"]) - 1
            split = model.attribute(prompt["text"], prompt["answer"], versus=prompt["versus"], position=last)
            edits = model.ablation("heads", **where), model.patch("heads", prompt["other"], **where)
            changes = [difference(model, prompt, edit) - split.logit for edit in edits]
            expected.append([split.contributions[f"self_attention.{layer}.{head}"], *changes])
        found = [table.estimate[method, layer, head] for method in ("direct", "zero", "patch")]
        np.testing.assert_allclose(found, np.mean(expected, 0), atol=1e-5)
    assert (tmp_path / "out/figures/heads-patch-self_attention.png").exists()


def test_a_path_is_two_patches_one_after_the_other(model, heads, tmp_path):
    def by_hand(prompt, sender):
        held = chain(
            model.patch("heads", prompt["text"]), model.patch("heads", prompt["other"], layers=1, heads=sender)
        )
        seen = model.read("values", prompt["text"], intervention=held)
        edit = Replace.of("values", model.transformer.config, seen, layers=2, heads=1)
        return difference(model, prompt, edit) - difference(model, prompt)

    expected = [np.mean([by_hand(prompt, sender) for prompt in PROMPTS]) for sender in (0, 1)]
    assert min(map(abs, expected)) > 1e-4
    assert heads(PROMPTS, "--methods=path_values", "--receivers=2.1") == 0
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out/heads.csv").estimate, [*expected, 0, 0], atol=1e-6)
    np.testing.assert_allclose(model.patch_paths(PROMPTS, "values", (2, 1)).effect, [*expected, 0, 0], atol=1e-6)
    with pytest.raises(InputError, match="no sender comes before"):
        model.patch_paths(PROMPTS, "values", (2, 1), senders=(2, 0))


def test_the_strongest_estimates_are_set_beside_real_patching(model, heads, tmp_path):
    assert heads(PROMPTS, "--methods=gradient", "--confirm=2") == 0
    confirmed, neurons = (pd.read_csv(tmp_path / f"out/{name}.csv") for name in ("confirmed", "neurons"))
    found = model.estimate_patching(PROMPTS, "neurons", confirm=2)
    assert found.patch.notna().tolist() == [True] * 2 + [False] * 22
    np.testing.assert_allclose(found.gradient.abs(), np.sort(neurons.gradient.abs())[::-1], atol=1e-6)
    np.testing.assert_allclose(confirmed.query("part == 'neurons'")[list(found)], found.head(2), atol=1e-6)
    layer, neuron = found.layer[0], found.neuron[0]
    edits = [model.patch("neurons", prompt["other"], layers=layer, neurons=neuron) for prompt in PROMPTS]
    changes = [difference(model, one, edit) - difference(model, one) for one, edit in zip(PROMPTS, edits, strict=True)]
    assert found.patch[0] == pytest.approx(np.mean(changes), abs=1e-6)


def test_over_runs_the_strongest_of_noise_is_nothing_and_a_real_one_is_found():
    config, noise = tiny("decoder", layers=2).model.config, np.random.default_rng(0).normal(size=(50, 40, 24))

    def mean_of_first(values):
        strongest = Strongest(config, "neurons", lambda: [values], len(values), 1)
        return strongest.sums(values[:, strongest.parts[:, 1:] @ [12, 1]])[1].total.mean()

    assert abs(np.mean([mean_of_first(one) for one in noise])) < 0.08  # Chosen on all the prompts, it is 0.35.
    assert np.mean([mean_of_first(one - 2 * (np.arange(24) == 7)) for one in noise[:10]]) == pytest.approx(2, abs=0.15)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"other": "ab"}, "line 2: the text has 5 tokens, and the other 2"),
        ({"answer": "xy"}, "line 2: 'xy' is not one token"),
        ({"versus": None}, "line 2: versus is missing"),
        ({"text": 3}, "line 2: text is not a text"),
    ],
)
def test_a_bad_prompt_is_named_by_its_line(heads, change, message, capsys, monkeypatch):
    skip_drawing(monkeypatch)
    assert heads([PROMPTS[0], PROMPTS[1] | change]) == 2
    assert message in capsys.readouterr().err
