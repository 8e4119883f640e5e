"""A user's data as a `Feed`: a traceable function of a key, arrays, or a Python function of (task, seed, step)."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from geomjax.errors import InputError

from ....checkpoints.digests import digest
from ....checkpoints.study import Run
from ..feeds import ArrayFeed, Feed, for_each_step, step_key
from ..sampling import stream_keys, stream_seed, typed_key
from ..settings import RunOptions
from .programs import program_digest

DEFAULT_TASK = "task"  # It enters the random keys, so it must never change.
_FORMS = "Give data(key), data(task, seed, step), arrays, or a dict by task of the first or the last."


@dataclasses.dataclass(frozen=True)
class Source:
    tasks: list[str]
    feed: Callable[[Sequence[Run], int], Feed]
    digest: str | None = None  # Of arrays.
    programs: dict[str, str] = dataclasses.field(default_factory=dict)  # The digest of each task's traced function.
    is_on_host: bool = False  # A Python function, which only its batches describe.

    def first_batch(self) -> Any:
        feed = self.feed([Run(self.tasks[0], 0)], 1)
        ((_, draws),) = feed.draws(range(1, 2))
        return jax.device_get(jax.jit(feed.batch)(feed.shared, jax.tree.map(lambda x: x[0, 0], draws), np.int32(1)))


def source_of(
    data: Any, tasks: Sequence[str] | None, batch_size: int | None, plan: RunOptions, usual_tasks: Sequence[str] = ()
) -> Source:
    is_by_task = isinstance(data, Mapping) and bool(data) and (tasks is not None or all(map(callable, data.values())))
    names = (
        [tasks] if isinstance(tasks, str) else list(tasks or (data if is_by_task else usual_tasks or [DEFAULT_TASK]))
    )
    if len(set(names)) < len(names) or not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError(f"tasks are named by distinct strings, not {names}.")
    if is_by_task and set(data) != set(names):
        raise InputError(f"tasks names {names}, but data has {list(data)}. Give data as a dict with those keys.")
    by_task: dict[str, Any] = {name: data[name] if is_by_task else data for name in names}

    if not any(map(callable, by_task.values())):
        arrays = {task: _examples(examples, task) for task, examples in by_task.items()}
        if batch_size is None:
            raise InputError("data is arrays, so give batch_size: how many of their rows each step takes.")
        _check_alike(
            {f"a row of {task!r}": jax.tree.map(lambda x: x[0], examples) for task, examples in arrays.items()}
        )
        content = digest(str(jax.tree.structure(arrays)), *jax.tree.leaves(arrays))
        return Source(names, lambda runs, _: ArrayFeed(arrays, runs, plan, batch_size), content)
    if batch_size is not None:
        raise InputError("batch_size is for data given as arrays. A function decides the size of its own batches.")
    counts = set(map(_required_arguments, by_task.values()))
    if counts == {1}:
        _check_alike({f"a batch of {task!r}": _traced(function) for task, function in by_task.items()})
        key = typed_key(np.zeros(2, np.uint32))
        programs = _repeatable(lambda: {task: program_digest(function, key) for task, function in by_task.items()})
        return Source(names, lambda runs, _: _DrawnFeed(by_task, runs, plan), programs=programs)
    if counts == {3}:
        feed = _PythonFeed(by_task, [Run(task, seed) for task in names for seed in range(2)], plan)
        _repeatable(lambda: [digest(*jax.tree.leaves(draws)) for _, draws in feed.draws(range(1, 3))])
        return Source(names, lambda runs, _: _PythonFeed(by_task, runs, plan), is_on_host=True)
    raise InputError(f"data is not in a known form. {_FORMS}")


def as_arrays(tree: Any, what: str) -> Any:
    """A pytree of NumPy arrays, in the types that JAX will give them. A list of numbers is one array."""

    def is_numbers(node: Any) -> bool:
        return isinstance(node, list) and bool(node) and (isinstance(node[0], int | float) or is_numbers(node[0]))

    def convert(leaf: Any) -> np.ndarray:
        try:
            array = np.asarray(leaf)
        except ValueError as error:
            raise InputError(f"{what} has rows of unequal lengths. Pad them to one length.") from error
        if array.dtype.kind in "OSU":
            raise InputError(f"{what} holds a {type(leaf).__name__} that is not of numbers. Turn text into ids first.")
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)

    return jax.tree.map(convert, tree, is_leaf=is_numbers)


class _DrawnFeed:
    """The device makes each batch from a key."""

    shared = None

    def __init__(self, functions: Mapping[str, Callable[..., Any]], runs: Sequence[Run], plan: RunOptions) -> None:
        self._functions = list(functions.values())
        self._by_run = np.array([list(functions).index(run.task) for run in runs]), stream_keys(runs, "order", plan)

    def draws(self, steps: range) -> Iterator[tuple[range, Any]]:
        yield steps, tuple(for_each_step(array, steps) for array in self._by_run)

    def batch(self, shared: None, draw: Any, step: jax.Array) -> Any:
        task, key = draw
        # New functions, since JAX would reuse its trace of one that it has seen, whatever that now returns.
        branches = [lambda key, function=function: function(key) for function in self._functions]
        return jax.lax.switch(task, branches, step_key(key, step))


class _PythonFeed:
    """The host makes each batch, a dispatch ahead."""

    shared = None

    def __init__(self, functions: Mapping[str, Callable[..., Any]], runs: Sequence[Run], plan: RunOptions) -> None:
        self._functions = functions
        self._calls = [(run.task, stream_seed(run, "order", plan.vary, plan.order_seed)) for run in runs]
        first = (next(iter(functions)), 0, 1)
        self._first = {f"data{first}": self._call(*first)}

    def draws(self, steps: range) -> Iterator[tuple[range, Any]]:
        by_call = {}
        for call in dict.fromkeys(self._calls):  # Conditions share their batches.
            batches = {f"data{(*call, step)}": self._call(*call, step) for step in steps}
            _check_alike(self._first | batches)
            by_call[call] = _stacked(batches.values())
        yield steps, _stacked(by_call[call] for call in self._calls)

    def batch(self, shared: None, draw: Any, step: jax.Array) -> Any:
        return draw

    def _call(self, task: str, seed: int, step: int) -> Any:
        """Gets a batch, and copies it in case the function fills the same buffer again."""
        return jax.tree.map(np.array, as_arrays(self._functions[task](task, seed, step), f"data{task, seed, step}"))


def _repeatable(digests: Callable[[], Any]) -> Any:
    if (first := digests()) != digests():
        raise InputError(
            "data gave two different batches for the same arguments, so no seed could be repeated or resumed. Draw "
            "only from its key, or from a generator made of its seed and step."
        )
    return first


def _stacked(trees: Any) -> Any:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)


def _required_arguments(function: Any) -> int:
    if not callable(function):
        return 0
    parameters = inspect.signature(function).parameters.values()
    by_place = [one for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    return sum(one.default is one.empty for one in by_place)


def _traced(function: Callable[..., Any]) -> Any:
    try:
        return jax.eval_shape(lambda key: function(key), jax.random.key(0))
    except jax.errors.JAXTypeError as error:
        raise InputError(
            f"data(key) cannot be compiled: {str(error).splitlines()[0]} Use jax.random and jax.numpy with fixed "
            "shapes; or write it in plain Python, as data(task, seed, step)."
        ) from error


def _examples(data: Any, task: str) -> Any:
    if callable(data) or isinstance(data, Iterator) or not jax.tree.leaves(data):
        raise InputError(f"data is a {type(data).__name__}, which no run could read again after a stop. {_FORMS}")
    arrays = as_arrays(data, "data")
    lengths = {len(array) if array.ndim else 0 for array in jax.tree.leaves(arrays)}
    if len(lengths) > 1 or 0 in lengths:
        raise InputError(
            f"the arrays of {task!r} need a row for each example, but have {_shapes(arrays)}. If the keys are tasks, "
            "name them in tasks."
        )
    return arrays


def _check_alike(batches: Mapping[str, Any]) -> None:
    def form(batch: Any) -> Any:
        return jax.tree.structure(batch), [(array.shape, array.dtype) for array in jax.tree.leaves(batch)]

    (first_name, first), *others = batches.items()
    for name, batch in others:
        if form(batch) != form(first):
            raise InputError(
                f"{name} has {_shapes(batch)}, but {first_name} has {_shapes(first)}. All runs share one compiled "
                "step, so every batch needs the same shapes and types: pad them."
            )


def _shapes(tree: Any) -> str:
    leaves = jax.tree.leaves_with_path(tree)
    return ", ".join(f"{jax.tree_util.keystr(path)} {x.dtype}{list(x.shape)}".strip() for path, x in leaves)
