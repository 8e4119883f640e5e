"""A whole answer, traced to its input: a matrix, and shaded text."""

import dataclasses
import os

import numpy as np
import pandas as pd
import pyarrow as pa
from etils import epath
from jaxtyping import Float

from geomjax.errors import InputError

from ....checkpoints.paths import locate
from ....checkpoints.storage import save_bytes
from ...estimates.frames import long_table
from ...reports import notebook

SOURCE, PREFIX = "source", "prefix"
_MOST_LINES = 40


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Explanation:
    """What each of N inputs adds to the logit, less the mean logit, of each of Q parts of an answer.

    Attributes:
        text: What the model was given.
        answer: Its translation, its continuation, or the labels or masked tokens that it predicts.
        inputs: The words or tokens that it read, and then "bias" and any "intervention".
        sides: For each input: "source" in the given text, "prefix" in the answer so far, or else its own name.
        predicted: The answer's words or tokens, each of which names a column. A word has the sum of its tokens'.
        contributions: Each column sums to its logit.
        logits: From the ordinary forward pass.
        source_share: Σ|source| / (Σ|source| + Σ|prefix|) over input tokens, averaged over the answer's tokens.
            None where the model writes no text.
        has_softmax: False for a regression's score or a multi-label logit, from which no mean is subtracted.
    """

    text: str
    answer: str
    inputs: tuple[str, ...]
    sides: tuple[str, ...]
    predicted: tuple[str, ...]
    contributions: Float[np.ndarray, "N Q"]
    logits: Float[np.ndarray, " Q"]
    source_share: float | None
    has_softmax: bool = True

    def table(self) -> pd.DataFrame:
        """The matrix: a row for each input, and a column for each part of the answer."""
        index = pd.MultiIndex.from_frame(pd.DataFrame(_rows(self)))
        columns = pd.MultiIndex.from_tuples(list(enumerate(self.predicted)), names=["column", "predicted"])
        return pd.DataFrame(self.contributions, index, columns)

    def to_frame(self) -> pd.DataFrame:
        """A row for each cell: side, position, input, column, predicted, logit and contribution."""
        return cell_rows(self).to_pandas()

    def save(self, path: str | os.PathLike[str]) -> epath.Path:
        """Writes the matrix to a .png or a .pdf file, or the shaded text and the matrix to an .html file."""
        file = locate(path)
        if file.suffix == ".html":
            save_bytes(f'<!DOCTYPE html><meta charset="utf-8">{self._repr_html_()}'.encode(), file)
        elif file.suffix in (".png", ".pdf"):
            from ...reports.heat_maps import answer_figure  # Matplotlib loads only when a picture is wanted.
            from ...reports.kit.style import render

            figure = answer_figure("answer", self.answer, matrix_rows(self), scale_of(self))
            save_bytes(render(figure)[file.suffix[1:]], file)
        else:
            raise InputError(f"an explanation is saved as .png, .pdf or .html, not as {file.name}.")
        return file

    def __repr__(self) -> str:
        share = "" if self.source_share is None else f", source's share {self.source_share:.2f}"
        return f"<Explanation of {self.answer[:60]!r}: {len(self.inputs)} by {len(self.predicted)}{share}>"

    def _repr_html_(self) -> str:
        share = "" if self.source_share is None else f" (the source's share is {self.source_share:.0%})"
        rows = [word if word == side else f"{side}: {word}" for side, word in zip(self.sides, self.inputs, strict=True)]
        matrix = notebook.shaded_table(scale_of(self).capitalize(), self.contributions, rows, self.predicted)
        return notebook.paragraph(f"{self.text} → {self.answer}{share}") + notebook.shaded_text(lines_of(self)) + matrix


def scale_of(found: Explanation) -> str:
    return "contribution to the logit" + " less the mean" * found.has_softmax


def lines_of(found: Explanation) -> list[notebook.Line]:
    """The given text shaded for the whole answer, and then what was read for each part of it."""
    sides, words = np.array(found.sides), np.array(found.inputs, object)
    whole = notebook.Line("whole answer", words[sides == SOURCE], found.contributions[sides == SOURCE].sum(1))
    lines = []
    for name, values in zip(found.predicted[:_MOST_LINES], found.contributions.T, strict=False):
        is_read = (sides == SOURCE) | ((sides == PREFIX) & (values != 0))
        lines.append(notebook.Line(name, words[is_read], values[is_read], int((sides == SOURCE).sum())))
    return [whole, *lines] if len(lines) > 1 else lines


def cell_rows(found: Explanation) -> pa.Table:
    columns = {"column": range(len(found.predicted)), "predicted": found.predicted, "logit": found.logits}
    return long_table([_rows(found), columns], contribution=found.contributions)


def matrix_rows(found: Explanation) -> pd.DataFrame:
    """The cells that are drawn. The bias would take up the scale."""
    cells = found.to_frame()
    return cells.loc[cells["side"].isin([SOURCE, PREFIX])]


def _rows(found: Explanation) -> dict[str, list]:
    positions = [number - found.sides.index(side) for number, side in enumerate(found.sides)]
    return {"side": list(found.sides), "position": positions, "input": list(found.inputs)}
