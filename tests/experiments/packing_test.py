import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from geomjax.experiments.inference.packing import fill_batches, row_width


@given(st.lists(st.tuples(st.integers(1, 90), st.integers(1, 90)), max_size=40), st.integers(1, 50), st.booleans())
def test_every_pair_is_laid_out_once_and_whole(pairs, most, alone):
    sides = [[list(range(100 * n, 100 * n + pair[side])) for n, pair in enumerate(pairs)] for side in (0, 1)]
    lengths, seen = np.array(pairs, int).reshape(-1, 2).T, []
    for placement in fill_batches(lengths, lambda left: (3, row_width(int(left[0]))), most=most, alone=alone):
        seen += placement.members.tolist()
        assert len(placement.members) <= most
        assert not (alone and placement.columns.any())
        for side, sentences in enumerate(sides):
            tokens = placement.lay_out([sentences[n] for n in placement.members], source=side == 0)
            for sequence, (n, row) in enumerate(zip(placement.members, placement.rows, strict=True), 1):
                own = tokens.sequences[row] == sequence
                assert tokens.ids[row, own].tolist() == sentences[n]
                assert tokens.positions[row, own].tolist() == list(range(pairs[n][side]))
    assert sorted(seen) == list(range(len(pairs)))
