"""geomjax's side of benchmarks/jacobians.py, through the code that `geomjax relations` uses."""

import jax
import numpy as np

from benchmarks.contenders.worker import Work, serve
from geomjax.checkpoints import load_pretrained
from geomjax.experiments.analyses.relations.prompts import Prompt
from geomjax.experiments.analyses.relations.runner import Runner
from geomjax.experiments.inference import devices


def jacobians(model: str, text: str, subject: str, layers: list[int]) -> Work:
    """Tokenising and reading the demonstrations are inside the timing. Returns the first Jacobian's diagonal."""
    jax.config.update("jax_enable_compilation_cache", False)
    devices.start(runs=1)
    checkpoint = load_pretrained(model)

    def work() -> list[float]:
        runner = Runner(checkpoint)  # A new one remembers no prefix.
        prompt = runner.tokenizer.encode(Prompt(text, text.rindex(subject) + len(subject)))
        operators, _ = jax.block_until_ready(runner.estimate([prompt], layers))
        return np.diagonal(operators[0].weight).tolist()

    return work


if __name__ == "__main__":
    serve({"jacobians": jacobians})
