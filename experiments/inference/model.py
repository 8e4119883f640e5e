"""The Python interface: load a model, give it text, and get named terms."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.typing import DTypeLike
from jaxtyping import Float

from geomjax.errors import InputError
from geomjax.interventions import Numbers, Replace, check_site
from geomjax.ledger import Scheme
from geomjax.models import Batch, Intervention, Transformer
from geomjax.models.transformer import Output
from geomjax.precision import dtype_of

from ...checkpoints.bundle import Checkpoint
from ...checkpoints.classifiers import with_labels
from ...checkpoints.references import find_models
from .activations import LOGITS, read_texts
from .averaging import Exactness
from .lens import Lens, logit_lens
from .loop import Inference, computing
from .means import mean_ablation
from .patching import estimates_table, path_table
from .scoring import log_probabilities
from .terms import answers
from .terms.attribution import BY_BACKWARD_PASS, Attribution, scheme_for
from .terms.backward import NEURONS, Query, check_rule, split_logits
from .terms.budget import Budget
from .terms.explanation import Explanation
from .terms.locating import Question, locate_logit
from .terms.preparing import tokenize
from .terms.request import FurtherIndicators, LogitChoice, Request, Sentence
from .terms.result import Result, exactness_of
from .terms.splitting import Splitter
from .terms.texts import check_intervention, sentences_of, texts_of
from .tokens import TokenFinder
from .writing import generate, translate_sentences

__all__ = ["Model", "load"]

_LENGTH_FACTOR = 2.0
Texts = str | Sequence[str]


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    run: str | None = None,
    step: int | None = None,
    dtype: DTypeLike = "float32",
    source_language: str | None = None,
    target_language: str | None = None,
    shard: bool = False,
) -> "Model":
    """Loads a Hugging Face model, one that Marian trained, or one run of a study.

    Args:
        name_or_folder: A name on the Hub, such as "gpt2"; a model's folder; one of Marian's .npz files, or their
            folder; a study's folder; or a table of models.
        revision: A branch, tag or commit on the Hub.
        run: A study's run, as its tables name it, such as "rus-eng-s0".
        step: That run's checkpoint; by default the last.
        dtype: "float32"; "float64" where terms cancel; or "bfloat16", which halves the weights' memory and still
            computes in float32. JAX's global settings are left alone.
        source_language: For M2M100, NLLB and mBART, in the model's own code: "fr", "fra_Latn" or "fr_XX".
        target_language: Likewise.
        shard: Split the weights among this host's devices, in place of a copy on each.
    """
    found = find_models(name_or_folder, revision=revision, runs=run, steps=step)
    found = found.in_languages(source_language, target_language)
    if found.is_set and len(found.models) > 1:
        names = ", ".join(dict.fromkeys(one.run for one in found.models))
        raise InputError(f"that is {len(found.models)} models, of {names}. Name one, or use geomjax.load_runs.")
    checkpoint = found.models[0].load(float_type(dtype), shard=shard)
    return dataclasses.replace(Model.of(checkpoint), name=os.fspath(name_or_folder))


class Model(Checkpoint):
    """A model that reads text. Every function that takes a model takes this.

    Attributes:
        transformer: The Flax module: `model.transformer.apply(model.params, batch)` is the pure forward pass.
        params: Its weights, which carry any edit that they were trained under.
        tokenizer: Turns texts into ids, and back.
        intervention: That edit, or None. It is applied unasked.
    """

    @staticmethod
    def of(model: "ModelLike") -> "Model":
        """The `Model` of a name or a folder, or of what `load_pretrained` returns. A `Model` is returned as it is."""
        if isinstance(model, Model):
            return model
        if isinstance(model, str | os.PathLike):
            return load(model)
        if not isinstance(model, Checkpoint):
            raise InputError(f"a model is a name, a folder or what geomjax.load returns, not a {type(model).__name__}.")
        return Model(**{field.name: getattr(model, field.name) for field in dataclasses.fields(Checkpoint)})

    @property
    def checkpoint(self) -> "Model":
        """The model itself, which is a `Checkpoint`."""
        return self

    def decompose(
        self,
        text: str | Sequence[str],
        target: str | Sequence[str] | None = None,
        *,
        scheme: str | Scheme = "sublayer",
        stack: str | None = None,
        indicators: FurtherIndicators = (),
        vectors: bool = False,
        logits: bool | str = False,
        logit_of: str | int | None = None,
        versus: str | int | None = None,
        intervention: Intervention | None = None,
        memory_gb: float | None = None,
    ) -> Result | list[Result]:
        """Splits every layer's embeddings of a text into terms that sum to them. A list gives a list.

        Args:
            text: What the model reads; for an encoder-decoder, the source.
            target: What an encoder-decoder's decoder reads; by default its own translation.
            scheme: "sublayer", "components", "heads", "experts", "tokenwise", "tokens", or a `Scheme` of your own.
            stack: "encoder" or "decoder"; by default the last.
            indicators: Functions of terms and embeddings, beside the usual four: a list, or a dict by name.
            vectors: Keep the terms themselves.
            logits: Split a logit, less the mean logit, at each position. True takes the text's next token, or the
                predicted one where there is none; "predicted" takes the predicted one everywhere.
            logit_of: Split this token's logit at every position instead: its text, its label or its id.
            versus: With `logit_of`, subtract this token's logit in place of the mean.
            intervention: Split the edited model's embeddings. What it changes is the term "intervention".
            memory_gb: Working memory, beside the weights; by default set by what is free.
        """
        choice = self._logit_choice(logits, logit_of, versus)
        request = Request.of(
            self.model.config,
            scheme,
            stack=stack,
            indicators=indicators,
            vectors=vectors,
            logits=choice is not None,
            is_edited=intervention is not None or self.intervention is not None,
        )
        budget = self._budget(request, memory_gb)
        results = self._split(self._sentences(budget, text, target, intervention), budget, choice, intervention)
        return results[0] if isinstance(text, str) else results

    def attribute(
        self,
        text: str,
        token: str | int,
        *,
        versus: str | int | None = None,
        by: str = "head",
        rule: str = "secant",
        position: int | None = None,
        target: str | None = None,
        intervention: Intervention | None = None,
    ) -> Attribution:
        """Splits one logit, less the mean logit or another token's, into contributions that sum to it.

        Args:
            text: What the model reads; for an encoder-decoder, the source.
            token: Whose logit to split: its text as it would stand there, with any space before it; its label; or
                its id. For a classifier, one of `labels`.
            versus: Subtract this token's logit in place of the mean.
            by: "term" for the kinds of sublayer, "branch" for each layer's, "head", "expert" or "neuron"; or through
                all the layers, and any encoder, to the input's "token" or "word".
            rule: For tokens and words, the slope of an activation f: "secant" is f(x) / x, and "tangent" f'(x).
            position: Where the logit is read; by default after the text, at a masked model's mask token, or where
                a whole translation has the token.
            target: What an encoder-decoder's decoder reads; by default its own translation. Or a pair's second text.
            intervention: Split the edited model's logit.
        """
        _check_one(text)
        check_rule(rule)
        budget = self._budget_for_logits(by, intervention)
        (sentence,) = self._sentences(budget, text, target, intervention)
        question = Question(token, versus, position, is_own_translation=budget.request.has_source and target is None)
        position, choice = locate_logit(self, self._finder, sentence, question)
        if by in BY_BACKWARD_PASS:
            query = Query(sentence, [position], [choice.token_id or 0], choice.versus_id)
            (split,) = split_logits(Inference(self), budget, [query], NEURONS if by == "neuron" else rule, intervention)
            return Attribution.of_split(self, query, split, by)
        (result,) = self._split([sentence], budget, choice, intervention)
        assert result.logits is not None
        named = [one for one in (choice.token_id, choice.versus_id) if one is not None]
        return Attribution.at(result.logits, position, self.logit_names(named), self.model.config.has_softmax)

    def explain(
        self,
        text: Texts,
        target: Texts | None = None,
        *,
        by: str = "word",
        rule: str = "secant",
        max_tokens: int = 20,
        intervention: Intervention | None = None,
    ) -> Explanation | list[Explanation]:
        """Traces every token of an answer to the input, as `attribute` does one. A list gives a list.

        Args:
            text: A source, a prompt, a classifier's text, or a text with mask tokens.
            target: The translation, or the continuation with any space before it; by default the model's own. For a
                classifier, whose answer is what it predicts, a pair's second text.
            by: "word" or "token", for the input and the answer alike.
            rule: As in `attribute`.
            max_tokens: The most that a language model writes.
            intervention: Explain the edited model.
        """
        answers.check_explaining(by, rule, max_tokens)
        inference, budget = Inference(self), self._budget_for_logits(by, intervention)
        if answers.continues(self):
            targets = None if target is None else texts_of("target", target)
            prompts = sentences_of(budget.request, text, None)
            found = answers.continuations(self, prompts, targets, max_tokens, intervention)
        else:
            found = answers.answers_to(inference, self._sentences(budget, text, target, intervention), intervention)
        return _like(text, answers.explain(inference, budget, found, by, rule, intervention))

    def logits(
        self, text: Texts, target: Texts | None = None, *, intervention: Intervention | None = None
    ) -> Float[np.ndarray, "T V"] | list[Float[np.ndarray, "T V"]]:
        """The logits at each token of a text, or of an encoder-decoder's target. A list gives a list.

        `token_id` finds a column. A classifier has one for each of `labels`: of the text, or of each token. Its
        `target` makes a pair with `text`. `jax.grad` passes through this, `read` and `log_probability`.
        """
        return _like(text, read_texts(self, text, target, LOGITS, None, intervention))

    def log_probability(
        self,
        text: Texts,
        target: Texts | None = None,
        *,
        by_token: bool = False,
        intervention: Intervention | None = None,
    ) -> Any:
        """The natural logarithm of a text's probability, or of a target's given the text. A list gives a list.

        Args:
            text: Without a target, each of its tokens is scored but the first, which nothing predicts. If the
                tokenizer adds no start token, as GPT-2's does not, spell one to have the first word scored.
            target: The text's continuation, with any space before it; or its translation, whose end token counts.
            by_token: Give an array with each token's, and not their sum.
            intervention: Score the edited model. A continuation is edited as if `generate` wrote it.
        """
        found = log_probabilities(self, text, target, intervention)
        return _like(text, found if by_token else (each.sum() for each in found))

    def lens(
        self, text: str, target: str | None = None, *, top: int = 3, intervention: Intervention | None = None
    ) -> Lens:
        """The logit lens: the `top` likeliest tokens when the final norm and the head read each layer's stream."""
        _check_one(text)
        return logit_lens(self, text, target, top, intervention)

    def chat_prompt(self, messages: Any, *, add_generation_prompt: bool = True, **variables: Any) -> str:
        """A conversation as the model's chat template writes it. Every method takes that, and adds no token to it.

        Args:
            messages: A list of dicts with "role" and "content", or the text of one message from the user.
            add_generation_prompt: End with the opening of the model's reply.
            **variables: For the template, such as `tools` or `enable_thinking`.
        """
        if (template := getattr(self.tokenizer, "chat", None)) is None:
            raise InputError("this model has no chat template. Give it plain text.")
        return template.render(messages, add_generation_prompt=add_generation_prompt, **variables)

    def generate(
        self,
        text: Texts,
        max_tokens: int = 20,
        intervention: Intervention | None = None,
        *,
        seed: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> str | list[str]:
        """The text's continuation: greedy, unless a keyword asks for sampling. A list gives a list.

        It follows the model's own rules, such as a repetition penalty, and stops at an end token.

        Args:
            text: The prompt; or an encoder-decoder's source.
            max_tokens: The most that are written.
            intervention: Applied throughout. Negative positions count from the prompt's end, and a patch without
                positions covers the prompt alone.
            seed: Samples; by default from 0. Each place in a list has draws of its own.
            temperature: Samples, with the logits divided by this; by default 1. At 0 it is greedy.
            top_k: Samples among so many of the likeliest tokens.
            top_p: Samples among the fewest likeliest tokens that have so much probability.
        """
        drawing = {"seed": seed, "temperature": temperature, "top_k": top_k, "top_p": top_p}
        return _like(text, generate(self, text, max_tokens, intervention, **drawing))

    def with_labels(self, labels: Sequence[str], *, per_token: bool = False, seed: int = 0) -> "Model":
        """A classifier to fine-tune: this encoder or decoder, with the new head that transformers would give it.

        Args:
            labels: Their names, in the order of the logits.
            per_token: Label each token, and not the whole text.
            seed: Of the head's weights. BERT keeps its trained pooler.
        """
        return with_labels(self, labels, per_token=per_token, seed=seed)

    def token_id(self, token: str, *, after: str | None = None) -> int:
        """The id of one token, from its text or its label. `after` is the text that it continues.

        Without `after`, a text is refused if it could be either a word or a piece that continues one.
        """
        return self._finder.id_of(token, after)

    def read(
        self,
        site: str,
        text: Texts,
        target: Texts | None = None,
        *,
        stack: str | None = None,
        intervention: Intervention | None = None,
    ) -> Float[np.ndarray, "layers *H T X"] | list[Float[np.ndarray, "layers *H T X"]]:
        """The values at a site. The first is of layer 1, or for the stream of layer 0, which is what block 1 reads.

        Args:
            site: "stream"; a branch, "self_attention", "cross_attention" or "feed_forward"; the feed-forward
                activations, "neurons"; or of attention, "queries", "keys", "values", "weights" or each head's output,
                "heads". Cross-attention's begin with "cross_".
            text: What the model reads; for an encoder-decoder, the source. A list gives a list.
            target: What an encoder-decoder's decoder reads.
            stack: "encoder" or "decoder"; by default the last.
            intervention: Read the edited model.
        """
        check_site(site, self.model.config, stack)
        return _like(text, read_texts(self, text, target, site, stack, intervention))

    def ablation(
        self,
        site: str,
        *,
        layers: Numbers = None,
        heads: Numbers = None,
        neurons: Numbers = None,
        positions: Numbers = None,
        mean_of: str | Sequence[str] | None = None,
        target: str | Sequence[str] | None = None,
        stack: str | None = None,
    ) -> Intervention:
        """An intervention that sets a site to zero, or to its mean, in every combination of the choices.

        Args:
            site: As in `read`.
            layers: From 1, or from 0 for the stream; by default all.
            heads: From 0; by default all. At keys and values, these are the key-value heads.
            neurons: At the site neurons, from 0; by default all.
            positions: From 0, or from -1 backwards; by default all.
            mean_of: Texts. Each head or channel gets its mean over their tokens at those positions. Tokens that
                would swamp it have means of their own: first tokens, an encoder's end tokens, and outliers.
            target: For an encoder-decoder's decoder, the targets of those texts.
            stack: "encoder" or "decoder"; by default the last.
        """
        config = self.model.config
        zero = Replace.of(site, config, layers=layers, heads=heads, neurons=neurons, positions=positions, stack=stack)
        return zero if mean_of is None else mean_ablation(self, mean_of, target, zero)

    def patch(
        self,
        site: str,
        text: str,
        target: str | None = None,
        *,
        layers: Numbers = None,
        heads: Numbers = None,
        neurons: Numbers = None,
        positions: Numbers = None,
        stack: str | None = None,
    ) -> Intervention:
        """An intervention that gives a site the values which it has in this text. The choices are as in `ablation`.

        Without `positions`, the text that it is applied to must have as many tokens as this one.
        """
        _check_one(text)
        values, config = self.read(site, text, target, stack=stack), self.model.config
        return Replace.of(
            site, config, values, layers=layers, heads=heads, neurons=neurons, positions=positions, stack=stack
        )

    def patch_paths(self, prompts: Any, site: str, receivers: Any, *, senders: Any = None) -> pd.DataFrame:
        """Path patching: the mean change in the score when only the receivers see a head's output on the other text.

        Args:
            prompts: A dict, or a list of them, as `geomjax heads` reads them: text, answer, other, and any versus.
            site: What the receivers get: "queries", "keys", "values" or "cross_queries".
            receivers: (layer, head) pairs, with layers from 1.
            senders: Likewise; by default every head. Each has a row: attention, layer, head and effect.
        """
        return path_table(Inference(self), prompts, site, receivers, senders)

    def estimate_patching(self, prompts: Any, site: str = "heads", *, confirm: int = 5) -> pd.DataFrame:
        """The mean effect of patching each of the "heads" or "neurons", estimated from one backward pass.

        The prompts are as in `patch_paths`. Rows come strongest first, with the estimate in `gradient`. The first
        `confirm` are also patched for real, and have that effect in `patch`.
        """
        return estimates_table(Inference(self), prompts, site, confirm)

    def translate(
        self,
        text: str | Sequence[str],
        *,
        beam_size: int | None = None,
        length_factor: float = _LENGTH_FACTOR,
        intervention: Intervention | None = None,
    ) -> str | list[str]:
        """An encoder-decoder's best translation by beam search. A list gives a list.

        Args:
            text: The source.
            beam_size: The beam's width; by default the model's own.
            length_factor: A translation that never ends is cut at this many tokens per source token, plus 8.
            intervention: Translate with the edited model. In the decoder, positions count from 0.
        """
        request = Request.of(self.model.config, "sublayer")
        if not request.has_source:
            raise InputError("only an encoder-decoder can translate.")
        sentences = tokenize(self, request, sentences_of(request, text, None))
        translated = self._translated(sentences, self._budget(request, None), beam_size, length_factor, intervention)
        return _like(text, (one.text for one in translated))

    def apply(
        self, batch: Batch, *, scheme: str | Scheme | None = None, intervention: Intervention | None = None
    ) -> Output:
        """The compiled pass on token ids: `logits`, `embedding`, `readings`, and with a scheme `decomposition`."""
        with computing(self):
            return _apply(self.model, self.params, batch, scheme=scheme, intervention=intervention)

    def __repr__(self) -> str:
        config = self.model.config
        stacks = [(name, getattr(config, name)) for name in ("encoder", "decoder")]
        parts = [f"{name} of {stack.layers} layers, {stack.width} wide" for name, stack in stacks if stack]
        parts += [f"{len(self.labels)} labels"] if self.labels else []
        return f"<Model: {'; '.join(parts)}; {dtype_of(self.params)}>"

    @functools.cached_property
    def _finder(self) -> TokenFinder:
        return TokenFinder(self)

    def _sentences(self, budget: Budget, text: Any, target: Any, intervention: Intervention | None) -> list[Sentence]:
        """The texts, tokenized and checked, and translated where a decoder has no target."""
        request = budget.request
        sentences = tokenize(self, request, sentences_of(request, text, target))
        for sentence in sentences:
            check_intervention(request, sentence, intervention)
        if request.has_source and target is None:
            sentences = self._translated(sentences, budget, None, _LENGTH_FACTOR)
        for sentence in sentences:
            budget.check(sentence)
        budget.check_results(sentences)
        return sentences

    def _split(
        self, sentences: list[Sentence], budget: Budget, choice: LogitChoice | None, intervention: Intervention | None
    ) -> list[Result]:
        splitter = Splitter(Inference(self), budget, choice, intervention)
        splits = sorted(splitter.split(sentences), key=lambda x: x.sentence.number)
        results, exactness = [split.result for split in splits], Exactness()
        for result in results:
            exactness.merge(exactness_of(result))
        exactness.warn(budget.float64_option, self.dtype)
        return results

    def _budget_for_logits(self, by: str, intervention: Intervention | None) -> Budget:
        is_edited = intervention is not None or self.intervention is not None
        return self._budget(Request.of(self.model.config, scheme_for(by), logits=True, is_edited=is_edited), None)

    def _budget(self, request: Request, memory_gb: float | None) -> Budget:
        return Budget(request=request, itemsize=self.dtype.itemsize, gigabytes=memory_gb)

    def _translated(
        self,
        sentences: list[Sentence],
        budget: Budget,
        beam_size: int | None,
        length_factor: float,
        intervention: Intervention | None = None,
    ) -> list[Sentence]:
        translated, translator = translate_sentences(
            Inference(self), budget, sentences, intervention, beam_size, length_factor
        )
        translator.warn()
        return translated

    def _logit_choice(
        self, logits: bool | str, token: str | int | None, versus: str | int | None
    ) -> LogitChoice | None:
        if logits not in (False, True, "predicted"):
            raise InputError(f"logits is True or 'predicted', not {logits!r}. Name a token with logit_of.")
        if token is None:
            if versus is not None:
                raise InputError("versus needs a token to be subtracted from. Give logit_of.")
            return LogitChoice(predicted=logits == "predicted") if logits else None
        if logits == "predicted":
            raise InputError("give logits='predicted' or logit_of, not both.")
        versus_id = None if versus is None else self._finder.id_of(versus)
        return LogitChoice(token_id=self._finder.id_of(token), versus_id=versus_id)


ModelLike = Checkpoint | str | os.PathLike[str]
_apply: Any = jax.jit(Transformer.apply, static_argnums=0, static_argnames="scheme")


def _like(text: Texts, results: Iterable[Any]) -> Any:
    """One result for one text, and a list for a list."""
    return next(iter(results)) if isinstance(text, str) else list(results)


def _check_one(text: Any) -> None:
    if not isinstance(text, str):
        raise InputError(f"this takes one text, not a {type(text).__name__}. Call it for each.")


def float_type(dtype: DTypeLike) -> np.dtype:
    for choice in map(np.dtype, ("float32", "float64", "bfloat16")):
        if dtype in (choice.name, choice.type, getattr(jnp, choice.name)):
            return choice
    raise InputError(f"weights are kept in float32, float64 or bfloat16, not {dtype}.")
