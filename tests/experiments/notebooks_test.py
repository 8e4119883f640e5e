"""The notebooks in examples/, cell by cell, with their parameters made small."""

import ast
import json

import matplotlib.pyplot as plt
import numpy as np
import pytest

from tests.checkpoints.tiny_gpt2 import write_model
from tests.tiny_study import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a notebook as Jupyter would, showing each cell's last value, and returns its variables."""
    monkeypatch.chdir(tmp_path)

    def run(name, **parameters):
        names = {"__name__": "__main__"}
        for cell in json.loads((ROOT / f"examples/{name}.ipynb").read_text("utf-8"))["cells"]:
            if cell["cell_type"] != "code":
                continue
            *statements, last = ast.parse("".join(cell["source"])).body
            exec(compile(ast.Module(statements, []), name, "exec"), names)
            if isinstance(last, ast.Expr):
                shown = eval(ast.unparse(last), names)
                getattr(shown, "_repr_html_", shown.__repr__)()
            else:
                exec(ast.unparse(last), names)
            if "parameters" in cell["metadata"].get("tags", ()):
                assert parameters.keys() <= names.keys()
                names |= parameters
        return names

    yield run
    plt.close("all")


def test_is_my_result_robust_to_the_seed(run):
    names = run("robust_to_the_seed", SEEDS=3, STEPS=100)
    paired = names["last"].pivot(index="seed", columns="weight_decay", values="unseen_accuracy")
    (gain,) = names["gain"].itertuples()
    assert gain.estimate == pytest.approx((paired[1.0] - paired[0.3]).mean())
    assert gain.next_low < gain.low < gain.high < gain.next_high
    assert names["page"].exists()


def test_do_my_seeds_learn_the_same_thing(run):
    (agreement,) = (
        run("do_seeds_learn_the_same", SEEDS=3, STEPS=100)["scores"].query("measure == 'agreement'").itertuples()
    )
    assert agreement.estimate > agreement.floor_high


def test_why_did_the_model_say_this(run, tmp_path):
    model = str(write_model(tmp_path / "gpt2"))
    names = run("why_did_the_model_say_this", MODEL=model, TEXT="a b ba", OTHER="b b ba", ANSWER="a", VERSUS=" b")
    for found in (names["by_token"], names["by_head"]):
        assert found.contributions.sum() == pytest.approx(names["lead"]("a b ba"), abs=1e-4)
    assert np.all(names["effects"][["ablated", "patched"]] != 0)
