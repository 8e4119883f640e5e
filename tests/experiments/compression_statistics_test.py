"""The correlations of `geomjax compress`, against SciPy, and the choice of calibration text."""

import numpy as np
import pytest
import scipy.stats

from geomjax.errors import InputError
from geomjax.experiments.analyses.compress import calibration
from geomjax.experiments.analyses.compress.correlations import PARTS, Sums, correlate_parts
from tests.experiments.tiny_checkpoints import tiny

UNITS, MODELS = 40, 9


def planted(models=MODELS):
    """The loss follows the perpendicular part, and the parallel part goes its own way. Units differ in size."""
    generator = np.random.default_rng(0)
    counts = np.repeat(generator.integers(5, 20, (UNITS, 1)), models, 1).astype(float)

    def noisy(means, spread):
        return counts * means * np.exp(spread * generator.normal(size=(UNITS, models)))

    perpendicular, parallel = np.geomspace(0.1, 0.5, models), generator.uniform(0.01, 0.2, models)
    parts = [noisy(parallel, 0.1), noisy(perpendicular, 0.1)]
    losses = noisy(perpendicular**2 * np.exp(0.4 * generator.normal(size=models)), 0.5)
    return Sums("windows", np.stack([*parts, np.hypot(*parts)], 1), counts, losses, counts)


def points(sums, units=slice(None)):
    errors = sums.errors[units].sum(0) / sums.error_counts[units].sum(0)
    return dict(zip(PARTS, errors, strict=True)), sums.losses[units].sum(0) / sums.loss_counts[units].sum(0)


def by_scipy(errors, loss, transform):
    x, y = {part: transform(error) for part, error in errors.items()}, transform(loss)
    found = {part: scipy.stats.pearsonr(x[part], y)[0] for part in PARTS}
    left = [one - np.polyval(np.polyfit(x["total"], one, 1), x["total"]) for one in (x["parallel"], y)]
    found["parallel given total"] = scipy.stats.pearsonr(*left)[0]
    return found | {f"perpendicular less {part}": found["perpendicular"] - found[part] for part in PARTS[::2]}


@pytest.fixture(scope="module")
def table():
    return correlate_parts(planted()).set_index(["coefficient", "over", "statistic"]).sort_index()


@pytest.mark.parametrize("over", ["models", "windows"])
@pytest.mark.parametrize(
    ("coefficient", "transform"), [("spearman", scipy.stats.rankdata), ("pearson_of_logs", np.log)]
)
def test_estimates_match_scipy(table, coefficient, transform, over):
    found = table.loc[coefficient, over]
    assert found["estimate"].to_dict() == pytest.approx(by_scipy(*points(planted()), transform))
    assert set(found["n_units"]) == {MODELS if over == "models" else UNITS}


def test_intervals_over_text_draw_errors_and_losses_together(table):
    sums, generator = planted(), np.random.default_rng(1)
    drawn = [by_scipy(*points(sums, generator.integers(UNITS, size=UNITS)), np.log) for _ in range(500)]
    t = scipy.stats.t.ppf(0.975, UNITS - 1) * np.sqrt(UNITS / (UNITS - 1))
    for statistic, scale in [("total", np.arctanh), ("perpendicular less parallel", np.asarray)]:
        row = table.loc["pearson_of_logs", "windows", statistic]
        expected = t * np.std(scale([one[statistic] for one in drawn]))
        assert (scale(row["high"]) - scale(row["low"])) / 2 == pytest.approx(expected, rel=0.1)


def test_a_difference_over_models_draws_both_correlations_together(table):
    (errors, loss), generator = points(planted()), np.random.default_rng(1)
    draws = generator.integers(MODELS, size=(4000, MODELS))
    perpendicular, total = (
        scipy.stats.pearsonr(np.log(errors[part])[draws], np.log(loss)[draws], axis=1)[0] for part in PARTS[1:]
    )
    expected = scipy.stats.t.ppf(0.975, MODELS - 1) * np.sqrt(MODELS / (MODELS - 1)) * np.std(perpendicular - total)
    row = table.loc["pearson_of_logs", "models", "perpendicular less total"]
    assert (row["high"] - row["low"]) / 2 == pytest.approx(expected, rel=0.15)


def test_few_models_get_no_interval_over_models_and_a_gain_has_no_logarithm():
    sums = planted(4)
    sums.losses[:, 0] *= -1
    table = correlate_parts(sums)
    over_models = table.query("over == 'models' and coefficient == 'spearman'").set_index("statistic")
    assert over_models["low"].isna().all()
    assert over_models.loc["perpendicular", "p"] >= 2 / 24
    of_logs = table.query("coefficient == 'pearson_of_logs'")
    assert of_logs["estimate"].isna().all()
    assert of_logs["note"].str.contains("no logarithm").all()


def letters(seed, length):
    return "".join(np.random.default_rng(seed).choice(list("abcdefghijklmnopqrstuvwxyz"), length))


def draw(text, apart_from=(), count=99, seed=0):
    drawn = calibration.draw_calibration(
        tiny("decoder"), text, apart_from=[apart_from], length=40, count=count, seed=seed
    )
    return drawn, [tiny("decoder").tokenizer.decode(window.ids[window.start :]) for window in drawn.windows]


def test_calibration_shares_no_line_and_no_long_run_with_the_evaluation_text():
    passage = letters(1, 120)
    evaluated = f"a short line\n{letters(2, 50)}{passage}{letters(3, 50)}"
    drawn, texts = draw(f"{letters(4, 200)}{passage}{letters(5, 200)}\n  a short line \n{letters(6, 80)}", [evaluated])
    assert (drawn.shared_lines, drawn.shared_windows, len(texts)) == (1, 3, 12)
    assert not any(text[n : n + 32] in evaluated for text in texts for n in range(len(text) - 31))
    assert not any("short" in text for text in texts)


def test_calibration_is_a_seeded_draw_of_distinct_windows():
    first, again, other = (draw(letters(0, 2000), count=5, seed=seed)[1] for seed in (0, 0, 1))
    assert first == again != other
    assert len(set(first)) == 5


@pytest.mark.parametrize("text", [letters(0, 300), letters(0, 300)[17:]])
def test_the_evaluation_text_is_refused_as_calibration(text):
    with pytest.raises(InputError, match="all of the calibration text is in the evaluation text"):
        draw(text, [letters(0, 300)])


def test_only_the_opening_of_a_large_file_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "_CHARACTERS_READ", 5)
    (tmp_path / "text").write_bytes(b"abc\r\ndef\r\n" + b"ghi\r\n" * 50_000 + b"\xff")
    assert calibration.read_opening(tmp_path / "text") == "abc\ndef"
