"""Times one prompt's Jacobians on GPT-2 beside `linear-relational`. Run it on a quiet machine, from the checkout:

make .venv-relational/installed && .venv/bin/python -m benchmarks.jacobians
"""

import argparse
import os
import statistics
import sys

import numpy as np

from benchmarks.racing import Contender, race
from geomjax.experiments.analyses.relations.prompts import few_shot
from geomjax.experiments.data.facts import Fact

MODEL, MIDDLE, BLOCKS = "openai-community/gpt2", 6, 12
SUBJECT, ANSWER = "France", "Paris"
CAPITALS = {
    "Norway": "Oslo",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Japan": "Tokyo",
    "Egypt": "Cairo",
    "Poland": "Warsaw",
    "Cuba": "Havana",
    "Iran": "Tehran",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer_python", default=".venv-relational/bin/python", help="Has linear-relational.")
    parser.add_argument("--rounds", type=int, default=3, help="Timings of each contender, after one to warm up.")
    parser.add_argument("--template", default="The capital city of {} is", help="Tokens after {} add to the cost.")
    parser.add_argument(
        "--peer_layers",
        type=int,
        nargs="+",
        default=[2, 10],
        help=f"The peer's time for layers 1 to {BLOCKS - 1} is scaled up from its time for these.",
    )
    options = parser.parse_args()

    text = few_shot(options.template, [Fact(*pair) for pair in CAPITALS.items()], SUBJECT).text
    common, sample = {"model": MODEL, "text": text, "subject": SUBJECT}, options.peer_layers

    def ours(label: str, layers: list[int]) -> Contender:
        return Contender(f"geomjax, {label}", sys.executable, "relating", "jacobians", [common | {"layers": layers}])

    def peer(label: str, layers: list[int], share: float = 1) -> Contender:
        arguments = [common | {"layers": layers, "answer": ANSWER}]
        return Contender(
            f"linear-relational, {label}", options.peer_python, "relational", "jacobians", arguments, share
        )

    # The peer cannot read layer 0, and the last layer's Jacobian is zero: it is charged for neither.
    every = [sample[0], *(layer for layer in range(BLOCKS + 1) if layer != sample[0])]
    rows = [
        (ours(f"layer {MIDDLE}", [MIDDLE]), peer(f"layer {MIDDLE}", [MIDDLE])),
        (
            ours(f"layers 0 to {BLOCKS}", every),
            peer(f"layers 1 to {BLOCKS - 1}, scaled from {sample}", sample, len(sample) / (BLOCKS - 1)),
        ),
    ]
    print(f"{len(os.sched_getaffinity(0))} cores\n")
    print("| Contender | s, median (range) | Time over geomjax's | Compile, s | Peak MB | Diagonal differs by |")
    print("|---|---|---|---|---|---|")
    for contenders in rows:
        first, second = race(contenders, options.rounds)
        ratios = np.divide(second.seconds, first.seconds).tolist()
        difference = np.linalg.norm(np.subtract(second.result, first.result)) / np.linalg.norm(first.result)
        for timing, ratio, differs in ((first, "", ""), (second, _spread(ratios), f"{difference:.1e}")):
            peak = max(timing.peak_mb or 0, timing.loading_mb or 0)
            cells = (
                timing.label,
                _spread(timing.seconds),
                ratio,
                f"{timing.compile_seconds:.1f}",
                f"{peak:.0f}",
                differs,
            )
            print(f"| {' | '.join(cells)} |", flush=True)


def _spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f}–{max(values):.2f})"


if __name__ == "__main__":
    main()
