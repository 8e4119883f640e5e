"""Continuations of prompts of any length, each ended where its caller says."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from geomjax.decoding_rules import Rules
from geomjax.generation import Sampling, continue_texts
from geomjax.models import Intervention, Tokens, Transformer

from ...checkpoints.bundle import Checkpoint
from .batching import Ids, padded_length
from .loop import Inference, padded_rows

STEPS = 32  # After so many tokens, the finished texts are dropped and the others are read again.


def continue_until(
    checkpoint: Checkpoint,
    prompts: Sequence[Ids],
    is_finished: Callable[[int, list[int]], bool],
    *,
    intervention: Intervention | None = None,
    batch_size: int | None = None,
    rules: Rules | None = None,
    sampling: Sampling | None = None,
    steps: int = STEPS,
) -> list[list[int]]:
    """The tokens that follow each prompt, up to the first at which `is_finished(number of the prompt, tokens)`.

    They are the likeliest, unless `sampling` has a key for each prompt.
    """
    inference, positions = Inference(checkpoint), checkpoint.model.config.stack().max_positions
    written: list[list[int]] = [[] for _ in prompts]

    def so_far(number: int) -> list[int]:
        return [*prompts[number], *written[number]]

    waiting = [number for number in range(len(prompts)) if not is_finished(number, [])]
    while waiting:
        by_width: dict[int, list[int]] = {}
        for number in waiting:
            width = padded_length(len(so_far(number)))
            by_width.setdefault(min(width, positions or width), []).append(number)
        waiting = []
        for width, numbers in by_width.items():
            for some, tokens in padded_rows(numbers, so_far, width, batch_size):
                counts = np.zeros(len(tokens.ids), np.int32)
                counts[: len(some)] = [len(written[number]) for number in some]
                of_rows = sampling and sampling.replace(keys=sampling.keys[np.resize(some, len(counts))])
                found = inference.run(_next, tokens, counts, of_rows, static=(rules, steps), shared=(intervention,))
                for number, ids in zip(some, found.tolist(), strict=False):
                    for token in ids:
                        written[number].append(token)
                        if is_finished(number, written[number]):
                            break
                    else:
                        waiting.append(number)
    return written


def _next(
    model: Transformer, rules: Rules | None, steps: int, params: Any, intervention: Any, prompts: Tokens, *by_row: Any
) -> Any:
    return continue_texts(model, params, prompts, steps, intervention, rules, *by_row)
