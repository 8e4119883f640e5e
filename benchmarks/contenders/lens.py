"""GPT-2's `sublayer` indicators through TransformerLens, caching only the branches' outputs."""

import gc

import torch
from transformer_lens import HookedTransformer

from .worker import Work, read, serve

_HOOKS = ("hook_embed", "hook_pos_embed", "hook_attn_out", "hook_mlp_out", "hook_resid_post")


def paragraphs(model: str, texts: str, batch_size: int) -> Work:
    lens = HookedTransformer.from_pretrained_no_processing(model, device="cpu").eval()
    gc.collect()
    rows = sorted(lens.tokenizer(read(texts), add_special_tokens=False).input_ids, key=len)
    groups = [rows[first : first + batch_size] for first in range(0, len(rows), batch_size)]

    def last_importances(group: list[list[int]]) -> torch.Tensor:
        ids = torch.tensor([row + [0] * (len(group[-1]) - len(row)) for row in group])
        wanted = {"names_filter": lambda name: name.endswith(_HOOKS), "stop_at_layer": lens.cfg.n_layers}
        _, cache = lens.run_with_cache(ids, **wanted)
        e = cache["hook_embed"] + cache["hook_pos_embed"]
        z = torch.stack([e, *[torch.zeros_like(e)] * 3])
        found = _indicators(z, e)
        for layer, block in enumerate(lens.blocks):
            constant = torch.einsum("hc,hcd->d", block.attn.b_V, block.attn.W_O) + block.attn.b_O
            z[1] += cache["attn_out", layer] - constant
            z[2] += cache["mlp_out", layer] - block.mlp.b_out
            z[3] += constant + block.mlp.b_out
            e = cache["resid_post", layer]
            if layer == lens.cfg.n_layers - 1:
                z[3] -= e.mean(-1, keepdim=True)
                z *= lens.ln_final.w * torch.rsqrt(e.var(-1, correction=0, keepdim=True) + lens.cfg.eps)
                z[3] += lens.ln_final.b
                e = lens.ln_final(e)
            found = _indicators(z, e)
        return torch.cat([found[2][:, row, : len(tokens)] for row, tokens in enumerate(group)], -1)

    @torch.inference_mode()
    def work() -> list[float]:
        return torch.cat([last_importances(group) for group in groups], -1).mean(-1).tolist()

    return work


def _indicators(z: torch.Tensor, e: torch.Tensor) -> tuple[torch.Tensor, ...]:
    dot, of_z, of_e = torch.linalg.vecdot(z, e), z.norm(dim=-1), e.norm(dim=-1)
    return dot / (of_z * of_e), of_z / of_e, dot / of_e**2, (z - e).norm(dim=-1)


if __name__ == "__main__":
    serve({"paragraphs": paragraphs})
