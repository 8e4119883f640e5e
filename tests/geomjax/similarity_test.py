"""The measures against their textbook definitions, and the matching against planted answers."""

import numpy as np
import pytest
from scipy import linalg
from scipy.spatial import distance

from geomjax import matching, similarity
from geomjax.matching import Matches, Profiles


def related(rows, widths, seed=0):
    generator = np.random.default_rng(seed)
    x = generator.normal(3, 1, (rows, widths[0]))
    return x, x @ generator.normal(size=widths) + 3 * generator.normal(size=(rows, widths[1]))


def unbiased_hsic(x, y):
    """Song et al.'s estimator, from the Gram matrices."""
    n, (k, m) = len(x), (one @ one.T * (1 - np.eye(len(x))) for one in (x, y))
    return (np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)) / (n * (n - 3))


@pytest.mark.parametrize("rows", [9, 60])
def test_cka_is_that_of_the_gram_matrices(rows):
    x, y = related(rows, (12, 20))
    expected = unbiased_hsic(x, y) / np.sqrt(unbiased_hsic(x, x) * unbiased_hsic(y, y))
    assert similarity.cka(x, y) == pytest.approx(expected, abs=1e-9)


def test_independent_square_noise_has_no_cka():
    assert abs(similarity.cka(*np.random.default_rng(0).normal(size=(2, 200, 200)))) < 0.03


@pytest.mark.parametrize("rows", [9, 60])
def test_procrustes_is_scipys(rows):
    x, y = related(rows, (12, 12))
    a, b = ((one - one.mean(0)) / np.linalg.norm(one - one.mean(0)) for one in (x, y))
    assert similarity.procrustes(x, y) == pytest.approx(linalg.orthogonal_procrustes(a, b)[1], abs=1e-9)


def test_unrelated_tables_are_alike_only_out_of_context():
    generator = np.random.default_rng(0)
    types = generator.integers(5, size=300)
    x, y = generator.normal(size=(2, 5, 40))[:, types] + 0.1 * generator.normal(size=(2, 300, 40))
    assert similarity.cka(x, y) > 0.85
    assert abs(similarity.cka(similarity.in_context(x, types), similarity.in_context(y, types))) < 0.03


def test_vectors_that_do_not_vary_have_no_score():
    x, _ = related(30, (4, 4))
    types = np.arange(30) % 3
    assert np.isnan([similarity.cka(x, np.zeros((30, 4))), similarity.procrustes(x, 1 + 1e-8 * x)]).all()
    assert np.isnan(similarity.cka(x, similarity.in_context(x[types], types)))


def test_neighbours_are_the_nearest_of_other_types():
    (x, y), types = related(50, (6, 8)), np.arange(50) % 7

    def nearest(vectors, row):
        others = [n for n in range(50) if types[n] != types[row]]
        return set(sorted(others, key=lambda n: distance.cosine(vectors[row], vectors[n]))[:10])

    expected = np.mean([len(nearest(x, row) & nearest(y, row)) / 10 for row in range(50)])
    found = similarity.shared_neighbours(*(similarity.nearest_neighbours(one, types) for one in (x, y)))
    assert found == pytest.approx(expected)


def test_divergence_is_scipys():
    p, q = np.random.default_rng(0).dirichlet(np.ones(9), (2, 5))
    assert similarity.divergence(p, q) == pytest.approx(np.mean(distance.jensenshannon(p, q, 2, axis=1) ** 2))
    assert similarity.divergence(np.eye(2), np.eye(2)[::-1]) == 1


def test_matches_are_scored_on_the_half_that_did_not_choose_them():
    x, y = np.random.default_rng(0).normal(size=(2, 2, 30, 200))
    found = matching.match(Profiles.of(*x), Profiles.of(*y))
    expected = [np.corrcoef(x[1, :, a], y[1, :, b])[0, 1] for a, b in zip(found.units, found.partners, strict=True)]
    np.testing.assert_allclose(found.scores, expected, atol=1e-5)
    assert abs(found.scores.mean()) < 0.05  # On the half that chose them, it is about 0.45.


def test_a_dead_neuron_scores_nothing():
    x = np.random.default_rng(0).normal(size=(2, 30, 3)) * [1, 0, 1]
    np.testing.assert_allclose(matching.match(Profiles.of(*x), Profiles.of(*x)).scores, [1, 0, 1], atol=1e-6)


def test_universality_counts_a_run_on_either_side_of_a_pair():
    def matches(partners, scores):
        return Matches(np.arange(2), np.array(partners), np.array(scores))

    pairs = {("a", "b"): matches([1, 0], [0.9, 0.1]), ("b", "c"): matches([0, 1], [0.6, 0.7])}
    score, share = matching.universality(pairs, dict.fromkeys(pairs, 0.5), "b", 2)
    np.testing.assert_allclose([score, share], [[0.35, 0.8], [0.5, 1]])
