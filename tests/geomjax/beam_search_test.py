import dataclasses
import functools
import itertools
import re

import jax
import numpy as np
import pytest
import scipy.special

from geomjax.beam_search import Search, _top_continuations, beam_search
from geomjax.interventions import Replace, chain
from geomjax.models import Batch, Tokens
from geomjax.models.trained_under import under
from tests.tiny_models import SOURCES, random_model

START, END = 2, 0
search_compiled = jax.jit(beam_search, static_argnums=(0, 3))


def at_many_sites(config):
    return chain(
        Replace.of("heads", config, layers=1, heads=[0, 1], stack="encoder"),
        Replace.of("keys", config, layers=1, positions=1),
        Replace.of("queries", config, layers=2, heads=1),
        Replace.of("weights", config, layers=3, heads=2),
        Replace.of("cross_heads", config, layers=1, heads=3),
        Replace.of("cross_values", config, layers=2, positions=-1),
        Replace.of("neurons", config, layers=3, positions=2),
    )


@pytest.mark.parametrize(
    ("name", "is_edited"),
    [("post-norm translator", False), ("pre-norm translator", False), ("post-norm translator", True)],
)
def test_a_beam_that_holds_everything_finds_the_best_of_all_sequences(name, is_edited):
    words, longest = (3, 4, 5), 4
    banned = tuple(set(range(19)) - {END, *words})
    search = Search(start_id=START, end_id=END, max_length=longest, beam_size=36, banned_ids=banned)
    every = [[*row, END] for length in range(longest) for row in itertools.product(words, repeat=length)]
    labels, lengths = Tokens.pad(every), np.array([len(row) for row in every])
    for seed in range(3):
        model, params = random_model(name, seed=seed)
        edit = at_many_sites(model.config) if is_edited else None
        found = search_compiled(model, under(params, edit) if edit else params, Tokens.pad(SOURCES), search)
        for row, source in enumerate(SOURCES):
            batch = Batch(Tokens.pad([[START, *ids[:-1]] for ids in every]), Tokens.pad([source] * len(every)))
            chances = np.asarray(jax.nn.log_softmax(jax.jit(model.apply)(params, batch, intervention=edit).logits))
            chosen = np.take_along_axis(chances, labels.ids[..., None], -1)[..., 0] * labels.mask
            scores = chosen[:, : longest - 1].sum(-1) / lengths  # The forced end token is certain.
            assert found.ids[row, : found.lengths[row]].tolist() == every[scores.argmax()]
            assert float(found.scores[row]) == pytest.approx(scores.max(), abs=1e-5)


def test_a_translation_depends_on_its_own_row_and_limit_only():
    model, params = random_model("post-norm translator")
    search = Search(start_id=START, end_id=END, max_length=9, beam_size=3)
    together = search_compiled(model, params, Tokens.pad(SOURCES, (3, 8)), search, np.array([5, 9, 9]))
    alone = search_compiled(model, params, Tokens.pad(SOURCES[:1]), dataclasses.replace(search, max_length=5))
    assert together.ids[0, :5].tolist() == alone.ids[0].tolist()
    assert together.lengths[0] == alone.lengths[0]
    assert together.lengths[2] == 0


def test_a_banned_token_is_never_generated():
    model, params = random_model("post-norm translator")
    params["params"]["head"]["bias"][START] = 50
    search = Search(start_id=START, end_id=END, max_length=5, banned_ids=(START,))
    assert START not in search_compiled(model, params, Tokens.pad(SOURCES), search).ids.ravel()


@pytest.mark.parametrize("vocabulary", [5, 128, 1000])
def test_the_search_by_blocks_finds_what_a_full_sort_does(vocabulary):
    generator = np.random.default_rng(0)
    logits = generator.normal(size=(6, 3, vocabulary)).round(1).astype(np.float32)  # With ties.
    logits[0, 1, -5:] += 9  # All in the last, short block.
    so_far = -generator.random((6, 3), np.float32)
    search = Search(start_id=START, end_id=END, max_length=5, banned_ids=(1,))
    found, beam, token = jax.jit(_top_continuations, static_argnums=(2, 3))(so_far, logits, 6, search)
    totals = so_far[..., None] + scipy.special.log_softmax(logits.astype(float), -1)
    totals[..., 1] = -np.inf
    best = np.argsort(-totals.reshape(6, -1), kind="stable")[:, :6]
    np.testing.assert_array_equal(beam * vocabulary + token, best)
    np.testing.assert_allclose(found, np.take_along_axis(totals.reshape(6, -1), best, 1), atol=1e-5)


