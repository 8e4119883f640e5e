"""Path patching and gradient estimates of patching, over a list of prompts. P counts the prompts."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from geomjax import patching
from geomjax.errors import InputError
from geomjax.heads import Prompts, attention_kinds
from geomjax.models import Batch, TransformerConfig
from geomjax.patching import Parts, Receivers

from ..data.prompts import prompts_from
from .loop import Inference
from .prompts import PromptSet

HEADS, NEURONS = "heads", "neurons"


def path_table(inference: Inference, given: Any, site: str, receivers: Any, senders: Any) -> pd.DataFrame:
    """`Model.patch_paths`."""
    config = inference.checkpoint.model.config
    ends, parts = Receivers.of(site, _pairs("receivers", receivers), config), every_part(config, HEADS)
    if senders is not None:
        named = _pairs("senders", senders)
        for layer, head in named:
            patching.check_head(config, layer, head)
        parts = parts[[(layer + 1, head) in named for _, layer, head in parts.tolist()]]
    prompts = PromptSet(inference.checkpoint, prompts_from(given), "prompt", with_others=True)
    return labels_of(config, parts, HEADS).assign(effect=path_effects(inference, prompts, ends, parts).mean(0))


def estimates_table(inference: Inference, given: Any, site: str, confirm: int) -> pd.DataFrame:
    """`Model.estimate_patching`."""
    if site not in (HEADS, NEURONS):
        raise InputError(f"patching is estimated for {HEADS} or {NEURONS}, not for {site!r}.")
    if not isinstance(confirm, Integral) or confirm < 0:
        raise InputError(f"confirm is how many to patch for real, from 0 up, not {confirm!r}.")
    config = inference.checkpoint.model.config
    prompts = PromptSet(inference.checkpoint, prompts_from(given), "prompt", with_others=True)
    parts = every_part(config, site)
    mean_N = sum(found[site].sum(0, float) for found in estimates(inference, prompts)) / len(prompts)
    order = strongest(mean_N, len(parts))
    table = labels_of(config, parts[order], site).assign(gradient=np.take(mean_N, order), patch=np.nan)
    if confirm:
        table.loc[: confirm - 1, "patch"] = patched(inference, prompts, parts[order[:confirm]]).mean(0, float)
    return table


def path_effects(inference: Inference, prompts: PromptSet, ends: Receivers, senders: Parts) -> Float[np.ndarray, "P N"]:
    """A sender that comes too late has no path, and is not run."""
    is_early_N = ends.are_after(senders)
    if not is_early_N.any():
        raise InputError("no sender comes before these receivers. Choose receivers in a later layer, counting from 1.")
    effects_PN = np.zeros((len(prompts), len(senders)))
    effects_PN[:, is_early_N] = np.concatenate(
        [
            inference.run(patching.path_effects, *both, static=(ends,), shared=(senders[is_early_N],))[:count]
            for count, *both in _with_others(prompts)
        ]
    )
    return effects_PN


def estimates(inference: Inference, prompts: PromptSet) -> Iterator[dict[str, Float[np.ndarray, "B N"]]]:
    """For each batch, the estimates of the heads and of the neurons, in the order of `every_part`."""
    *of_heads, _ = patching.estimated_sites(inference.checkpoint.model.config)
    for count, *both in _with_others(prompts):
        found = inference.run(patching.patching_estimates, *both)
        found = {HEADS: np.stack([found[site] for site in of_heads], 1), NEURONS: found[NEURONS]}
        yield {name: values[:count].reshape(count, -1) for name, values in found.items()}


def patched(inference: Inference, prompts: PromptSet, parts: Parts) -> Float[np.ndarray, "P N"]:
    batches = _with_others(prompts)
    return np.concatenate(
        [inference.run(patching.patching_effects, *both, shared=(parts,))[:n] for n, *both in batches]
    )


def strongest(means: Any, count: int) -> np.ndarray:
    """The places of those furthest from zero, the furthest first."""
    return np.argsort(-np.abs(means), kind="stable")[:count]


def every_part(config: TransformerConfig, which: str) -> Parts:
    """All heads, or all neurons."""
    stack, kinds = config.stack(), len(attention_kinds(config))
    shape = (kinds, stack.layers, stack.heads) if which == HEADS else (1, stack.layers, stack.feed_forward_width)
    return (np.indices(shape).reshape(3, -1).T + np.array([0 if which == HEADS else kinds, 0, 0])).astype(np.int32)


def labels_of(config: TransformerConfig, parts: Parts, which: str) -> pd.DataFrame:
    kind_N, layer_N, number_N = parts.astype(int).T
    if which == NEURONS:
        return pd.DataFrame({"layer": layer_N + 1, "neuron": number_N})
    return pd.DataFrame({"attention": np.take(attention_kinds(config), kind_N), "layer": layer_N + 1, "head": number_N})


def _with_others(prompts: PromptSet) -> Iterator[tuple[int, Prompts, Batch]]:
    return ((len(some), batch, prompts.others(some)) for some, batch in prompts.batches())


def _pairs(name: str, given: Any) -> list[tuple[int, int]]:
    pairs: Any = np.array(given, object)
    pairs = pairs[None] if pairs.shape == (2,) and isinstance(given, tuple) else pairs
    if pairs.ndim != 2 or pairs.shape[1] != 2 or not all(isinstance(number, Integral) for number in pairs.ravel()):
        raise InputError(f"{name} are a list of (layer, head) pairs, such as [(10, 9)], not {given!r}.")
    return [(int(layer), int(head)) for layer, head in pairs]
