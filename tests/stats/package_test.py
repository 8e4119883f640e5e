import pathlib
import subprocess
import sys

ROOT = pathlib.Path(__file__).resolve().parents[2]


def test_importing_loads_nothing_heavy():
    heavy = {"jax", "jaxlib", "flax", "absl", "matplotlib", "scipy.stats", "geomjax.experiments"}
    code = "import sys, geomjax.stats; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert "geomjax.stats" in loaded.stdout.split()
    assert not heavy.intersection(loaded.stdout.split())
