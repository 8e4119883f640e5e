"""The three kinds of probe. Each is tuned on training and development examples, before it meets the test's."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optuna
import pandas as pd
from tqdm import trange

from geomjax.models import Transformer
from geomjax.precision import dtype_of
from geomjax.probes import Features, Hyperparameters, Inputs, nearest_neighbours, subsets, train_and_predict

from ....checkpoints.digests import digest
from ...inference.devices import GIGABYTE
from ...inference.loop import Inference, in_chunks
from ...inference.memory_budget import Memory
from ..dissect.encoder import TERMS
from .extraction import Arrays, Examples, Fetch, unstored
from .options import Probing
from .splits import SPLITS
from .tables import SUBSETS, Answers, score

_SEARCH: dict[str, Any] = {
    "learning_rate": optuna.distributions.FloatDistribution(1e-4, 1e-1, log=True),
    "weight_decay": optuna.distributions.FloatDistribution(1e-3, 10, log=True),
    "dropout": optuna.distributions.FloatDistribution(0, 0.5),
}
_NEIGHBOURS = (1, 3, 5, 9)
_HEAD_ROWS = 512
_TUNING, _TRAINING, _SHUFFLING = range(3)  # Random streams.


class Classes:
    """The pairs of a lemma and a label that training shows, numbered. A word may take those of its lemma."""

    def __init__(self, train: Examples) -> None:
        self._lemmas, groups = np.unique(train.about["lemma"].to_numpy(str), return_inverse=True)
        labels, codes = np.unique(train.labels[:, 0], return_inverse=True)
        pairs, self.of_train = np.unique(groups * len(labels) + codes, return_inverse=True)
        self.group, self.label = pairs // len(labels), labels[pairs % len(labels)]

    def inputs(self, examples: Examples) -> Inputs:
        """Their lemmas must all have been seen in training."""
        return Inputs(examples.terms, np.searchsorted(self._lemmas, examples.about["lemma"].to_numpy(str)))

    def majority(self, examples: Examples) -> np.ndarray:
        """The commonest training label of each example's lemma."""
        order = np.lexsort((-np.bincount(self.of_train), self.group))
        commonest = order[np.unique(self.group[order], return_index=True)[1]]
        return self.label[commonest[self.inputs(examples).groups]]

    def shuffled(self, settings: Probing) -> np.ndarray:
        """For each seed, the training classes dealt afresh among the examples of each lemma."""
        groups, shuffled = self.group[self.of_train], np.empty((settings.seeds, len(self.of_train)), int)
        for seed, dealt in enumerate(shuffled):
            order = np.random.default_rng([settings.seed, _SHUFFLING, seed]).permutation(len(groups))
            dealt[np.argsort(groups, kind="stable")] = self.of_train[np.lexsort((order, groups))]
        return shuffled


class Probed(NamedTuple):
    """What one kind of probe answered on the test, and the trials behind it."""

    answers: Answers
    trials: pd.DataFrame


def learned(examples: Mapping[str, Examples], metric: str, settings: Probing, fetch: Fetch = unstored) -> Probed:
    train, dev, test = (examples[split] for split in SPLITS)
    trainer = _Trainer(train, settings, fetch)
    classes, attempt = trainer.classes, trainer.predicting(dev, _TUNING)
    trials = tune(lambda tried: attempt(tried, classes.of_train[None])[0], dev, metric, settings)
    best = trials.loc[trials["chosen"]].set_index("subset").loc[list(SUBSETS)]
    chosen = Hyperparameters(**{name: best[name].to_numpy(np.float32) for name in _SEARCH})
    predict = trainer.predicting(test, _TRAINING)
    real = predict(chosen, np.tile(classes.of_train, (settings.seeds, 1)))
    answers = Answers(test, real, predict(chosen, classes.shuffled(settings)), classes.majority(test))
    return Probed(answers, trials)


