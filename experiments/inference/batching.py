"""Sentences into padded batches of few shapes, since each shape is compiled."""

from collections.abc import Sequence

from geomjax.errors import InputError
from geomjax.models import StackConfig

from ...checkpoints.bundle import Checkpoint

Ids = Sequence[int]


def power_of_two_from(least: int) -> int:
    return 1 << (int(least) - 1).bit_length()


def power_of_two_within(most: int) -> int:
    return 1 << (max(most, 1).bit_length() - 1)


def padded_length(length: int) -> int:
    """The next of 16, 32, 64, 96, 128, 192, 256, ..."""
    power = max(16, power_of_two_from(length))
    return power * 3 // 4 if power > 64 and length <= power * 3 // 4 else power


def shared_start(rows: Sequence[Ids]) -> int:
    """How many tokens they all open with."""
    columns = enumerate(zip(*rows, strict=False))
    return next((place for place, column in columns if len(set(column)) > 1), min(map(len, rows)))


def decoder_input(checkpoint: Checkpoint, target: Ids) -> list[int]:
    """An encoder-decoder reads its start token, then the target without its end token."""
    return list(target) if checkpoint.search is None else [checkpoint.search.start_id, *target[:-1]]


def check_fits(ids: Ids, stack: StackConfig, where: str) -> None:
    """Refuses a sentence that is longer than the stack's positions, rather than cut it."""
    if stack.max_positions is not None and len(ids) > stack.max_positions:
        raise InputError(
            f"{where} has {len(ids)} tokens, but the model has {stack.max_positions} positions. Split or remove it."
        )
