import dataclasses

import pytest

from geomjax.beam_search import beam_search
from geomjax.checkpoints import load_pretrained
from geomjax.models import Tokens
from tests.golden_tables import assert_table_agrees


@pytest.fixture(scope="module")
def marian(shared):
    return load_pretrained(shared / "golden/marian-rus-eng")


@pytest.fixture(scope="module")
def sides(shared):
    lines = (shared / "golden/pairs.tsv").read_text("utf-8").splitlines()
    return [list(side) for side in zip(*(line.split("\t") for line in lines), strict=True)]


@pytest.mark.parametrize("scheme", ["sublayer", "tokenwise"])
def test_indicators_agree_with_an_independent_implementation(shared, marian, sides, scheme):
    assert_table_agrees(marian, shared / f"golden/marian-{scheme}.csv", scheme, sides[1], sides[0])


def test_beam_search_gives_the_translations_of_transformers(shared, marian, sides):
    source = Tokens.pad(marian.tokenizer.encode(sides[0], source=True))
    best = beam_search(marian.model, marian.params, source, dataclasses.replace(marian.search, max_length=48))
    found = [marian.tokenizer.decode(ids[:n]) for ids, n in zip(best.ids.tolist(), best.lengths, strict=True)]
    assert found == (shared / "golden/marian-beam4.txt").read_text("utf-8").splitlines()