def tune(
    attempt: Callable[[Hyperparameters], np.ndarray], dev: Examples, metric: str, settings: Probing
) -> pd.DataFrame:
    """A search for each subset, by Optuna's tree-structured Parzen estimator. A trial trains all subsets at once.

    The searches share their first, random trials, so that luck in those favours no subset.
    """
    random_trials = min(max(settings.trials * 2 // 5, 1), 10)
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        samplers = (optuna.samplers.TPESampler(n_startup_trials=random_trials, seed=settings.seed) for _ in SUBSETS)
        studies, rows = [optuna.create_study(direction="maximize", sampler=sampler) for sampler in samplers], []
        for number in trange(settings.trials, desc="tuning", unit=" trials", delay=3):
            trials = [study.ask(_SEARCH) for study in studies]
            asked = {name: np.array([trial.params[name] for trial in trials], np.float32) for name in _SEARCH}
            scores = score(attempt(Hyperparameters(**asked)), dev, metric)
            for subset, study, trial, value in zip(SUBSETS, studies, trials, scores, strict=True):
                study.tell(trial, float(value))
                rows.append({"subset": subset, "trial": number, **trial.params, "dev_score": value})
    finally:
        optuna.logging.set_verbosity(verbosity)
    return _with_choice(pd.DataFrame(rows))


def neighbours(examples: Mapping[str, Examples], settings: Probing) -> Probed:
    train, dev, test = (examples[split] for split in SPLITS)
    classes = Classes(train)

    def predict(queries: Examples, known: np.ndarray, voters: Any) -> np.ndarray:
        return classes.label[nearest_neighbours(classes.inputs(train), known, classes.inputs(queries), voters)]

    tables = []
    for number, voters in enumerate(_NEIGHBOURS):
        scores = score(predict(dev, classes.of_train[None], [voters] * len(SUBSETS))[0], dev, "accuracy")
        tables.append(pd.DataFrame({"subset": SUBSETS, "trial": number, "neighbours": voters, "dev_score": scores}))
    trials = _with_choice(pd.concat(tables, ignore_index=True))
    chosen = trials.loc[trials["chosen"]].set_index("subset").loc[list(SUBSETS), "neighbours"]
    real, shuffled = (predict(test, known, chosen) for known in (classes.of_train[None], classes.shuffled(settings)))
    return Probed(Answers(test, real, shuffled, classes.majority(test)), trials)


def model_head(inference: Inference, train: Examples, test: Examples, settings: Probing, fetch: Fetch) -> Probed:
    """Nothing is trained, so the control deals the head's answers afresh among the test's tokens."""

    def predict() -> Arrays:
        best = functools.partial(inference.run, _best_token)
        return {"tokens": np.array([in_chunks(best, _HEAD_ROWS, one @ test.terms) for one in subsets(len(TERMS))])}

    real = fetch("head", digest(test.terms), predict)["tokens"]
    generators = (np.random.default_rng([settings.seed, _SHUFFLING, seed]) for seed in range(settings.seeds))
    shuffled = np.array([real[:, generator.permutation(len(test))] for generator in generators])
    return Probed(Answers(test, real[None], shuffled, Classes(train).majority(test)), pd.DataFrame())


def _best_token(model: Transformer, params: Any, x: jax.Array) -> jax.Array:
    logits: Any = model.apply(params, x.astype(dtype_of(params)), method=Transformer.logits)
    return logits.argmax(-1)


class _Trainer:
    """Linear probes on one set of training examples."""

    def __init__(self, train: Examples, settings: Probing, fetch: Fetch) -> None:
        self.classes, self._settings, self._fetch = Classes(train), settings, fetch
        self._features, inputs = Features.of(train.terms), self.classes.inputs(train)
        self._key, self._train = digest(*inputs), jax.device_put(inputs)

    def predicting(self, examples: Examples, stream: int) -> Callable[[Hyperparameters, np.ndarray], np.ndarray]:
        """A function from hyperparameters, and each seed's training classes, to labels [seeds, subsets, examples]."""
        settings, queries = self._settings, self.classes.inputs(examples)
        sizes = {"epochs": settings.epochs, "batch_size": settings.probe_batch_size}
        shared = digest(self._key, self.classes.group, *queries, sizes, settings.seed, stream)

        def predict(chosen: Hyperparameters, classes: np.ndarray) -> np.ndarray:
            def train() -> Arrays:
                root = jax.random.fold_in(jax.random.key(settings.seed), stream)
                keys = jax.vmap(lambda seed: jax.random.fold_in(root, seed))(jnp.arange(len(classes)))
                data = self._train, classes, self.classes.group, queries
                found = train_and_predict(keys, self._features, chosen, *data, **sizes, at_once=self._at_once())
                return {"classes": np.asarray(found)}

            return self.classes.label[self._fetch("probes", digest(shared, *chosen, classes), train)["classes"]]

        return predict

    def _at_once(self) -> tuple[int, int]:
        """How many seeds and subsets fit in memory together."""
        settings, width, classes = self._settings, self._train.terms.shape[-1], len(self.classes.group)
        room = Memory().allowed() / 4 if settings.memory_gb is None else settings.memory_gb * GIGABYTE
        # Weights, gradient, two moments and an update; and a batch's features and logits, a few times over.
        probes = max(int(room // (4 * (5 * width * classes + 4 * settings.probe_batch_size * (width + classes)))), 1)
        return min(max(probes // len(SUBSETS), 1), settings.seeds), min(probes, len(SUBSETS))


def _with_choice(trials: pd.DataFrame) -> pd.DataFrame:
    """Marks each subset's best trial: the first, among equals."""
    return trials.assign(chosen=trials.index.isin(list(trials.groupby("subset")["dev_score"].idxmax())))
