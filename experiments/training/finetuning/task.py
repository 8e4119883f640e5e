"""From the flags to a model with its new head, and its examples. Whatever can be refused is refused here."""

import collections
import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence

from geomjax.errors import InputError

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.classifiers import with_labels
from ....checkpoints.references import find_models
from ...data import labelled
from ...data.corpus import CorpusFile
from ...data.holding_out import as_read, held_out
from ...data.labelled import Example
from ...reports.kit import join
from ...store.kinds import MAIN_SET, SENTENCES, TEXT, TRANSLATIONS, WORDS
from .encoding import Dataset, Encoder
from .settings import FinetuneOptions

_LOG = logging.getLogger(__name__)

_HELD_ONE_IN, _MOST_HELD = 10, 2000
_FEWEST_WORDS_OF_A_LEAK = 4  # In running text, shorter lines recur by nature: headings, dividers, closing brackets.


@dataclasses.dataclass(frozen=True)
class Task:
    encoder: Encoder
    training: Dataset
    sets: dict[str, Dataset]  # To measure on, by name.
    files: dict[str, CorpusFile]  # Under "input" and the names of the sets.

    @property
    def model(self) -> Checkpoint:
        return self.encoder.model

    @property
    def objective(self) -> str:
        return self.encoder.objective


def read_task(settings: FinetuneOptions) -> Task:
    if "input" in settings.evaluation_files:
        raise InputError("--evaluate cannot name a set input. Choose another name.")
    names = {"input": settings.input, MAIN_SET: settings.test, **settings.evaluation_files}
    files = {name: CorpusFile.parse(file) for name, file in names.items() if file}
    model = _load(settings)
    objective = _objective(settings, model, files["input"])
    sets = {name: _read(file, objective, settings) for name, file in files.items()}
    is_running_text = objective == TEXT and model.model.config.encoder is None
    if objective == TEXT and not is_running_text:
        sets = {name: [line for line in lines if line.text.strip()] for name, lines in sets.items()}
    given = sets.pop("input")
    if objective in (SENTENCES, WORDS):
        _check_labels(given, files["input"])
    if MAIN_SET not in sets:
        given, held = _hold_out(given, is_running_text)
        sets = {MAIN_SET: held, **sets}
    training = _without_leaks(given, sets, is_running_text)
    if objective in (SENTENCES, WORDS):
        _check_sets(training, sets)
        if lone := [label for label, count in _label_counts(training).items() if count == 1]:
            _LOG.warning(f"Only one training example has the label {join(map(repr, lone))}. Is it misspelt?")
        model = _with_head(model, training, per_token=objective == WORDS)
    encoder = Encoder(model, objective, settings.max_length, settings.too_long)
    encoded = encoder.encode(training, "training")
    encoded.counts["in_test"] = len(given) - len(training)
    tests = {name: encoder.encode(examples, name) for name, examples in sets.items()}
    if objective in (SENTENCES, WORDS) and settings.too_long == "skip":
        _check_sets(encoded.examples, {name: test.examples for name, test in tests.items()})
    return Task(encoder, encoded, tests, files)


def _load(settings: FinetuneOptions) -> Checkpoint:
    found = find_models(settings.model, revision=settings.revision, runs=settings.run, steps=settings.step)
    if found.is_set:
        raise InputError("finetune starts from one model. Name one --run and one --step.")
    model = found.in_languages(settings.source_language, settings.target_language).models[0].load()
    return dataclasses.replace(model, name=settings.model)


def _objective(settings: FinetuneOptions, model: Checkpoint, file: CorpusFile) -> str:
    config, objective = model.model.config, settings.objective
    if objective == "auto":
        has_columns = settings.token_column or settings.label_column
        objective = TRANSLATIONS if config.is_encoder_decoder else WORDS if has_columns else labelled.kind_of(file)
    if config.is_encoder_decoder != (objective == TRANSLATIONS):
        raise InputError(
            f"--objective={objective} does not suit {settings.model}: an encoder-decoder learns {TRANSLATIONS}, and no "
            "other model does. Choose another model, or leave --objective out."
        )
    can_predict = config.head is not None and (config.decoder is not None or model.mask_id is not None)
    if objective in (TEXT, TRANSLATIONS) and not can_predict:
        raise InputError(
            f"{file} is read as {objective}, but {settings.model} has no language-model head to go on with. Choose "
            f"another model; or if the file has labels, pass --objective={SENTENCES} or --objective={WORDS}."
        )
    return objective


def _read(file: CorpusFile, objective: str, settings: FinetuneOptions) -> list[Example]:
    if objective == WORDS:
        return labelled.read_words(file, settings.token_column, settings.label_column)
    readers = {SENTENCES: labelled.read_sentences, TEXT: labelled.read_lines_of}
    return readers.get(objective, labelled.read_translations)(file)


