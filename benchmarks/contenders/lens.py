"""GPT-2 through TransformerLens, caching only what is needed, and computing no logit that is not."""

import functools
import gc
from typing import Any

import torch
from transformer_lens import TransformerBridge

from benchmarks.contenders.worker import Work, read, serve

_BRANCHES = ("attn.hook_out", "mlp.hook_out", "hook_out")


def paragraphs(model: str, texts: str, batch_size: int) -> Work:
    lens = TransformerBridge.boot_transformers(model, device="cpu").eval()
    gc.collect()
    hooks = ["blocks.0.hook_in", *(f"blocks.{n}.{name}" for n in range(lens.cfg.n_layers) for name in _BRANCHES)]
    rows = sorted(lens.tokenizer(read(texts), add_special_tokens=False).input_ids, key=len)
    groups = [rows[first : first + batch_size] for first in range(0, len(rows), batch_size)]

    def last_importances(group: list[list[int]]) -> torch.Tensor:
        ids = torch.tensor([row + [0] * (len(group[-1]) - len(row)) for row in group])
        _, cache = lens.run_with_cache(ids, names_filter=hooks, stop_at_layer=lens.cfg.n_layers)
        e = cache["blocks.0.hook_in"]
        z = torch.stack([e, *[torch.zeros_like(e)] * 3])
        found = _indicators(z, e)
        for layer, block in enumerate(lens.blocks):
            constant = torch.einsum("hc,hcd->d", block.attn.b_V, block.attn.W_O) + block.attn.b_O
            z[1] += cache[f"blocks.{layer}.attn.hook_out"] - constant
            z[2] += cache[f"blocks.{layer}.mlp.hook_out"] - block.mlp.out.bias
            z[3] += constant + block.mlp.out.bias
            e = cache[f"blocks.{layer}.hook_out"]
            if layer == lens.cfg.n_layers - 1:
                z[3] -= e.mean(-1, keepdim=True)
                z *= lens.ln_final.weight * torch.rsqrt(e.var(-1, correction=0, keepdim=True) + 1e-5)
                z[3] += lens.ln_final.bias
                e = lens.ln_final(e)
            found = _indicators(z, e)
        return torch.cat([found[2][:, row, : len(tokens)] for row, tokens in enumerate(group)], -1)

    @torch.inference_mode()
    def work() -> list[float]:
        return torch.cat([last_importances(group) for group in groups], -1).mean(-1).tolist()

    return work


class _Prompts:
    """The model, the prompts' ids, and their scores."""

    def __init__(self, model: str, prompts: str) -> None:
        self.lens = lens = TransformerBridge.boot_transformers(model, device="cpu").eval()
        self.ids = {
            key: torch.tensor(lens.tokenizer([one[key] for one in read(prompts)], add_special_tokens=False).input_ids)
            for key in ("text", "other", "answer", "versus")
        }
        self.outputs = [f"blocks.{layer}.attn.hook_z" for layer in range(lens.cfg.n_layers)]
        self.direction = (lens.W_U[:, self.ids["answer"][:, 0]] - lens.W_U[:, self.ids["versus"][:, 0]]).T

    def score(self, stream: torch.Tensor) -> torch.Tensor:
        return torch.linalg.vecdot(self.lens.ln_final(stream[:, -1:])[:, 0], self.direction)


def put(z: torch.Tensor, hook: object, head: int | slice, new: torch.Tensor) -> torch.Tensor:
    z[:, :, head] = new[:, :, head]
    return z


def heads(model: str, prompts: str) -> Work:
    given = _Prompts(model, prompts)
    lens, ids, outputs, direction, score = given.lens, given.ids, given.outputs, given.direction, given.score
    layers = len(outputs)

    @torch.inference_mode()
    def work() -> list[float]:
        stream, mine = lens.run_with_cache(ids["text"], names_filter=outputs, stop_at_layer=layers)
        _, theirs = lens.run_with_cache(ids["other"], names_filter=outputs, stop_at_layer=layers)
        held = direction * lens.ln_final.weight * torch.rsqrt(stream[:, -1].var(-1, correction=0, keepdim=True) + 1e-5)
        direct, patched = [], []
        for name, block in zip(outputs, lens.blocks, strict=True):
            by_head = torch.einsum("bhc,hcd->hbd", mine[name][:, -1] - block.attn.b_V, block.attn.W_O)
            direct += torch.linalg.vecdot(by_head - by_head.mean(-1, keepdim=True), held)
            for head in range(lens.cfg.n_heads):
                hooks = [(name, functools.partial(put, head=head, new=theirs[name]))]
                edited = lens.run_with_hooks(ids["text"], fwd_hooks=hooks, stop_at_layer=layers)
                patched.append(score(edited) - score(stream))
        return torch.stack([torch.stack(direct, 1), torch.stack(patched, 1)]).ravel().tolist()

    return work


def paths(model: str, prompts: str, senders: list[list[int]], receivers: list[list[int]]) -> Work:
    """Layers count from 1. `start_at_layer` would save nothing, since the earlier blocks still run."""
    given = _Prompts(model, prompts)
    lens, text, outputs = given.lens, given.ids["text"], given.outputs
    queries, last = [(f"blocks.{layer - 1}.attn.hook_q", head) for layer, head in receivers], max(receivers)[0]

    def hook(name: str, head: int | slice, cache: Any) -> tuple[str, Any]:
        return name, functools.partial(put, head=head, new=cache[name])

    @torch.inference_mode()
    def work() -> list[float]:
        stream, mine = lens.run_with_cache(text, names_filter=outputs, stop_at_layer=len(outputs))
        _, theirs = lens.run_with_cache(given.ids["other"], names_filter=outputs, stop_at_layer=last)
        effects, seen = [], {}
        records = [(name, lambda q, hook, name=name: seen.update({name: q.clone()})) for name in dict(queries)]
        for layer, head in senders:
            held = [*(hook(name, slice(None), mine) for name in outputs[:last]), hook(outputs[layer - 1], head, theirs)]
            lens.run_with_hooks(text, fwd_hooks=held + records, stop_at_layer=last)
            edited = lens.run_with_hooks(
                text, fwd_hooks=[hook(*one, seen) for one in queries], stop_at_layer=len(outputs)
            )
            effects.append(float((given.score(edited) - given.score(stream)).mean()))
        return effects

    return work


def _indicators(z: torch.Tensor, e: torch.Tensor) -> tuple[torch.Tensor, ...]:
    dot, of_z, of_e = torch.linalg.vecdot(z, e), z.norm(dim=-1), e.norm(dim=-1)
    return dot / (of_z * of_e), of_z / of_e, dot / of_e**2, (z - e).norm(dim=-1)


if __name__ == "__main__":
    serve({"paragraphs": paragraphs, "heads": heads, "paths": paths})
