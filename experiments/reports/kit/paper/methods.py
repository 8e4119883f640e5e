"""The methods paragraph. A sentence whose facts the manifest lacks is left out, never filled with a default."""

import importlib.metadata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import geomjax

from ....conditions import DROPOUT_SEED, ORDER_SEED
from ....store.kinds import LANGUAGE_MODEL, PRETRAINING, TRANSLATION
from ..wording import count, join

Manifest = Mapping[str, Any]

_MODELS = {
    TRANSLATION: "encoder–decoder Transformers",
    LANGUAGE_MODEL: "Transformer language models",
    PRETRAINING: "Transformer language models",
}
_STREAMS = {"initialisation": "initial weights", "order": "data order", "dropout": "dropout masks"}
_STOPPING = {
    False: "when no hypothesis could still win at its present length, as transformers does by default",
    "never": "when no hypothesis could still win at the greatest length",
    True: "once that many hypotheses have ended, as CTranslate2 does",
    "marian": "once that many hypotheses have ended, each of which narrows the beam, as Marian does",
}
_SCORES = {"bleu": "BLEU", "chrf": "chrF++"}
_LIBRARIES = {
    "python": "Python",
    "jax": "JAX",
    "flax": "Flax",
    "optax": "Optax",
    "sentencepiece": "SentencePiece",
    "sacrebleu": "sacreBLEU",
}
_ALL = 1000  # So that `join` leaves nothing out.


def methods_paragraph(manifest: Manifest, statistics: Sequence[str]) -> str:
    """`statistics` are the report's own sentences: its tests, and what its intervals cover."""
    how = _analysis(manifest) if "command" in manifest else _training(manifest)
    return " ".join([*how, *_scoring(manifest), *statistics, *_versions(manifest)])


def _training(manifest: Manifest) -> Iterator[str]:
    flags = manifest.get("flags", {})
    if "steps" not in flags and "seeds" not in flags:
        return
    models = _MODELS.get(manifest.get("kind", ""), "models")
    text = f"We trained {'masked ' * (flags.get('objective') == 'masked')}{models}"
    if tasks := [task.partition("=")[0] for task in flags.get("task") or [] if isinstance(flags["task"], list)]:
        text += f" on {count(len(set(tasks)), 'task')} ({join(dict.fromkeys(tasks), _ALL)})"
    if "steps" in flags:
        text += f" for {count(flags['steps'], 'step')}"
    variants, conditions = flags.get("variants") or [], flags.get("condition") or []
    start = manifest.get("start") or {}
    if "step" in start:
        parents = f"{count(len(start['weights']), 'run')} at step {start['step']:,}"
        text += f", as {count(flags['seeds'], 'fork')} of each of {parents}"
    elif "seeds" in flags:
        text += f" from the weights of {start['name']}" if start.get("name") else ""
        text += f", with {count(flags['seeds'], 'seed')}"
        text += " each" if len(tasks) > 1 else ""
    if len(variants) > 1:
        text += f", in each of the variants {join(variants, _ALL)}"
    if conditions:
        text += f", under each of the conditions {join(conditions, _ALL)}"
    yield f"{text}."

    # A flag that a condition overrules says nothing of the runs.
    overruled = {condition.partition("=")[0] for condition in conditions}
    fixed = {name: value for name, value in flags.items() if name not in overruled and value is not None}
    if overruled & {"layers", "encoder_layers"}:
        fixed = {name: value for name, value in fixed.items() if "layers" not in name}
    if streams := _varying(fixed, overruled, start.get("drawn") if start else _STREAMS["initialisation"]):
        yield f"{'Forks' if 'step' in start else 'Seeds'} differ in their {join(streams)}."
    if "step" in start:
        yield "The forks of one run count as one cluster in every interval and test."
    if manifest.get("kind") in _MODELS:  # The flags of a user's own task may mean anything.
        yield from _recipe(fixed, is_translation=manifest["kind"] == TRANSLATION)
    if steps := manifest.get("checkpoint_steps"):
        yield f"The schedule has {count(len(steps), 'checkpoint')} a run, from step {min(steps):,} to {max(steps):,}."


