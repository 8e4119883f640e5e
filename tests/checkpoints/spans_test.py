"""Tokens found in their text. tests/parity holds the same against transformers' offsets."""

import pytest

from geomjax.checkpoints.bundle import token_spans
from geomjax.checkpoints.spans import align
from geomjax.checkpoints.vocabulary import Vocabulary, VocabularyPair
from geomjax.errors import InputError


@pytest.mark.parametrize(
    ("text", "spellings", "expected"),
    [
        ("Éloïse ran", [b"elo", b"ise", b"ran"], ["Élo", "ïse", "ran"]),
        ("cafe\u0301 a\u200bb", [b"cafe", b"ab"], ["cafe\u0301", "a\u200bb"]),
        ("a é", [b"a", b" \xc3", b"\xa9"], ["a", "é", "é"]),
        ("x☃a a ☃", [None, b"a", None], ["x☃a", "a", "☃"]),
        ("a  b", [b" ", b"a", b" ", b" b"], ["", "a", " ", "b"]),
        ("ﬁne “so”", [b" fine", b' "', b"so", b'"'], ["ﬁne", "“", "so", "”"]),
        ("", [], []),
    ],
)
def test_alignment(text, spellings, expected):
    assert [text[start:end] for start, end in align(text, spellings)] == expected


def test_our_own_vocabularies():
    side = Vocabulary.train(["the cat sat on the mat", "a hat"] * 5, 30)
    text = "the ☃ cat"
    spans = token_spans(VocabularyPair(side, side), text)
    assert len(spans) == len(side.encode([text])[0])
    assert spans[-1] == (0, 0)
    assert "".join(text[start:end].strip() for start, end in spans) == "the☃cat"


def test_a_tokenizer_without_spans_is_told_what_to_add():
    with pytest.raises(InputError, match="method spans"):
        token_spans(object(), "text")
