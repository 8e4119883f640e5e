"""What the devices would gather from a `Feed`."""

import jax
import numpy as np


def batches_of(feed, steps):
    """A batch for each step, with a leading run axis."""
    gather = jax.jit(jax.vmap(feed.batch, (None, 0, None)))
    return [
        jax.tree.map(np.asarray, gather(feed.shared, jax.tree.map(lambda x, n=n: x[:, n], draws), step))
        for part, draws in feed.draws(steps)
        for n, step in enumerate(part)
    ]
