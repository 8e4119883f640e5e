"""A task of one's own that trains in seconds. As a script, it trains into the folder that it is given."""

import sys

import jax
import optax

import geomjax
from geomjax.models import Batch, HeadConfig, StackConfig, TransformerConfig

# No bias for the keys: its gradient is only rounding, which Adam would magnify.
STACK = StackConfig(
    vocabulary_size=7,
    width=8,
    layers=1,
    heads=2,
    head_width=4,
    feed_forward_width=8,
    absolute_positions="learned",
    max_positions=2,
    query_key_value_bias=False,
)
CONFIG = TransformerConfig(decoder=STACK, head=HeadConfig())


def data(key):
    return jax.random.randint(key, (16, 2), 0, 7)


def loss(model, params, ids, key, label_smoothing=0.0):
    logits, labels = model.apply(params, Batch.from_ids(ids), dropout_key=key).logits[:, -1], ids.max(-1)
    targets = optax.smooth_labels(jax.nn.one_hot(labels, 7), label_smoothing)
    return optax.softmax_cross_entropy(logits, targets).mean(), {"accuracy": (logits.argmax(-1) == labels).mean()}


def train(out, config=CONFIG, data=data, loss=loss, **options):
    usual = {"seeds": 3, "steps": 40, "checkpoint_every": 20, "optimiser": optax.adamw(1e-2), "dropout": 0.1}
    return geomjax.train(config, data, loss, out=out, **usual | options)


if __name__ == "__main__":
    train(sys.argv[1], seeds=int(sys.argv[2]), checkpoint_every=5)
