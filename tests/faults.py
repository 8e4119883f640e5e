"""Plants faults in a copy of the checkout, one at a time, and says which the tests catch: `make faults`.

Most leave the terms summing and the numbers plausible. Arguments choose faults by number.
"""

import os
import pathlib
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from typing import NamedTuple

ROOT = pathlib.Path(__file__).resolve().parents[1]


class Fault(NamedTuple):
    what: str
    file: str
    right: str
    wrong: str
    tests: str  # Where to look. They need neither PyTorch nor the reference data.


_TERMS = "tests/geomjax/schemes_test.py tests/geomjax/decomposition_test.py -k 'schemes_test or by_hand or finite'"
_EDITS = "tests/geomjax/interventions_test.py -k 'ablating or cancels'"
_STATS = "tests/stats"
_STORE = "tests/checkpoints/storage_test.py tests/experiments/store_test.py -k 'storage_test or in_the_way or outside'"

# fmt: off
FAULTS = [
    Fault("a branch keeps its biases", "geomjax/schemes/sublayer.py",
          'branch.output - branch.constant) + slots.put("bias", branch.constant)', "branch.output)", _TERMS),
    Fault("a norm's mean goes to the input", "geomjax/schemes/sublayer.py",
          'slots.put("bias", norm.mean)', 'slots.put("input", norm.mean)', _TERMS),
    Fault("the source gets cross-attention's biases", "geomjax/schemes/tokenwise.py",
          'self._split_source(slots, branch) + slots.put("bias", branch.constant)',
          'self._split_source(slots, branch) + slots.put("source", branch.constant)', _TERMS),
    Fault("the gate is fixed when it should not be", "geomjax/schemes/tokenwise.py",
          "if self.fixed_gate else", "if not self.fixed_gate else", _TERMS),
    Fault("the value bias is left in attention's term", "geomjax/models/attention.py",
          "self.output(self._value_bias().reshape(-1))", "self.output(0 * self._value_bias().reshape(-1))", _TERMS),
    Fault("heads are listed backwards", "geomjax/models/attention.py",
          "mixed_BHTC - self._value_bias(), kernel_HCD)", "mixed_BHTC - self._value_bias(), kernel_HCD)[::-1]", _TERMS),
    Fault("a norm ratio is squared", "geomjax/indicators.py",
          "ratio(length(z), length(e))", "ratio(_dot(z, z), _dot(e, e))", _TERMS),
    Fault("an undefined cosine counts as 0", "geomjax/indicators.py",
          "jnp.where(below == 0, jnp.nan,", "jnp.where(below == 0, 0,", _TERMS),
    Fault("an edit's change goes to the bias", "geomjax/ledger.py",
          "slots.put(INTERVENTION, change)", 'slots.put("bias", change)', _EDITS),
    Fault("an ablation is one layer off", "geomjax/interventions.py",
          "[site.layer - first]", "[site.layer - first - 1]", _EDITS),
    Fault("Holm's factor is one too small", "stats/adjustment.py",
          "(n_tests - rank + 1)", "(n_tests - rank)", _STATS),
    Fault("empty cells count as tests", "stats/adjustment.py",
          "p[order] * n_tests * dependence", "p[order] * len(p) * dependence", _STATS),
    Fault("intervals are one-sided", "stats/intervals.py", "(df, alpha / 2)", "(df, alpha)", _STATS),
    Fault("the next seed's interval ignores the mean's doubt", "stats/intervals.py",
          "unbiased * (stratum.n + 1)", "unbiased * stratum.n", _STATS),
    Fault("Welch's degrees of freedom are simply added", "stats/intervals.py",
          "1 / sum((variance / total) ** 2 / df for variance, df in spreads)", "sum(df for _, df in spreads)", _STATS),
    Fault("the variance over sentences is not corrected", "stats/intervals.py",
          "variance * points.n / points.df", "variance", _STATS),
    Fault("BCa's acceleration has the wrong sign", "stats/intervals.py",
          "(one.mean() - one)", "(one - one.mean())", _STATS),
    Fault("tasks weigh by their runs", "stats/resampling.py",
          "1 / (len(sizes) * sizes[task_of_run])", "np.full(len(values), 1 / len(values))", _STATS),
    Fault("pooled correlations stay on Fisher's scale", "stats/pooling.py", ".mapped(np.tanh)", "", _STATS),
    Fault("the outlier test ignores its several looks", "stats/outliers.py",
          "alpha / most / (2 * n)", "alpha / (2 * n)", "tests/experiments/variance_report_test.py -k outlier"),
    Fault("a write is not atomic", "checkpoints/storage.py",
          'with unfinished.open("wb") as file:', 'with unfinished.open("wb"), path.open("wb") as file:', _STORE),
    Fault("a later format is read as ours", "checkpoints/storage.py",
          "if found != known:", "if found is None:", _STORE),
    Fault("only a file's start is hashed", "checkpoints/storage.py",
          "while block := file.read(1 << 20):", "if block := file.read(1 << 20):", _STORE),
    Fault("a model's digest leaves out its suppression", "checkpoints/digests.py",
          "leaves((params, checkpoint.intervention))", "leaves(params)", _STORE),
    Fault("other weights' results are mixed in", "experiments/store/mixing.py",
          'if earlier.get("weights") not in (None, asked.get("weights")):', "if False:", _STORE),
    Fault("a folder that lacks a result counts as finished", "experiments/store/results.py",
          "return not changed", "return True", _STORE),
    Fault("another call's unfinished work is resumed", "experiments/store/results.py",
          " and call_file.read_bytes() == call.encode()", "", _STORE),
    Fault("--overwrite reuses the earlier work", "experiments/store/results.py",
          "if self.earlier and not self._is_replacing else None", "if self.earlier else None", _STORE),
    Fault("a user's file is overwritten", "experiments/store/results.py",
          "refuse_overwriting(self.folder, map(glob.escape, taken))", "pass", _STORE),
    Fault("a manifest may name files outside its folder", "checkpoints/paths.py",
          ' and ".." not in name.split("/")', "", _STORE),
]
# fmt: on


def caught_by(fault, copy):
    """The first test that fails, or None."""
    path = copy / fault.file
    source = path.read_text("utf-8")
    path.write_text(source.replace(fault.right, fault.wrong), "utf-8")
    command = [sys.executable, "-B", "-m", "pytest", "-qx", "--tb=no", *shlex.split(fault.tests)]
    done = subprocess.run(command, cwd=copy, env=os.environ | {"PYTHONPATH": str(copy)}, capture_output=True, text=True)
    path.write_text(source, "utf-8")
    if done.returncode not in (0, 1):
        raise SystemExit(done.stdout + done.stderr)
    return re.search(r"^(?:FAILED|ERROR) (\S+)", done.stdout, re.MULTILINE)[1] if done.returncode else None


def main(numbers):
    survivors = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(
            ROOT, pathlib.Path(folder, "geomjax"), ignore=shutil.ignore_patterns(".*", "out", "__pycache__")
        )
        for number in numbers or range(1, len(FAULTS) + 1):
            fault = FAULTS[number - 1]
            test = caught_by(fault, copy)
            survivors += test is None
            print(f"{number}. {fault.what}: {test or 'SURVIVED'}", flush=True)
    return survivors


if __name__ == "__main__":
    sys.exit(main(list(map(int, sys.argv[1:]))))
