"""The Python interface. `model` is what `geomjax.load` returns, or a name or folder to load."""

import contextlib
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from geomjax.errors import InputError
from geomjax.generation import continue_texts
from geomjax.models import Tokens
from geomjax.models.sites import Patch
from geomjax.relations import Operator

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.operators import weights_checksum
from ...data.facts import Relation, checked_templates
from ...inference.batching import check_fits, padded_length
from ...inference.lens import Lens
from ...inference.loop import computing
from ...inference.model import Model, ModelLike
from . import trials
from .lens import look
from .options import BETA, EXAMPLES
from .prompts import Encoded, few_shot
from .runner import Runner


def estimate_operator(
    model: ModelLike,
    relation: Relation,
    *,
    layer: int,
    examples: int = EXAMPLES,
    beta: float = BETA,
    seed: int = 0,
    memory_gb: float | None = None,
) -> Operator:
    """LRE(s) = beta W s + b, where W = mean J_i and b = mean (o_i - J_i s_i) over some of the relation's facts.

    Args:
        model: A causal language model.
        relation: Its first template is used. Each example is asked after all the others, as demonstrations.
        layer: Where s is read: 0 is the token embedding, and l the output of block l.
        examples: How many facts to use.
        beta: Scales W.
        seed: Chooses the facts, as for trial 0 of `geomjax relations`.
        memory_gb: Working memory, beside the weights; by default set by what is free.
    """
    if not 1 <= examples <= len(relation.facts):
        raise InputError(
            f"cannot take {examples} examples from the {len(relation.facts)} facts of {relation.name}. "
            "Add facts, or change examples."
        )
    with _running(model, memory_gb=memory_gb) as runner:
        runner.check_layer(layer)
        shown = [relation.facts[fact] for fact in trials.split(relation, examples, seed, 0)[0]]
        template, encode = relation.templates[0], runner.tokenizer.encode
        prompts = [encode(few_shot(template, shown, fact.subject), fact.object) for fact in shown]
        (operator,), _ = runner.estimate(prompts, [layer])
    origin = {"model": runner.checkpoint.name, "weights_checksum": weights_checksum(runner.checkpoint)}
    return operator.replace(beta=beta, relation=relation.name, **origin)


def predict_objects(
    model: ModelLike,
    operator: Operator,
    template: str,
    subjects: Sequence[str],
    *,
    demonstrations: Sequence[tuple[str, str]] = (),
    transfer: bool = False,
) -> list[str]:
    """For each subject, the token that the operator predicts from its state: argmax D(LRE(s)).

    `demonstrations` are pairs of a subject and an object, to be stated before the query. An operator that was
    estimated on other weights is refused, unless `transfer` is set.
    """
    if isinstance(subjects, str) or not len(subjects):
        raise InputError("predict_objects takes a list of one or more subjects.")
    with _running(model, operator, transfer) as runner:
        (s_ND,), _ = runner.read(_prompts(runner, template, subjects, demonstrations), [operator.layer])
        return [runner.tokenizer.label(token) for token in runner.top(runner.apply(operator, s_ND))[:, 0].tolist()]


def generate_edited(
    model: ModelLike,
    operator: Operator,
    template: str,
    *,
    subject: str,
    target: str,
    rank: int | None = None,
    demonstrations: Sequence[tuple[str, str]] = (),
    prompt: str | None = None,
    tokens: int = 20,
    transfer: bool = False,
) -> str:
    """Continues a text about `subject` greedily, with its state edited so that it has the object of `target`.

    The edit is s + pinv_r (o' - o), at the operator's layer and the subject's last token. Rank 0 changes nothing.

    Args:
        model: A causal language model.
        operator: Of the relation.
        template: Asks for the relation's object. o and o' are read from it, for `subject` and for `target`.
        subject: Whose state is edited.
        target: Another subject.
        rank: Of the inverse; by default the operator's own.
        demonstrations: Pairs of a subject and an object, to be stated before the template.
        prompt: The text to continue, with {} for the subject; by default the template, after its demonstrations.
        tokens: How many tokens to generate.
        transfer: Allow an operator that was estimated on other weights.
    """
    if tokens < 1:
        raise InputError(f"tokens must be at least 1, not {tokens}.")
    with _running(model, operator, transfer) as runner:
        asking = _prompts(runner, template, [subject, target], demonstrations)
        opening = asking[0] if prompt is None else _prompts(runner, prompt, [subject], ())[0]
        check_fits([*opening.ids, *range(tokens - 1)], runner.stack, "the prompt with its continuation")
        (s_3D,), o_3D = runner.read([*_before_objects(runner, asking), opening], [operator.layer])
        edited = operator.edit(jnp.asarray(s_3D[2:]), jnp.asarray(o_3D[1] - o_3D[0]), rank)
        if operator.layer == 0:  # There s is the token embedding, to which the stream adds the position's.
            streams = runner.every_state(opening.ids)
            edited += (streams.first_input - streams.states[0])[opening.subject]
        patch = Patch(jnp.int32(operator.layer), jnp.array([opening.subject]), edited)
        padded = Tokens.pad([opening.ids], (1, padded_length(len(opening.ids))))
        checkpoint = runner.checkpoint
        generated = np.asarray(continue_texts(checkpoint.model, checkpoint.params, padded, tokens, patch))
        return runner.tokenizer.continuation(opening.ids, generated[0].tolist())


