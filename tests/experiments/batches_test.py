from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from geomjax.checkpoints.study import Run
from geomjax.checkpoints.vocabulary import PAD_ID, UNKNOWN_ID, Vocabulary
from geomjax.errors import InputError
from geomjax.experiments.training.sampling import DataOrder, stream_key
from geomjax.experiments.training.settings import STREAMS
from geomjax.experiments.training.translation import batches
from geomjax.experiments.training.translation.batches import Batches, first_fit
from geomjax.experiments.training.translation.settings import TranslationOptions
from geomjax.experiments.training.translation.token_store import Side, TokenStore
from tests.feeds import batches_of

KEY = stream_key(Run("task", 0), "order", STREAMS)


def store_of(lengths):
    """Every token of pair i is 1000 + 100 i + its position."""

    def side(lengths):
        ids = np.concatenate(
            [1000 + 100 * pair + np.arange(length, dtype=np.int32) for pair, length in enumerate(lengths)]
        )
        return Side(ids, np.cumsum([0, *lengths]))

    source, target = zip(*lengths, strict=True)
    return TokenStore(side(source), side(target), (len(lengths),), {}, (max(source), max(target)))


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 20)), min_size=1, max_size=30), st.integers(3, 90))
@pytest.mark.parametrize("on_device", [True, False])
def test_packing_keeps_every_pair_whole_and_together(on_device, lengths, step):
    runs, stores = [Run("task", 0), Run("task", 1)], {"other": store_of([(1, 1)]), "task": store_of(lengths)}
    with mock.patch.object(batches, "stays_on_device", return_value=on_device):
        feed = Batches(runs, stores, TranslationOptions(batch_size=7), row_multiple=2)
    examples = batches_of(feed, range(step - 2, step + 1))[-1]
    source, target = examples.batch.source, examples.batch.tokens
    assert source.ids.shape[1] % 2 == 0
    for index, run in enumerate(runs):
        drawn = DataOrder(stream_key(run, "order", STREAMS), [len(lengths)], 5).of_steps(range(step, step + 1), 7)[0]
        pairs = [(source.ids[index][source.sequences[index] == number][0] - 1000) // 100 for number in range(1, 8)]
        assert sorted(pairs) == sorted(drawn)
        for number, pair in enumerate(pairs, 1):
            left, right = source.sequences[index] == number, target.sequences[index] == number
            expected = [list(1000 + 100 * pair + np.arange(length)) for length in lengths[pair]]
            assert source.ids[index][left].tolist() == expected[0]
            assert examples.labels[index][right].tolist() == expected[1]
            assert target.ids[index][right].tolist() == [PAD_ID, *expected[1][:-1]]
            assert target.positions[index][right].tolist() == list(range(lengths[pair][1]))
            assert len({*left.nonzero()[0], *right.nonzero()[0]}) == 1


@given(st.lists(st.tuples(st.integers(1, 16), st.integers(1, 300)), min_size=1, max_size=40))
def test_each_pair_takes_the_first_row_with_room(lengths):
    def plainly(pairs):
        free = []
        for source, target in pairs:
            free.append([16, 300])
            row = next(n for n, room in enumerate(free) if room[0] >= source and room[1] >= target)
            free[row] = [free[row][0] - source, free[row][1] - target]
            yield row

    both = [lengths, lengths[::-1]]
    assert first_fit(np.array(both).swapaxes(1, 2), (16, 300)).tolist() == [list(plainly(one)) for one in both]


def test_an_epoch_holds_each_pair_once_and_steps_need_no_history():
    order = DataOrder(KEY, [60], 5)
    drawn = np.concatenate([order.of_steps(range(step, step + 1), 8)[0] for step in range(1, 16)])
    assert sorted(drawn[:60]) == sorted(drawn[60:]) == list(range(60))
    assert drawn[:60].tolist() != drawn[60:].tolist()
    assert DataOrder(KEY, [60], 5).of_steps(range(8, 9), 8)[0].tolist() == drawn[56:64].tolist()


@pytest.mark.parametrize(("temperature", "share"), [(1, 0.1), (2, 0.25), (1000, 0.5)])
def test_temperature_raises_the_share_of_a_small_file(temperature, share):
    assert (DataOrder(KEY, [100, 900], temperature).of_steps(range(1, 2), 3000)[0] < 100).mean() == pytest.approx(
        share, abs=0.002
    )


@pytest.mark.parametrize("varied", STREAMS)
def test_only_the_varied_stream_differs_between_seeds(varied):
    def keys(task, seed):
        return {stream: tuple(stream_key(Run(task, seed), stream, [varied])) for stream in STREAMS}

    assert [stream for stream in STREAMS if keys("a", 0)[stream] != keys("a", 1)[stream]] == [varied]
    assert len({*keys("a", 0).values(), *keys("b", 0).values()}) == 6


def test_a_script_with_more_characters_than_pieces_is_spelt_in_bytes():
    rare = [chr(0x4E00 + number) for number in range(600)]
    vocabulary = Vocabulary.train(["the cat sat on the mat"] * 2000 + rare, 400)
    (ids,) = vocabulary.encode([f"cat {rare[-1]}"])
    assert UNKNOWN_ID not in ids
    assert vocabulary.decode(ids) == f"cat {rare[-1]}"
    with pytest.raises(InputError, match="too few for 600 characters: ask for 1200"):
        Vocabulary.train(rare, 400)
