"""Which heads, neurons or experts of several runs count as one: those of a number, of a rank, or of a match."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import pandas as pd

from geomjax.errors import InputError

from .ranks import by_rank, parts_in, with_layer_sums


@dataclasses.dataclass(frozen=True, kw_only=True)
class Numbering:
    """By default, parts are pooled by rank.

    Attributes:
        starts: By run, a name for its initial weights, where they are known.
        keeps_numbers: Whether the runs that are averaged share a start, so that a number means the same in all.
        reference: The run whose heads are followed through the others, if any.
        matches: Then run, stack, attention, layer, head (the reference's), match (the run's own) and match_score.
    """

    starts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    keeps_numbers: bool = False
    reference: str | None = None
    matches: pd.DataFrame | None = None

    @property
    def is_by_rank(self) -> bool:
        return not self.keeps_numbers and self.matches is None

    def share_a_start(self, first: str, second: str) -> bool:
        return first in self.starts and self.starts[first] == self.starts.get(second)

    def applied(self, run: str, sums: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame | None]:
        """A run's sums under keys that all runs share; and where those are new, which of its parts has each."""
        if not parts_in(sums):
            return sums, None
        if self.is_by_rank:
            (ranked,), holders = by_rank([sums])
            return ranked, holders
        if self.matches is None:
            return with_layer_sums(sums), None
        matches = self.matches.loc[self.matches["run"] == run].drop(columns="run")
        return _followed(run, with_layer_sums(sums), matches), matches.drop(columns="stack")


def varies_initialisation(manifest: Mapping[str, Any]) -> bool:
    """Whether the seeds of a study may have started from different weights."""
    if "start" in manifest:  # A trained model, or the parents of forks.
        return manifest["start"].get("varies", False)
    return "initialisation" in manifest.get("flags", {}).get("vary", ["initialisation"])


def _followed(run: str, sums: pd.DataFrame, matches: pd.DataFrame) -> pd.DataFrame:
    """The matched heads under the reference's numbers. The others are left out."""
    heads = sums.loc[sums["head"].notna()].rename(columns={"head": "match"})
    if "encoder" in set(matches["stack"]) and "cross_attention" in set(heads["attention"]):
        raise InputError("--matches has the encoder's heads, and these are the decoder's. Match with --stack=decoder.")
    place = ["attention", "layer", "match"]
    if len(matches.merge(heads.loc[:, place].drop_duplicates())) < len(matches):
        raise InputError(f"--matches names heads that {run} lacks. Give the matches of these very runs.")
    followed = heads.merge(matches).sort_values(["layer", "head"], kind="stable").loc[:, list(sums)]
    return pd.concat([followed, sums.loc[sums["head"].isna()]], ignore_index=True).astype({"head": "Int64"})
