"""The one trainer: many runs of any objective, on all devices, with the host always a dispatch ahead."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from geomjax.run_mesh import RunMesh
from geomjax.training import Objective, Progress, RunState, initial_state, train_step

from ...checkpoints import orbax_store
from ...checkpoints.study import Group, Record, Run
from ..conditions import ORDER_SEED
from ..inference import devices
from ..inference.hardware import Hardware
from .feeds import Feed
from .sampling import stream_keys, typed_key
from .settings import RunOptions

STEPS_A_DISPATCH = 16


class Snapshot(NamedTuple):
    """The runs at a checkpoint."""

    step: int
    state: RunState
    scalars: dict[str, Float[np.ndarray, " R"]]  # Means since the checkpoint before, then each evaluation's.
    diverged_at: Int[np.ndarray, " R"]


class Trainer:
    """`feed(runs, n)` gives their batches, with rows in multiples of n. `evaluations` are batches, by name."""

    def __init__(
        self,
        objective: Objective,
        feed: Callable[[Sequence[Run], int], Feed],
        runs: Sequence[Run],
        plan: RunOptions,
        hardware: Hardware,
        evaluations: Mapping[str, Any] | None = None,
        on: Sequence[Any] | None = None,
    ) -> None:
        self.objective, self.runs, self._plan = objective, runs, plan
        self.mesh = mesh = RunMesh.over(len(runs), on or jax.devices())
        self.feed = feed(runs, mesh.row_multiple)
        self._names = ("loss", *objective.logs)
        self._shared = mesh.share(self.feed.shared)
        self._evaluation_names = list(evaluations or ())  # JAX would sort a dictionary.
        self._evaluations = mesh.share(list((evaluations or {}).values()))
        self._keys = mesh.place(stream_keys(runs, "dropout", plan))
        self._conditions = mesh.place(jax.tree.map(lambda *values: np.array(values), *map(scalars_of, runs)))
        self._loop = loops(hardware)
        self.program = mesh.map(self._advance_one, loop=self._loop, donate=True)
        self._evaluate = mesh.map(self._evaluate_one, loop=self._loop)

    def start(self) -> RunState:
        keys = self.mesh.place(stream_keys(self.runs, "initialisation", self._plan))
        return self.mesh.map(self._start_one, loop=self._loop)(keys, self._conditions, None)[0]

    def save(self, writer: orbax_store.Writer, snapshot: Snapshot) -> None:
        state, record = snapshot.state, self.mesh.place(Record(snapshot.scalars["loss"], snapshot.diverged_at))
        writer.save(snapshot.step, {"weights": {**state.params, "record": record}, "optimiser": state.optimiser})

    def restore(self, group: Group, step: int) -> RunState:
        like, _ = jax.eval_shape(self._start_one, np.zeros(2, np.uint32), scalars_of(self.runs[0]), None)
        params = orbax_store.read(group.folder, step, "weights", like.params, group.all_runs)
        optimiser = orbax_store.read(group.folder, step, "optimiser", like.optimiser, group.all_runs)
        progress = Progress(np.full(len(group.runs), step, np.int32), group.record(step).diverged_at)
        return self.mesh.place(RunState(params, optimiser, progress))

    def dispatches(self, done: int, last: int) -> Iterator[tuple[range, tuple[Any, Any]]]:
        """The host's whole share of training: for some steps at a time, the arguments of `program` after the state."""
        for first in range(done + 1, last + 1, STEPS_A_DISPATCH):
            for steps, draws in self.feed.draws(range(first, min(first + STEPS_A_DISPATCH, last + 1))):
                own = (self.mesh.place(jax.tree.map(_padded, draws)), self._keys, self._conditions)
                yield steps, (own, (self._shared, np.int32(len(steps))))

    def train(
        self, state: RunState, done: int, checkpoints: Sequence[int], advanced: Callable[[int], Any] = lambda _: None
    ) -> Iterator[Snapshot]:
        """Uses up `state`. A snapshot comes once the steps after it are under way, so saving it holds no device up.

        `advanced` is told each time how many more steps are finished.
        """
        waiting: Callable[[], Snapshot] | None = None
        running: list[tuple[int, Any]] = []
        for last in checkpoints:
            summaries = []
            for steps, arguments in self.dispatches(done, last):
                state, summary = self.program(state, *arguments)
                summaries.append(summary)
                running.append((len(steps), summary))
                if len(running) > 1:  # The host gets no further ahead than this.
                    advanced(jax.block_until_ready(running.pop(0))[0])
                if waiting:
                    yield waiting()
                    waiting = None
            own = state if last == checkpoints[-1] else _copied(state)
            waiting, done = self._snapshot(last, last - done, own, summaries), last
        for count, _ in jax.block_until_ready(running):
            advanced(count)
        if waiting:
            yield waiting()

    def _snapshot(self, step: int, steps: int, state: RunState, summaries: list[Any]) -> Callable[[], Snapshot]:
        """Starts the evaluations now, and waits for them when called."""
        evaluated = []
        if self._evaluation_names:
            _, evaluated = self._evaluate(state.params, self._conditions, self._evaluations)

        def finish() -> Snapshot:
            fetched = self.mesh.fetch(summaries)
            means, diverged_at = np.full((len(self.runs), len(self._names)), np.nan), np.zeros(len(self.runs), np.int32)
            if steps:
                with np.errstate(invalid="ignore"):
                    means = np.sum([totals for totals, _ in fetched], 0, float) / steps
                diverged_at = fetched[-1][1]
            scalars = dict(zip(self._names, means.astype(np.float32).T, strict=True))
            for name, values in zip(self._evaluation_names, self.mesh.fetch(evaluated), strict=True):
                scalars |= {f"{name}_{scalar}": values[scalar] for scalar in self._names}
            return Snapshot(step, state, scalars, diverged_at)

        return finish

    def _start_one(self, key: jax.Array, condition: Any, _: None) -> tuple[RunState, None]:
        return initial_state(self.objective, typed_key(key), condition), None

    def _advance_one(self, state: RunState, own: Any, shared: Any) -> tuple[RunState, Any]:
        (draws, key, condition), (corpus, count) = own, shared

        def step(number: jax.Array, carry: tuple[RunState, jax.Array]) -> tuple[RunState, jax.Array]:
            state, totals = carry
            draw = jax.tree.map(lambda of_steps: of_steps[number], draws)
            batch = self.mesh.split_rows(self.feed.batch(corpus, draw, state.progress.step + 1))
            state, scalars = train_step(self.objective, state, batch, typed_key(key), condition)
            return state, totals + jnp.array([scalars[name] for name in self._names], jnp.float32)

        # The count is traced, so that a short dispatch before a checkpoint needs no program of its own.
        state, totals = jax.lax.fori_loop(np.int32(0), count, step, (state, jnp.zeros(len(self._names), jnp.float32)))
        return state, (totals, state.progress.diverged_at)

    def _evaluate_one(self, params: Any, condition: Any, batches: Sequence[Any]) -> tuple[None, Any]:
        key, condition = typed_key(np.zeros(2, np.uint32)), {**condition, "dropout": 0.0}
        with jax.default_matmul_precision("highest"):
            found = [self.objective.loss(params, self.mesh.split_rows(batch), key, condition) for batch in batches]
        return None, [{"loss": loss, **logs} for loss, logs in found]


def scalars_of(run: Run) -> dict[str, np.float32]:
    """The part of a run's condition that its objective is given."""
    return {name: np.float32(value) for name, value in run.condition if name != ORDER_SEED}


def loops(hardware: Hardware) -> bool:
    return devices.on_cpu() if hardware.run_mapping == "auto" else hardware.run_mapping == "loop"


def _padded(array: np.ndarray) -> np.ndarray:
    missing = STEPS_A_DISPATCH - array.shape[1]
    return np.pad(array, [(0, 0), (0, missing), *[(0, 0)] * (array.ndim - 2)]) if missing else array


@jax.jit
def _copied(state: RunState) -> RunState:
    """The next dispatch overwrites the state itself."""
    return jax.tree.map(jnp.copy, state)
