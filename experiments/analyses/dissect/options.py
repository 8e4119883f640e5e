"""What `geomjax dissect` is asked to do. Each field is a flag. Loads nothing heavy."""

import dataclasses
from typing import Any, Self

from geomjax.errors import InputError

from ...options import FORMATS, MODEL_FLAGS, ModelChoice, Output, flag

RUNNING_TEXT = "Cut each line into sentences, and keep those of 10 to 45 words."
BATCH_SIZE = "The most sentences at a time."
_FOR_EACH = "Once for all models, or once for each."
SAMPLED = "A larger set is sampled; 0 takes all."


@dataclasses.dataclass(frozen=True, kw_only=True)
class DissectOptions(Output):
    model: tuple[str, ...] = flag(
        (),
        "A Hugging Face name or folder, a study, or a table of models. Repeat it to compare with the first.",
        repeated=True,
        decides=False,
    )
    revision: tuple[str, ...] = flag(
        (), f"A Hugging Face branch, tag or commit. {_FOR_EACH}", repeated=True, decides=False
    )
    run: tuple[str, ...] = flag(
        (), f"A study's run, several with commas, or all. {_FOR_EACH}", repeated=True, decides=False
    )
    step: tuple[str, ...] = flag(
        (), f"Its checkpoints: last (the default), all, or N,M. {_FOR_EACH}", repeated=True, decides=False
    )
    input: str = flag("", f"A sentence a line. Blank lines are skipped. {FORMATS}", file=True)
    running_text: bool = flag(False, RUNNING_TEXT)
    sentences: int = flag(600, f"The most sentences. {SAMPLED}", least=0)
    seed: int = flag(0, "Chooses the sample, the held-out sentences and the resamples.", least=0)
    batch_size: int = flag(32, BATCH_SIZE, least=1, decides=False)

    def choices(self) -> list[ModelChoice]:
        given = {name: getattr(self, name) for name in MODEL_FLAGS}
        count = max(map(len, given.values()))
        for name, values in given.items():
            if len(values) not in (0, 1, count):
                raise InputError(
                    f"--{name} is given {len(values)} times for {count} models. Give it once, or for each."
                )
        each: list[dict[str, Any]] = [
            {name: values[number % len(values)] or None for name, values in given.items() if values}
            for number in range(count)
        ]
        return [ModelChoice(**flags) for flags in each]

    def choosing(self, choice: ModelChoice) -> Self:
        """The same options, for this model alone."""
        values = {name: getattr(choice, name) for name in MODEL_FLAGS}
        return dataclasses.replace(
            self, **{name: () if value is None else (str(value),) for name, value in values.items()}
        )
