import pytest

from geomjax.experiments.studying.quality import score

TEXTS = ["the cat sat on the mat", "a dog ran all the way home"]


def test_each_hypothesis_meets_its_own_reference():
    assert score(TEXTS, TEXTS).corpus == pytest.approx({"bleu": 100, "chrf": 100})
    assert score(TEXTS, TEXTS[::-1]).corpus["bleu"] < 10
    assert "nrefs:1" in score(TEXTS, TEXTS).signatures["bleu"]


@pytest.mark.parametrize(("references", "error"), [([[text] for text in TEXTS], TypeError), ([TEXTS], ValueError)])
def test_nested_references_are_refused(references, error):
    with pytest.raises(error):
        score(TEXTS, references)
