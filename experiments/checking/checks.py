"""The checks. Each gives the largest error that it found, beside the most that it allows."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.experimental import multihost_utils

from geomjax.beam_search import beam_search
from geomjax.decomposition import decompose
from geomjax.models import Batch, Tokens, Transformer
from geomjax.precision import computing_in
from geomjax.training import RunState

from ...checkpoints import orbax_store
from ...checkpoints.bundle import Checkpoint
from ...checkpoints.study import Group
from ...checkpoints.words import Words
from ..inference import devices, hosts
from ..inference.hardware import Hardware
from ..inference.loop import Inference
from ..training.language.design import llama
from ..training.language.settings import LanguageModelOptions
from ..training.trainer import Snapshot, Trainer
from ..training.translation.design import marian
from ..training.translation.settings import TranslationOptions
from .workload import Workload

_SCHEMES = ("sublayer", "tokenwise", "heads")
_HALF_WAY, _LAST, _SEED = 5, 10, 2
_ROUNDING = 1e-4  # Products in bfloat16, as a TPU makes by default, are off by about 4e-3, and in TF32 by 5e-4.
_BFLOAT16_LOSS = 0.002
_BFLOAT16_WEIGHTS = 0.1  # Of the way that training moved them. On a CPU, rounding gives 0.014.
_NOT_THE_SAME = (
    "Rounding depends on how many runs train together, and training magnifies it. To get a seed's own numbers again, "
    "train it in the same group."
)
_NOT_REPEATABLE = (
    "The state came back bit for bit, but these devices round differently at each call. For identical tables, set "
    "XLA_FLAGS=--xla_gpu_deterministic_ops=true."
)
_SMALL: dict[str, Any] = {"width": 32, "heads": 2, "feed_forward": 48}
_TRAINING = TranslationOptions(
    **_SMALL,
    layers=1,
    source_vocabulary=40,
    target_vocabulary=40,
    batch_size=8,
    steps=_LAST,
    warmup_steps=2,
    learning_rate=3e-3,
    train_dtype="float32",
)


class Outcome(NamedTuple):
    name: str
    error: float
    allowed: float
    note: str = ""

    @property
    def passed(self) -> bool:
        return bool(self.error <= self.allowed)


def compiler_check() -> Outcome:
    """A sum of squared products that jaxlib 0.10.2 gets wrong on a CPU, given many rows. Users' losses may hold one."""
    generator = np.random.default_rng(0)
    matrix, rows = generator.standard_normal((3, 3), np.float32), generator.standard_normal((40_000, 3), np.float32)
    expected = np.square(rows.astype(float) @ matrix.T).sum(-1)
    squared_lengths = jax.jit(jax.vmap(lambda row: jnp.sum((matrix @ row) ** 2)))
    with jax.default_matmul_precision("highest"):
        found = [squared_lengths(jax.device_put(rows, device)) for device in {_cpu(), jax.local_devices()[0]}]
    error = np.abs(np.array(found) - expected).max() / expected.mean()
    note = "" if error <= _ROUNDING else "Install another version of jax and jaxlib."
    return Outcome("compiled sums match NumPy's", float(error), _ROUNDING, note)


def analysis_checks() -> Iterator[Outcome]:
    """On this host's devices, against float64 on one CPU device."""
    generator = np.random.default_rng(0)
    target, source = (Tokens.pad([generator.integers(3, 40, n).tolist() for n in (5, 12, 9, 2, 7)]) for _ in range(2))
    config, search = marian(dataclasses.replace(_TRAINING, layers=3), 40)
    causal = llama(LanguageModelOptions(**_SMALL, layers=3), 40)
    search = dataclasses.replace(search, max_length=8)

    sums, indicators = [], []
    for checkpoint, batch in ((_random(causal), Batch(target)), (translator := _random(config), Batch(target, source))):
        errors, values = Inference(checkpoint).run(_terms, batch)
        _, expected = _on_cpu_in_float64(functools.partial(_terms, checkpoint.model), checkpoint.params, batch)
        sums.append(errors[target.mask].max())
        indicators.append(np.abs(values - expected)[target.mask].max())
    yield Outcome("terms sum to their embedding", float(np.max(sums)), _ROUNDING)
    yield Outcome("indicators match the CPU's", float(np.max(indicators)), _ROUNDING)

    found = Inference(translator).run(_search, source, static=(search,))
    expected = _on_cpu_in_float64(functools.partial(_search, translator.model, search), translator.params, source)
    yield Outcome("beam search matches the CPU's", float(np.abs(found.scores - expected.scores).max()), _ROUNDING)


