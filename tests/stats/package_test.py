import doctest
import importlib
import pathlib
import pkgutil
import subprocess
import sys

from geomjax import stats

ROOT = pathlib.Path(__file__).resolve().parents[2]


def test_importing_loads_nothing_heavy():
    heavy = {"jax", "jaxlib", "flax", "absl", "matplotlib", "scipy.stats", "geomjax.experiments"}
    code = "import sys, geomjax.stats; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert "geomjax.stats" in loaded.stdout.split()
    assert not heavy.intersection(loaded.stdout.split())


def test_the_examples_in_docstrings_run():
    modules = [importlib.import_module(f"geomjax.stats.{m.name}") for m in pkgutil.iter_modules(stats.__path__)]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 10
    assert sum(result.failed for result in results) == 0
