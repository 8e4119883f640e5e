"""A task of one's own: do all seeds learn a + b modulo p, on pairs that they never saw?

python examples/modular_addition.py --out=out/addition --seeds=8
"""

from typing import Any

import numpy as np
import optax
from absl import app, flags

import geomjax
from geomjax.models import Batch, HeadConfig, StackConfig, Transformer, TransformerConfig

OUT = flags.DEFINE_string("out", None, "The study's folder. Give it again to resume.", required=True)
SEEDS = flags.DEFINE_integer("seeds", 8, "Runs.")
STEPS = flags.DEFINE_integer("steps", 2000, "Training steps. Raise it to go on.")
MODULUS = flags.DEFINE_integer("modulus", 23, "p.")


def loss(model: Transformer, params: Any, batch: dict[str, Any], key: Any) -> tuple[Any, dict[str, Any]]:
    output: Any = model.apply(params, Batch.from_ids(batch["question"]))
    logits = output.logits[:, -1]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["answer"])
    return losses.mean(), {"accuracy": (logits.argmax(-1) == batch["answer"]).mean()}


def main(_: list[str]) -> None:
    p = MODULUS.value
    a, b = np.divmod(np.random.default_rng(0).permutation(p * p), p)
    examples = {"question": np.stack([a, b, np.full_like(a, p)], -1), "answer": (a + b) % p}
    seen = int(0.8 * p * p)
    decoder = StackConfig(
        vocabulary_size=p + 1,
        width=32,
        layers=1,
        heads=4,
        head_width=8,
        feed_forward_width=128,
        max_positions=3,
        absolute_positions="learned",
        norm_placement="before",
        final_norm=True,
    )
    runs = geomjax.train(
        TransformerConfig(decoder=decoder, head=HeadConfig(tied=False)),
        {name: rows[:seen] for name, rows in examples.items()},
        loss,
        batch_size=128,
        evaluate={"unseen": {name: rows[seen:] for name, rows in examples.items()}},
        vocabulary=[*map(str, range(p)), "="],
        optimiser=optax.adamw(5e-3, b2=0.98, weight_decay=1.0),
        seeds=SEEDS.value,
        steps=STEPS.value,
        checkpoint_every=100,
        keep_every=1000,
        out=OUT.value,
    )
    print(geomjax.variance_report(runs.log, value="unseen_accuracy", bounds=(0, 1), out=f"{OUT.value}/accuracy"))


if __name__ == "__main__":
    app.run(main)
