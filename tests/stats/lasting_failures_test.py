import numpy as np
import pandas as pd
import pytest

from geomjax import stats


def log_with_a_run_that_stops(step):
    rng = np.random.default_rng(0)
    rows = [
        (method, seed, at, rng.normal())
        for method in "ab"
        for seed in range(5)
        for at in (1, 2, 3)
        if (method, seed, at) != ("b", 0, 3)
    ]
    table = pd.DataFrame(rows, columns=["method", "seed", step, "loss"])
    table.loc[(table["method"] == "b") & (table["seed"] == 0) & (table[step] == 2), "loss"] = np.inf
    return table


CALLS = {
    "mean": lambda table, **roles: stats.mean_interval(table, task="method", **roles),
    "variance": lambda table, **roles: stats.variance_components(table, task="method", **roles),
    "seeds": lambda table, **roles: stats.seeds_needed(table, task="method", width=0.5, **roles),
    "comparison": lambda table, **roles: stats.compare(table, condition="method", **roles),
}


@pytest.mark.parametrize("step", ["step", "epoch", "steps", "checkpoint"])
@pytest.mark.parametrize("call", CALLS)
def test_a_run_that_failed_and_stopped_has_failed_at_later_steps(call, step):
    result = CALLS[call](log_with_a_run_that_stops(step), value="loss", run="seed", by=step)
    assert result.groupby(step)["n_failed"].max().tolist() == [0, 1, 1]
