"""Check that results are right on this machine's devices, and time training there.

    geomjax check --out=out/check
    geomjax check --out=out/check --coordinator=auto --runs=8,32

Needs no network and no data. Writes check.json, which names no host or path, and exits non-zero if a check fails.
"""

from absl import flags

from ..inference.hardware import Hardware
from ..options import flag, whole_numbers
from .command import Command, flags_of, read_options

_FLAGS = {
    "out": flag(None, "The folder to write to. Several hosts must share it.", kind=str),
    "runs": flag(("1", "8", "32", "128"), "The numbers of runs to time. Empty for none."),
    "train_dtype": flag(
        "auto",
        "The type that your studies train in, checked beside float32. auto is bfloat16 on accelerators, as in a study.",
        choices=("auto", "float32", "bfloat16"),
    ),
    **flags_of(Hardware),
}


def run(flag_values: flags.FlagValues) -> None:
    hardware = read_options(Hardware, flag_values)
    counts = whole_numbers("runs", flag_values.runs, least=1) if flag_values.runs else []

    from ..checking.check import check

    check(flag_values.out, hardware, counts, flag_values.train_dtype)


COMMAND = Command(run, _FLAGS, ["out"], str(__doc__))
