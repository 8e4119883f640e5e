"""Jacobians of GPT-2 through the `linear-relational` package, which takes one layer a call."""

import torch
import transformers
from linear_relational import Prompt
from linear_relational.training.train_lre import train_lre

from benchmarks.contenders.worker import Work, serve


def jacobians(model: str, text: str, subject: str, answer: str, layers: list[int]) -> Work:
    """`layers` are numbered as in geomjax. Returns the diagonal of the first layer's Jacobian."""
    # Its batched backward pass is faster through plain attention than through the fused kernel.
    network = transformers.AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    network.eval().requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompts = [Prompt(text=tokenizer.eos_token + text, answer=answer, subject=subject)]

    def weight(layer: int) -> torch.Tensor:
        return train_lre(
            network, tokenizer, "transformer.h.{num}", "relation", layer - 1, -1, prompts, "first_token"
        ).weight

    def work() -> list[float]:
        weights = [weight(layer) for layer in layers]
        return weights[0].diagonal().tolist()

    return work


if __name__ == "__main__":
    serve({"jacobians": jacobians})
