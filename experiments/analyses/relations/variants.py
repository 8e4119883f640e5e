"""A relation with one template and one number of examples, and the names under which its trials are stored."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any

from ....checkpoints.paths import slug
from ...data.facts import Relation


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
        name, group = self.relation.name, self.relation.group
        return {"relation": name, "group": group, "examples": self.examples, "template": self.template}

    def file(self, trial: int, name: str) -> str:
        variant = f"examples{self.examples}-template{_digest(self.template)[:8]}"
        return f"trials/{stem(self.relation)}/{variant}/trial{trial}-{name}"


def stem(relation: Relation) -> str:
    """A name that is safe in a path."""
    return slug(relation.name) or _digest(relation.name)[:8]


def fingerprint(relation: Relation, after_gaps: Sequence[str]) -> str:
    """Of all that its trials depend on, beside the template. `after_gaps` are the objects read after a space token."""
    return _digest([relation.name, relation.facts, relation.zero_shot_templates[0], *after_gaps])


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
