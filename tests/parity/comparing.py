"""Runs one batch through both implementations. Each gives its outputs at the real tokens, by name."""

import functools
import inspect

import jax
import numpy as np
import torch

from geomjax.decomposition import decompose
from geomjax.models import Batch, Tokens

QUICKLY = {"xla_backend_optimization_level": 0}


def padded(rows, side="right"):
    tokens = Tokens.pad(rows)
    if side == "right":
        return tokens
    ids, mask = (
        np.stack([np.roll(line, -len(row)) for line, row in zip(x, rows, strict=True)])
        for x in (tokens.ids, tokens.mask)
    )
    return Tokens.from_mask(ids, mask)


def batch_of(targets, sources, side="right"):
    return Batch(padded(targets, side), sources and padded(sources, side))


def stacks_of(config):
    return ["encoder", "decoder"] if config.is_encoder_decoder else [config.last_stack]


def geomjax_outputs(checkpoint, batch):
    outputs = _run(checkpoint.model, checkpoint.params, batch)
    return {
        name: np.asarray(x)[:, (batch.source if name == "encoder" and batch.source else batch.tokens).mask]
        for name, x in outputs.items()
    }


@functools.partial(jax.jit, static_argnums=0)
def _run(model, params, batch):
    outputs = {
        stack: decompose(model, params, batch, reduce=lambda _, e: e[None], stack=stack).values[:, 0]
        for stack in stacks_of(model.config)
    }
    with jax.default_matmul_precision("highest"):
        return outputs | ({"logits": model.apply(params, batch).logits[None]} if model.config.head else {})


def logits_of(checkpoint, batch):
    return _logits(checkpoint.model, checkpoint.params, batch)


@functools.partial(jax.jit, static_argnums=0, compiler_options=QUICKLY)
def _logits(model, params, batch):
    return model.apply(params, batch).logits


def transformers_outputs(model, config, batch):
    def inputs(tokens, prefix=""):
        pad = getattr(model.config, "pad_token_id", None) or 0
        ids, mask = torch.tensor(np.where(tokens.mask, tokens.ids, pad)), torch.tensor(tokens.mask)
        return {f"{prefix}input_ids": ids.long(), f"{prefix}attention_mask": mask.long()}

    def real(states, tokens):
        return torch.stack(list(states)).numpy()[:, tokens.mask]

    if batch.source:
        output = model(**inputs(batch.source), **inputs(batch.tokens, "decoder_"), output_hidden_states=True)
        found = {
            "encoder": real(output.encoder_hidden_states, batch.source),
            "decoder": real(output.decoder_hidden_states, batch.tokens),
        }
    else:
        given = inputs(batch.tokens)
        # Unless told, transformers counts padding among the positions. RoBERTa alone does not.
        if "position_ids" in inspect.signature(model.forward).parameters and "roberta" not in model.config.model_type:
            given["position_ids"] = torch.tensor(batch.tokens.positions).long()
        if batch.tokens.types is not None:
            given["token_type_ids"] = torch.tensor(batch.tokens.types).long()
        output = model(**given, output_hidden_states=True)
        found = {config.last_stack: real(output.hidden_states, batch.tokens)}
    return found | ({"logits": real([output.logits], batch.tokens)} if config.head and "logits" in output else {})


def largest_error(ours, theirs, *, relative=False):
    """Over all layers and the logits. If `relative`, each token's error is divided by its largest value."""
    assert {name: x.shape for name, x in ours.items()} == {name: x.shape for name, x in theirs.items()}
    errors = []
    for name, x in theirs.items():
        size = np.abs(x).max(-1) if relative else 1
        errors.append(np.max(np.abs(ours[name] - x).max(-1) / size))
    return float(np.max(errors))


def generated(model, source, **options):
    """What `generate` gives, without the start token and up to the end token; and its beams' scores."""
    output = model.generate(
        input_ids=torch.tensor(source.ids).long(),
        attention_mask=torch.tensor(source.mask).long(),
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    rows, end = output.sequences[:, 1:].tolist(), model.config.eos_token_id
    return [row[: row.index(end) + 1] for row in rows], output.get("sequences_scores")
