"""A model's whole answer to a text, for each kind of model, and its explanation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from geomjax.attribution import Contributions
from geomjax.errors import InputError

from ....checkpoints.bundle import Checkpoint, added_tokens, token_spans
from ....checkpoints.huggingface.tokenizer.chat import ChatTemplate
from ..language_model import decode_after
from ..loop import Inference
from ..scoring import given_ids
from ..writing import check_whole, written_ids
from .backward import Query, check_rule, split_logits
from .budget import Budget
from .explanation import PREFIX, SOURCE, Explanation
from .masking import predictions
from .request import Sentence, logit_positions
from .texts import Sizes, forms_of
from .words import Words, find_words


class Answer(NamedTuple):
    """The logits that make an answer."""

    query: Query
    given: int  # How many tokens the given text has: a source, a prompt, or all that a classifier reads.
    text: str


def continues(checkpoint: Checkpoint) -> bool:
    """Whether it is a decoder-only language model."""
    return checkpoint.model.config.encoder is None and checkpoint.model.config.head is not None


def continuations(
    checkpoint: Checkpoint, sentences: list[Sentence], targets: list[str] | None, max_tokens: int, intervention: Any
) -> list[Answer]:
    """The given continuations of a language model's prompts, or else its own greedy ones."""
    if targets is None:
        prompts, written = written_ids(checkpoint, sentences, max_tokens, intervention)
    else:
        prompts, wholes = given_ids(checkpoint, sentences, targets)
        written = [whole[len(prompt) :] for prompt, whole in zip(prompts, wholes, strict=True)]
    answers = []
    for sentence, prompt, ids in zip(sentences, prompts, written, strict=True):
        read = sentence.replace(ids=(*prompt, *ids[:-1]))
        query = Query(read, range(len(prompt) - 1, len(read.ids)), ids)
        answers.append(Answer(query, len(prompt), decode_after(checkpoint.tokenizer, prompt, ids)))
    return answers


def answers_to(inference: Inference, sentences: Sequence[Sentence], intervention: Any = None) -> list[Answer]:
    """For tokenized sentences: an encoder-decoder's targets, or else the labels or masked tokens that it predicts."""
    checkpoint = inference.checkpoint
    if checkpoint.model.config.is_encoder_decoder:
        return [
            Answer(Query(one, range(len(one.ids)), one.ids), len(one.source_ids or ()), one.text) for one in sentences
        ]
    places = [answer_positions(checkpoint, one) for one in sentences]
    queries = [Query(one, positions, [0] * len(positions)) for one, positions in zip(sentences, places, strict=True)]
    return [
        Answer(query._replace(ids=ids.tolist()), len(query.sentence.ids), " ".join(checkpoint.logit_names(list(ids))))
        for query, ids in zip(queries, predictions(inference, queries, intervention), strict=True)
    ]


def answer_positions(checkpoint: Checkpoint, sentence: Sentence) -> Sequence[int]:
    """Where a classifier or a masked language model answers."""
    classifier = checkpoint.model.config.classifier
    if classifier is None:
        positions = [position for position, token in enumerate(sentence.ids) if token == checkpoint.mask_id]
    elif classifier.reads == "each":
        positions = ordinary_positions(checkpoint, sentence.ids)
    else:
        positions = logit_positions(checkpoint.model.config, sentence.ids)
    if not positions:
        lacking = "token to label" if classifier else "mask token, at which a masked language model would answer"
        raise InputError(f"{sentence.where} has no {lacking}. Add one, or remove it.")
    return positions


def ordinary_positions(checkpoint: Checkpoint, ids: Sequence[int], text: str = "") -> list[int]:
    """Those of a given text's tokens that are not special, nor a chat template's own."""
    tokenizer, source = checkpoint.tokenizer, checkpoint.model.config.is_encoder_decoder
    before, after = added_tokens(tokenizer, source=source)
    positions = [position for position, token in enumerate(ids) if token not in (*before, *after, checkpoint.mask_id)]
    if (chat := chat_of(checkpoint)) and (own := chat.own_spans(text)):
        spans = token_spans(tokenizer, text)
        return [n for n in positions if not any(start <= spans[n][0] and spans[n][1] <= end for start, end in own)]
    return positions


