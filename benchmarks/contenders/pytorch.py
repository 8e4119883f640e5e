"""The peers in PyTorch and transformers. Batches are padded and on the device before the timing starts."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch.nn import functional

from benchmarks.contenders.worker import Work, read, serve

PAD = 2


def _marian(width: int, layers: int, heads: int, feed_forward: int, vocabulary: int, **more: Any) -> Any:
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": feed_forward}
    config = transformers.MarianConfig(
        **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()},
        d_model=width,
        vocab_size=vocabulary,
        activation_function="swish",
        scale_embedding=True,
        dropout=0.1,
        pad_token_id=PAD,
        decoder_start_token_id=PAD,
        use_cache=False,
        **more,
    )
    return transformers.MarianMTModel(config)


def _padded(rows: Sequence[Sequence[int]], length: int | None = None, fill: int = PAD) -> torch.Tensor:
    length = length or max(map(len, rows))
    return torch.tensor([[*row, *[fill] * (length - len(row))] for row in rows])


def _batch(pairs: Sequence[Any], device: str, lengths: tuple[Any, Any] = (None, None)) -> list[torch.Tensor]:
    sources, targets = zip(*pairs, strict=True)
    read_by_decoder = _padded([[PAD, *target[:-1]] for target in targets], lengths[1])
    return [x.to(device) for x in (_padded(sources, lengths[0]), read_by_decoder, _padded(targets, lengths[1], -100))]


def _loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), label_smoothing=0.1)


def _autocast(device: str) -> Any:
    return torch.autocast(device, torch.bfloat16, enabled=device != "cpu")


def _share_cores(processes: int) -> None:
    if processes > 1:
        torch.set_num_threads(1)


def _finish(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def train(
    batches: str, seeds: list[int], vocabulary: int, device: str = "cpu", threads: int = 0, compiled: bool = False
) -> Work:
    """The runs one after another."""
    torch.set_num_threads(threads or torch.get_num_threads())
    by_seed = read(batches)

    def lengths(pairs: Any) -> tuple[Any, Any]:
        """CUDA graphs need few shapes."""
        return (16 * math.ceil(max(_longest([pairs])) / 16),) * 2 if compiled else (None, None)

    runs = [[_batch(pairs, device, lengths(pairs)) for pairs in by_seed[seed]] for seed in seeds]
    model = _marian(96, 2, 4, 256, vocabulary).to(device).train()
    fast = {"capturable": device == "cuda"} if compiled else {"fused": True}
    optimiser = torch.optim.AdamW(model.parameters(), 3e-4, (0.9, 0.98), **fast)

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimiser.step()

    def loss_of(source: Any, target: Any, labels: Any) -> torch.Tensor:
        with _autocast(device):
            return _loss(model(source, source != PAD, target).logits, labels)

    if compiled:
        loss_of, update = torch.compile(loss_of, mode="reduce-overhead", dynamic=False), torch.compile(update)

    def work() -> None:
        for run in runs:
            for batch in run:
                optimiser.zero_grad()
                loss_of(*batch).backward()
                update()
        _finish(device)

    return work


def _longest(batches: Sequence[Any]) -> tuple[int, int]:
    source, target = (max(len(pair[side]) for pairs in batches for pair in pairs) for side in range(2))
    return source, target


def ensemble(batches: str, seeds: list[int], vocabulary: int, device: str = "cpu") -> Work:
    """All runs at once under `torch.func.vmap`, each clipped by its own norm."""
    by_seed, steps = read(batches), []
    for of_runs in zip(*(by_seed[seed] for seed in seeds), strict=True):
        padded = [_batch(pairs, device, _longest(of_runs)) for pairs in of_runs]
        steps.append([torch.stack(side) for side in zip(*padded, strict=True)])
    models = [_marian(96, 2, 4, 256, vocabulary, attn_implementation="eager").to(device).train() for _ in seeds]
    params, buffers = torch.func.stack_module_state(models)
    learnt = [weight for weight in params.values() if weight.requires_grad]
    optimiser, skeleton = torch.optim.AdamW(learnt, 3e-4, (0.9, 0.98), fused=True), copy.deepcopy(models[0])

    def loss_of(params: Any, buffers: Any, source: Any, target: Any, labels: Any) -> torch.Tensor:
        # Four-dimensional masks pass through transformers untouched; others meet branches that vmap refuses.
        hidden = torch.where(source == PAD, -1e9, 0.0)[:, None, None, :]
        causal = torch.full((target.shape[1],) * 2, -1e9, device=device).triu(1)[None, None]
        logits = torch.func.functional_call(skeleton, (params, buffers), (source, hidden, target, causal)).logits
        chances = logits.float().log_softmax(-1)
        losses = -0.9 * chances.gather(-1, labels.clamp(min=0)[..., None])[..., 0] - 0.1 * chances.mean(-1)
        return (losses * (labels >= 0)).sum() / (labels >= 0).sum()

    def work() -> None:
        for batch in steps:
            optimiser.zero_grad()
            with _autocast(device):
                losses = torch.func.vmap(loss_of, randomness="different")(params, buffers, *batch)
            losses.sum().backward()
            norms = torch.stack([weight.grad.flatten(1).norm(dim=1) for weight in learnt]).norm(dim=0)
            for weight in learnt:
                weight.grad *= (1 / norms).clamp(max=1).view(-1, *[1] * (weight.ndim - 1))
            optimiser.step()
        _finish(device)

    return work


def sentences(ids: str, part: int = 0, parts: int = 1) -> Work:
    _share_cores(parts)
    model = _marian(512, 6, 8, 2048, 32_000).model.double().eval()
    batches = [_batch([pair], "cpu") for pair in read(ids)[part::parts]]

    @torch.inference_mode()
    def work() -> None:
        for source, target, _ in batches:
            model(input_ids=source, decoder_input_ids=target)

    return work


def beam(model: str, texts: str, longest: int, batch_size: int, part: int = 0, parts: int = 1) -> Work:
    _share_cores(parts)
    tokenizer = transformers.MarianTokenizer.from_pretrained(model)
    translator = transformers.MarianMTModel.from_pretrained(model).eval()
    rows = tokenizer(read(texts)[part::parts]).input_ids
    order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
    groups = [order[first : first + batch_size] for first in range(0, len(order), batch_size)]
    batches = [tokenizer.pad({"input_ids": [rows[index] for index in group]}, return_tensors="pt") for group in groups]

    @torch.inference_mode()
    def work() -> list[list[int]]:
        found = [
            row[1:]
            for batch in batches
            for row in translator.generate(**batch, num_beams=4, max_new_tokens=longest).tolist()
        ]
        by_index = dict(zip(order, found, strict=True))
        return [(row := by_index[index])[: row.index(tokenizer.eos_token_id) + 1] for index in range(len(rows))]

    return work


if __name__ == "__main__":
    serve({setup.__name__: setup for setup in (train, ensemble, sentences, beam)})
