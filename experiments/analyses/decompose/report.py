"""The page: answers, each term's share by layer, and heat maps of a few sentences."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from ...inference.averaging import Exactness
from ...inference.terms.request import Request
from ...reports.heat_maps import heat_map
from ...reports.kit import (
    COLORS,
    Answer,
    Block,
    Details,
    Figure,
    Note,
    Page,
    Section,
    Table,
    count,
    facts,
    interval_of,
    interval_table,
    number,
    verdict,
)
from ...reports.leading import exactness, gap, leader
from ...reports.notebook import visible
from . import figures
from .examples import Example
from .options import DecomposeOptions
from .totals import MOST_BUNDLES

_SMALL_SHARE = 0.01
_LISTED = 10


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
    picture = _share_figure(summary)
    shares = Section("Shares by layer", list(_share_blocks(summary)))
    sections = [shares]
    if len(set(summary.geometry["term"])) <= len(COLORS) and not summary.request.terms_vary:
        sections.append(_other_indicators(summary.geometry))
    last = summary.shares.query("layer == layer.max()")
    meaning = f"its share of layer {last['layer'].max()}"
    answers = [leader("Which term makes up most of the last layer?", last, "term", meaning, shares)]
    answers += _over_depth(summary.shares, shares)
    if parts := _parts(summary.geometry, summary.request):
        answers.append(parts[0])
        sections.append(parts[1])
    if summary.examples or summary.note_on_examples:
        sections.append(Section("Token by token", list(_example_blocks(summary))))
    sections.append(_exactness(summary.exactness, "float64" if options.dtype == "float64" else "float32"))
    answers.append(exactness(dataclasses.astuple(summary.exactness)[0], sections[-1]))
    reading = {"forced": ", reading the given targets", "beam": ", reading its own translations", None: ""}
    subtitle = (
        f"The {summary.request.stack}{reading[options.decoding]}, under the {options.scheme} scheme: "
        f"{count(summary.sentences, 'sentence')}, {count(summary.tokens, 'token')}."
    )
    name = options.short_name
    version = options.revision or (options.step and f"step {options.step}")
    title = f"What the embeddings of {name}{f' ({version})' if version else ''} are made of"
    methods = [
        f"We split the embeddings of the {summary.request.stack} under the {options.scheme} scheme, in "
        f"{count(summary.sentences, 'sentence')}. A term z's share of an embedding e is z·e / ‖e‖², averaged over "
        "all tokens, with 95% intervals that are bootstrapped over sentences."
    ]
    about = {"cautions": summary.warnings, "sections": sections, "methods": methods}
    return Page(title, subtitle=subtitle, answers=answers, picture=picture, **about)


def _over_depth(shares: pd.DataFrame, section: Section) -> list[Answer]:
    """Of the first term, which is the input's in most schemes. It is empty for a model of one layer."""
    own = shares.loc[(shares["term"] == shares["term"].iloc[0]) & (shares["layer"] > 0)].to_dict("records")
    if len(own) < 2:
        return []
    start, end = own[0], own[-1]
    said = verdict(*gap(end, start), side="below", margin=_SMALL_SHARE, units="sentences")
    meaning = f"at layer {end['layer']}, from {number(start['estimate'], 3)} at layer {start['layer']}"
    return [
        Answer(
            f"Does the share of {start['term']} fall with depth?", said, interval_of(end, 3), meaning, section=section
        )
    ]


def _exactness(measured: Exactness, dtype: str) -> Section:
    error, over_terms, cancellation = dataclasses.astuple(measured)
    largest = {
        "error ÷ the embedding's length": f"{error:.1e}",
        "error ÷ the terms' summed lengths": f"{over_terms:.1e}",
        "the terms' summed lengths ÷ the embedding's": number(cancellation, 1),
    }
    return Section(
        "Exactness", [facts({"at most": largest}, f"The terms' sum against the model's own embedding, in {dtype}.")]
    )


def _share_blocks(summary: Summary) -> Iterator[Block]:
    grouped = set(summary.shares["term"]) != set(summary.geometry["term"])
    yield (
        "A term's share is its importance, z·e / ‖e‖², averaged over all tokens. Shares sum to 1 at each "
        "layer; one that is negative points against the embedding. Layer 0 is the embedding."
        + (" Terms of one kind are summed here; geometry.csv has each." if grouped else "")
    )
    if summary.sentences == 1:
        yield Note("One sentence gives no interval.")
    table = interval_table(summary.shares, ["layer"], "term", 3)
    defined = summary.shares.dropna(subset="estimate")
    leaders = defined.loc[defined.groupby("layer")["estimate"].idxmax()].set_index("layer")["term"]
    table.insert(1, "the largest", table["layer"].map(leaders), allow_duplicates=True)
    yield Table(table, "Each term's share by layer, with 95% intervals over sentences, as in shares.csv.")


def _share_figure(summary: Summary) -> Figure:
    bundled = f", resampled in {MOST_BUNDLES:,} bundles" if summary.sentences > MOST_BUNDLES else ""
    caption = (
        f"Each term's share of the embedding, by layer. Bands are 95% intervals over sentences{bundled}: they speak of "
        "other sentences like these, and not of other seeds of the model."
    )
    return figures.shares(caption, summary.shares)


def _other_indicators(geometry: pd.DataFrame) -> Section:
    rest = geometry.loc[geometry["indicator"] != "importance"]
    caption = (
        "Means over all tokens, from geometry.csv. cosine is z·e / (‖z‖ ‖e‖), left out where a term is zero; "
        "norm_ratio is ‖z‖ / ‖e‖; distance is ‖z − e‖."
    )
    return Section("Other indicators", [figures.indicators(caption, rest)])


def _parts(geometry: pd.DataFrame, request: Request) -> tuple[Answer, Section] | None:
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
    top = parts["value"].nlargest(_LISTED).rename_axis("part").rename("share").reset_index()
    section = Section(
        "Single parts", [figure, Table(top, "The parts with the largest shares of the last layer.", digits=3)]
    )
    question = f"Which of {count(len(parts), 'part')} wrote most of the last layer?"
    return Answer(question, top["part"].iloc[0], number(top["share"].iloc[0], 3), "its share", section=section), section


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
        rows, caption = (
            ("source token", sources),
            f"The importance of each source token at each position of line {example.line}. {error}",
        )
        yield heat_map(
            f"{name}-source", caption, importance[length : length + len(sources)], rows=rows, columns=columns
        )
    rows, caption = (
        ("input token", tokens),
        f"The importance of each input token at each position of line {example.line}. {error}",
    )
    own = heat_map(name, caption, importance[:length], rows=rows, columns=columns)
    yield Details("What the target's own tokens give", [own]) if request.has_source else own
    numbers = pd.DataFrame(importance.astype(np.float64), columns=columns[1])
    numbers.insert(0, "token", [visible(result.term_tokens.get(term, "")) for term in result.terms], True)
    numbers.insert(0, "term", list(result.terms), True)
    yield Details(
        "The numbers", [Table(numbers, f"Each term's importance at each position of line {example.line}.", digits=3)]
    )
