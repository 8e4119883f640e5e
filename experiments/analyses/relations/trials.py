"""The random choices of a trial. Facts are named by their place in the relation.

Each choice has a stream of its own, keyed by the seed, the relation's name and the trial. So a trial depends neither
on the other relations of a sweep nor on where it was stopped, and models are compared on the same examples.
"""

import collections
import hashlib
import itertools
import json
from collections.abc import Sequence

import numpy as np

from ...data.facts import Relation

FOLDS = 2


def stream(*key: str | int) -> np.random.Generator:
    return np.random.default_rng(list(hashlib.sha256(json.dumps(key).encode()).digest()))


def split(relation: Relation, examples: int, seed: int, trial: int) -> tuple[list[int], list[int]]:
    """Training facts, dealt round-robin over distinct objects, and the rest in random order."""
    generator = stream("split", seed, relation.name, trial)
    piles = collections.defaultdict(list)
    for fact in generator.permutation(len(relation.facts)).tolist():
        piles[relation.facts[fact].object].append(fact)
    dealt = [fact for hand in itertools.zip_longest(*piles.values()) for fact in hand if fact is not None]
    # Shuffled afresh: the head of the dealt order favours rare objects, which a cap on test facts would inherit.
    rest = set(dealt[examples:])
    return dealt[:examples], [fact for fact in generator.permutation(len(dealt)).tolist() if fact in rest]


def folds(relation: Relation, seed: int) -> np.ndarray:
    """Each fact's half of the relation. It is the same in every trial, and for all facts of one subject."""
    subjects = list(dict.fromkeys(fact.subject for fact in relation.facts))
    order = stream("folds", seed, relation.name).permutation(len(subjects))
    fold_of = dict(zip(subjects, order % FOLDS, strict=True))
    return np.array([fold_of[fact.subject] for fact in relation.facts])


def edit_targets(relation: Relation, known: Sequence[int], seed: int, trial: int) -> dict[int, int]:
    """For each fact, another with a different subject and object, where there is one.

    It is drawn from the same half, so that no edit joins a fact that chooses settings to one that is reported.
    """
    generator, fold, facts = stream("targets", seed, relation.name, trial), folds(relation, seed), relation.facts
    targets = {}
    for source in known:
        others = [
            other
            for other in known
            if fold[other] == fold[source]
            and facts[other].subject != facts[source].subject
            and facts[other].object != facts[source].object
        ]
        if others:
            targets[source] = others[generator.integers(len(others))]
    return targets


def wrong_objects(relation: Relation, tested: Sequence[int], seed: int, trial: int) -> dict[int, str]:
    """For each fact, an object of the relation that is not true of its subject, where there is one."""
    generator = stream("distractions", seed, relation.name, trial)
    objects, true = list(dict.fromkeys(fact.object for fact in relation.facts)), set(relation.facts)
    wrong = {}
    for fact in tested:
        if others := [other for other in objects if (relation.facts[fact].subject, other) not in true]:
            wrong[fact] = others[generator.integers(len(others))]
    return wrong
