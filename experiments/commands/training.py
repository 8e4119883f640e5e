"""The commands that train: their flags, a study's own manifest as flags, and analyses to follow."""

import collections
import dataclasses
import logging
import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from absl import flags

from geomjax.errors import InputError

from ..analyses.translation.options import MeasureOptions
from ..inference.hardware import Hardware
from ..options import PAPER, flag
from ..store.kinds import LANGUAGE_MODEL, PRETRAINING, TRANSLATION, VARIANTS
from ..training.language.settings import LanguageModelOptions
from ..training.translation.settings import TranslationOptions
from .command import Command, flags_of, read_options
from .flag_files import shipped_flags

if TYPE_CHECKING:
    from ..training.design import Design

_LOG = logging.getLogger(__name__)

FOLDERS = {
    "out": flag(None, "The study's folder. Give it again to resume or extend.", kind=str),
    "manifest": flag(None, "Another study's manifest.json, to run that again. Flags given here overrule it.", kind=str),
    "fork": flag(
        None,
        "Another study's folder. Each of its runs goes on under --seeds new data orders, up to --steps. It keeps that "
        "study's data, and takes its other flags as defaults.",
        kind=str,
    ),
    "fork_step": flag(None, "The checkpoint to fork, which needs its optimiser. Default: the last.", kind=int, least=0),
    "fork_run": flag(None, "The runs to fork, with commas. Default: all.", kind=str),
}
# What forks do not take from their parents' flags.
_OF_FORKS = ("seeds", "vary", "order_seed", "condition", "keep_optimiser")
_AFTERWARDS = {
    "paper": flag(False, PAPER),
    "analysis": flag(
        (),
        "A command to run afterwards on all runs, with its flags, such as 'edit --site=mlp'. {out} stands for the "
        "study's folder. A language model's --input is the test text. Repeatable.",
        repeated=True,
    ),
}
TRAIN_FLAGS = FOLDERS | flags_of(TranslationOptions, Hardware)
STUDY_FLAGS = TRAIN_FLAGS | _AFTERWARDS | flags_of(MeasureOptions)
_LANGUAGE_FLAGS = FOLDERS | flags_of(LanguageModelOptions, Hardware) | _AFTERWARDS
PRETRAIN_FLAGS = {name: field for name, field in _LANGUAGE_FLAGS.items() if name != "variants"}
SUPPRESS_FLAGS = {name: field for name, field in _LANGUAGE_FLAGS.items() if name != "objective"} | {
    "variants": flag(VARIANTS, **_LANGUAGE_FLAGS["variants"].metadata)
}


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
    fork: dict[str, Any] | None = None  # The study, runs and step.

    def design(self) -> "Design":
        from ..training.language.design import language_design
        from ..training.rerun import check_same_inputs
        from ..training.translation.design import translation_design

        design_of: Any = language_design if isinstance(self.settings, LanguageModelOptions) else translation_design
        design = design_of(self.settings)
        if self.original:
            check_same_inputs(self.original, design)
        if self.fork:
            from ..training.forks import forked

            return forked(design, **self.fork)
        return design


def read(flag_values: flags.FlagValues, analyses: Mapping[str, Command]) -> Request:
    """`analyses` are the commands that --analysis may name."""
    kind = TRANSLATION if "task" in flag_values else LANGUAGE_MODEL if "variants" in flag_values else PRETRAINING
    original, defaults, fork = read_earlier(flag_values, kind)
    if kind == TRANSLATION and not original and not flag_values.task:
        demo = Command(run_training, TRAIN_FLAGS, [], "")
        defaults = demo.parse(["demo", *shipped_flags("demo")]).flag_values_dict()
    if kind == TRANSLATION:
        settings = read_options(TranslationOptions, flag_values, defaults)
        measuring = read_options(MeasureOptions, flag_values, defaults)
    else:
        settings = read_options(LanguageModelOptions, flag_values, defaults)
        measuring = settings.measuring
        if kind == LANGUAGE_MODEL and not settings.variants:
            raise InputError(f"--variants is empty. Choose from {', '.join(VARIANTS)}.")
    lines = _analysis_lines(flag_values, analyses, has_text=kind != TRANSLATION) if "analysis" in flag_values else []
    hardware, paper = read_options(Hardware, flag_values), "paper" in flag_values and flag_values.paper
    return Request(flag_values.out, settings, measuring, hardware, lines, original, paper, fork)


