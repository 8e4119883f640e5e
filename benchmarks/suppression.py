"""What suppression adds to a forward pass and to a training step, at GPT-2's width. Run it on a quiet machine:

python -m benchmarks.suppression
python -m benchmarks.suppression --layers=12 --vocabulary=50257 --context=1024 --batch_size=8  # On an accelerator.

The defaults have few blocks and a small vocabulary. Each block costs the same, and a real output layer would only
dilute the share. The variants share a process and their weights, since two processes that do the same work can differ
by far more than is sought. `none` runs twice, so that the table shows what noise alone does.
"""

import functools
import random
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd
from absl import app, flags

from geomjax import stats
from geomjax.checkpoints.study import Run
from geomjax.directional.suppression import split_off_edit, with_gate
from geomjax.experiments.inference import devices
from geomjax.experiments.inference.hardware import Hardware
from geomjax.experiments.store.kinds import VARIANTS
from geomjax.experiments.training.built_in import recipe_of
from geomjax.experiments.training.language.design import TASK, llama
from geomjax.experiments.training.language.settings import LanguageModelOptions
from geomjax.experiments.training.language.windows import windows
from geomjax.experiments.training.trainer import Trainer
from geomjax.models import Batch, Transformer

FLAGS = flags.FLAGS
flags.DEFINE_float("seconds", 50, "How long to time each kind of work, after warming up.")
flags.DEFINE_integer("layers", 3, "Blocks. From three on they are scanned, as in a deep model.")
flags.DEFINE_integer("vocabulary", 256, "Rows of the embedding and of the softmax.")
flags.DEFINE_integer("context", 256, "Tokens in a window.")
flags.DEFINE_integer("batch_size", 1, "Windows in a batch.")

RUNS = [Run(TASK, 0)]
ByVariant = dict[str, Callable[[], Any]]


def forward(settings: LanguageModelOptions, ids: np.ndarray) -> ByVariant:
    model = Transformer(llama(settings, settings.vocabulary))
    params, stack = jax.jit(model.initial_params)(jax.random.key(0)), model.config.stack()
    batch = jax.device_put(Batch.from_ids(ids[:-1].reshape(settings.batch_size, -1)))

    @functools.partial(jax.jit, static_argnums=0)
    def logits(variant: str, weights: Any, batch: Any) -> Any:
        params, edit = split_off_edit(weights, variant, stack)
        return model.apply(params, batch, intervention=edit).logits

    return {one: functools.partial(logits, one, with_gate(params, one, stack), batch) for one in VARIANTS}


def training(settings: LanguageModelOptions, ids: np.ndarray) -> ByVariant:
    config, feed = llama(settings, settings.vocabulary), functools.partial(windows, ids, settings, None)
    objectives = {one: recipe_of(settings, one).objective(config) for one in VARIANTS}
    trainers = {one: Trainer(objectives[one], feed, RUNS, settings, Hardware()) for one in VARIANTS}
    states = {one: trainers[one].start() for one in ("none", "gated")}  # Only a gate adds weights.
    _, arguments = next(trainers["none"].dispatches(0, 1))

    def step(variant: str) -> Any:
        own = variant if variant in states else "none"
        states[own], _ = trainers[variant].advance(states[own], *arguments)
        return states[own]

    return {one: functools.partial(step, one) for one in VARIANTS}


def take_turns(works: ByVariant) -> pd.DataFrame:
    """Seconds, a row a round. The order is drawn afresh for each."""

    def timed(label: str) -> float:
        start = time.perf_counter()
        jax.block_until_ready(works[label]())
        return time.perf_counter() - start

    for label in [*works] * 2:
        timed(label)
    rounds, draw, end = [], random.Random(0), time.monotonic() + FLAGS.seconds
    while time.monotonic() < end or len(rounds) < 3:
        rounds.append({label: timed(label) for label in draw.sample(list(works), len(works))})
    return pd.DataFrame(rounds)[list(works)]


def time_added(seconds: pd.DataFrame, label: str) -> str:
    """The geometric mean of each round's ratio to `none`, with a t interval over rounds."""
    ratios = pd.DataFrame({"log": np.log(seconds[label] / seconds["none"])})
    mean = np.expm1(stats.mean_interval(ratios, value="log")[["estimate", "low", "high"]].iloc[0])
    return "{:+.1%} [{:+.1%}, {:+.1%}]".format(*mean)


def main(_: list[str]) -> None:
    devices.start(runs=1)
    shape = {name: FLAGS[name].value for name in ("layers", "vocabulary", "context", "batch_size")}
    dtype = "float32" if devices.on_cpu() else "bfloat16"
    settings = LanguageModelOptions(input=("random tokens",), size="base", train_dtype=dtype, **shape)
    ids = np.random.default_rng(0).integers(3, settings.vocabulary, settings.batch_size * settings.context + 1)
    print("| Work | Variant | Rounds | ms, median | Time added [95%] |\n|---|---|---|---|---|")
    for work in (forward, training):
        works = work(settings, ids.astype(np.int32))
        seconds = take_turns(works | {"none, again": works["none"]})
        for label in seconds:
            added = "" if label == "none" else time_added(seconds, label)
            cells = [work.__name__, label, len(seconds), f"{1e3 * seconds[label].median():.0f}", added]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    app.run(main)