def _label_counts(examples: Sequence[Example]) -> collections.Counter[str]:
    return collections.Counter(label for example in examples for label in example.labels)


def _check_labels(examples: Sequence[Example], file: object) -> None:
    """Refuses a column that holds no classes."""
    counts = _label_counts(examples)
    if len(counts) < 2:
        raise InputError(
            f"{file} has one class only, {next(iter(counts))!r}, so there is nothing to tell apart. Check the column "
            "of labels, or add examples of another."
        )
    are_scores = len(counts) > 10 and any(re.fullmatch(r"-?\d*\.\d+", label) for label in counts)
    if are_scores or 2 * len(counts) > max(counts.total(), 10):
        raise InputError(
            f"{file} has {len(counts):,} different labels, such as {join(map(repr, list(counts)[:3]))}, which do "
            "not look like classes. Check the column of labels. Scores must first be put into classes: there is no "
            "regression."
        )
    spellings: dict[str, str] = {}
    for example in examples:
        if (other := spellings.setdefault(example.label.casefold().rstrip("."), example.label)) != example.label:
            raise InputError(
                f"{example.where} has the label {example.label!r}, and an earlier line {other!r}. Spell them alike, or "
                "if they are two classes, rename one."
            )


def _check_sets(training: Sequence[Example], sets: Mapping[str, Sequence[Example]]) -> None:
    _check_labels(training, "what is left of --input to train on")
    seen = _label_counts(training)
    for name, examples in sets.items():
        if bool(examples[0].second) != bool(training[0].second):
            raise InputError(f"of --input and the {name} set, only one has pairs of texts. Choose the same columns.")
        if unseen := [(one, label) for one in examples for label in one.labels if label not in seen]:
            example, label = unseen[0]
            raise InputError(
                f"{example.where} has the label {label!r}, which no training example has, so no run could give it. The "
                f"{name} set has {len(unseen):,} such labels, and those of training are {join(map(repr, seen))}. Mend "
                "or remove those lines, or add such examples to --input."
            )


def _hold_out(examples: list[Example], is_running_text: bool) -> tuple[list[Example], list[Example]]:
    """Running text gives up its end. Other examples go by their text, unless they have a label that would be lost."""
    if is_running_text:
        filled = [number for number, line in enumerate(examples) if line.text.strip()]
        count = min(len(filled) // _HELD_ONE_IN, _MOST_HELD)
        chosen = set(range(filled[-count], len(examples))) if count else set()
    else:
        chosen = set(held_out(range(len(examples)), lambda n: as_read(examples[n].text), _HELD_ONE_IN, _MOST_HELD))
        seen = _label_counts([example for number, example in enumerate(examples) if number not in chosen])
        chosen = {number for number in chosen if all(label in seen for label in examples[number].labels)}
    if not chosen:
        raise InputError("--input is too small to hold out a tenth. Give --test.")
    _LOG.info(f"Holding out {len(chosen):,} of the {len(examples):,} lines of --input, since there is no --test.")
    return [one for n, one in enumerate(examples) if n not in chosen], [examples[n] for n in sorted(chosen)]


def _without_leaks(
    examples: list[Example], sets: Mapping[str, Sequence[Example]], is_running_text: bool
) -> list[Example]:
    """A labelled pair leaks only whole, since its texts recur by design. A translation leaks by either side."""

    def marks(example: Example) -> set[object]:
        text, second = (as_read(side).casefold() for side in (example.text, example.second))  # Many models are uncased.
        if is_running_text and len(text.split()) < _FEWEST_WORDS_OF_A_LEAK:
            return set()
        return {text, second} if second and not example.label else {(text, second)}

    held = {mark for test in sets.values() for example in test for mark in marks(example)}
    kept = [example for example in examples if held.isdisjoint(marks(example))]
    if not any(example.text.strip() for example in kept):
        raise InputError("every example of --input is also one to measure on: none is left to train on.")
    if len(kept) < len(examples):
        _LOG.warning(
            f"{len(examples) - len(kept):,} of --input's examples are also measured on, and are not trained on."
        )
    return kept


def _with_head(model: Checkpoint, training: Sequence[Example], *, per_token: bool) -> Checkpoint:
    """A classifier keeps its head if that has all these labels."""
    labels, classifier = list(_label_counts(training)), model.model.config.classifier
    is_alike = classifier and classifier.softmax and (classifier.reads == "each") == per_token
    if is_alike and set(labels) <= set(model.labels or ()):
        _LOG.info("The model's own head has these labels, and is trained further.")
        return model
    if classifier:
        _LOG.warning(f"The model's head, for {join(classifier.labels)}, is replaced by a new one for {join(labels)}.")
    are_numbers = all(re.fullmatch(r"-?\d+", label) for label in labels)
    labels.sort(key=int if are_numbers else lambda label: (label != "O", label))
    return with_labels(model, labels, per_token=per_token)
