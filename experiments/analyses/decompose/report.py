"""The page: findings, each term's share by layer, and heat maps of a few sentences."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from ...inference.averaging import Exactness
from ...inference.terms.request import Request
from ...reports.heat_maps import heat_map
from ...reports.kit import (
    COLORS,
    Block,
    Details,
    Finding,
    Note,
    Page,
    Section,
    Table,
    count,
    interval_of,
    interval_table,
    join,
    number,
)
from ...reports.notebook import visible
from . import figures
from .examples import Example
from .options import DecomposeOptions
from .totals import MOST_BUNDLES


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summary:
    """All that the page says."""

    options: DecomposeOptions
    request: Request
    sentences: int
    tokens: int
    geometry: pd.DataFrame
    shares: pd.DataFrame
    exactness: Exactness
    warnings: Sequence[str]
    examples: Sequence[Example]
    note_on_examples: str


def make_page(summary: Summary) -> Page:
    options = summary.options
    shares = Section("Shares by layer", list(_share_blocks(summary)))
    sections = [shares]
    if len(set(summary.geometry["term"])) <= len(COLORS) and not summary.request.terms_vary:
        sections.append(_other_indicators(summary.geometry))
    findings = [Finding(text, label="Caution.") for text in summary.warnings]
    findings += [_last_layer(summary.shares, shares), _over_depth(summary.shares, shares)]
    if parts := _parts(summary.geometry, summary.request):
        findings.append(parts)
        sections += [parts.section] if parts.section else []
    findings.append(_exactness(summary.exactness, "float64" if options.dtype == "float64" else "float32"))
    if summary.examples or summary.note_on_examples:
        sections.append(Section("Token by token", list(_example_blocks(summary))))
    reading = {"forced": ", reading the given targets", "beam": ", reading its own translations", None: ""}
    subtitle = (
        f"The {summary.request.stack}{reading[options.decoding]}, under the {options.scheme} scheme: "
        f"{count(summary.sentences, 'sentence')}, {count(summary.tokens, 'token')}."
    )
    name = options.short_name
    version = options.revision or (options.step and f"step {options.step}")
    title = f"What the embeddings of {name}{f' ({version})' if version else ''} are made of"
    return Page(title, subtitle=subtitle, findings=findings, sections=sections)


def _last_layer(shares: pd.DataFrame, section: Section) -> Finding:
    layer = shares["layer"].max()
    rows = shares.loc[shares["layer"] == layer].sort_values("estimate", ascending=False)
    first, *rest = (f"{row['term']}, {interval_of(row, 3)}" for _, row in rows.iterrows())
    others = f"; then {'; '.join(rest[:7])}" if rest else ""
    close = bool(rest) and rows["low"].iloc[0] <= rows["high"].iloc[1]
    doubt = " The first two intervals overlap, so other sentences might order them otherwise." if close else ""
    text = f"At layer {layer} the largest share is {first}{others}.{doubt}"
    return Finding(text, label="Last layer.", section=section)


def _over_depth(shares: pd.DataFrame, section: Section) -> Finding:
    defined = shares.dropna(subset="estimate")
    leaders = defined.loc[defined.groupby("layer")["estimate"].idxmax()]
    spans = []
    for term, pairs in itertools.groupby(zip(leaders["term"], leaders["layer"], strict=True), lambda x: x[0]):
        first, *later = (layer for _, layer in pairs)
        spans.append(f"{term} at layers {first} to {later[-1]}" if later else f"{term} at layer {first}")
    own = shares.loc[(shares["term"] == shares["term"].iloc[0]) & (shares["layer"] > 0)]
    start, end = own.iloc[0], own.iloc[-1]
    text = f"On these sentences the largest share is {join(spans)}."
    if len(own) > 1:
        text += (
            f" The share of {start['term']} goes from {interval_of(start, 3)} at layer 1 to "
            f"{interval_of(end, 3)} at layer {end['layer']}."
        )
    return Finding(text, label="Over depth.", section=section)


def _exactness(exactness: Exactness, dtype: str) -> Finding:
    error, over_terms, cancellation = dataclasses.astuple(exactness)
    text = (
        f"In {dtype}, the terms' sum misses the model's own embedding by at most {error:.1e} of its length, "
        f"and {over_terms:.1e} of their summed lengths. Those come to at most "
        f"{number(cancellation, 1)} times its own."
    )
    return Finding(text, label="Exactness.")


def _share_blocks(summary: Summary) -> Iterator[Block]:
    grouped = set(summary.shares["term"]) != set(summary.geometry["term"])
    yield (
        "A term's share is its importance, z·e / ‖e‖², averaged over all tokens. Shares sum to 1 at each "
        "layer; one that is negative points against the embedding. Layer 0 is the embedding."
        + (" Terms of one kind are summed here; geometry.csv has each." if grouped else "")
    )
    if summary.sentences == 1:
        yield Note("One sentence gives no interval.")
    bundled = f", resampled in {MOST_BUNDLES:,} bundles" if summary.sentences > MOST_BUNDLES else ""
    caption = (
        f"Each term's share by layer. Bands are 95% intervals over sentences{bundled}: they speak of other "
        "sentences like these, and not of other seeds of the model."
    )
    yield figures.shares(caption, summary.shares)
    yield Details("The numbers", [Table(interval_table(summary.shares, ["layer"], "term", 3), "Also in shares.csv.")])


def _other_indicators(geometry: pd.DataFrame) -> Section:
    rest = geometry.loc[geometry["indicator"] != "importance"]
    caption = (
        "Means over all tokens, from geometry.csv. cosine is z·e / (‖z‖ ‖e‖), left out where a term is zero; "
        "norm_ratio is ‖z‖ / ‖e‖; distance is ‖z − e‖."
    )
    return Section("Other indicators", [figures.indicators(caption, rest)])


def _parts(geometry: pd.DataFrame, request: Request) -> Finding | None:
    """For terms named kind.layer or kind.layer.head: what each leaves in the last layer."""
    last = geometry.query("indicator == 'importance' and layer == layer.max()").set_index("term")["value"]
    parts = last.index.to_series().str.extract(r"^(\w+)\.(\d+)(\.\d+)?$").dropna(subset=1).fillna("")
    if request.terms_vary or parts.empty:
        return None
    parts = parts.assign(row=parts[0] + parts[2].str.replace(".", " head "), block=parts[1].astype(int), value=last)
    grid = parts.pivot(index="row", columns="block", values="value").loc[parts["row"].unique()]
    figure = heat_map(
        "parts",
        "The share of the last layer that each part wrote.",
        grid.to_numpy(),
        rows=("", list(grid.index)),
        columns=("layer that wrote it", list(map(str, grid.columns))),
    )
    top = join(f"{term} ({number(value, 3)})" for term, value in parts["value"].nlargest(3).items())
    text = f"Of {count(len(parts), 'part')}, the largest shares of the last layer are those of {top}."
    return Finding(text, label="Single parts.", section=Section("Single parts", [figure]))


def _example_blocks(summary: Summary) -> Iterator[Block]:
    if not summary.examples:
        yield Note(summary.note_on_examples)
        return
    yield (
        "The last layer's embedding at each position (a column), split by the input token that it came from "
        "(a row), under the tokens scheme. The bias is not drawn. These are exact terms of the model "
        "linearised at this input, not a forecast of what removing a token would do."
    )
    for example in summary.examples:
        result = example.result
        text = result.text if result.source is None else f"{result.source} → {result.text}"
        yield Section(f"Line {example.line}", [text, *_heat_maps(example, summary.request)])


def _heat_maps(example: Example, request: Request) -> Iterator[Block]:
    result, name = example.result, f"sentence-{example.line}"
    importance, length = result.indicators["importance"][-1], len(result.tokens)
    tokens, sources = list(map(visible, result.tokens)), list(map(visible, result.source_tokens))
    error = f"Reconstruction error {result.error.max():.1e}."
    columns = ("position, by the token it reads", tokens)
    if request.has_source:
        columns = ("position, by the target token it is to predict", list(map(visible, example.predicts)))
        rows, caption = ("source token", sources), f"Source to target. {error}"
        yield heat_map(
            f"{name}-source", caption, importance[length : length + len(sources)], rows=rows, columns=columns
        )
    rows, caption = ("input token", tokens), f"Token to token. {error}"
    own = heat_map(name, caption, importance[:length], rows=rows, columns=columns)
    yield Details("What the target's own tokens give", [own]) if request.has_source else own
    numbers = pd.DataFrame(importance.astype(np.float64), columns=columns[1])
    numbers.insert(0, "token", [visible(result.term_tokens.get(term, "")) for term in result.terms], True)
    numbers.insert(0, "term", list(result.terms), True)
    yield Details("The numbers", [Table(numbers, digits=3)])
