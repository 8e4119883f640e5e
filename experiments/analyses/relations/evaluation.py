"""One trial: which facts the model knows, and what every method predicts for them at every setting.

N counts facts, K the swept layers, A the betas, R the ranks; D is the width.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from geomjax.relations import Operator, baselines
from geomjax.relations.operator import low_rank_solutions

from ...data.facts import Relation
from . import prompts, trials
from .answers import read_answers
from .prompts import Encoded
from .runner import Runner, States

RECALL = 3  # Under distraction, the first so many tokens count.

_COLUMNS = ["metric", "method", "layer", "beta", "rank", "top", "fact", "target", "token", "hit", "strict"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grid:
    layers: tuple[int, ...]
    betas: tuple[float, ...]
    ranks: tuple[int, ...]
    beta: float  # Of the lens.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trial:
    """One draw of examples, for one relation and template. Facts are named by their place in the relation."""

    runner: Runner
    relation: Relation
    template: str
    examples: int
    number: int
    seed: int

    @functools.cached_property
    def _split(self) -> tuple[list[int], list[int]]:
        return trials.split(self.relation, self.examples, self.seed, self.number)

    def screen(self, most: int | None) -> pd.DataFrame:
        """A row for each example, and for each test fact in random order, with what the model predicts for it."""
        training, tested = self._split[0], self._split[1][:most]
        tokenizer, facts = self.runner.tokenizer, self.relation.facts
        objects = {fact.object.lower() for fact in facts}

        def collides(target: str) -> bool:
            first = tokenizer.first_token(target)
            return any(tokenizer.matches(first, other) for other in objects if other != target.lower())

        rows: list[dict[str, Any]] = [{"fact": fact, "role": "example", "known": False} for fact in training]
        asked = [tokenizer.encode(text) for text in self._texts(tested)]
        answers = read_answers(self.runner, asked, list(map(self._object, tested)))
        rows += [{"fact": fact, "role": "test", **one._asdict()} for fact, one in zip(tested, answers, strict=True)]
        return pd.DataFrame(
            [facts[row["fact"]]._asdict() | row | {"collides": collides(facts[row["fact"]].object)} for row in rows]
        ).assign(trial=self.number)

    def estimate(self, layers: Sequence[int]) -> tuple[list[Operator], States]:
        """An operator for each layer, and the examples' states."""
        return self.runner.estimate(self._prompts(self._split[0]), layers)

    def evaluate(self, known: Sequence[int], grid: Grid, distracted: int) -> tuple[pd.DataFrame, list[Operator]]:
        """A row for each fact, method and setting; and the operators."""
        operators, training = self.estimate(grid.layers)
        states = self.runner.read(self._prompts(known), grid.layers)
        pieces = [
            *self._faithfulness(known, grid, operators, training, states),
            *self._causality(known, grid, operators, states),
            *self._distraction(self._split[1][:distracted], grid, operators),
        ]
        table = pd.concat(pieces, ignore_index=True).reindex(columns=_COLUMNS)
        table = table.astype(dict.fromkeys(["layer", "beta", "rank"], float) | {"target": "Int64", "top": "Int64"})
        return table.assign(trial=self.number, fold=trials.folds(self.relation, self.seed)[table["fact"]]), operators

    def _faithfulness(
        self, known: Sequence[int], grid: Grid, operators: Sequence[Operator], training: States, states: States
    ) -> Iterator[pd.DataFrame]:
        runner, rows = self.runner, functools.partial(self._rows, "faithfulness", known, known)
        alone = runner.read(self._prompts(known, demonstrations=False), grid.layers)
        key = jax.random.key(trials.stream("regression", self.seed, self.relation.name, self.number).integers(2**31))
        for index, (layer, operator) in enumerate(zip(grid.layers, operators, strict=True)):
            s_ND, pairs = states.s[index], (training.s[index], training.o)
            few_shot_NA, zero_shot_NA = runner.top_over_betas(operator, np.stack([s_ND, alone.s[index]]), grid.betas)
            yield rows("lre", few_shot_NA, layer=layer, beta=grid.betas)
            yield rows("lre_zero_shot", zero_shot_NA, layer=layer, beta=grid.betas)
            simpler = {
                "identity": s_ND,
                "translation": runner.apply(baselines.translation(*pairs), s_ND),
                "regression": runner.apply(baselines.regression(*pairs, key), s_ND),
            }
            for method, tokens_N1 in zip(simpler, runner.top(np.stack(list(simpler.values()))), strict=True):
                yield rows(method, tokens_N1, layer=layer)
        objects = [self._object(fact) for fact in known]
        yield rows("majority", np.full((len(known), 1), runner.tokenizer.first_token(max(objects, key=objects.count))))

    def _causality(
        self, known: Sequence[int], grid: Grid, operators: Sequence[Operator], states: States
    ) -> Iterator[pd.DataFrame]:
        runner, pairs = self.runner, trials.edit_targets(self.relation, known, self.seed, self.number)
        # A prompt that ends in a space cannot be followed by a word that brings its own, nor the other way round.
        gaps = {fact: runner.tokenizer.gap(self._object(fact)) for fact in known}
        pairs = {source: target for source, target in pairs.items() if gaps[source] == gaps[target]}
        if not pairs:
            return
        sources, targets = list(pairs), list(pairs.values())
        source, target = ([known.index(fact) for fact in facts] for facts in (sources, targets))
        unembedding_ND = runner.unembedding([runner.tokenizer.first_token(self._object(fact)) for fact in targets])
        direction_ND = unembedding_ND / np.linalg.norm(unembedding_ND, axis=-1, keepdims=True)

        replacements = []
        for s_ND, operator in zip(states.s, operators, strict=True):
            steps_RND = low_rank_solutions(operator.weight, states.o[target] - states.o[source], np.array(grid.ranks))
            length_N1 = np.linalg.norm(s_ND[source], axis=-1, keepdims=True)
            others = s_ND[target], states.o[target], direction_ND * length_N1
            replacements.append(np.stack([*(s_ND[source] + np.asarray(steps_RND)), *others], axis=1))
        edited = runner.patched(self._prompts(sources), grid.layers, np.stack(replacements))

        rows, ranks = functools.partial(self._rows, "causality", sources, targets), len(grid.ranks)
        for layer, tokens in zip(grid.layers, runner.top(edited)[..., 0], strict=True):
            yield rows("lre", tokens[:, :ranks], layer=layer, rank=grid.ranks)
            for index, method in enumerate(("oracle", "object_state", "unembedding"), ranks):
                yield rows(method, tokens[:, index, None], layer=layer)
        yield rows("unedited", runner.top(states.o[source]))

    def _distraction(self, tested: Sequence[int], grid: Grid, operators: Sequence[Operator]) -> Iterator[pd.DataFrame]:
        runner, tokenizer = self.runner, self.runner.tokenizer
        by_kind: dict[str, list[tuple[int, Encoded, Encoded]]] = {}
        for fact, wrong in trials.wrong_objects(self.relation, tested, self.seed, self.number).items():
            texts = prompts.distracted(self.relation, self.template, self.relation.facts[fact].subject, wrong)
            for kind, pair in texts.items():
                plain, misleading = (tokenizer.encode(text, self._object(fact)) for text in pair)
                by_kind.setdefault(kind, []).append((fact, plain, misleading))

        for kind, cases in by_kind.items():
            answers = runner.top(runner.read([plain for _, plain, _ in cases], ()).o, RECALL)
            recalled = {
                fact: misleading
                for (fact, _, misleading), tokens in zip(cases, answers, strict=True)
                if any(tokenizer.matches(token, self._object(fact)) for token in tokens)
            }
            if not recalled:
                continue
            states, facts = runner.read(list(recalled.values()), grid.layers), list(recalled)
            yield self._recall(kind, "model", facts, runner.top(states.o, RECALL))
            pairs = zip(operators, states.s, strict=True)
            lensed = np.stack([runner.apply(operator.replace(beta=grid.beta), s_ND) for operator, s_ND in pairs])
            for method, states_KND in (("lens", lensed), ("logit_lens", states.s)):
                for layer, tokens in zip(grid.layers, runner.top(states_KND, RECALL), strict=True):
                    yield self._recall(kind, method, facts, tokens, layer=layer)

    def _recall(self, kind: str, method: str, facts: Sequence[int], tokens: np.ndarray, **layer: int) -> pd.DataFrame:
        rows = self._rows(kind, facts, facts, method, tokens, top=range(1, tokens.shape[1] + 1), **layer)
        return rows.assign(**{name: rows.groupby("fact")[name].cummax() for name in ("hit", "strict")})

    def _rows(
        self,
        metric: str,
        facts: Sequence[int],
        targets: Sequence[int],
        method: str,
        tokens: np.ndarray,
        **settings: Any,
    ) -> pd.DataFrame:
        """`tokens` has a row for each fact, and a column for each value of the one setting that is a sequence."""
        tokenizer, columns = self.runner.tokenizer, tokens.shape[1]
        objects = [self._object(target) for target in targets]
        hits = [
            tokenizer.matches(token, name) for name, row in zip(objects, tokens.tolist(), strict=True) for token in row
        ]
        return pd.DataFrame(
            {
                "metric": metric,
                "method": method,
                **{name: np.broadcast_to(value, tokens.shape).ravel() for name, value in settings.items()},
                "fact": np.repeat(facts, columns),
                "target": np.repeat(targets, columns),
                "token": tokens.ravel(),
                "hit": hits,
                "strict": (tokens == np.array([tokenizer.first_token(name) for name in objects])[:, None]).ravel(),
            }
        )

    def _prompts(self, facts: Sequence[int], *, demonstrations: bool = True) -> list[Encoded]:
        texts = zip(self._texts(facts, demonstrations=demonstrations), facts, strict=True)
        return [self.runner.tokenizer.encode(text, self._object(fact)) for text, fact in texts]

    def _texts(self, facts: Sequence[int], *, demonstrations: bool = True) -> list[prompts.Prompt]:
        shown = [self.relation.facts[fact] for fact in self._split[0]] if demonstrations else []
        return [prompts.few_shot(self.template, shown, self.relation.facts[fact].subject) for fact in facts]

    def _object(self, fact: int) -> str:
        return self.relation.facts[fact].object