def loops_with_a_traced_count(lowered):
    """The condition of any other loop compares its counter with a constant."""
    conditions = re.findall(r"stablehlo\.while.*\n\s*cond \{\n((?:.*\n)*?)\s*\} do \{", lowered.as_text())
    fixed = r"\s*(%\w+) = stablehlo.constant .*\n.* = stablehlo.compare +LT, %\w+, \1,.*\n\s*stablehlo.return .*\n"
    return sum(not re.fullmatch(fixed, condition) for condition in conditions)


@pytest.mark.parametrize("name", ["post-norm translator", "pre-norm translator"])
def test_attention_has_no_loop_with_a_traced_count_on_an_accelerator_and_finds_the_same(name, monkeypatch):
    model, params = random_model(name)
    search = Search(start_id=START, end_id=END, max_length=20, beam_size=3, banned_ids=(END,))
    arguments = (model, params, Tokens.pad([[*range(1, 19)], *SOURCES]), search)  # Both caches take several pages.
    traced = search_compiled.trace(*arguments)
    counts = [loops_with_a_traced_count(traced.lower(lowering_platforms=(one,))) for one in ("cuda", "tpu", "cpu")]
    assert counts == [1, 1, 3]  # The search itself; on a CPU, also self- and cross-attention over the pages in use.

    by_page = search_compiled(*arguments)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    at_once = jax.jit(lambda: beam_search(*arguments))()
    np.testing.assert_array_equal(at_once.ids, by_page.ids)
    np.testing.assert_allclose(at_once.scores, by_page.scores, atol=1e-5)


def searched_plainly(chances_after, width, longest, narrows):
    """The best translation, by a search that stops once `width` have ended. If it `narrows`, each takes up a place."""
    beams, ended = [(0.0, [])], []
    while beams and len(ended) < width:
        places = width - narrows * len(ended)
        if len(beams[0][1]) + 1 == longest:
            candidates = [(total, [*ids, END]) for total, ids in beams]
        else:
            candidates = [(total + p, [*ids, n]) for total, ids in beams for n, p in enumerate(chances_after(ids))]
        candidates.sort(reverse=True)
        ended += [(total / len(ids), ids) for total, ids in candidates[:places] if ids[-1] == END]
        beams = [one for one in (candidates[:places] if narrows else candidates) if one[1][-1] != END][:width]
    return max(ended)[1]


def test_the_search_stops_as_ctranslate2_or_as_marian_does():
    model, params = random_model("post-norm translator", seed=1)
    params["params"]["head"]["bias"][END] += 1
    sources, longest = np.random.default_rng(0).integers(3, 19, (12, 4)).tolist(), 8
    log_softmax = jax.jit(lambda batch: jax.nn.log_softmax(model.apply(params, batch).logits))

    def chances_after(source, ids):
        batch = Batch(Tokens.pad([[START, *ids]], (1, longest)), Tokens.pad([source]))
        return np.asarray(log_softmax(batch))[0, len(ids)].tolist()

    found = {}
    for rule in (True, "marian"):
        search = Search(start_id=START, end_id=END, max_length=longest, beam_size=3, early_stopping=rule)
        best = jax.device_get(search_compiled(model, params, Tokens.pad(sources), search))
        found[rule] = [ids[:length].tolist() for ids, length in zip(best.ids, best.lengths, strict=True)]
        plainly = [searched_plainly(functools.partial(chances_after, x), 3, longest, rule == "marian") for x in sources]
        assert found[rule] == plainly
    assert found[True] != found["marian"]
