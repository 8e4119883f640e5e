"""Continuations of prompts of any length, each ended where its caller says."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from geomjax.decoding_rules import Rules
from geomjax.generation import Sampling, continue_texts
from geomjax.models import Intervention, Tokens, Transformer

from ...checkpoints.bundle import Checkpoint
from .batching import Ids, padded_length
from .loop import Inference, padded_rows, rows_at_once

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
    sources: Sequence[Ids] | None = None,
    forced: Ids = (),
) -> list[list[int]]:
    """The tokens that follow each prompt, up to the first at which `is_finished(number of the prompt, tokens)`.

    They are the likeliest, unless `sampling` has a key for each prompt. They begin with the `forced` ones. An
    encoder-decoder has a source for each prompt.
    """
    inference, positions = Inference(checkpoint), checkpoint.model.config.stack().max_positions
    written: list[list[int]] = [list(forced) for _ in prompts]

    def so_far(number: int) -> list[int]:
        return [*prompts[number], *written[number]]

    def padded(ids: Ids) -> int:
        return min(padded_length(len(ids)), positions or sys.maxsize)

    waiting = [number for number in range(len(prompts)) if not is_finished(number, written[number])]
    while waiting:
        by_width: dict[tuple[int, int], list[int]] = {}
        for number in waiting:
            source_width = padded_length(len(sources[number])) if sources else 0
            by_width.setdefault((padded(so_far(number)), source_width), []).append(number)
        waiting = []
        for (width, source_width), numbers in by_width.items():
            for some, tokens in padded_rows(numbers, so_far, width, rows_at_once(max(width, source_width), batch_size)):
                counts = np.zeros(len(tokens.ids), np.int32)
                counts[: len(some)] = [len(written[number]) for number in some]
                of_rows = sampling and sampling.replace(keys=sampling.keys[np.resize(some, len(counts))])
                read = sources and Tokens.pad([sources[number] for number in some], (len(counts), source_width))
                by_row = tokens, counts, of_rows, read
                found = inference.run(_next, *by_row, static=(rules, steps), shared=(intervention,))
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
