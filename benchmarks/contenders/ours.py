"""geomjax's side of each row, through the code that its commands use."""

import dataclasses
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import geomjax
from benchmarks import marian_base
from benchmarks.contenders.worker import Work, read, serve
from benchmarks.workloads import VOCABULARY, tokenised
from geomjax.checkpoints import Checkpoint, load_pretrained
from geomjax.checkpoints.study import Run, StudyCheckpoints
from geomjax.decomposition import decompose, logit_difference
from geomjax.experiments.analyses.translation.reading import Texts, read_sentences
from geomjax.experiments.data.prompts import prompts_from
from geomjax.experiments.inference import devices
from geomjax.experiments.inference.hardware import Hardware
from geomjax.experiments.inference.loop import Inference
from geomjax.experiments.inference.prompts import PromptSet
from geomjax.experiments.inference.translate import translate
from geomjax.experiments.training.built_in import recipe_of
from geomjax.experiments.training.finetuning.design import finetuning_design
from geomjax.experiments.training.finetuning.settings import FinetuneOptions
from geomjax.experiments.training.finetuning.task import read_task
from geomjax.experiments.training.trainer import Trainer
from geomjax.experiments.training.translation.batches import Batches
from geomjax.experiments.training.translation.design import marian
from geomjax.experiments.training.translation.settings import TranslationOptions
from geomjax.heads import direct_effects, head_outputs, scan_heads
from geomjax.models import Batch, Tokens, Transformer


def _start(runs: int | None, start: Callable[..., None] = devices.start) -> None:
    jax.config.update("jax_enable_compilation_cache", False)  # So that compile time is what a first run pays.
    start(runs=runs)


def _trainer(pairs: str, runs: int, mapping: str = "auto", dtype: str | None = None) -> Trainer:
    settings, stores = tokenised(pairs)
    dtype = dtype or ("float32" if devices.on_cpu() else "bfloat16")
    settings = dataclasses.replace(settings, source_vocabulary=VOCABULARY, train_dtype=dtype)
    return Trainer(
        recipe_of(settings).objective(marian(settings, VOCABULARY)[0]),
        lambda members, row_multiple: Batches(members, stores, settings, row_multiple),
        [Run("task", seed) for seed in range(runs)],
        settings,
        Hardware(run_mapping=mapping),
    )


def train(
    pairs: str, runs: int, steps: int, mapping: str = "auto", dtype: str | None = None, needs_gpu: bool = False
) -> Work:
    """Packing on the host is inside the timing."""
    _start(runs, devices.start_training)
    print(f"geomjax runs on {jax.device_count()} x {jax.devices()[0].device_kind}")
    if needs_gpu and devices.on_cpu():
        raise SystemExit("JAX finds no GPU. Install geomjax with its cuda extra.")
    trainer = _trainer(pairs, runs, mapping, dtype)
    state = trainer.start()

    def work() -> None:
        nonlocal state
        state = jax.block_until_ready(next(trainer.train(state, 0, [steps])).state)

    return work


def finetune(model: str, sentences: str, runs: int, steps: int) -> Work:
    """Packing on the host is inside the timing."""
    _start(runs, devices.start_training)
    settings = FinetuneOptions(model=model, input=sentences, seeds=runs)
    design, nowhere = finetuning_design(settings, read_task(settings), {}), StudyCheckpoints("nowhere")
    data = design.prepare(nowhere, dataclasses.replace(design.settings, train_dtype="float32"))
    trainer = Trainer(data.objective(None), data.feed, data.runs, design.settings, Hardware())
    state = trainer.start()

    def work() -> None:
        nonlocal state
        state = jax.block_until_ready(next(trainer.train(state, 0, [steps])).state)

    return work


def matrix_product(size: int, repeats: int) -> Work:
    """On every device at once, in float32."""
    _start(None)
    matrices = [jax.device_put(np.ones((size, size), np.float32), device) for device in jax.devices()]
    square = jax.jit(lambda x: x @ x)

    def work() -> None:
        jax.block_until_ready([square(x) for _ in range(repeats) for x in matrices])

    return work


def _base() -> Checkpoint:
    config, search = marian(TranslationOptions(size="base"), 32_000)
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


def heads(model: str, prompts: str) -> Work:
    _start(None)
    checkpoint = load_pretrained(model)
    run = Inference(checkpoint).run
    posed = PromptSet(checkpoint, prompts_from(read(prompts)), "prompt", with_others=True)
    ((some, batch),) = posed.batches()
    others = posed.others(some)

    def work() -> list[float]:
        return np.ravel([run(direct_effects, batch), run(scan_heads, batch, run(head_outputs, others))]).tolist()

    return work


def paths(model: str, prompts: str, senders: list[list[int]], receivers: list[list[int]]) -> Work:
    _start(None)
    loaded, given = geomjax.load(model), read(prompts)
    return lambda: loaded.patch_paths(given, "queries", receivers, senders=senders)["effect"].tolist()


def attribution(model: str, text: str, token: str) -> Work:
    _start(None)
    loaded = geomjax.load(model)
    return lambda: [loaded.attribute(text, token, by="token").logit]


def all_logits(model: str, text: str, token: str) -> Work:
    _start(None)
    loaded = geomjax.load(model)
    batch, column = Batch(Tokens.pad(loaded.tokenizer.encode([text]))), loaded.token_id(token)

    def work() -> list[float]:
        last = np.asarray(loaded.apply(batch).logits)[0, -1]
        return [float(last[column] - last.mean())]

    return work


def one_logit(model: str, text: str, token: str) -> Work:
    _start(None)
    loaded = geomjax.load(model)
    batch, ids = Batch(Tokens.pad(loaded.tokenizer.encode([text]))), np.array([loaded.token_id(token)])

    @jax.jit
    def logit(params: Any, batch: Batch, ids: Any) -> jax.Array:
        last = loaded.transformer.apply(params, batch).embedding[:, -1]
        return logit_difference(loaded.transformer, params, last, ids, None)

    return lambda: logit(loaded.params, batch, ids).tolist()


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
    inference = Inference(checkpoint)
    search = dataclasses.replace(checkpoint.search, beam_size=4, max_length=longest, early_stopping=True)  # A study's.
    return lambda: translate(inference, sources, search)


if __name__ == "__main__":
    setups = (
        train,
        finetune,
        matrix_product,
        forward,
        sentences,
        paragraphs,
        heads,
        paths,
        attribution,
        all_logits,
        one_logit,
        beam,
        base_beam,
    )
    serve({setup.__name__: setup for setup in setups})
