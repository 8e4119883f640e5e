"""The attribute lens: what an operator reads from every layer and token of a prompt, beside the logit lens."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from geomjax.errors import InputError
from geomjax.relations import Operator

from ....checkpoints.bundle import added_tokens
from ...inference.batching import check_fits
from ...inference.language_model import encode_open
from ...inference.lens import Lens, Reading
from .runner import Runner


def look(runner: Runner, operator: Operator | None, prompt: str, top: int) -> Lens:
    """The logit lens reads the prompt as `Model.logits` does. An operator reads it as its relation's were read."""
    (ids,), (opening, _) = encode_open(runner.checkpoint, [prompt]), added_tokens(runner.checkpoint.tokenizer)
    if len(ids) == len(opening):
        raise InputError(f"the prompt {prompt!r} has no tokens. Give another.")
    check_fits(ids, runner.stack, f"the prompt that ends {prompt[-50:]!r}")
    shown, views = ids[len(opening) :], {}
    if operator is not None:
        start = runner.tokenizer.start if operator.relation else ()
        started = ids if tuple(ids[: len(start)]) == start else [*start, *ids]
        check_fits(started, runner.stack, f"the prompt that ends {prompt[-50:]!r}")
        views["attribute"] = runner.apply(operator, _states(runner, started, with_positions=operator.layer > 0))
    views["logit"] = _states(runner, ids, with_positions=True)
    readings = {
        name: Reading(*runner.top_with_probabilities(states_LTD[:, -len(shown) :], top))
        for name, states_LTD in views.items()
    }
    return Lens.of(runner.checkpoint.tokenizer, prompt, shown, readings)


def _states(runner: Runner, ids: Sequence[int], *, with_positions: bool) -> Float[np.ndarray, "L+1 T D"]:
    """The stream. An operator of layer 0 is estimated on token embeddings, which lack the positions."""
    states_LTD, first_input_TD = runner.every_state(ids)
    return np.concatenate([first_input_TD[None], states_LTD[1:]]) if with_positions else states_LTD
