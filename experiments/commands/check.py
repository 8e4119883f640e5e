"""Check that results are right on this machine's devices, and time training there.

    geomjax check --out=out/check
    geomjax check --out=out/check --coordinator=auto --runs=8,32

Needs no network and no data. Writes check.json, which names no host or path, and exits non-zero if a check fails.
"""

from absl import flags

from ..inference.hardware import Hardware
from ..options import whole_numbers
from . import _settings

REQUIRED = ["out"]


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string("out", None, "The folder to write to. Several hosts must share it.", flag_values)
    flags.DEFINE_list("runs", ["1", "8", "32", "128"], "The numbers of runs to time. Empty for none.", flag_values)
    _settings.define(Hardware, flag_values)


def run(flag_values: flags.FlagValues) -> None:
    hardware = _settings.read(Hardware, flag_values)
    counts = whole_numbers("runs", flag_values.runs, least=1) if flag_values.runs else []

    from ..checking.check import check

    check(flag_values.out, hardware, counts)
