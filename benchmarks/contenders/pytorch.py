"""The peers in PyTorch and transformers. Batches are padded and on the device before the timing starts."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch.nn import functional

from benchmarks import finetuning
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


def finetune(model: str, sentences: str, steps: int, parts: int, seed: int = 0, processes: int = 1) -> Work:
    """One run, with each batch in so many parts of like lengths."""
    _share_cores(processes)
    table = finetuning.read(sentences)
    run = finetuning.Run(model, seed, table["label"].nunique(), steps=1000)
    batches = list(finetuning.batches(transformers.AutoTokenizer.from_pretrained(model), table, steps, parts))

    def work() -> None:
        for batch in batches:
            run.step(batch)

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


class _Adder(torch.nn.Module):
    """The model of `contenders/addition.py`."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        linear = torch.nn.Linear
        self.tokens, self.positions = torch.nn.Embedding(vocabulary, 32), torch.nn.Parameter(torch.randn(3, 32))
        self.norms = torch.nn.ModuleList(torch.nn.LayerNorm(32) for _ in range(3))
        self.project, self.output, self.up, self.down = linear(32, 96), linear(32, 32), linear(32, 128), linear(128, 32)
        self.head, self.causal = linear(32, vocabulary, bias=False), torch.full((3, 3), -math.inf).triu(1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids) + self.positions
        queries, keys, values = self.project(self.norms[0](x)).view(-1, 3, 3, 4, 8).permute(2, 0, 3, 1, 4)
        weights = (queries @ keys.mT / 8**0.5 + self.causal).softmax(-1)  # The fused kernel has no rule for vmap.
        x = x + self.output((weights @ values).transpose(1, 2).flatten(2))
        x = x + self.down(self.up(self.norms[1](x)).relu())
        return self.head(self.norms[2](x))


def addition(seeds: int, steps: int, parts: int = 1, modulus: int = 23) -> Work:
    """Tiny seeds under `torch.func.vmap`, from their initialisation. Nothing is saved."""
    _share_cores(parts)
    a, b = torch.cartesian_prod(*[torch.arange(modulus)] * 2).T
    questions, answers = torch.stack([a, b, torch.full_like(a, modulus)], -1), (a + b) % modulus

    def work() -> None:
        models = [_Adder(modulus + 1) for _ in range(seeds)]
        params, _ = torch.func.stack_module_state(models)
        optimiser = torch.optim.AdamW(params.values(), 5e-3, fused=True)
        logits_of = torch.func.vmap(lambda params, ids: torch.func.functional_call(models[0], params, (ids,))[:, -1])
        for rows in torch.randint(len(answers), (steps, seeds, 128)):
            optimiser.zero_grad()
            logits = logits_of(params, questions[rows])
            (seeds * functional.cross_entropy(logits.flatten(0, 1), answers[rows].flatten())).backward()
            optimiser.step()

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


def gradient(model: str, text: str, token: str) -> Work:
    """One forward and one backward pass. Only the last position has logits, and no weight has a gradient."""
    network = transformers.AutoModelForCausalLM.from_pretrained(model, attn_implementation="sdpa").requires_grad_(False)
    ids, (chosen,) = transformers.AutoTokenizer.from_pretrained(model)([text, token]).input_ids
    direction = network.lm_head.weight[chosen] - network.lm_head.weight.mean(0)

    def work() -> list[float]:
        embeddings = network.get_input_embeddings()(torch.tensor([ids])).requires_grad_()
        logit = network.base_model(inputs_embeds=embeddings, use_cache=False).last_hidden_state[0, -1] @ direction
        torch.linalg.vecdot(torch.autograd.grad(logit, embeddings)[0], embeddings)
        return [logit.item()]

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
    serve({setup.__name__: setup for setup in (train, finetune, ensemble, addition, sentences, gradient, beam)})
