"""Running text is tokenised as a stream."""

import dataclasses
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from geomjax.checkpoints.running_text import RunningText
from geomjax.checkpoints.vocabulary import Vocabulary
from geomjax.experiments.analyses.compress.calibration import draw_calibration
from geomjax.experiments.analyses.evaluate import retrieval
from geomjax.experiments.analyses.evaluate.windows import cut_windows
from geomjax.experiments.data import documents
from geomjax.experiments.data.documents import Documents
from tests.experiments.tiny_language_model import CHECKPOINT, START, TEXT, Ascii

PIECES = RunningText(Vocabulary.train(TEXT.splitlines() * 5, 60))
WORDS = st.sampled_from([*TEXT.split(), " ", " ", " ", "  ", "\n", "\n\n", " \n"])


@pytest.mark.parametrize("tokenizer", [PIECES, Ascii(opening=(START,))])
@given(words=st.lists(WORDS, min_size=30, max_size=200))
def test_chunks_give_the_windows_of_the_whole_text(tokenizer, words):
    model, text = dataclasses.replace(CHECKPOINT, tokenizer=tokenizer), "The cat " + " ".join(words)
    whole = list(cut_windows(model, [text], length=9))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "_CHUNK", 40)
        patch.setattr(documents, "_CONTEXT", 30)
        assert list(cut_windows(model, [text], length=9)) == whole
    assert sum(window.words for window in whole) == len(text.split())


def test_memory_does_not_grow_with_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "_CHUNK", 2**11)

    def peak(copies):
        (tmp_path / "text").write_text(f"{TEXT}\n" * copies)
        text = Documents.read(tmp_path / "text")
        tracemalloc.start()
        windows = cut_windows(CHECKPOINT, text, length=256)
        assert sum(len(window.ids) - window.start for window in windows) == copies * (len(TEXT) + 1) - 2
        retrieval.plant(CHECKPOINT, text, length=200, examples=1, facts=1)
        draw_calibration(CHECKPOINT, "Other words. " * 20, apart_from=[text], length=40, count=2, seed=0)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    small, large = peak(100), peak(2000)
    assert large - small < 0.2 * 1900 * len(TEXT)
