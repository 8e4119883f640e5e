"""ARC-Easy through lm-evaluation-harness, with our model class and with its own Hugging Face back end:

.venv-parity/bin/python -m benchmarks.lm_harness --questions=ARC-Easy-Dev.jsonl.gz
"""

import os
import time
from typing import Any

import datasets
import lm_eval
import numpy as np
import pandas as pd
from absl import app, flags
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from geomjax.experiments.lm_eval import GeomjaxLM


def arc_easy(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The harness's task arc_easy, on the file that AI2 distributes in place of the Hub's copy."""
    questions = datasets.Dataset.from_pandas(pd.read_json(path, lines=True, dtype=False))
    return {
        "task": "arc_easy_file",
        "custom_dataset": lambda **_: datasets.DatasetDict(test=questions),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question.stem}}\nAnswer:",
        "doc_to_choice": lambda one: [choice["text"] for choice in one["question"]["choices"]],
        "doc_to_target": lambda one: [choice["label"] for choice in one["question"]["choices"]].index(one["answerKey"]),
        "metric_list": [
            {"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")
        ],
    }


def evaluate(model: Any, task: dict[str, Any], limit: int | None = None) -> tuple[list[float], np.ndarray]:
    """The two accuracies, and the log-likelihood of every choice."""
    tasks = TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate(model, tasks=[dict(task)], task_manager=tasks, limit=limit, bootstrap_iters=0)
    scores, samples = found["results"][task["task"]], found["samples"][task["task"]]
    sums = [total for sample in samples for total, _ in sample["filtered_resps"]]
    return [scores["acc,none"], scores["acc_norm,none"]], np.array(sums)


def main(_: list[str]) -> None:
    name, task, first = flags.FLAGS.model, arc_easy(flags.FLAGS.questions), None
    print("| Back end | acc | acc_norm | Seconds | Largest difference of a log-likelihood |\n|---|---|---|---|---|")
    for model in (GeomjaxLM(name), HFLM(name, device="cpu", dtype="float32", batch_size=16)):
        start = time.perf_counter()
        (raw, normalised), sums = evaluate(model, task)
        first = sums if first is None else first
        cells = f"{raw:.4f} | {normalised:.4f} | {time.perf_counter() - start:.0f} | {np.abs(sums - first).max():.0e}"
        print(f"| {type(model).__name__} | {cells} |", flush=True)


if __name__ == "__main__":
    flags.DEFINE_string("questions", None, "A file of ARC-Easy.", required=True)
    flags.DEFINE_string("model", "openai-community/gpt2", "A decoder-only model.")
    app.run(main)
