"""`geomjax lens`: the pictures of some prompts as a page, and their numbers as a table."""

import dataclasses
import logging

import pandas as pd

from geomjax.errors import InputError

from ...checkpoints.operators import load_operator
from ...checkpoints.storage import sha256
from ..files import save_table
from ..folders import claiming, figure_files, remove
from ..manifest import write_manifest
from ..reporting import Page, Section, write_page
from ..text import read_lines
from .api import attribute_lens
from .lens_figures import figures
from .options import LensOptions

_LOG = logging.getLogger(__name__)
_WRITES = ("report.html", "lens.csv", *figure_files("lens-*"))


def write_lenses(options: LensOptions) -> None:
    lines = [line.strip() for _, line in read_lines(options.input)] if options.input else []
    prompts = [*options.prompt, *filter(None, lines)]
    if not prompts:
        raise InputError(f"{options.input} holds no text. Write a prompt a line.")
    operator = load_operator(options.operator) if options.operator else None
    subtitle = f"{options.short_name}: each state, decoded by the final norm and the unembedding."
    if operator is not None:
        operator = operator if options.beta is None else operator.replace(beta=options.beta)
        subtitle += (
            f" The attribute lens first applies the operator of {operator.relation or options.operator}, which was "
            f"estimated at layer {operator.layer}, with beta {operator.beta:g}."
        )
        if operator.model not in ("", options.model):
            _LOG.warning("The operator was estimated on %s. It means nothing on another model.", operator.model)

    with claiming(options.out, "lens", _WRITES) as (out, _):
        model = options.load()
        lenses = [attribute_lens(model, operator, prompt, top=options.top) for prompt in prompts]
        table = pd.concat([lens.to_frame() for lens in lenses], keys=range(len(lenses)), names=["prompt"])
        sections = [Section(f"Prompt {n}", [lens.prompt, *figures(lens, f"lens-{n}")]) for n, lens in enumerate(lenses)]
        inputs = {path: sha256(path) for path in (options.operator, options.input) if path}
        remove(out, _WRITES)
        write_manifest(out, flags=dataclasses.asdict(options), inputs=inputs, command="lens", prompts=prompts)
        save_table(table.reset_index("prompt"), out / "lens.csv")
        title = "The logit lens" if operator is None else "The attribute lens"
        _LOG.info("Wrote %s", write_page(Page(title, subtitle=subtitle, sections=sections), out))
