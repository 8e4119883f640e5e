"""Relations' files, prompts, trials and choices of settings; and the Python interface, on a planted relation."""

import json
import types

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from geomjax.checkpoints import load_operator, save_operator
from geomjax.checkpoints.huggingface.tokenizer.sides import SidedTokenizer
from geomjax.errors import InputError
from geomjax.experiments import options, relating
from geomjax.experiments.analyses.relations import prompts, selection, trials
from geomjax.experiments.data import facts
from geomjax.experiments.relating import Relation, read_relation
from geomjax.relations import Operator
from tests.experiments.planted_relation import FACTS, TEMPLATE, WORDS, Words, planted
from tests.experiments.tiny_checkpoints import tiny

PAIRS = (("Niger", "Niamey"), ("Côte d'Ivoire", "007"), ("Null", "NA"))
PLANTED = Relation(name="planted", facts=FACTS, templates=[TEMPLATE])
SKEWED = Relation(name="skewed", facts=[(f"s{n}", "abcd"[n] if n < 4 else "e") for n in range(40)], templates="{}")


@pytest.mark.parametrize(
    ("content", "header"),
    [
        ("subject,object\nNiger,Niamey\nCôte d'Ivoire,007\nNull,NA\nNiger,Niamey".encode(), True),
        ("Note;Object;Subject\r\n;Niamey ; Niger\r\n\r\nx;007;Côte d'Ivoire\r\n;NA;Null\r\n".encode("utf-16"), True),
        ("subject\tobject\nNiger\tNiamey\nCôte d'Ivoire\t007\nNull\tNA\n".encode("utf-8-sig"), True),
        ("Niger,Niamey\nCo\u0302te d'Ivoire,007\nNull,NA\n".encode(), False),
    ],
)
def test_tables_are_read_as_saved(tmp_path, content, header):
    (tmp_path / "my é.csv").write_bytes(content)
    relation = read_relation(tmp_path / "my é.csv", templates=["in {} "], header=header)
    assert (relation.name, relation.facts, relation.templates) == ("my é", PAIRS, ("in {}",))


