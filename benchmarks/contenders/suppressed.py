"""One variant of the language model that `geomjax suppress` trains, at GPT-2's width."""

from typing import Any

import jax
import numpy as np

from geomjax.checkpoints.study import Run
from geomjax.directional.suppression import split_off_edit, with_gate
from geomjax.experiments import devices
from geomjax.experiments.language.design import TASK, llama
from geomjax.experiments.language.settings import Suppressing
from geomjax.experiments.language.windows import Windows
from geomjax.experiments.studying.settings import Hardware
from geomjax.experiments.studying.trainer import Trainer
from geomjax.models import Transformer
from geomjax.training import Examples

from .worker import Work, serve


def _setting(shape: dict[str, Any]) -> tuple[Suppressing, Examples]:
    devices.start(runs=1)
    dtype = "float32" if devices.on_cpu() else "bfloat16"
    settings = Suppressing(input=("random tokens",), size="base", train_dtype=dtype, **shape)
    ids = np.random.default_rng(0).integers(3, settings.vocabulary, settings.batch_size * settings.context + 1)
    return settings, Windows(ids.astype(np.int32), settings, [Run(TASK, 0)]).at(1)


def forward(variant: str, **shape: Any) -> Work:
    settings, examples = _setting(shape)
    model = Transformer(llama(settings, settings.vocabulary))
    weights = with_gate(jax.jit(model.initial_params)(jax.random.key(0)), variant, model.config.stack())
    batch = jax.tree.map(lambda x: jax.device_put(x[0]), examples.batch)

    @jax.jit
    def logits(weights: Any, batch: Any) -> Any:
        params, edit = split_off_edit(weights, variant, model.config.stack())
        return model.apply(params, batch, intervention=edit).logits

    def work() -> None:
        jax.block_until_ready(logits(weights, batch))

    return work


def training(variant: str, **shape: Any) -> Work:
    settings, examples = _setting(shape)
    trainer = Trainer(llama(settings, settings.vocabulary), settings, Hardware(), 1, variant)
    keys = np.zeros((1, 2), np.uint32)
    state, dropout_keys = trainer.start(keys), trainer.mesh.place(keys)

    def work() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(trainer.step(state, examples, dropout_keys))

    return work


if __name__ == "__main__":
    serve({setup.__name__: setup for setup in (forward, training)})
