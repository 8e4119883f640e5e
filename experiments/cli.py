"""The `geomjax` command: a table of subcommands, and the turning of mistakes into one message."""

import difflib
import logging
import os
import signal
import sys
import textwrap
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from absl import flags

import geomjax
from geomjax.errors import InputError

from .analyses.ablate.options import AblateOptions
from .analyses.attribute.options import AttributeOptions
from .analyses.compress.options import CompressOptions
from .analyses.decompose.options import DecomposeOptions
from .analyses.dissect.options import DissectOptions
from .analyses.edit.options import EditOptions
from .analyses.evaluate.options import EvaluateOptions
from .analyses.heads.options import HeadsOptions
from .analyses.lens.options import LensOptions
from .analyses.probe.options import ProbeOptions
from .analyses.relations.options import RelationsOptions
from .analyses.similarity.options import SimilarityOptions
from .commands import check, export, finetune, measure, report, score, statistics, sweep, training
from .commands.command import Command, Flags, flags_of, read_options
from .commands.statistics import INTERVAL, PERMUTATIONS, print_result, table_flags

_HELP = {"--help", "-h", "-help"}
_SETS = "For a set of runs, each model gets a folder in runs/, below by_run.csv, variance.csv and one report.html."


def main() -> NoReturn:
    _repeat_lost_interrupts()
    sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    """Runs one command line, and returns its exit status."""
    _log_to_stderr()
    try:
        dispatch(arguments)
    except KeyboardInterrupt:
        command = COMMANDS.get(arguments[0]) if arguments else None
        again = "resumes from there" if command and command.resumes else "starts it again"
        print(f"\ngeomjax: stopped. What was saved is kept, and the same command {again}.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if not _is_users_mistake(error):
            raise
        print(f"geomjax: {error}", file=sys.stderr)
        return 2
    return 0


def dispatch(arguments: Sequence[str]) -> None:
    """Runs one command line, and lets any mistake be raised."""
    if len(arguments) == 2 and arguments[0] == "help":
        arguments = [arguments[1], "--help"]
    if not arguments or arguments[0] in _HELP | {"help"}:
        print(_overview())
    elif arguments[0] == "--version":
        print(geomjax.__version__)
    elif _HELP.intersection(arguments[1:]):
        print(_load_command(arguments[0]).usage(arguments[0]))
    else:
        command, flag_values = parse(arguments)
        command.run(flag_values)


def parse(arguments: Sequence[str]) -> tuple[Command, flags.FlagValues]:
    command = _load_command(arguments[0])
    return command, command.parse(arguments)


def _analysis(name: str, options: type, required: list[str], help: str) -> Command:
    def run(flag_values: flags.FlagValues) -> None:
        chosen = read_options(options, flag_values)

        from .analyses.driver import run_analysis
        from .analyses.library import analysis_named
        from .inference import devices

        devices.start(runs=1)
        run_analysis(analysis_named(name), chosen)

    takes_runs = name != "lens"
    sets = f"\n{_SETS}" if takes_runs and name != "similarity" else ""
    return Command(run, flags_of(options), required, help + sets, resumes=takes_runs)


def _study(study_flags: Flags, required: list[str], help: str) -> Command:
    return Command(partial(training.run_study, analyses=_OF_RUNS), study_flags, required, help, resumes=True)


_ANALYSES = {
    "decompose": _analysis(
        "decompose",
        DecomposeOptions,
        ["model", "input", "out"],
        """Split a model's embeddings of a corpus into terms that sum exactly.

    geomjax decompose --model=gpt2 --input=sentences.txt --out=out/gpt2
    geomjax decompose --model=Helsinki-NLP/opus-mt-ru-en --input=pairs.tsv --scheme=tokens --out=out/ru-en
    geomjax decompose --model=out/demo --run=all --input=pairs.tsv --out=out/terms

Reads a sentence a line; for an encoder-decoder, sources alone, or pairs in any form that study reads.
Writes geometry.csv, shares.csv, sentences/, manifest.json, report.html and figures/.""",
    ),
    "attribute": _analysis(
        "attribute",
        AttributeOptions,
        ["model", "input", "out"],
        """Trace each answer to the words of its input, and test that by masking.

    geomjax attribute --model=gpt2 --input=prompts.txt --out=out/why
    geomjax attribute --model=out/study --run=all --input=pairs.tsv --out=out/why

The answer is a predicted label or masked token, a translation, or a continuation. Writes contributions/ (each input to
each part of each answer), words.parquet (each given word to its whole answer), sentences.csv, the means in logit.csv
and source_share.csv, the test in aopc.csv, lead.csv and masking.csv, manifest.json, report.html and figures/.
The seeds' agreement is in agreement.csv, and each pair's in pairs.csv.""",
    ),
    "heads": _analysis(
        "heads",
        HeadsOptions,
        ["model", "input", "out"],
        """Attribute, ablate and patch every attention head, for a logit or a difference of two.

    geomjax heads --model=gpt2 --input=prompts.jsonl --out=out/heads
    geomjax heads --model=out/suppress --run=all --input=prompts.jsonl --methods=zero,mean --out=out/heads
    geomjax heads --model=gpt2 --input=prompts.jsonl --methods=path_queries --receivers=10.9,10.6 --out=out/paths

Each line of the input is {"text": "...", "answer": " Mary", "versus": " John", "other": "..."}; the last two may be
left out. Writes heads.csv, score.csv, manifest.json, report.html and figures/. The method gradient adds neurons.csv
(layer, neuron, gradient) and confirmed.csv (part, rank, attention, layer, head, neuron, and gradient beside patch).""",
    ),
    "ablate": _analysis(
        "ablate",
        AblateOptions,
        ["model", "input", "heads", "out"],
        """Ablate a translation model's heads, and measure what BLEU and chrF++ lose.

    geomjax ablate --model=Helsinki-NLP/opus-mt-ru-en --input=pairs.tsv --heads=cross_attention.3.0 --out=out/head
    geomjax ablate --model=out/demo --run=all --input=pairs.tsv --heads=cross_attention --out=out/heads

Translates the sources once unedited, and once without each head. Writes changes.csv (attention, layer, head, metric,
and the change with its interval), scores.csv, translations.parquet, manifest.json, report.html and figures/.""",
    ),
    "similarity": _analysis(
        "similarity",
        SimilarityOptions,
        ["model", "input", "out"],
        """Compare runs with each other: their spaces, predictions, heads and neurons.

    geomjax similarity --model=out/study --run=all --step=all --input=sentences.txt --out=out/similarity
    geomjax similarity --model=gpt2 --model=EleutherAI/pythia-70m --input=sentences.txt --out=out/two

Writes pairs.csv, similarity.csv, matches.csv, universal.csv, manifest.json, report.html and figures/; and where they
apply, tasks.csv, map.csv and history.csv.""",
    ),
    "dissect": _analysis(
        "dissect",
        DissectOptions,
        ["model", "input", "out"],
        """Measure an encoder's four terms by layer, and what fine-tuning changes.

    geomjax dissect --model=google-bert/bert-base-uncased --input=sentences.txt --out=out/bert
    geomjax dissect --model=google-bert/bert-base-cased --model=dslim/bert-base-NER --input=sentences.txt --out=out/ner
    geomjax dissect --model=out/demo --run=all --step=all --input=sources.txt --out=out/encoders

Writes importance.csv, linearity.csv, rank.csv, anisotropy.csv, manifest.json, report.html and figures/; and for
several models, differences.csv.""",
    ),
    "probe": _analysis(
        "probe",
        ProbeOptions,
        ["model", "task", "input", "out"],
        """Probe each subset of an encoder's terms for words, senses or your own labels.

    geomjax probe --model=bert-base-uncased --task=words --input=sentences.txt --out=out/words
    geomjax probe --model=bert-base-uncased --task=senses --input=semcor.data.xml --out=out/senses
    geomjax probe --model=bert-base-uncased --task=labels --input=train.conll --test=test.conll --out=out/entities
    geomjax probe --model=models.csv --run=all --task=labels --input=train.conll --out=out/seeds

Writes scores.csv, differences.csv, tuning.csv, predictions.parquet, manifest.json, report.html and figures/.""",
    ),
    "relations": _analysis(
        "relations",
        RelationsOptions,
        ["model", "relation", "out"],
        """Test whether a language model decodes relations linearly, and edit what it recalls.

    geomjax relations --model=gpt2 --relation=country_capital_city.json --trials=3 --out=out/capitals
    geomjax relations --model=gpt2 --relation=plurals.csv --template='The plural of {} is' --out=out/plurals
    geomjax relations --model=models.csv --run=all --relation=country_capital_city.json --out=out/seeds

Estimates each relation's linear operator from the Jacobians of a few examples, and measures its faithfulness and
causality beside baselines, over layers, ranks and betas. Writes relations.csv, screening.csv, further tables,
operators/, manifest.json, report.html and figures/. A stopped run resumes, and further --trials are added to it.""",
    ),
    "lens": _analysis(
        "lens",
        LensOptions,
        ["model", "prompt|input", "out"],
        """Show which object a relation's operator reads from every layer and token of a prompt.

    geomjax lens --model=gpt2 --operator=out/capitals/operators/country-capital-city.safetensors \\
        --prompt='The capital of France is Oslo. The capital of France is' --out=out/lens

Draws the attribute lens with the logit lens beside it. Writes lens.csv, manifest.json, report.html and figures/.""",
    ),
    "edit": _analysis(
        "edit",
        EditOptions,
        ["model", "input", "out"],
        """Scale the parallel and perpendicular parts of updates, and score the damage.

    geomjax edit --model=gpt2 --input=text.txt --out=out/edits
    geomjax edit --model=gpt2 --input=text.txt --site=exclude_self --parallel=0,0.5,2 --layers=2-12 --out=out/scales
    geomjax edit --model=out/suppress --run=all --input=text.txt --out=out/seeds

Reads running text; --choice and --retrieval add further tasks. Scales are shares kept, so 1 changes nothing.
Writes edits.csv, scores.csv, contrasts.csv, parts.csv, audit.csv, units/, manifest.json, report.html and figures/.
The same command resumes a sweep that was stopped.""",
    ),
    "evaluate": _analysis(
        "evaluate",
        EvaluateOptions,
        ["model", "input|choice", "out"],
        """Score a language model as it is: perplexity, multiple choice and retrieval.

    geomjax evaluate --model=gpt2 --input=text.txt --choice=ARC-Easy-Dev.jsonl --retrieval=256,1024 --out=out/gpt2
    geomjax evaluate --model=out/suppress --run=all --step=all --input=text.txt --out=out/curves

A run that was trained with suppression is scored with it.
Writes scores.csv, parts.csv, units/, manifest.json, report.html and figures/.""",
    ),
    "compress": _analysis(
        "compress",
        CompressOptions,
        ["model", "input", "out"],
        """Compress a language model, and find the direction of each block's error.

    geomjax compress --model=gpt2 --input=test.txt --calibration=valid.txt --out=out/gpt2
    geomjax compress --model=gpt2 --input=test.txt --compressed=mine=pruned-gpt2 --out=out/mine
    geomjax compress --model=out/suppress --run=all --input=test.txt --methods=rtn4 --out=out/seeds

Simulates Wanda, round-to-nearest and AWQ on the weights, or reads your own copy, and correlates each part of the
error with the loss of quality. Writes compression.csv, scores.csv, errors.csv, layers.csv, correlations.csv,
measurements/, manifest.json, report.html and figures/.""",
    ),
}
_OF_RUNS = {name: command for name, command in _ANALYSES.items() if name != "lens"}  # What --analysis may run.

_STUDIES = {
    "study": _study(
        training.STUDY_FLAGS,
        ["out"],
        """Train many seeds, measure every checkpoint and write the report.

    geomjax study --out=out/demo
    geomjax study --out=out/mine --task=de=train.de+train.en --test=test.de+test.en --seeds=5
    geomjax study --out=out/tatoeba --flagfile=tatoeba --data_dir=data/tatoeba
    geomjax study --out=out/rates --condition=learning_rate=0.004,0.008
    geomjax study --out=out/again --manifest=out/mine/manifest.json

The same command resumes a stopped study. With a higher --seeds or --steps it extends a finished one.""",
    ),
    "pretrain": _study(
        training.PRETRAIN_FLAGS,
        ["out", "input|manifest"],
        """Train causal or masked language models over many seeds, and analyse them.

    geomjax pretrain --out=out/lm --input=book.txt --seeds=8
    geomjax pretrain --out=out/bert --input=sentences.txt --objective=masked --analysis=dissect
    geomjax pretrain --out=out/relations --flagfile=relations

The same command resumes a stopped study. With a higher --seeds or --steps it extends a finished one.
The flag files dissection, relations and edits test three papers' claims over seeds.""",
    ),
    "suppress": _study(
        training.SUPPRESS_FLAGS,
        ["out", "input|manifest"],
        """Train language models with and without attention's parallel part, seed by seed.

    geomjax suppress --out=out/suppress --input=book.txt
    geomjax suppress --out=out/mine --input=train.txt --test=valid.txt --variants=none,value --seeds=8 --size=small

The same command resumes a stopped study. With a higher --seeds or more --variants it extends a finished one.
Then: geomjax edit --model=out/mine --run=value-s0 --input=valid.txt --out=out/mine-edits""",
    ),
}
_MANY_SEEDS = {
    **_STUDIES,
    "finetune": finetune.COMMAND,
    "train": Command(
        training.run_training,
        training.TRAIN_FLAGS,
        ["out"],
        """Train many seeds and save their checkpoints: the first stage of study.

    geomjax train --out=out/mine --task=de=train.de+train.en --seeds=5 --steps=4000

The same command resumes. With a higher --seeds it adds runs.""",
        resumes=True,
    ),
    "measure": measure.COMMAND,
    "report": report.COMMAND,
    "score": score.COMMAND,
    "sweep": sweep.command(_STUDIES, _OF_RUNS, run),
    "export": export.COMMAND,
    "check": check.COMMAND,
}

_STATISTICS = {
    "correlate": Command(
        partial(print_result, "correlate"),
        table_flags("x y run along task sentence partial method transform", INTERVAL),
        ["table", "x", "y"],
        """Correlate two columns, with an interval over runs, tasks, checkpoints or sentences.

    geomjax correlate --table=scores.csv --x=cosine --y=bleu --run=seed --along=step
    geomjax correlate --table=study/geometry.csv --join=study/quality.csv --where=decoding=beam \\
        --x=value --y=bleu --run=run --along=step --task=task --by=scheme,layer,term,indicator

Prints CSV, a row per --by group. With --run but no --along, each run is one point.""",
    ),
    "own_run": Command(
        partial(print_result, "own_run_test"),
        table_flags("x y run along task sentence runs drop_failed confidence seed", resamples=PERMUTATIONS),
        ["table", "x", "y", "run", "along|sentence"],
        """Test whether x follows its own run's y more closely than another seed's.

    geomjax own_run --table=scores.csv --x=cosine --y=bleu --run=seed --along=step
    geomjax own_run --table=study/geometry.csv --join=study/quality.csv --where=decoding=beam \\
        --x=value --y=bleu --run=run --along=step --task=task --by=scheme,layer,term,indicator

Prints CSV, a row per --by group. p_family allows for having tried them all, and detectable is the size of link that
it finds four times in five.""",
    ),
    "mean": Command(
        statistics.print_mean,
        table_flags("value run along task sentence weight over_steps bounds match", INTERVAL),
        ["table", "value"],
        """Average a column, with an interval over runs, tasks, checkpoints or sentences.

    geomjax mean --table=study/quality.csv --where=step=2000 --value=bleu --run=run --by=task
    geomjax mean --table=losses.csv --value=loss --weight=length --run=seed --sentence=sentence
    geomjax mean --table=hans.csv --value=accuracy --run=seed --task=subcase --bounds=0,1

Prints CSV, a row per --by group. next_low and next_high hold what one new seed would give, and n_failed
counts the runs that failed. Curves are taken at the last step that the runs share, which a column names.""",
    ),
    "iqm": Command(
        partial(print_result, "interquartile_mean", at_last_step=True),
        table_flags("value run task bounds match", INTERVAL),
        ["table", "value"],
        """Give the interquartile mean of all runs on all tasks, with an interval.

    geomjax iqm --table=atari.csv --value=score --run=seed --task=game --by=algorithm

Takes one row per run and task, or their last shared step.
Prints CSV, a row per --by group.""",
    ),
    "compare": Command(
        partial(print_result, "compare", at_last_step=True),
        table_flags("value condition run task sentence baseline paired margin bounds", INTERVAL),
        ["table", "value", "condition"],
        """Compare conditions with a baseline, paired by seed where they share seeds.

    geomjax compare --table=results.csv --value=bleu --condition=model --baseline=base --run=seed
    geomjax compare --table=results.csv --value=bleu --condition=model --run=seed --margin=0.5

Prints CSV, a row per --by group and condition. The estimate is the condition's mean less the baseline's.""",
    ),
    "improvement": Command(
        partial(print_result, "probability_of_improvement", at_last_step=True),
        table_flags("value condition run task baseline", INTERVAL),
        ["table", "value", "condition"],
        """Give the probability that a run of each condition beats one of the baseline.

    geomjax improvement --table=atari.csv --value=score --condition=algorithm --baseline=SPR --run=seed --task=game

Takes one row per run and task, or their last shared step.
Prints CSV, a row per --by group and condition. p tests against one half.""",
    ),
    "variance": Command(
        statistics.print_variance,
        table_flags("value task run factors runs drop_failed confidence"),
        ["table", "value", "task|factors"],
        """Split a column's variance between task and seed, or among crossed factors.

    geomjax variance --table=study/quality.csv --where=step=2000 --value=bleu --task=task --run=run
    geomjax variance --table=results.csv --value=bleu --factors=initialisation,order

Prints CSV. With --task it takes one row per run, and the estimate is the task's share, for each --by group.
With --factors there is a row for each factor and for the residual, and the estimate is its variance.""",
    ),
    "trajectories": Command(
        statistics.print_trajectories,
        table_flags("value run along task distances drop_failed seed", resamples=PERMUTATIONS),
        ["table", "value", "run", "along", "task|distances"],
        """Test whether trajectories are closer between seeds than between tasks.

    geomjax trajectories --table=study/geometry.csv --where=decoding=beam --value=value \\
        --run=run --along=step --task=task --by=scheme,layer,term,indicator

Prints CSV, a row per --by group. p_min is the smallest p-value that these numbers of runs allow.""",
    ),
    "pairs": Command(
        partial(print_result, "pair_interval"),
        table_flags("value first second bounds drop_failed confidence"),
        ["table", "value"],
        """Average a score of two runs, such as a similarity, with an interval over seeds.

    geomjax pairs --table=pairs.csv --value=value --by=step,layer,term,measure
    geomjax pairs --table=agreement.csv --value=agreement --first=seed_a --second=seed_b --bounds=0,1

Takes a row per pair of runs. Prints CSV, a row per --by group. next_low and next_high hold what one new seed
would score against these. Two runs get their score without an interval.""",
    ),
    "closer": Command(
        partial(print_result, "compare_pairs"),
        table_flags(
            "value first second closer drop_failed confidence seed",
            task=statistics.TASKS_OF_PAIRS,
            resamples=PERMUTATIONS,
        ),
        ["table", "value", "task", "closer"],
        """Test whether seeds are closer to each other than tasks are, by any score of two runs.

    geomjax closer --table=cka.csv --value=cka --task=first_task,second_task --closer=higher --by=layer

Takes a row for every pair of runs. Prints CSV, a row per --by group. The estimate is positive where seeds are
closer, and p_min is the smallest p-value that these numbers of runs allow.""",
    ),
    "time": Command(
        statistics.print_time,
        table_flags("value run along threshold direction each_run confidence"),
        ["table", "value", "threshold", "run", "along"],
        """Give the median time at which seeds reach a threshold, with an interval.

    geomjax time --table=log.csv --value=accuracy --threshold=0.95 --run=seed --along=step --by=task
    geomjax time --table=log.csv --value=loss --threshold=0.1 --run=seed --along=step --each_run

Prints CSV, a row per --by group. Runs that have not arrived are censored, never dropped, and high is inf where the
data cannot bound the median.""",
    ),
    "map": Command(
        statistics.print_map,
        table_flags("value run along first second closer identical level", task=statistics.TASKS_OF_PAIRS),
        ["table", "value", "along|closer", "run|closer"],
        """Find outlying runs and kinds of run, from whole curves or from scores of pairs.

    geomjax map --table=log.csv --value=loss --run=seed --along=step --by=task
    geomjax map --table=pairs.csv --where=measure=cka --where=term=embedding --value=value --closer=higher --by=layer

Prints CSV, a row per run: its place x and y on a map, whether it is an outlier, and its kind.""",
    ),
    "seeds": Command(
        partial(print_result, "seeds_needed", at_last_step=True),
        table_flags("value run task condition baseline width difference power runs drop_failed confidence"),
        ["table", "value"],
        """Say how many seeds an interval or a test needs, from a pilot study.

    geomjax seeds --table=pilot.csv --value=bleu --run=seed --width=1
    geomjax seeds --table=pilot.csv --value=bleu --run=seed --condition=model --difference=0.5

Takes one row per run, or their last shared step.
Prints CSV, a row per --by group. Seeds are counted for each task and condition.""",
    ),
    "adjust": Command(
        partial(print_result, "adjust_p_values"),
        table_flags("p", method=statistics.ADJUSTMENT),
        ["table"],
        """Adjust a table's p-values for the number of tests.

    geomjax adjust --table=tests.csv --p=p_value

Prints the table as CSV, with a column p_adjusted. Each --by group is one family of tests.""",
    ),
}
COMMANDS = _MANY_SEEDS | _ANALYSES | _STATISTICS


def _is_users_mistake(error: Exception) -> bool:
    from ..stats.errors import TableError  # Loads pandas, so only once something has gone wrong.

    return isinstance(error, InputError | TableError | flags.Error | OSError)


def _command_names() -> list[str]:
    return list(COMMANDS)


def _load_command(name: str) -> Command:
    if command := COMMANDS.get(name.replace("-", "_")):
        return command
    near = difflib.get_close_matches(name, _command_names(), n=1)
    hint = f"Did you mean {near[0]}?" if near else "See geomjax --help."
    raise InputError(f"there is no command {name!r}. {hint}")


def _overview() -> str:
    """The statistics get only their names, so that all fit a screen."""
    lines = ["usage: geomjax COMMAND [--flag=value ...]; COMMAND --help shows its flags."]
    for title, group in {"Many seeds": _MANY_SEEDS, "One model, or a set of runs": _ANALYSES}.items():
        lines += [title, *(f"  {name:<13}{command.help.splitlines()[0]}" for name, command in group.items())]
    statistics_line = f"Statistics of any table: {', '.join(_STATISTICS)}"
    return "\n".join([*lines, *textwrap.wrap(statistics_line, 100, subsequent_indent="  ")])


def _repeat_lost_interrupts() -> None:
    """Python drops a Ctrl-C that lands in a finaliser, or in the callback that JAX gives the garbage collector."""
    usual = sys.unraisablehook

    def hook(event: Any) -> None:
        if isinstance(event.exc_value, KeyboardInterrupt):
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()  # Raised here, it would be dropped too.
        else:
            usual(event)

    sys.unraisablehook = hook


def _log_to_stderr() -> None:
    """A warning is given once, though a report makes many calls on one table, and a set has many runs."""
    logger, handler, given = logging.getLogger("geomjax"), logging.StreamHandler(sys.stderr), set()

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        is_repeat = record.getMessage() in given
        given.add(record.getMessage())
        return not is_repeat

    handler.addFilter(is_new)
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False
