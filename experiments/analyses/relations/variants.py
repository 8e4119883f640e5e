"""The output folder of `geomjax relations`: each trial is kept as it ends, so that a stopped sweep resumes."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from geomjax.errors import InputError

from ...checkpoints.paths import locate, slug
from ..files import read_any_table
from ..folders import changed_flags, figure_files, refuse_mixing
from ..manifest import read_manifest, update_manifest
from .facts import Relation

COMMAND = "relations"

_TABLES = "relations means correlations variants settings operators curves grid distraction screening predictions"
SUMMARIES = (
    "report.html",
    *(f"{name}.csv" for name in _TABLES.split()),
    *figure_files("faithfulness", "causality", "agreement", "sweeps", "known"),
)
WRITES = ("trials", "operators", *SUMMARIES)


@dataclasses.dataclass(frozen=True)
class Variant:
    """A relation with one template and one number of examples."""

    relation: Relation
    template: str
    examples: int

    def __str__(self) -> str:
        return f"{self.relation.name} ({self.template!r}, n = {self.examples})"

    @property
    def labels(self) -> dict[str, Any]:
        relation = self.relation
        return {
            "relation": relation.name,
            "group": relation.group,
            "examples": self.examples,
            "template": self.template,
        }

    def file(self, out: epath.Path, trial: int, name: str) -> epath.Path:
        variant = f"examples{self.examples}-template{_digest(self.template)[:8]}"
        return out / "trials" / stem(self.relation) / variant / f"trial{trial}-{name}"


def stem(relation: Relation) -> str:
    """A name that is safe in a path."""
    return slug(relation.name) or _digest(relation.name)[:8]


def fingerprints(
    out: epath.Path, earlier: Mapping[str, Any], fixed: Mapping[str, Any], relations: Sequence[Relation]
) -> dict[str, str]:
    """Of every relation that the folder has seen. Refuses what would mix unlike trials."""
    if not (out / "trials").exists():
        earlier = {}
    refuse_mixing(out, changed_flags(earlier.get("fixed_flags", {}), fixed), "Choose another --out.")
    known = dict(earlier.get("relations", {}))
    for relation in relations:
        now = _digest([relation.name, relation.facts, relation.zero_shot_templates[0]])
        if known.get(stem(relation), now) != now and (out / "trials" / stem(relation)).exists():
            raise InputError(
                f"{out} holds trials of {relation.name!r} with other facts, or another zero-shot template. "
                f"Choose another --out, or remove {out / 'trials' / stem(relation)}."
            )
        known[stem(relation)] = now
    return known


def check_weights(out: epath.Path, digest: str) -> None:
    """A name or a folder may come to hold other weights. The first trial's are recorded, and later ones must match."""
    manifest = read_manifest(out) or {}
    if (out / "trials").exists() and manifest.get("weights") not in (None, digest):
        refuse_mixing(out, [f"{manifest['flags']['model']} had other weights"], "Choose another --out.")
    if manifest:
        update_manifest(out, weights=digest)


def other_model(folder: str) -> tuple[str, Any]:
    """A label and the relations.csv of another run."""
    manifest, table = read_manifest(folder), locate(folder) / "relations.csv"
    if manifest is None or manifest.get("command") != COMMAND or not table.exists():
        raise InputError(f"--compare_with={folder} holds no finished results. Give the --out of geomjax relations.")
    return f"{manifest['flags']['model']} ({folder})", read_any_table(table, text=["relation"])


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
