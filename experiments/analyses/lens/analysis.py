"""`geomjax lens`: the pictures of some prompts as a page, and their numbers as a table."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from geomjax.errors import InputError
from geomjax.relations import Operator

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.digests import tokenizer_digest
from ....checkpoints.operators import load_operator
from ...data.corpus import CorpusFile
from ...reports.kit import Page, Section
from ..base import Analysis, Outcome, Saved, Unit
from ..relations.library import attribute_lens, check_operator
from .figures import answers, figures, last_tokens
from .options import LensOptions


class Lenses(Analysis):
    name = "lens"
    Options = LensOptions
    takes_sets = False
    version = 2

    @classmethod
    def read(cls, options: Any) -> tuple[list[str], Operator | None]:
        lines = [line.strip() for _, line in CorpusFile.parse(options.input).texts()] if options.input else []
        prompts = [*options.prompt, *filter(None, lines)]
        if not prompts:
            raise InputError(f"{options.input or 'prompt'} holds no text. Write a prompt a line.")
        operator = load_operator(options.operator) if options.operator else None
        return prompts, operator if operator is None or options.beta is None else operator.replace(beta=options.beta)

    def __init__(self, options: Any, data: tuple[list[str], Operator | None], checkpoint: Checkpoint) -> None:
        super().__init__(options, data, checkpoint)
        if (operator := data[1]) is not None:
            check_operator(checkpoint, options.model, operator, options.transfer, "--transfer")

    def shared_settings(self) -> dict[str, Any]:
        """Other prompts replace the page, so long as the model is the same."""
        return {}

    def work(self) -> list[Unit]:
        options = self.options
        key = [options.top, options.beta, self.input_hashes.get(options.operator), tokenizer_digest(self.checkpoint)]
        return [Unit(f"prompt-{number}", prompt, [prompt, *key]) for number, prompt in enumerate(self.data[0])]

    def measure(self, piece: str) -> dict[str, pd.DataFrame]:
        # Whether the operator suits the model was checked once, above.
        lens = attribute_lens(self.checkpoint, self.data[1], piece, top=self.options.top, transfer=True)
        return {"lens": lens.to_frame()}

    def summarise(self, saved: Mapping[str, Saved]) -> Outcome:
        options, (prompts, operator) = self.options, self.data
        tables = [one["lens"] for one in saved.values()]
        table = pd.concat(tables, keys=range(len(tables)), names=["prompt"])
        sections = [Section(f"Prompt {n}", [prompts[n], *figures(one, f"lens-{n}")]) for n, one in enumerate(tables)]
        subtitle = f"{options.short_name}: each state, decoded by the final norm and the unembedding."
        if operator is not None:
            origin = f"on {operator.model or 'another model'} " if options.transfer else ""
            subtitle += (
                f" The attribute lens first applies the operator of {operator.relation or options.operator}, which was "
                f"estimated {origin}at layer {operator.layer}, with beta {operator.beta:g}."
            )
            if operator.relation:
                subtitle += " It reads each prompt after a start token, as its relation's prompts were read."
        page = Page(
            "The logit lens" if operator is None else "The attribute lens",
            subtitle=subtitle,
            answers=answers(tables, sections, None if operator is None else operator.layer),
            picture=last_tokens(tables[0]),
            sections=sections,
        )
        return Outcome({"lens": table.reset_index("prompt")}, lambda: page, list, {"prompts": prompts})
