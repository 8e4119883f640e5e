"""The recipe of `geomjax finetune` in PyTorch and transformers, for sentences with the labels 0, 1, ...

.venv-parity/bin/python -m benchmarks.finetuning --input=train.tsv.gz --test=dev.tsv.gz --steps=100 --seeds=3

Prints each seed's accuracy and loss. Its heads, batches and dropout masks are drawn by PyTorch, and so are not ours.
"""

import argparse
import csv
from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
import transformers
from torch.nn import functional

BATCH_SIZE, LEARNING_RATE = 32, 1e-4


def read(path: str) -> pd.DataFrame:
    return pd.read_csv(path, sep="\t", quoting=csv.QUOTE_NONE)


def in_parts(tokenizer: Any, rows: pd.DataFrame, parts: int) -> list:
    """A batch as several of like lengths, which together have the same gradient and less padding."""
    rows = rows.iloc[torch.tensor(list(map(len, tokenizer(list(rows["sentence"])).input_ids))).argsort().numpy()]
    size = -(-len(rows) // parts)
    chunks = (rows.iloc[first : first + size] for first in range(0, len(rows), size))
    return [
        (tokenizer(list(chunk["sentence"]), padding=True, return_tensors="pt"), torch.tensor(list(chunk["label"])))
        for chunk in chunks
    ]


def batches(tokenizer: Any, table: pd.DataFrame, steps: int, parts: int) -> Iterator[list]:
    order = torch.cat([torch.randperm(len(table)) for _ in range(steps * BATCH_SIZE // len(table) + 1)])
    for rows in order.split(BATCH_SIZE)[:steps]:
        yield in_parts(tokenizer, table.iloc[rows.numpy()], parts)


class Run:
    def __init__(self, model: str, seed: int, labels: int, steps: int) -> None:
        torch.manual_seed(seed)
        # geomjax has no dropout on attention's weights.
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(
            model, num_labels=labels, attention_probs_dropout_prob=0.0
        ).train()
        self.optimiser = torch.optim.AdamW(self.model.parameters(), LEARNING_RATE, weight_decay=0.01, fused=True)
        warmup = max(steps // 10, 1)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimiser, lambda done: max(min((done + 1) / warmup, (steps - done) / (steps + 1 - warmup)), 0)
        )

    def step(self, parts: list) -> None:
        self.optimiser.zero_grad()
        for inputs, labels in parts:
            (functional.cross_entropy(self.model(**inputs).logits, labels, reduction="sum") / BATCH_SIZE).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
        self.optimiser.step()
        self.schedule.step()

    @torch.inference_mode()
    def score(self, parts: list) -> tuple[float, float]:
        logits = torch.cat([self.model.eval()(**inputs).logits for inputs, _ in parts])
        labels = torch.cat([labels for _, labels in parts])
        return (logits.argmax(-1) == labels).double().mean().item(), functional.cross_entropy(logits, labels).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"input": str, "test": str, "steps": int, "seeds": int}.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    given = parser.parse_args()
    transformers.logging.set_verbosity_error()
    tokenizer, table = transformers.AutoTokenizer.from_pretrained(given.model), read(given.input)
    test = in_parts(tokenizer, read(given.test), 32)
    print("seed,accuracy,loss")
    for seed in range(given.seeds):
        run = Run(given.model, seed, table["label"].nunique(), given.steps)
        for parts in batches(tokenizer, table, given.steps, 3):
            run.step(parts)
        print(seed, *run.score(test), sep=",", flush=True)


if __name__ == "__main__":
    main()
