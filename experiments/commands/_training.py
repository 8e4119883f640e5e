"""What the commands that train share: their flags, a study's own manifest as flags, and analyses to follow."""

import collections
import dataclasses
import logging
import shlex
from typing import TYPE_CHECKING, Any

from absl import flags

from geomjax.errors import InputError

from ..analyses.translation.options import MeasureOptions
from ..inference.hardware import Hardware
from ..options import PAPER
from ..training.language.settings import LanguageModelOptions, PretrainOptions, SuppressOptions
from ..training.translation.settings import TranslationOptions
from . import GROUPS, _settings
from ._flag_files import shipped_flags

if TYPE_CHECKING:
    from ..training.design import Design

_LOG = logging.getLogger(__name__)
_ANALYSES = [name for name in GROUPS["One model, or a set of runs"] if name != "lens"]


def define(kind: type, flag_values: flags.FlagValues, *, reports: bool = True) -> None:
    flags.DEFINE_string("out", None, "The study's folder. Give it again to resume or extend.", flag_values)
    flags.DEFINE_string(
        "manifest", None, "Another study's manifest.json, to run that again. Flags given here overrule it.", flag_values
    )
    _settings.define(kind, flag_values)
    _settings.define(Hardware, flag_values)
    if reports:
        flags.DEFINE_boolean("paper", False, PAPER, flag_values)
        flags.DEFINE_multi_string(
            "analysis",
            [],
            "A command to run afterwards on all runs, with its flags, such as 'edit --site=mlp'. {out} stands for the "
            "study's folder. A language model's --input is the test text. Repeatable.",
            flag_values,
        )


@dataclasses.dataclass(frozen=True)
class Request:
    """A command's flags, checked as far as they can be without reading any file but a manifest."""

    out: str
    settings: Any
    measuring: MeasureOptions
    hardware: Hardware
    analyses: list[list[str]]  # Command lines.
    original: dict[str, Any] | None  # The manifest that is being run again.
    paper: bool

    def design(self) -> "Design":
        from ..training.language.design import language_design
        from ..training.rerun import check_same_inputs
        from ..training.translation.design import translation_design

        design_of: Any = language_design if isinstance(self.settings, LanguageModelOptions) else translation_design
        design = design_of(self.settings)
        if self.original:
            check_same_inputs(self.original, design)
        return design


def read(kind: type, flag_values: flags.FlagValues) -> Request:
    original = defaults = None
    if flag_values.manifest:
        from ..training.rerun import read_original

        original = read_original(flag_values.manifest, kind)
        defaults = original["flags"]
    elif kind is TranslationOptions and not flag_values.task:
        defaults = _demo()
    settings = _settings.read(kind, flag_values, defaults)
    if isinstance(settings, SuppressOptions | PretrainOptions):
        measuring = settings.measuring
    else:
        measuring = (
            _settings.read(MeasureOptions, flag_values, defaults) if "scheme" in flag_values else MeasureOptions()
        )
    analyses = _analyses(flag_values, isinstance(settings, LanguageModelOptions)) if "analysis" in flag_values else []
    hardware, paper = _settings.read(Hardware, flag_values), "paper" in flag_values and flag_values.paper
    return Request(flag_values.out, settings, measuring, hardware, analyses, original, paper)


def run_study(request: Request) -> None:
    from .. import cli
    from ..inference import hosts
    from ..training import stages

    stages.run_study(request.out, request.design(), request.measuring, request.hardware, paper=request.paper)
    for arguments in request.analyses if hosts.is_leader() else ():
        line = [*arguments, "--overwrite"] if _is_behind(arguments, request.out) else arguments
        _LOG.info(f"geomjax {shlex.join(line)}")
        cli.dispatch(line)


def _is_behind(arguments: list[str], study: str) -> bool:
    """Whether an analysis of one run holds the results of what is no longer its last step. A set keeps both."""
    from ...checkpoints.digests import model_digest
    from ...checkpoints.references import find_models
    from .. import cli
    from ..store.folders import changed_flags
    from ..store.manifest import read_manifest

    given = cli.parse(arguments)[1].flag_values_dict()
    earlier = read_manifest(given["out"]) or {}
    is_last_of_one = "weights" in earlier and given["step"] in (None, "last", "final") and not given.get("extend")
    chosen = {"model": given["model"], "run": given["run"]}
    if not is_last_of_one or given["model"] not in (study, [study]) or changed_flags(earlier["flags"], chosen):
        return False
    (model,) = find_models(study, runs=given["run"]).models
    return model_digest(model.load(given.get("dtype") or "float32")) != earlier["weights"]


def _analyses(flag_values: flags.FlagValues, has_text: bool) -> list[list[str]]:
    """Their flags are parsed now, so that a mistake is not found only after training."""
    from .. import cli

    out, lines, counts = flag_values.out, [], collections.Counter()
    for text in flag_values.analysis:
        try:
            name, *given = (word.replace("{out}", out) for word in shlex.split(text))
        except ValueError as error:
            raise InputError(f"--analysis={text} is not a command with flags: {error}.") from error
        if name not in _ANALYSES:
            raise InputError(f"--analysis cannot run {name!r}. Choose from {', '.join(_ANALYSES)}.")
        counts[name] += 1
        usual = {"model": out, "run": "all", "out": f"{out}/{name}" + (f"-{counts[name]}" if counts[name] > 1 else "")}
        if has_text and name != "relations":
            usual["input"] = f"{out}/texts/test.txt"
        present = {word.lstrip("-").partition("=")[0] for word in given if word.startswith("-")}
        lines.append([name, *(f"--{flag}={value}" for flag, value in usual.items() if flag not in present), *given])
        cli.parse(lines[-1])
    return lines


def _demo() -> dict[str, Any]:
    demo = flags.FlagValues()
    _settings.define(TranslationOptions, demo)
    demo(["demo", *shipped_flags("demo")])
    return demo.flag_values_dict()
