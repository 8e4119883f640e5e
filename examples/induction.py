"""When does each seed learn to copy a repeated sequence, do all grow the same heads, and are the late ones alike?

python examples/induction.py --out=out/induction
"""

import pathlib
from typing import Any

import jax
import numpy as np
import optax
from absl import app, flags

import geomjax
from geomjax import stats
from geomjax.models import Batch, HeadConfig, StackConfig, Transformer, TransformerConfig

OUT = flags.DEFINE_string("out", None, "The study's folder. Give it again to resume.", required=True)
SEEDS = flags.DEFINE_integer("seeds", 16, "Runs.")
STEPS = flags.DEFINE_integer("steps", 400, "Training steps. Raise it to go on.")
WORDS, LENGTH, LONGEST = 16, 16, 8


def data(key: jax.Array, rows: int = 32) -> dict[str, Any]:
    """Each row repeats 4 to 8 different words, so no fixed offset finds the next."""
    for_words, for_period = jax.random.split(key)
    words = jax.random.uniform(for_words, (rows, WORDS)).argsort()
    period = jax.random.randint(for_period, (rows, 1), 4, LONGEST + 1)
    places = np.arange(LENGTH + 1)
    return {"ids": jax.numpy.take_along_axis(words, places % period, 1), "is_repeat": places[:-1] >= period}


def loss(model: Transformer, params: Any, batch: dict[str, Any], key: Any) -> tuple[Any, dict[str, Any]]:
    output: Any = model.apply(params, Batch.from_ids(batch["ids"][:, :-1]))
    answers, where = batch["ids"][:, 1:], batch["is_repeat"]
    losses = optax.softmax_cross_entropy_with_integer_labels(output.logits, answers)
    return losses.mean(where=where), {"accuracy": (output.logits.argmax(-1) == answers).mean(where=where)}


def main(_: list[str]) -> None:
    out = pathlib.Path(OUT.value)
    sizes: dict[str, Any] = {"width": 32, "layers": 2, "heads": 4, "head_width": 8, "feed_forward_width": 16}
    decoder = StackConfig(
        vocabulary_size=WORDS,
        absolute_positions="learned",
        max_positions=LENGTH,
        norm_placement="before",
        final_norm=True,
        **sizes,
    )
    config, unseen = TransformerConfig(decoder=decoder, head=HeadConfig(tied=False)), data(jax.random.key(1), 256)
    plan: Any = {"seeds": SEEDS.value, "steps": STEPS.value, "checkpoint_every": 20, "keep_every": 1000, "out": out}
    log = geomjax.train(config, data, loss, optimiser=optax.adam(3e-3), evaluate={"unseen": unseen}, **plan).log
    print(stats.time_to_reach(log, value="unseen_accuracy", threshold=0.95).to_string())

    (out / "text.txt").write_text("".join(f"{' '.join(map(str, row[:-1]))}\n" for row in unseen["ids"].tolist()))
    last = geomjax.load_runs(out, steps="last")
    tables = geomjax.analyse("similarity", last, input=out / "text.txt", out=out / "similarity")
    print(tables["universal"].groupby(["kind", "layer"])[["universal", "score", "floor"]].mean().to_string())

    # A seed that never gets there is among the late ones.
    arrived = log.query("unseen_accuracy >= 0.95").groupby("run")["step"].min().astype(float)
    times = arrived.reindex(log["run"].unique(), fill_value=np.inf)
    speed = {run: "late" if time > times.median() else "early" for run, time in times.items()}
    pairs = tables["pairs"].query("layer == 2 and term == 'embedding' and measure == 'cka_in_context'")
    kinds = [" and ".join(sorted({speed[a], speed[b]})) for a, b in zip(pairs["first"], pairs["second"], strict=True)]
    print(stats.pair_interval(pairs.assign(seeds=kinds), value="value", by="seeds").to_string())
    print(stats.compare_pairs(pairs, value="value", task=speed, closer="higher").to_string())


if __name__ == "__main__":
    app.run(main)