def _recipe(fixed: Manifest, *, is_translation: bool) -> Iterator[str]:
    depth = "depth {} in each stack" if is_translation else "depth {}"
    sizes = _filled(
        fixed,
        layers="decoder depth {}" if "encoder_layers" in fixed else depth,
        encoder_layers="encoder depth {}",
        width="width {}",
        feed_forward="feed-forward width {}",
        heads="{}-head attention",
    )
    if sizes:
        yield f"The models have {join(sizes)}."
    recipe = _filled(
        fixed,
        batch_size="batch size {}",
        learning_rate="a peak learning rate of {}",
        warmup_steps="{} warm-up steps",
        decay="the {} schedule",
        weight_decay="weight decay {}",
        dropout="dropout {}",
        label_smoothing="label smoothing {}",
    )
    if recipe:
        yield f"Training used {join(recipe)}."


def _varying(flags: Manifest, overruled: set[str], drawn: str | None) -> list[str]:
    """`drawn` names the weights that each seed draws, if any."""
    idle = {"initialisation": not drawn, "order": ORDER_SEED in flags or ORDER_SEED in overruled}
    idle["dropout"] = flags.get("dropout") == 0 or DROPOUT_SEED in overruled
    names = (
        _STREAMS | {"initialisation": drawn or ""} | ({} if "dropout" in flags else {"dropout": "any dropout masks"})
    )
    streams = flags.get("vary", []) if flags.get("seeds", 1) > 1 else []
    return [names[stream] for stream in streams if not idle.get(stream)]


def _filled(flags: Manifest, **phrases: str) -> list[str]:
    return [phrase.format(flags[name]) for name, phrase in phrases.items() if name in flags]


def _analysis(manifest: Manifest) -> Iterator[str]:
    flags = manifest.get("flags", {})
    if not flags.get("model"):
        return
    text = f"We ran geomjax {manifest['command']} on {_listed(flags['model'])}"
    if runs := list(manifest.get("runs", {}).values()):
        steps = sorted({run["step"] for run in runs})
        text += f", over {count(len({run['run'] for run in runs}), 'run')}"
        text += f" at {'steps' if len(steps) > 1 else 'step'} {join((f'{step:,}' for step in steps), _ALL)}"
    else:
        which = {name: flags.get(name) for name in ("revision", "run", "step")} | {"commit": manifest.get("commit")}
        if which["run"] and which["step"] in (None, [], ()):
            which["step"] = "last"
        known = [f"{name} {_listed(value)}" for name, value in which.items() if value or value == 0]
        text += f" ({', '.join(known)})" if known else ""
    if inputs := manifest.get("inputs"):
        text += f", with the data in {join((path.rpartition('/')[2] for path in inputs), _ALL)}"
    yield f"{text}."
    if "seed" in flags:
        yield f"Its random draws had the seed {flags['seed']}."


def _listed(value: object) -> str:
    return join(value, _ALL) if isinstance(value, list | tuple) else str(value)


def _scoring(manifest: Manifest) -> Iterator[str]:
    test, signatures = manifest.get("test"), manifest.get("signatures") or {}
    if isinstance(test, dict):
        for key, noun in (("pairs", "sentence pair"), ("lines", "line")):
            if key in test:
                yield f"The test set has {count(test[key], noun)}."
    beam = manifest.get("beam_size") or manifest.get("flags", {}).get("beam_size")
    if "bleu" in signatures and beam:
        yield f"Translations come from beam search with a beam of {beam}."
        if rules := dict.fromkeys(manifest.get("early_stopping", {}).values()):
            yield f"It stops {' or, by model, '.join(_STOPPING[rule] for rule in rules)}."
    for name, signature in signatures.items():
        if name in _SCORES:
            yield f"{_SCORES[name]} is sacreBLEU's (Post, 2018), with the signature {signature}."
        else:
            yield f"The score {name} has the signature {signature}."
    if diverged := manifest.get("diverged"):
        named = join((f"{run} at step {step:,}" for run, step in diverged.items()), _ALL)
        yield f"{count(len(diverged), 'run')} diverged: {named}."


def _versions(manifest: Manifest) -> Iterator[str]:
    versions = manifest.get("versions") or {}
    if "geomjax" in versions and manifest.get("command") != "report":
        unused = set() if "bleu" in (manifest.get("signatures") or {}) else {"sacrebleu"}
        unused |= {"optax", "sentencepiece"} if "steps" not in manifest.get("flags", {}) else set()
        used = [f"{title} {versions[name]}" for name, title in _LIBRARIES.items() if name in versions.keys() - unused]
        yield f"The models were run with geomjax {versions['geomjax']}" + (f" ({join(used)})." if used else ".")
    # A report may be written long after its study, so these are read now.
    numpy, scipy = map(importlib.metadata.version, ("numpy", "scipy"))
    yield f"Statistics were computed with geomjax {geomjax.__version__}, NumPy {numpy} and SciPy {scipy}."
