"""`geomjax dissect` and `geomjax probe`: from flags to a folder of tables and a report."""

import dataclasses
from typing import Any

from geomjax.errors import InputError

from ..decomposing.model import load
from ..frames import stacked
from . import geometry, geometry_report, probe_report, tasks
from .encoder import Encoder
from .folder import opening
from .options import EPOCHS, TASK_FLAGS, Dissecting, ProbeTask, Probing
from .senses import keys_beside

_PROBES = {"words": tasks.probe_masked_words, "senses": tasks.probe_senses, "labels": tasks.probe_labels}


def dissect(options: Dissecting) -> None:
    sources, seed = _sources(options), options.seed
    sentences = geometry.choose_sentences(options.input, options)
    with opening("dissect", {"input": options.input}, options) as folder:
        encoders = {
            name: Encoder.of(load(model, **which), options.batch_size) for name, (model, which) in sources.items()
        }
        found = geometry.measure_all(encoders, sentences)
        makers = {
            "importance": lambda one: geometry.estimates(one, "importance", seed),
            "linearity": lambda one: geometry.linearity_table(one, seed),
            "rank": geometry.rank_table,
            "anisotropy": lambda one: geometry.estimates(one, "anisotropy", seed),
        }
        tables = {
            name: stacked({model: make(one) for model, one in found.items()}, "model") for name, make in makers.items()
        }
        if len(found) > 1:
            tables["differences"] = geometry.differences(found, seed)
        facts = {model: one.facts for model, one in found.items()}
        error = max(own["max_reconstruction_error"] for own in facts.values())
        folder.save(tables, geometry_report.make_page(tables, facts), max_reconstruction_error=error, data=facts)


def probe(task: ProbeTask, settings: Probing) -> None:
    assert task.task is not None
    files = {"input": task.input, "dev": task.dev, "test": task.test}
    if task.task == "senses":
        for flag, xml in (("keys", task.input), ("dev_keys", task.dev), ("test_keys", task.test)):
            files[flag] = getattr(task, flag) or (xml and keys_beside(xml))
    own = {flag: getattr(task, flag) for flag in TASK_FLAGS[task.task]}
    settings = dataclasses.replace(settings, epochs=settings.epochs or EPOCHS[task.task])
    with opening("probe", files, task, settings) as folder:
        model = task.load()
        probes = _PROBES[task.task](
            model, task.input, dev=task.dev or None, test=task.test or None, **own, **dataclasses.asdict(settings)
        )
        folder.save(
            {name: getattr(probes, name) for name in ("scores", "differences", "tuning", "predictions")},
            probe_report.make_page(probes, task.short_name, task.task),
            max_reconstruction_error=probes.max_reconstruction_error,
            data=probes.data.set_index("split").to_dict("index"),
            notes=probes.notes,
        )


def _sources(options: Dissecting) -> dict[str, tuple[str, dict[str, Any]]]:
    """By each model's label: its name, and which of its versions to load."""
    given = {name: getattr(options, name) for name in ("model", "revision", "run", "step")}
    count, sources = max(map(len, given.values())), {}
    for name, values in given.items():
        if len(values) not in (0, 1, count):
            raise InputError(f"--{name} is given {len(values)} times for {count} models. Give it once, or for each.")
    for number in range(count):
        own: dict[str, Any] = {name: values[number % len(values)] for name, values in given.items() if values}
        label = "@".join(filter(None, own.values()))
        if label in sources:
            raise InputError(f"{label} is given twice. Compare different models.")
        if own.get("step") and not own["step"].isdecimal():
            raise InputError(f"--step={own['step']} is not a whole number. Give a checkpoint's step.")
        model, which = own.pop("model"), {name: value for name, value in own.items() if value}
        sources[label] = model, which | ({"step": int(which["step"])} if "step" in which else {})
    return sources