def chat_of(checkpoint: Checkpoint) -> ChatTemplate | None:
    """A decoder-only language model's chat template, if it has one."""
    return getattr(checkpoint.tokenizer, "chat", None) if continues(checkpoint) else None


def explain(
    inference: Inference, budget: Budget, answers: Sequence[Answer], by: str, rule: str, intervention: Any
) -> list[Explanation]:
    """A continuation is edited as if the model were writing it."""
    checkpoint, found = inference.checkpoint, {}
    forms: Any = [(intervention, range(len(answers)))]
    if continues(checkpoint):
        sizes = [Sizes(one.given, len(one.query.sentence.ids), None) for one in answers]
        forms = forms_of(checkpoint.model.config, intervention, sizes)
    for edit, numbers in forms:
        splits = split_logits(inference, budget, [answers[number].query for number in numbers], rule, edit)
        found.update(zip(numbers, splits, strict=True))
    return [explanation_of(checkpoint, one, found[number], by) for number, one in enumerate(answers)]


def check_explaining(by: str, rule: str, max_tokens: int) -> None:
    check_rule(rule)
    check_whole("max_tokens", 0 if max_tokens is None else max_tokens, 1)
    if by not in ("word", "token"):
        raise InputError(f"a whole answer is explained by word or by token, not by {by!r}. For that, use attribute.")


def by_input(split: Contributions) -> np.ndarray:
    """[tokens, Q]: those of any source, and then those of the last stack."""
    return np.concatenate([split.parts[side] for side in ("source", "target") if side in split.parts], 1).T


def explanation_of(checkpoint: Checkpoint, answer: Answer, split: Contributions, by: str) -> Explanation:
    (sentence, positions, ids, _), config = answer.query, checkpoint.model.config
    given_ids, text = (sentence.source_ids or sentence.ids)[: answer.given], sentence.source or sentence.text
    given = units_of(checkpoint, given_ids, text, by, source=config.is_encoder_decoder)
    prefix, share, by_token = Words.of_tokens([]), None, by_input(split).astype(float)
    if config.head and config.decoder:
        columns = units_of(checkpoint, ids, answer.text, by)
        prefix = decoder_units(checkpoint, columns)
        share = float(np.mean(abs(by_token[: answer.given]).sum(0) / abs(by_token).sum(0)))
    else:
        names = checkpoint.logit_names(ids)
        if config.classifier and config.classifier.reads == "each":
            tokens = checkpoint.tokenizer.pieces([sentence.ids[position] for position in positions])
            names = [f"{token}: {name}" for token, name in zip(tokens, names, strict=True)]
        columns = Words.of_tokens(names)
    rest = [name for name in split.parts if name not in ("source", "target")]
    rows = np.vstack([given.followed_by(prefix).summed(by_token), *(split.parts[name] for name in rest)])
    return Explanation(
        text=text if sentence.second is None else f"{text} {sentence.second}",
        answer=answer.text,
        inputs=(*given.labels, *prefix.labels, *rest),
        sides=(*[SOURCE] * len(given.labels), *[PREFIX] * len(prefix.labels), *rest),
        predicted=tuple(columns.labels),
        contributions=columns.summed(rows, 1),
        logits=columns.summed(np.asarray(split.logits, float)),
        source_share=share,
        has_softmax=config.has_softmax,
    )


def units_of(checkpoint: Checkpoint, ids: Sequence[int], text: str, by: str, *, source: bool = False) -> Words:
    if by == "word":
        return find_words(checkpoint.tokenizer, ids, text, source=source)
    return Words.of_tokens(checkpoint.tokenizer.pieces(ids, source=source))


def decoder_units(checkpoint: Checkpoint, written: Words) -> Words:
    """What a decoder reads of its answer: any start token, and then all but the last."""
    start = checkpoint.tokenizer.pieces([checkpoint.search.start_id]) if checkpoint.search else []
    return Words.of_tokens(start).followed_by(written.without_last_token())
