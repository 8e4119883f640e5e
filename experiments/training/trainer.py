"""The one trainer: many runs of any objective, on all devices, with the host always a dispatch ahead."""

import concurrent.futures
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from geomjax.errors import InputError
from geomjax.models.stack import rematerialising
from geomjax.run_mesh import RunMesh
from geomjax.training import (
    GRADIENT_NORM,
    Objective,
    Progress,
    RunState,
    initial_state,
    is_schedule_free,
    scored_params,
    train_step,
)

from ...checkpoints import orbax_store
from ...checkpoints.host_memory import usable_cores
from ...checkpoints.study import Group, Record, Run
from ..conditions import STREAM_SEEDS
from ..inference import devices
from ..inference.hardware import Hardware
from .feeds import Feed
from .sampling import stream_keys, typed_key
from .settings import RunOptions

STEPS_A_DISPATCH = 16


class UntrainableError(InputError):
    """No run can learn anything, whatever the learning rate."""


class Snapshot(NamedTuple):
    """The runs at a checkpoint."""

    step: int
    state: RunState
    scalars: dict[str, Float[np.ndarray, " R"]]  # Means since the checkpoint before, then each evaluation's.
    diverged_at: Int[np.ndarray, " R"]
    weights: Any  # The trained parameters, as they are scored and saved.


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
        self._shared, self._frozen = mesh.share((self.feed.shared, objective.frozen))
        self._evaluation_names = list(evaluations or ())  # JAX would sort a dictionary.
        self._evaluations = mesh.share(list((evaluations or {}).values()))
        self._keys = mesh.place(stream_keys(runs, "dropout", plan))
        self._conditions = mesh.place(jax.tree.map(lambda *values: np.array(values), *map(scalars_of, runs)))
        self._loop = loops(hardware)
        self._rematerialise = hardware.rematerialise
        # A loop with a traced count lets one program serve a dispatch of any length, but makes a GPU wait for the host
        # at every turn. There a program takes one step, and the host queues a dispatch's steps without waiting.
        self._is_stepwise = not (self._loop and devices.on_cpu())
        self._numbers = mesh.share(list(np.arange(STEPS_A_DISPATCH + 1, dtype=np.int32)))
        self._compiling: list[concurrent.futures.Future] = []
        self._start = mesh.map(self._start_one, loop=self._loop, runs_once=True)
        self._advance = mesh.map(self._advance_one, loop=self._loop, donate=True)
        self._evaluate = mesh.map(self._evaluate_one, loop=self._loop)
        self._scored = mesh.map(lambda state, *_: (scored_params(state), None), loop=self._loop)

    def close(self) -> None:
        """Its programs refer back to it, so it would hold them and the frozen weights until a rare full collection."""
        del self._start, self._advance, self._evaluate

    def start(self) -> RunState:
        self._wait_for_programs()  # The state would add to the compiler's memory, which is the peak for a small model.
        return self._start(*self._start_arguments(self.mesh.share(self.objective.inherited)))[0]

    def traced(self, done: int) -> list[Any]:
        """The programs that training after this step will call, ready to be lowered."""
        like, _ = self._start.eval_shape(*self._start_arguments(self.mesh.as_if_shared(self.objective.inherited)))
        _, (own, count) = next(self.dispatches(done, done + 1))
        programs = [self._advance.trace((like, self._no_totals()), own, self._shared_with(count))]
        if self._evaluation_names:
            programs.append(self._evaluate.trace(like.params, self._conditions, (self._evaluations, self._frozen)))
        return programs

    def compile_ahead(self, done: int, *, will_start: bool) -> None:
        """Compiles each program in another thread, while this one traces the next or reads the first state."""
        if jax.process_count() > 1:  # Hosts must compile in the same order.
            return
        pool = concurrent.futures.ThreadPoolExecutor(max(usable_cores() - 1, 1))  # This thread takes a core.
        if will_start:
            program = self._start.trace(*self._start_arguments(self.mesh.as_if_shared(self.objective.inherited)))
            self._compiling.append(pool.submit(program.lower().compile))
        for program in self.traced(done):
            self._compiling.append(pool.submit(program.lower().compile))
        pool.shutdown(wait=False)

    def save(self, writer: orbax_store.Writer, snapshot: Snapshot) -> None:
        state, record = snapshot.state, self.mesh.place(Record(snapshot.scalars["loss"], snapshot.diverged_at))
        items = {"weights": {**snapshot.weights, "record": record}, "optimiser": state.optimiser}
        writer.save(snapshot.step, items | ({"stepped": state.params} if is_schedule_free(state.optimiser) else {}))

    def restore(self, group: Group, step: int) -> RunState:
        return self.mesh.place(self._read(group, step, group.all_runs))

    def fork(self, parents: Mapping[Run, tuple[Group, Run]], step: int) -> RunState:
        """Each run's first state is that of its parent, a run of another study."""
        own = [parents[run] for run in self.runs]
        read = {(group, run): self._read(group, step, group.runs.index(run)) for group, run in dict.fromkeys(own)}
        return self.mesh.place(jax.tree.map(_stacked, *map(read.get, own)))

    def _read(self, group: Group, step: int, runs: int | slice) -> RunState:
        first = (np.zeros(2, np.uint32), scalars_of(self.runs[0]), self.objective.inherited)
        like, _ = jax.eval_shape(self._start_one, *first)
        item = "stepped" if orbax_store.has_item(group.folder, step, "stepped") else "weights"
        params = orbax_store.read(group.folder, step, item, like.params, runs)
        optimiser = orbax_store.read(group.folder, step, "optimiser", like.optimiser, runs)
        diverged_at = group.record(step).diverged_at[runs]
        return RunState(params, optimiser, Progress(np.full_like(diverged_at, step), diverged_at))

    def dispatches(self, done: int, last: int) -> Iterator[tuple[range, tuple[Any, int]]]:
        """The host's whole share of training: for some steps at a time, the arguments of `advance` after the state."""
        for first in range(done + 1, last + 1, STEPS_A_DISPATCH):
            for steps, draws in self.feed.draws(range(first, min(first + STEPS_A_DISPATCH, last + 1))):
                yield steps, ((self.mesh.place(jax.tree.map(_padded, draws)), self._keys, self._conditions), len(steps))

    def advance(self, state: RunState, own: Any, count: int) -> tuple[RunState, Any]:
        """Starts a dispatch, and uses up `state`. Returns the next, and the scalars' totals with `diverged_at`."""
        self._wait_for_programs()
        carry, summary = (state, self._no_totals()), None
        for number in range(count) if self._is_stepwise else [count]:
            carry, summary = self._advance(carry, own, self._shared_with(number))
        return carry[0], summary

    def train(
        self,
        state: RunState,
        done: int,
        checkpoints: Sequence[int],
        advanced: Callable[[int], Any] = lambda _: None,
        is_untried: bool = False,
    ) -> Iterator[Snapshot]:
        """Uses up `state`. A snapshot comes once the steps after it are under way, so saving it holds no device up.

        `advanced` is told each time how many more steps are finished. If the objective `is_untried`, a mistake in it is
        refused after the first dispatch, and not reported as runs that diverged.
        """
        waiting: Callable[[], Snapshot] | None = None
        running: list[tuple[int, Any]] = []
        for last in checkpoints:
            summaries = []
            for steps, arguments in self.dispatches(done, last):
                state, summary = self.advance(state, *arguments)
                if is_untried:
                    totals, diverged_at = self.mesh.fetch(summary)
                    _refuse_untrainable(totals, diverged_at, done + 1)
                    is_untried = False
                summaries.append(summary)
                running.append((len(steps), summary))
                if len(running) > 1:  # The host gets no further ahead than this.
                    advanced(jax.block_until_ready(running.pop(0))[0])
                if waiting:
                    yield waiting()
                    waiting = None
            waiting = self._snapshot(last, last - done, state if last == checkpoints[-1] else _copied(state), summaries)
            done = last
        for count, _ in jax.block_until_ready(running):
            advanced(count)
        if waiting:
            yield waiting()

    def _snapshot(self, step: int, steps: int, state: RunState, summaries: list[Any]) -> Callable[[], Snapshot]:
        """Starts the evaluations now, and waits for them when called."""
        weights = self._scored(state, None, None)[0] if is_schedule_free(state.optimiser) else state.params
        evaluated = []
        if self._evaluation_names:
            _, evaluated = self._evaluate(weights, self._conditions, (self._evaluations, self._frozen))

        def finish() -> Snapshot:
            fetched = self.mesh.fetch(summaries)
            means, diverged_at = np.full((len(self.runs), len(self._names)), np.nan), np.zeros(len(self.runs), np.int32)
            if steps:
                with np.errstate(invalid="ignore"):
                    totals = np.sum([totals for totals, _ in fetched], 0, float)
                    means = totals[:, :-2] / totals[:, -1:]
                diverged_at = fetched[-1][1]
            scalars = dict(zip(self._names, means.astype(np.float32).T, strict=True))
            for name, values in zip(self._evaluation_names, self.mesh.fetch(evaluated), strict=True):
                scalars |= {f"{name}_{scalar}": values[scalar] for scalar in self._names}
            return Snapshot(step, state, scalars, diverged_at, weights)

        return finish

    def _wait_for_programs(self) -> None:
        while self._compiling:
            self._compiling.pop().result()

    def _start_arguments(self, inherited: Any) -> tuple[Any, Any, Any]:
        return self.mesh.place(stream_keys(self.runs, "initialisation", self._plan)), self._conditions, inherited

    def _shared_with(self, number: int) -> tuple[Any, Any, jax.Array]:
        return self._shared, self._frozen, self._numbers[number]

    def _no_totals(self) -> jax.Array:
        return self.mesh.place(np.zeros((len(self.runs), len(self._names) + 2), np.float32))

    def _start_one(self, key: jax.Array, condition: Any, inherited: Any) -> tuple[RunState, None]:
        return initial_state(self.objective, typed_key(key), condition, inherited), None

    def _advance_one(self, carry: tuple[RunState, jax.Array], own: Any, shared: Any) -> tuple[Any, Any]:
        """Takes the dispatch's step of that number; or if not stepwise, all the steps before it."""
        (draws, key, condition), (corpus, frozen, number) = own, shared

        def step(number: jax.Array, carry: tuple[RunState, jax.Array]) -> tuple[RunState, jax.Array]:
            state, totals = carry
            draw = jax.tree.map(lambda of_steps: of_steps[number], draws)
            batch = self.mesh.split_rows(self.feed.batch(corpus, draw, state.progress.step + 1))
            with rematerialising(self._rematerialise):
                state, scalars = train_step(self.objective, state, batch, typed_key(key), condition, frozen)
            # The last entry counts the steps. One that the optimiser skipped would spoil the means.
            is_skipped = ~jnp.isfinite(scalars["loss"]) & (state.progress.diverged_at == 0)
            added = jnp.array([*(scalars[name] for name in (*self._names, GRADIENT_NORM)), 1], jnp.float32)
            return state, totals + jnp.where(is_skipped, 0, added)

        state, totals = (
            step(number, carry) if self._is_stepwise else jax.lax.fori_loop(np.int32(0), number, step, carry)
        )
        return (state, totals), (totals, state.progress.diverged_at)

    def _evaluate_one(self, params: Any, condition: Any, shared: Any) -> tuple[None, Any]:
        batches, frozen = shared
        params = self.objective.whole(params, frozen)
        key, condition = typed_key(np.zeros(2, np.uint32)), {**condition, "dropout": 0.0}
        with jax.default_matmul_precision("highest"):
            found = [self.objective.loss(params, self.mesh.split_rows(batch), key, condition) for batch in batches]
        return None, [{"loss": loss, **logs} for loss, logs in found]


