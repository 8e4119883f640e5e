"""A sweep of conditions in one call: which learning rate and dropout best teach a classifier to count?

python examples/conditions.py --out=out/conditions --learning_rates=0.001,0.01 --dropouts=0,0.2
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from absl import app, flags

import geomjax
from geomjax.models import Batch, StackConfig, Transformer, TransformerConfig

OUT = flags.DEFINE_string("out", None, "The study's folder. Give it again to resume.", required=True)
SEEDS = flags.DEFINE_integer("seeds", 6, "Runs of each condition.")
STEPS = flags.DEFINE_integer("steps", 200, "Training steps.")
RATES = flags.DEFINE_list("learning_rates", ["0.001", "0.01"], "The first is the baseline.")
DROPOUTS = flags.DEFINE_list("dropouts", ["0", "0.2"], "The first is the baseline.")
SYMBOLS, LENGTH, WIDTH = 4, 12, 16


def data(key: jax.Array, rows: int = 32) -> tuple[jax.Array, jax.Array]:
    """Strings of symbols, each with its most frequent one."""
    ids = jax.random.randint(key, (rows, LENGTH), 0, SYMBOLS)
    return ids, jax.nn.one_hot(ids, SYMBOLS).sum(1).argmax(-1)


def loss(model: Transformer, params: Any, batch: Any, key: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
    ids, labels = batch
    output: Any = model.apply(params, Batch.from_ids(ids), dropout_key=key)
    logits = output.embedding.mean(1) @ params["extra"]["classifier"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses.mean(), {"accuracy": jnp.mean(logits.argmax(-1) == labels)}


def main(_: list[str]) -> None:
    encoder = StackConfig(vocabulary_size=SYMBOLS, width=WIDTH, layers=1, heads=2, head_width=8, feed_forward_width=32)
    runs = geomjax.train(
        TransformerConfig(encoder=encoder),
        data,
        loss,
        extra_params=lambda key: {"classifier": 0.1 * jax.random.normal(key, (WIDTH, SYMBOLS))},
        optimiser=optax.adamw,
        conditions={"learning_rate": list(map(float, RATES.value)), "dropout": list(map(float, DROPOUTS.value))},
        evaluate={"test": data(jax.random.key(0), rows=500)},
        seeds=SEEDS.value,
        steps=STEPS.value,
        checkpoint_every=50,
        out=OUT.value,
    )
    print(geomjax.variance_report(runs.log, value="test_loss", out=f"{OUT.value}/loss"))


if __name__ == "__main__":
    app.run(main)
