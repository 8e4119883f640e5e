"""geomjax's side of each row, through the code that its commands use."""

import dataclasses
import pathlib
from typing import Any

import jax
import numpy as np

from benchmarks import marian_base
from benchmarks.contenders.worker import Work, read, serve
from benchmarks.workloads import VOCABULARY, tokenised
from geomjax.checkpoints import Checkpoint, load_pretrained
from geomjax.checkpoints.study import Run
from geomjax.decomposition import decompose
from geomjax.experiments.analyses.translation.reading import Texts, read_sentences
from geomjax.experiments.harness import devices
from geomjax.experiments.harness.hardware import Hardware
from geomjax.experiments.harness.inference import Inference
from geomjax.experiments.harness.translate import translate
from geomjax.experiments.training.sampling import stream_key
from geomjax.experiments.training.settings import STREAMS
from geomjax.experiments.training.trainer import Trainer
from geomjax.experiments.training.translation.batches import Batches
from geomjax.experiments.training.translation.design import marian
from geomjax.experiments.training.translation.settings import Training
from geomjax.models import Batch, Tokens, Transformer


def _start(runs: int | None) -> None:
    jax.config.update("jax_enable_compilation_cache", False)  # So that compile time is what a first run pays.
    devices.start(runs=runs)


def train(
    pairs: str, runs: int, steps: int, mapping: str = "auto", dtype: str | None = None, needs_gpu: bool = False
) -> Work:
    """Packing on the host is inside the timing."""
    _start(runs)
    print(f"geomjax runs on {jax.device_count()} x {jax.devices()[0].device_kind}")
    if needs_gpu and devices.on_cpu():
        raise SystemExit("JAX finds no GPU. Install geomjax with its cuda extra.")
    dtype = dtype or ("float32" if devices.on_cpu() else "bfloat16")
    settings, stores = tokenised(pairs)
    settings = dataclasses.replace(settings, source_vocabulary=VOCABULARY, train_dtype=dtype)
    members = [Run("task", seed) for seed in range(runs)]
    trainer = Trainer(marian(settings, VOCABULARY)[0], settings, Hardware(run_mapping=mapping), runs)
    batches = Batches(members, stores, settings, trainer.mesh.row_multiple)
    state = trainer.start(np.stack([stream_key(run, "initialisation", STREAMS) for run in members]))
    keys = trainer.mesh.place(np.stack([stream_key(run, "dropout", STREAMS) for run in members]))

    def work() -> None:
        nonlocal state
        for step in range(1, steps + 1):
            state, _ = trainer.step(state, batches.at(step), keys)
        jax.block_until_ready(state)

    return work


def _base() -> Checkpoint:
    config, search = marian(Training(size="base"), 32_000)
    model = Transformer(config)
    nothing: Any = None
    params = jax.jit(model.initial_params)(jax.random.key(0))
    return Checkpoint(model=model, params=params, tokenizer=nothing, search=search)


def forward(scheme: str | None, rows: int, length: int) -> Work:
    _start(1)
    checkpoint = _base()
    ids = np.random.default_rng(0).integers(3, 32_000, (2, rows, length), np.int32)
    batch = Batch(*(Tokens.from_mask(side, side) for side in ids))

    @jax.jit
    def compute(params: Any, batch: Batch) -> Any:
        if scheme is not None:
            return decompose(checkpoint.model, params, batch, scheme)
        with jax.default_matmul_precision("highest"):
            return checkpoint.model.apply(params, batch).embedding

    def work() -> None:
        jax.block_until_ready(compute(checkpoint.params, batch))

    return work


def sentences(ids: str) -> Work:
    _start(None)
    checkpoint, (sources, targets) = _base(), zip(*read(ids), strict=True)
    inference = Inference(checkpoint)

    def work() -> None:
        read_sentences(inference, {0: Texts(targets, sources, loss=False)}, ("sublayer",))

    return work


def paragraphs(model: str, texts: str) -> Work:
    import geomjax

    _start(1)
    loaded, lines = geomjax.load(model), read(texts)

    def work() -> list[float]:
        results = loaded.decompose(lines)
        return np.concatenate([result.indicators["importance"][-1] for result in results], -1).mean(-1).tolist()

    return work


def beam(model: str, texts: str, longest: int) -> Work:
    _start(None)
    checkpoint = load_pretrained(model)
    inference = Inference(checkpoint)
    sources = checkpoint.tokenizer.encode(read(texts), source=True)
    search = dataclasses.replace(checkpoint.search, beam_size=4, max_length=longest)
    return lambda: translate(inference, sources, search)


def base_beam(model: str, ids: str, longest: int) -> Work:
    _start(None)
    checkpoint, sources = marian_base.load(pathlib.Path(model)), read(ids)
    inference, search = Inference(checkpoint), dataclasses.replace(checkpoint.search, beam_size=4, max_length=longest)
    return lambda: translate(inference, sources, search)


if __name__ == "__main__":
    serve({setup.__name__: setup for setup in (train, forward, sentences, paragraphs, beam, base_beam)})