def scalars_of(run: Run) -> dict[str, np.float32]:
    """The part of a run's condition that its objective is given."""
    return {name: np.float32(value) for name, value in run.condition if name not in STREAM_SEEDS}


def loops(hardware: Hardware) -> bool:
    return devices.on_cpu() if hardware.run_mapping == "auto" else hardware.run_mapping == "loop"


def _refuse_untrainable(totals: np.ndarray, diverged_at: np.ndarray, first_step: int) -> None:
    if (diverged_at == first_step).all():
        raise UntrainableError(
            "the loss or its gradient is not finite before any training. Check that every id is below the config's "
            "vocabulary_size, and that no sequence is longer than its max_positions."
        )
    if (totals[:, -2] == 0).all() and totals[:, -1].any():
        raise UntrainableError(
            "the loss has no gradient. Compute it from the params that it is given, by smooth functions."
        )


def _stacked(*of_runs: Any) -> Any:
    return (jnp if isinstance(of_runs[0], jax.Array) else np).stack(of_runs)  # NumPy cannot hold a random key.


def _padded(array: np.ndarray) -> np.ndarray:
    missing = STEPS_A_DISPATCH - array.shape[1]
    return np.pad(array, [(0, 0), (0, missing), *[(0, 0)] * (array.ndim - 2)]) if missing else array


@jax.jit
def _copied(state: RunState) -> RunState:
    """The next dispatch overwrites the state itself."""
    return jax.tree.map(jnp.copy, state)