def read_earlier(flag_values: flags.FlagValues, kind: str) -> tuple[Any, Any, Any]:
    """The manifest of the study that is run again or forked, the defaults that it gives, and what to fork."""
    original = defaults = fork = None
    if flag_values.fork and flag_values.manifest:
        raise InputError("--fork takes its defaults from the parents' manifest. Leave out --manifest.")
    if not flag_values.fork and (flag_values.fork_step is not None or flag_values.fork_run):
        raise InputError("--fork_step and --fork_run choose within a study. Name it with --fork.")
    if flag_values.manifest or flag_values.fork:
        from ..training.rerun import read_original

        original = read_original(flag_values.manifest or flag_values.fork, kind, to_fork=bool(flag_values.fork))
        defaults = original["flags"]
        if flag_values.fork:
            fork = {"study": flag_values.fork, "runs": flag_values.fork_run, "step": flag_values.fork_step}
            defaults = {name: value for name, value in defaults.items() if name not in _OF_FORKS}
    return original, defaults, fork


def run_training(flag_values: flags.FlagValues) -> None:
    request = read(flag_values, {})

    from ..training import stages

    stages.run_training(request.out, request.design(), request.hardware)


def run_study(flag_values: flags.FlagValues, analyses: Mapping[str, Command]) -> None:
    request = read(flag_values, analyses)

    from ..inference import hosts
    from ..training import stages

    stages.run_study(request.out, request.design(), request.measuring, request.hardware, paper=request.paper)
    with hosts.sharing_failure():  # The others stay, or JAX would end the first host five minutes after they left.
        for line in request.analyses if hosts.is_leader() else ():
            command = analyses[line[0]]
            if _is_behind(command.parse(line).flag_values_dict(), request.out):
                line = [*line, "--overwrite"]
            _LOG.info(f"geomjax {shlex.join(line)}")
            command.run(command.parse(line))


def _is_behind(given: Mapping[str, Any], study: str) -> bool:
    """Whether an analysis of one run holds the results of what is no longer its last step. A set keeps both."""
    from ...checkpoints.digests import model_digest
    from ...checkpoints.references import find_models
    from ..store.folders import changed_flags
    from ..store.manifest import read_manifest

    earlier = read_manifest(given["out"]) or {}
    is_last_of_one = "weights" in earlier and given["step"] in (None, "last", "final") and not given.get("extend")
    chosen = {"model": given["model"], "run": given["run"]}
    if not is_last_of_one or given["model"] not in (study, [study]) or changed_flags(earlier["flags"], chosen):
        return False
    (model,) = find_models(study, runs=given["run"]).models
    return model_digest(model.load(given.get("dtype") or "float32")) != earlier["weights"]


def _analysis_lines(
    flag_values: flags.FlagValues, analyses: Mapping[str, Command], *, has_text: bool
) -> list[list[str]]:
    """Their flags are parsed now, so that a mistake is not found only after training."""
    out, lines, counts = flag_values.out, [], collections.Counter()
    for text in flag_values.analysis:
        try:
            name, *given = (word.replace("{out}", out) for word in shlex.split(text))
        except ValueError as error:
            raise InputError(f"--analysis={text} is not a command with flags: {error}.") from error
        if name not in analyses:
            raise InputError(f"--analysis cannot run {name!r}. Choose from {', '.join(analyses)}.")
        counts[name] += 1
        usual = {"model": out, "run": "all", "out": f"{out}/{name}" + (f"-{counts[name]}" if counts[name] > 1 else "")}
        if has_text and name != "relations":
            usual["input"] = f"{out}/texts/test.txt"
        present = {word.lstrip("-").partition("=")[0] for word in given if word.startswith("-")}
        lines.append([name, *(f"--{key}={value}" for key, value in usual.items() if key not in present), *given])
        analyses[name].parse(lines[-1])
    return lines