def attribute_lens(
    model: ModelLike, operator: Operator | None, prompt: str, *, top: int = 3, transfer: bool = False
) -> Lens:
    """D(LRE(h)) for the state h of every layer and token, beside the logit lens D(h).

    Args:
        model: A causal language model.
        operator: Of the relation; None for the logit lens alone.
        prompt: Any text.
        top: How many tokens to keep for each state.
        transfer: Allow an operator that was estimated on other weights.
    """
    if not isinstance(prompt, str) or not prompt.strip():
        raise InputError(f"the prompt is {prompt!r}. Give a text that is not empty.")
    if top < 1:
        raise InputError(f"top must be at least 1, not {top}.")
    with _running(model, operator, transfer) as runner:
        return look(runner, operator, prompt, top)


def check_operator(checkpoint: Checkpoint, name: str, operator: Operator, transfer: bool, flag: str) -> None:
    """Refuses an operator that is not of this model. One that does not record its weights is known by their name."""
    stack = checkpoint.model.config.stack()
    remedy = f"Use the model that it was estimated on{f', {operator.model}' if operator.model else ''}"
    if len(operator.bias) != stack.width:
        raise InputError(f"the operator is {len(operator.bias)} wide, but the model {stack.width}. {remedy}.")
    if not 0 <= operator.layer <= stack.layers:
        raise InputError(f"the operator is of layer {operator.layer}, but the model has {stack.layers}. {remedy}.")
    if transfer:
        return
    if operator.weights_checksum not in ("", weights_checksum(checkpoint)):
        raise InputError(f"the operator was estimated on other weights. {remedy}, or pass {flag} to apply it here.")
    if not operator.weights_checksum and operator.model not in ("", name):
        raise InputError(f"the operator names another model. {remedy}, or pass {flag} to apply it here.")


def _prompts(runner: Runner, template: str, subjects: Sequence[str], shown: Sequence[tuple[str, str]]) -> list[Encoded]:
    (template,) = checked_templates(template)
    facts = Relation(name="demonstrations", facts=shown, templates=[template]).facts
    for subject in subjects:
        if not isinstance(subject, str) or not subject.strip():
            raise InputError(f"a subject is {subject!r}. Give a text that is not empty.")
    return [runner.tokenizer.encode(few_shot(template, facts, subject.strip())) for subject in subjects]


def _before_objects(runner: Runner, prompts: Sequence[Encoded]) -> list[Encoded]:
    """The objects are not known here, so the model says whether a space comes first, as a token of its own."""
    tokenizer, tokens = runner.tokenizer, runner.top(runner.read(prompts, ()).o)[:, 0].tolist()
    pairs = zip(prompts, tokens, strict=True)
    return [tokenizer.extended(one, token) if tokenizer.is_space(one, token) else one for one, token in pairs]


@contextlib.contextmanager
def _running(
    model: ModelLike, operator: Operator | None = None, transfer: bool = False, memory_gb: float | None = None
) -> Iterator[Runner]:
    model = Model.of(model).widened()
    if operator is not None:
        check_operator(model, model.name, operator, transfer, "transfer=True")
    with computing(model):
        yield Runner(model, memory_gb=memory_gb)