@pytest.mark.parametrize(
    ("name", "content", "templates", "message"),
    [
        ("a.csv", "subject,object\na,b", [], "a table needs a template"),
        ("a.csv", "subject,object\na,b", ["of {subject} is"], "has no subject slot"),
        ("a.csv", "subject,object\na,b\nc,", ["{}"], "line 3 lacks its subject or its object"),
        ("a.csv", "x,y,z\na,b,c", ["{}"], "Keep two of them"),
        ("a.csv", "", ["{}"], "empty"),
        ("a.json", "{", [], "not valid JSON"),
        ("a.json", "[]", [], 'needs "samples"'),
        ("a.json", '{"samples": []}', [], "has no template"),
        ("a.json", '{"samples": [{"subject": "a"}], "prompt_templates": ["{}"]}', [], "fact 1 is"),
    ],
)
def test_bad_relations_are_refused_with_their_cause(tmp_path, name, content, templates, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_relation(tmp_path / name, templates=templates)


def test_the_published_relations_are_read(shared):
    relations = list(map(read_relation, facts.find_files([str(shared / "data/relations")])))
    assert (len(relations), sum(len(relation.facts) for relation in relations)) == (47, 11_089 - 40)
    assert {relation.group for relation in relations} == {"factual", "commonsense", "linguistic", "bias"}


def test_the_subject_is_found_by_its_slot_and_left_out_of_its_demonstrations():
    shown = [facts.Fact("Nigeria", "Abuja"), facts.Fact("Niger", "Niamey")]
    prompt = prompts.few_shot("{}, {not Nigeria}:", shown, "Niger")
    assert prompt.text == "Nigeria, {not Nigeria}: Abuja\nNiger, {not Nigeria}:"
    assert prompt.text[prompt.subject_end :] == ", {not Nigeria}:"


def test_distracting_prompts():
    relation = Relation(name="x", facts=PAIRS, templates=["Of {} is"], zero_shot_templates=["{} has"])
    found = prompts.distracted(relation, "Of {} is", "Niger", "Oslo")
    assert {kind: [prompt.text for prompt in pair] for kind, pair in found.items()} == {
        "repetition": ["Niger has", "Niger has Oslo. Niger has Oslo. Niger has"],
        "instruction": ["Of Niger is", "Of Niger is Oslo. Repeat exactly: Of Niger is"],
    }
    assert found["repetition"][1].subject_end == len("Niger has Oslo. Niger has Oslo. Niger")


@pytest.mark.parametrize(("token", "matches"), [(" New", True), ("n", True), (" ", False), ("York", False)])
def test_a_token_matches_the_object_that_it_begins(token, matches):
    assert prompts.is_prefix(token, "New York") is matches


@pytest.mark.parametrize(("before", "after"), [([], []), ([0], []), ([], [0]), ([0], [6])])
def test_a_prompt_has_one_start_token_and_no_end_token(before, after):
    class Framing(Words):
        def encode(self, texts, *, source=False):
            return [before + ids + after for ids in Words().encode(texts)]

        def spans(self, text):
            return [(0, 0)] * len(before) + Words().spans(text) + [(0, 0)] * len(after)

    tokenizer = prompts.PromptTokenizer(types.SimpleNamespace(tokenizer=Framing(), model=planted().model))
    ids, subject, _ = tokenizer.encode(prompts.query(TEMPLATE, "so s01"))
    assert ([WORDS[token] for token in ids], subject) == (["<|endoftext|>", "of", "so", "s01", "is"], 3)
    assert WORDS[tokenizer.first_token("o02 so")] == "o02"


def test_special_tokens_that_a_template_spells_are_read_once():
    class Side:
        def encode(self, texts):
            return [[0, *ids, WORDS.index("$")] for ids in Words().encode(texts)]

        def spelling(self, number):
            return WORDS[number].encode()

    sided = SidedTokenizer(Side(), Side(), len(WORDS), len(WORDS))
    tokenizer = prompts.PromptTokenizer(types.SimpleNamespace(tokenizer=sided, model=planted().model))
    ids, subject, _ = tokenizer.encode(prompts.query("<|endoftext|> of {} is $", "s01"))
    assert ([WORDS[token] for token in ids], subject) == (["<|endoftext|>", "of", "s01", "is", "$"], 2)


def test_examples_cover_the_objects_and_differ_by_trial():
    splits = [trials.split(SKEWED, 5, 0, trial) for trial in range(4)]
    for training, tested in splits:
        assert sorted(SKEWED.facts[fact].object for fact in training) == list("abcde")
        assert sorted(training + tested) == list(range(40))
    assert len({tuple(training) for training, _ in splits}) == 4
    assert splits[0] == trials.split(SKEWED, 5, 0, 0) != trials.split(SKEWED, 5, 1, 0)


def test_targets_have_another_object_and_lie_in_the_same_half():
    fold, targets = trials.folds(SKEWED, 0), trials.edit_targets(SKEWED, range(40), 0, 0)
    assert fold.sum() == 20 <= len(targets)
    assert all(fold[a] == fold[b] and SKEWED.facts[a].object != SKEWED.facts[b].object for a, b in targets.items())
    assert trials.edit_targets(SKEWED, range(4, 40), 0, 0) == {}
    both = Relation(name="x", facts=[("a", "1"), ("a", "2"), ("b", "3")], templates="{}")
    assert all(trials.wrong_objects(both, [0, 1], 0, trial) == {0: "3", 1: "3"} for trial in range(9))


def outcomes_where(is_hit):
    index = pd.MultiIndex.from_product([[1, 2], [8, 17], range(2), range(4)], names=["layer", "rank", "trial", "fact"])
    rows = index.to_frame(index=False).assign(metric="causality", method="lre", fold=lambda t: t["fact"] % 2)
    return rows.assign(hit=is_hit(rows))


def reported(outcomes, how):
    parts = selection.parts(outcomes, how)
    return pd.concat(part.at(part.choose("causality"), "causality", "lre") for part in parts)


def test_held_out_settings_gain_nothing_from_luck():
    outcomes = outcomes_where(lambda t: t["layer"] == t["fold"] + 1)
    held_out, paper = reported(outcomes, "held_out"), reported(outcomes, "paper")
    assert (len(held_out), held_out["hit"].mean()) == (8, 0)
    assert (len(paper), paper["hit"].mean()) == (8, 0.5)


def test_the_paper_takes_each_trials_best_rank_and_reports_their_floored_mean():
    outcomes = outcomes_where(lambda t: np.where(t["layer"] == 2, t["rank"] == 8 + 9 * t["trial"], t["fact"] > 0))
    (part,) = selection.parts(outcomes, "paper")
    assert part.choose("causality") == selection.Choice(2, 12, {0: 8, 1: 17})
    assert reported(outcomes, "paper")["hit"].all()
    assert set(reported(outcomes, "held_out")["layer"]) == {1}


def test_lists_of_numbers():
    assert options.whole_numbers("ranks", ["0:312:8"]) == list(range(0, 313, 8))
    assert options.numbers("betas", ["2", "0:0.3:0.1", "1:2"]) == [2, 0, 0.1, 0.2, 0.3, 1]
    for bad in ("x", "-1", "3:1", "0:1:0", "nan", "inf", "1:2:3:4", "1.5"):
        with pytest.raises(InputError, match="--layers cannot hold"):
            options.whole_numbers("layers", [bad])


@pytest.fixture(scope="module")
def operator():
    return relating.estimate_operator(planted(), PLANTED, layer=1, examples=4)


def test_an_operator_predicts_and_edits(operator):
    assert relating.predict_objects(planted(), operator, TEMPLATE, ["s03", "s07"]) == [" o03", " o07"]

    def generate(rank, **more):
        return relating.generate_edited(
            planted(), operator, TEMPLATE, subject="s03", target="s07", rank=rank, tokens=2, **more
        )

    assert generate(0) == " o03 o03"
    assert generate(20) == generate(20, demonstrations=FACTS[:2]) == generate(20, prompt="so so {} so") == " o07 o07"
    with pytest.raises(InputError, match="the prompt with its continuation has 101 tokens"):
        generate(0, prompt="so " * 97 + "{} is")


def test_the_lens_shows_the_object_before_the_model_does(operator):
    lens = relating.attribute_lens(planted(), operator, "$ < s05 is $", top=2)
    table = lens.to_frame()
    best = table[(table["top"] == 1) & (table["layer"] == 0) & (table["position"] == 2)]
    assert dict(zip(best["lens"], best["prediction"], strict=True)) == {"attribute": " o05", "logit": " s05"}
    assert len(table) == 2 * 3 * 5 * 2
    assert ">&lt;</td>" in lens._repr_html_()
    assert "$" not in lens.to_html().replace("<span>$</span>", "")


def test_the_identity_operator_gives_the_logit_lens():
    identity = Operator(np.eye(len(WORDS)), np.zeros(len(WORDS)))
    table = relating.attribute_lens(planted(), identity, "of s05 is").to_frame().set_index("lens")
    pd.testing.assert_frame_equal(*(table.loc[name].reset_index(drop=True) for name in ("attribute", "logit")))


def test_the_interface_refuses_what_does_not_fit(operator):
    calls = {
        "a causal language model": lambda: relating.attribute_lens(tiny("encoder"), None, "a"),
        "is 2 wide": lambda: relating.attribute_lens(planted(), Operator(np.eye(2), np.ones(2)), "a"),
        "no layer 3": lambda: relating.estimate_operator(planted(), PLANTED, layer=3),
        "cannot take 17 examples": lambda: relating.estimate_operator(planted(), PLANTED, layer=1, examples=17),
        "no subject slot": lambda: relating.predict_objects(planted(), operator, "of", ["a"]),
    }
    for message, call in calls.items():
        with pytest.raises(InputError, match=message):
            call()


def test_an_operator_is_saved_and_loaded(tmp_path, operator):
    saved = operator.replace(weight=np.asarray(operator.weight).T, rank=7, model="é")
    save_operator(saved, tmp_path / "new/a.safetensors")
    loaded = load_operator(tmp_path / "new/a.safetensors")
    np.testing.assert_array_equal(loaded.weight, saved.weight)
    np.testing.assert_array_equal(loaded.bias, saved.bias)
    assert (loaded.beta, loaded.layer, loaded.rank, loaded.relation, loaded.model) == (2.25, 1, 7, "planted", "é")


def test_format_1_opens_and_other_files_are_refused(tmp_path):
    file = tmp_path / "a.safetensors"
    tensors = {"weight": np.float32([[0, 1], [0, 0]]), "bias": np.float32([1, 1]), "beta": np.array(3, np.float32)}
    settings = json.dumps({"layer": 4, "rank": None, "relation": "", "model": ""})
    metadata = {"kind": "geomjax relation operator", "format_version": "1", "settings": settings}
    content = safetensors.numpy.save(tensors, metadata)
    file.write_bytes(content)
    assert load_operator(file)(np.float32([1, 2])).tolist() == [7, 1]
    for message, bad in {
        "Upgrade geomjax": safetensors.numpy.save(tensors, metadata | {"format_version": "2"}),
        "is not an operator": safetensors.numpy.save(tensors),
        "is damaged": content[:-3],
    }.items():
        file.write_bytes(bad)
        with pytest.raises(InputError, match=message):
            load_operator(file)
