"""The flags that `study` and `train` share."""

from typing import Any

from absl import flags

from ..harness.hardware import Hardware
from ..training.translation.settings import Training
from . import _settings
from ._flag_files import shipped_flags


def define(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string("out", None, "The study's folder. Give it again to resume or extend.", flag_values)
    _settings.define(Training, flag_values)
    _settings.define(Hardware, flag_values)


def read(flag_values: flags.FlagValues) -> tuple[str, Training, Hardware]:
    training = _settings.read(Training, flag_values, None if flag_values.task else _demo())
    return flag_values.out, training, _settings.read(Hardware, flag_values)


def _demo() -> dict[str, Any]:
    demo = flags.FlagValues()
    _settings.define(Training, demo)
    demo(["demo", *shipped_flags("demo")])
    return demo.flag_values_dict()