def training_checks(hardware: Hardware, dtype: str, scratch: epath.Path) -> Iterator[Outcome]:
    """On all devices of all hosts. Float32 shows the smallest faults, and `dtype` is the type that studies train in."""
    on_cpu = Workload(_TRAINING, Hardware(run_mapping="vmap")).trainer([_SEED], on=[_cpu()])
    first, reference = on_cpu.train(on_cpu.start(), 0, [0, _LAST])
    expected = _weights(reference, 0)
    moved = _distance(_weights(first, 0), expected)

    for name in dict.fromkeys(("float32", dtype)):
        workload = Workload(dataclasses.replace(_TRAINING, train_dtype=name), hardware)
        together = workload.trainer(range(_SEED + 1))
        half, end = together.train(together.start(), 0, [_HALF_WAY, _LAST])
        among, alone = _weights(end, _SEED), _weights(_trained(workload.trainer([_SEED])), 0)
        allowed = _ROUNDING if name == "float32" else round(_BFLOAT16_WEIGHTS * moved, 4)
        yield Outcome(f"training in {name} follows the CPU's in float32", _distance(among, expected), allowed)
        if name != "float32":
            loss = (half.scalars["loss"][_SEED] + end.scalars["loss"][_SEED]) / 2
            error = float(abs(loss / reference.scalars["loss"][0] - 1))
            yield Outcome(f"the loss in {name} follows the CPU's in float32", error, _BFLOAT16_LOSS)
        error = _distance(alone, among)
        note = _NOT_THE_SAME if _ROUNDING < error <= allowed else ""
        yield Outcome(f"in {name}, a seed alone follows that seed among others", error, allowed, note)
        yield _resuming(f"in {name}, a resume is exact", together, half, end, scratch / name, allowed)


def _resuming(
    name: str, trainer: Trainer, half: Snapshot, end: Snapshot, scratch: epath.Path, rounding: float
) -> Outcome:
    group = Group(scratch, tuple(trainer.runs))
    with orbax_store.Writer(scratch) as writer:
        trainer.save(writer, half)
    hosts.wait_for_all()
    restored = trainer.restore(group, half.step)
    lost = _largest_difference(restored, half.state, len(group.runs))
    (resumed,) = trainer.train(restored, half.step, [_LAST])
    (again,) = trainer.train(half.state, half.step, [_LAST])
    drift = _largest_difference(resumed.state, end.state, len(group.runs))
    if lost == 0 and _largest_difference(again.state, end.state, len(group.runs)) > 0 and not devices.on_cpu():
        return Outcome(name, _distance(_weights(resumed, _SEED), _weights(end, _SEED)), rounding, _NOT_REPEATABLE)
    return Outcome(name, float(np.maximum(lost, drift)), 0.0)


def _trained(trainer: Trainer) -> Snapshot:
    return next(trainer.train(trainer.start(), 0, [_LAST]))


def _whole(tree: Any) -> Any:
    def gathered(array: jax.Array) -> np.ndarray:
        return np.asarray(array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True))

    return jax.tree.map(gathered, tree)


def _weights(snapshot: Snapshot, place: int) -> np.ndarray:
    """Without the keys' biases. Attention ignores them, so their gradient is only rounding, which Adam magnifies."""
    leaves = jax.tree.leaves_with_path(_whole(snapshot.state.params))
    return np.concatenate([x[place].ravel() for path, x in leaves if [one.key for one in path[-2:]] != ["key", "bias"]])


def _distance(weights: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(weights - expected) / np.linalg.norm(expected))


def _largest_difference(first: RunState, second: RunState, runs: int) -> float:
    differences = jax.tree.map(lambda a, b: np.abs(a[:runs] - b[:runs]).max(), _whole(first), _whole(second))
    return float(np.max(jax.tree.leaves(differences)))


def _random(config: Any) -> Checkpoint:
    """Unit gains and zero biases would hide most errors."""
    model, generator = Transformer(config), np.random.default_rng(1)

    def draw(path: Any, shape: Any) -> np.ndarray:
        return (generator.normal(path[-1].key == "gain", 0.2, shape.shape)).astype(np.float32)

    params = jax.tree.map_with_path(draw, jax.eval_shape(model.initial_params, jax.random.key(0)))
    return Checkpoint(model=model, params=params, tokenizer=Words(()))


def _terms(model: Transformer, params: Any, batch: Batch) -> tuple[Any, Any]:
    """For each token: its largest error of reconstruction, and every term's importance at every layer."""
    splits = [decompose(model, params, batch, scheme) for scheme in _SCHEMES]
    values = [split.values["importance"].reshape(-1, *batch.tokens.ids.shape) for split in splits]
    return jnp.concatenate([split.error for split in splits]).max(0), jnp.concatenate(values).transpose(1, 2, 0)


def _search(model: Transformer, search: Any, params: Any, source: Tokens) -> Any:
    return beam_search(model, params, source, search)


def _on_cpu_in_float64(function: Any, params: Any, inputs: Any) -> Any:
    with computing_in("float64"), jax.default_device(_cpu()):
        return jax.device_get(jax.jit(function)(jax.tree.map(np.float64, params), inputs))


def _cpu() -> Any:
    return jax.local_devices(backend="cpu")[0]
