"""What each part of the report hands back."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import pandas as pd

from ....reports.kit import Answer, Figure, Note, Section


@dataclasses.dataclass(frozen=True)
class Part:
    """A section, what it adds to the first screen, and its tables by file name."""

    section: Section
    answers: Sequence[Answer] = ()
    tables: Mapping[str, pd.DataFrame] = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    picture: Figure | None = None
    cautions: Sequence[str] = ()

    @property
    def has_evidence(self) -> bool:
        return not all(isinstance(block, Note) for block in self.section.blocks)

    @classmethod
    def left_out(cls, title: str, reason: str, question: str = "") -> Self:
        """`reason` says what is missing, and how to make it: see `missing`."""
        section = Section(title, [Note(f"Left out, as {reason}.")])
        return cls(section, [Answer(question, "Not measured", section=section)] if question else [])
