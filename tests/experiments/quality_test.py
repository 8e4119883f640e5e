import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sacrebleu.metrics import BLEU, CHRF

from geomjax.experiments.analyses.translation.quality import score, tokenizer_for

TEXTS = ["the cat sat on the mat", "a dog ran all the way home"]


def test_each_hypothesis_meets_its_own_reference():
    assert score(TEXTS, TEXTS).corpus == pytest.approx({"bleu": 100, "chrf": 100})
    assert score(TEXTS, TEXTS[::-1]).corpus["bleu"] < 10
    assert "nrefs:1" in score(TEXTS, TEXTS).signatures["bleu"]


@pytest.mark.parametrize(("references", "error"), [([[text] for text in TEXTS], TypeError), ([TEXTS], ValueError)])
def test_nested_references_are_refused(references, error):
    with pytest.raises(error):
        score(TEXTS, references)


@pytest.mark.parametrize(
    ("references", "tokenizer"),
    [
        (["对，我今天要喝茶！", "我喜欢用 Python 写程序。"], "zh"),
        (["私は毎日お茶を飲みます。", "明日東京へ行く。"], "char"),
        (["วันนี้ฉันจะดื่มชา", "เขาชอบอ่านหนังสือ"], "char"),
        (["ខ្ញុំចង់ផឹកតែ", "ຂ້ອຍມັກກິນເຂົ້າ"], "char"),
        (["나는 오늘 차를 마실 것이다 .", "आज मैं चाय पिऊँगा ।", "Сегодня я буду пить чай."], "13a"),
        ([*TEXTS, "the word 茶 means tea, and 猫 a cat"], "13a"),
        ([*TEXTS, "对，我今天要喝茶！"], "zh"),
    ],
)
def test_a_perfect_translation_scores_100_in_any_script(references, tokenizer):
    assert tokenizer_for(references) == tokenizer
    scores = score(references, references, tokenizer)
    assert scores.corpus == pytest.approx({"bleu": 100, "chrf": 100})
    assert f"tok:{tokenizer}" in scores.signatures["bleu"]
    assert all(
        0 < bleu < 100 for bleu in score([text[:-3] for text in references], references, tokenizer).sentences["bleu"]
    )


_TEXT = st.lists(st.sampled_from([*"ab .,(-1茶\u00a0\n𝄞", " a", " the ", " cat ", "&amp;"]), max_size=14).map("".join)


@given(
    st.lists(st.tuples(_TEXT, _TEXT, _TEXT), min_size=1, max_size=5),
    st.sampled_from(["13a", "intl", "zh", "char", "none"]),
)
@settings(max_examples=150)
def test_scores_are_exactly_those_of_sacrebleu(parts, tokenizer):
    hypotheses = [own + common + common for own, _, common in parts]
    references = [common + own for _, own, common in parts]
    found = score(hypotheses, references, tokenizer)
    for name, of_corpus, of_sentence in (
        ("bleu", BLEU(force=True, tokenize=tokenizer), BLEU(effective_order=True, tokenize=tokenizer)),
        ("chrf", CHRF(word_order=2), CHRF(word_order=2)),
    ):
        assert found.corpus[name] == of_corpus.corpus_score(hypotheses, [references]).score
        assert found.signatures[name] == str(of_corpus.get_signature())
        pairs = zip(hypotheses, references, strict=True)
        assert found.sentences[name] == [of_sentence.sentence_score(h, [r]).score for h, r in pairs]
