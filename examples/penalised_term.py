"""A loss that penalises a term: can a model find the commonest symbol without its feed-forward branches?

python examples/penalised_term.py --out=out/penalty
"""

from typing import Any

import jax
import optax
from absl import app, flags

import geomjax
from geomjax.models import Batch, HeadConfig, StackConfig, Transformer, TransformerConfig

OUT = flags.DEFINE_string("out", None, "The study's folder. Give it again to resume.", required=True)
SEEDS = flags.DEFINE_integer("seeds", 8, "Runs of each condition.")
STEPS = flags.DEFINE_integer("steps", 300, "Training steps.")
PENALTY = flags.DEFINE_float("penalty", 1.0, "The weight of the penalty. The baseline has none.")
SYMBOLS, LENGTH = 4, 12


def data(key: jax.Array, rows: int = 32) -> tuple[jax.Array, jax.Array]:
    """Strings of symbols, each with its most frequent one."""
    ids = jax.random.randint(key, (rows, LENGTH), 0, SYMBOLS)
    return ids, jax.nn.one_hot(ids, SYMBOLS).sum(1).argmax(-1)


def loss(model: Transformer, params: Any, batch: Any, key: Any, penalty: float = 0.0) -> tuple[Any, dict[str, Any]]:
    ids, labels = batch
    out: Any = model.apply(params, Batch.from_ids(ids), scheme="sublayer")  # Logits and terms, from one pass.
    logits, term = out.logits[:, -1], out.decomposition.names.index("feed_forward")
    # The last layer's feed-forward term, at the token that answers.
    length, share = (out.decomposition.values[name][-1, term, :, -1] for name in ("norm_ratio", "importance"))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels) + penalty * length**2
    return losses.mean(), {"accuracy": (logits.argmax(-1) == labels).mean(), "share": share.mean()}


def main(_: list[str]) -> None:
    sizes: dict[str, Any] = {"width": 16, "layers": 1, "heads": 2, "head_width": 8, "feed_forward_width": 32}
    decoder = StackConfig(vocabulary_size=SYMBOLS, norm_placement="before", final_norm=True, **sizes)
    config = TransformerConfig(decoder=decoder, head=HeadConfig(tied=False))
    runs = geomjax.train(
        config,
        data,
        loss,
        optimiser=optax.adamw(1e-2),
        conditions={"penalty": [0, PENALTY.value]},
        seeds=SEEDS.value,
        steps=STEPS.value,
        checkpoint_every=STEPS.value,
        out=OUT.value,
    )

    # Every run on the same new strings, in one call.
    test = data(jax.random.key(0), rows=1000)
    score_each = jax.jit(jax.vmap(lambda params: loss(Transformer(config), params, test, None)))
    _, scores = score_each(runs.stacked(step=STEPS.value))
    table = runs.table.query(f"step == {STEPS.value}").assign(**jax.device_get(scores))
    for value in ("share", "accuracy"):
        print(geomjax.variance_report(table, value=value, out=f"{OUT.value}/{value}"))


if __name__ == "__main__":
    app.run(main)
