"""The tests that a study's report made, and what its intervals cover, in the words of a methods section.

Each sentence is said only if its table has results, and takes what they cover from that table.
"""

from collections.abc import Iterator, Mapping

import pandas as pd

from ....reports.crossed import CROSSED_METHOD
from ....reports.kit import covers, join
from ....reports.spread import NEXT_SEED_METHOD, mean_method
from .progress import unfinished
from .study import Study, has, score_name

Tables = Mapping[str, pd.DataFrame]


def study_methods(study: Study, tables: Tables, variant: str | None) -> list[str]:
    """`tables` are the report's own, by the names of their files."""
    tables = {name: table for name, table in tables.items() if "estimate" not in table or has(table, "estimate")}
    series = f"A series is one indicator of one term at one layer, under {study.decoding} decoding unless stated."
    sentences = [
        unfinished(study),
        f"These results are of the variant {variant} alone." if variant else "",
        series if len(study.geometry) else "",
        *_means(tables),
        *_own_run(tables),
        *_correlations(study, tables),
        *_tasks(tables),
        "Since runs diverged, we give no p-values." if study.bars_claims else "",
    ]
    if any("next_low" in table and has(table, "next_low") for table in tables.values()):
        sentences.append(NEXT_SEED_METHOD)
    return list(filter(None, sentences))


def _means(tables: Tables) -> Iterator[str]:
    for name in ("training_variance", "evaluation_means"):
        if name in tables:
            yield mean_method(tables[name])
    if (table := tables.get("variant_differences")) is not None:
        yield (
            f"Variants are compared in {score_name(table['quality'].iloc[0])} at step {table['step'].iloc[0]:,.0f}, "
            f"paired by seed, by two-sided t-tests with Holm's adjustment; {covers(table)}. Joint intervals are "
            "Bonferroni's."
        )
    if "crossed" in tables:
        yield CROSSED_METHOD


def _own_run(tables: Tables) -> Iterator[str]:
    for name, points in (
        ("own_run", "Over checkpoints"),
        ("own_run_sentences", "Over the last checkpoint's sentences"),
    ):
        if name in tables and len(tested := tables[name].dropna(subset="low")):
            yield (
                f"{points}, we tested whether a seed's deviation from its task's mean in a series goes with its "
                f"deviation in {score_name(tested['quality'].iloc[0])} (two-sided, by "
                f"{join(dict.fromkeys(tested['method']))}), with the family-wise error of each decoding's series held "
                f"at 5% (Westfall and Young, 1993); {covers(tested)}."
            )


def _correlations(study: Study, tables: Tables) -> Iterator[str]:
    if (table := tables.get("correlations")) is not None:
        yield (
            f"Spearman's ρ between each series and {score_name(str(study.score))} was taken along each run's "
            f"checkpoints, and pooled over runs on Fisher's z scale with Student's t; {covers(table)}."
        )
    if (table := tables.get("sentence_correlations")) is not None:
        yield (
            f"Spearman's ρ with a sentence's {score_name(table['quality'].iloc[0])} was bootstrapped over sentences; "
            f"{covers(table)}."
        )
    if (table := tables.get("decodings")) is not None:
        yield f"Forced and beam decoding were compared by Spearman's ρ along each run's checkpoints; {covers(table)}."


def _tasks(tables: Tables) -> Iterator[str]:
    if "seeds_against_tasks" in tables:
        yield (
            "Standardised series were compared by dynamic time warping, with a one-sided test that permutes task "
            "labels over runs."
        )
    if (table := tables.get("variance_shares")) is not None:
        yield f"The task's share of variance is from a one-way random-effects model, with an F-test; {covers(table)}."
    if tables.keys() & {"correlations", "sentence_correlations", "seeds_against_tasks", "variance_shares"}:
        yield "A series' adjusted p is Benjamini and Hochberg's, among the series of one scheme in one analysis."
