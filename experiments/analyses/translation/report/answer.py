"""What each part of the report hands back."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import pandas as pd

from ....reports.kit import Note, Section


@dataclasses.dataclass(frozen=True)
class Answer:
    """A section, the sentences that it adds to the findings under `label`, and its tables by file name."""

    section: Section
    sentences: Sequence[str] = ()
    label: str = ""
    tables: Mapping[str, pd.DataFrame] = dataclasses.field(default_factory=dict)

    @property
    def has_evidence(self) -> bool:
        return not all(isinstance(block, Note) for block in self.section.blocks)

    @classmethod
    def left_out(cls, title: str, reason: str, label: str = "") -> Self:
        """`reason` says what is missing, and how to make it: see `missing`."""
        note = f"Left out, as {reason}."
        return cls(Section(title, [Note(note)]), [note] if label else [], label)
