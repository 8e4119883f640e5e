"""Tiny seeds through `geomjax.train`, with nothing set beforehand. Only public names, so that a release runs it too.

The model and the data are those of examples/modular_addition.py.
"""

import os
import tempfile
import time
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import geomjax
from benchmarks.contenders.worker import Work, serve
from geomjax.models import Batch, HeadConfig, StackConfig, TransformerConfig

MODULUS = 23
_DECODER = StackConfig(
    vocabulary_size=MODULUS + 1,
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


def _loss(model: Any, params: Any, batch: Any, key: Any) -> Any:
    logits = model.apply(params, Batch.from_ids(batch["question"])).logits[:, -1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["answer"]).mean()


def calls(seeds: int, steps: int) -> Work:
    """A whole call, into a new folder. The cache of compiled programs is empty at the first."""
    scratch = tempfile.TemporaryDirectory()
    os.environ["GEOMJAX_CACHE"] = f"{scratch.name}/cache"
    a, b = jnp.divmod(np.arange(MODULUS**2), MODULUS)  # As a user's script may, this starts JAX.
    examples = {"question": np.stack([a, b, np.full_like(a, MODULUS)], -1), "answer": np.asarray(a + b) % MODULUS}
    config = TransformerConfig(decoder=_DECODER, head=HeadConfig(tied=False))

    def work(steps: int = steps) -> list[float]:
        plan = {"seeds": seeds, "steps": steps, "checkpoint_every": steps, "out": tempfile.mkdtemp(dir=scratch.name)}
        runs = geomjax.train(config, examples, _loss, batch_size=128, optimiser=optax.adamw(5e-3), **plan)
        return runs.log["loss"].tolist()

    return work


def further_steps(seeds: int, steps: int) -> Work:
    """What these steps add to a call of one step."""
    from benchmarks.contenders.worker import Seconds

    call: Any = calls(seeds, 1)
    call()

    def timed(steps: int) -> float:
        start = time.perf_counter()
        call(steps)
        return time.perf_counter() - start

    return lambda: Seconds(timed(1 + steps) - timed(1))


if __name__ == "__main__":
    serve({"calls": calls, "further_steps": further_steps})
