"""Where a study's runs begin: at random weights, or at a trained model's."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from geomjax import tuning
from geomjax.directional.suppression import Variant
from geomjax.errors import InputError
from geomjax.models import Transformer, TransformerConfig
from geomjax.models.head import redrawn
from geomjax.models.layers import LORA_FACTORS
from geomjax.models.trained_under import TRAINED_UNDER
from geomjax.training import Objective
from geomjax.tuning import Division, Weights, as_tree, by_path

from ...checkpoints.bundle import Checkpoint
from ...checkpoints.digests import digest, tokenizer_digest
from ...checkpoints.huggingface.tokenizer.sides import SidedTokenizer
from ...checkpoints.running_text import RunningText
from ...checkpoints.start import StartRecord, save_frozen
from ...checkpoints.storage import save_bytes
from ...checkpoints.study import Description, StudyCheckpoints
from ...checkpoints.vocabulary import VocabularyPair
from ...checkpoints.words import Words
from .design import TrainingData
from .settings import RunOptions, StartOptions

NOTHING_TO_TRAIN = "--freeze leaves nothing to train. Take weights back with a pattern such as '!bias'."
_ADAPTERS = 2  # Is folded into a run's key. 1 is that of a user's extra parameters.


class Beginning:
    """Random weights. A subclass begins elsewhere."""

    def __init__(self, description: Description) -> None:
        self.description = description

    @property
    def config(self) -> TransformerConfig:
        return self.description.config

    def transformer(self, dropout: Any = 0.0) -> Transformer:
        """The module to apply in a loss."""
        return Transformer(self.config, dropout, widens=bool(self.description.start and self.description.start.widens))

    def objective(self, loss: Callable[..., Any], optimiser: Callable[..., Any], logs: Sequence[str] = ()) -> Objective:
        """`loss` and `optimiser` are as in `Objective`. The optimiser sees only the weights that are trained."""
        return Objective(loss=loss, optimiser=optimiser, logs=tuple(logs), **self._weights())

    def completing(self, data: TrainingData, settings: RunOptions) -> TrainingData:
        """Adds what a study must record, save and refuse of where it began."""
        return data

    def _weights(self) -> dict[str, Any]:
        """The other fields of an `Objective`."""
        return {"initial": Transformer(self.config).initial_params}


class Start(Beginning):
    """A trained model. Each seed draws its adapters, and the layers that the model lists as `untrained`."""

    def __init__(self, model: Checkpoint, options: StartOptions) -> None:
        options.check_adapters()
        self._model, self._files = model, _tokenizer_files(model)
        weights, variant = _weights_of(model)
        tied = {copy: path for copy, path in model.tied.items() if _are_equal(weights, copy, path)}
        constants = [path for path in model.constants if path in weights]
        self._new = {
            path: x
            for path, x in weights.items()
            if path.startswith(tuple(f"params/{layer}/" for layer in model.untrained))
        }
        self.digest = digest(
            variant, *(part for path in sorted(weights.keys() - self._new) for part in (path, weights[path]))
        )

        patterns = ("*", *["!classifier"] * bool(model.labels)) if options.adapter_rank else ()
        frozen = tuning.chosen(weights, (*patterns, *options.freeze), tied, "--freeze")
        frozen |= {path: np.array([path not in self._new]) for path in (*constants, *self._new)}
        factors: Weights = {}
        if options.adapter_rank:
            kernels = tuning.chosen(weights, options.adapt, {}, "--adapt")
            factors, blocks = tuning.adapters_for(weights, kernels, options.adapter_rank)
            if not factors:
                raise InputError("--adapt names no kernel in the blocks. Give one such as self_attention/query.")
            frozen |= {path: ~mask for path, mask in blocks.items()}
        trained, self._frozen, frozen_blocks = tuning.divided(weights | factors, frozen)
        self._adapters = {path: trained[path].shape for path in factors}
        self._inherited = {path: x for path, x in trained.items() if path not in factors and path not in self._new}
        self.weight_bytes = sum(x.nbytes for x in trained.values())

        scale = options.adapter_alpha / options.adapter_rank if options.adapter_alpha else 1.0
        tokenizer = model.tokenizer
        record = StartRecord(
            name=model.name,
            division=Division(
                trained=sorted(trained), frozen_blocks=frozen_blocks, tied=tied, adapter_scale=scale, variant=variant
            ),
            constants=constants,
            widens=any(x.dtype.itemsize < 4 for x in self._frozen.values()),
            files={name: hashlib.sha256(content).hexdigest() for name, content in self._files.items()},
            sizes=[tokenizer.source_size, tokenizer.target_size] if isinstance(tokenizer, SidedTokenizer) else [],
            languages=model.origin.get("languages", ()),
        )
        words = list(tokenizer.words) if isinstance(tokenizer, Words) else None
        super().__init__(Description(model.model.config, model.search, model.mask_id, words, start=record))
        self._division = record.division

    def completing(self, data: TrainingData, settings: RunOptions) -> TrainingData:
        if not data.weight_bytes:
            raise InputError(NOTHING_TO_TRAIN)
        extra = [name for name in data.description.extra or () if name not in self._model.params.get("extra", ())]
        if not (self._new or self._adapters or extra):
            settings.check_seeds_differ_after_start("no weight is drawn afresh")

        def save(folder: epath.Path) -> None:
            data.save(folder)
            self._save(StudyCheckpoints(folder), list(dict.fromkeys(run.task for run in data.runs)))

        identity = digest(self.digest, tokenizer_digest(self._model))
        facts = {"name": self._model.name, "weights": {"the model": identity}, "shared": self.digest}
        drawn = {"new head": self._new, "adapters": self._adapters, "extra weights": extra}
        facts |= {"drawn": " and ".join(name for name in drawn if drawn[name]), **self._model.origin}
        # The model that was loaded stays in memory, beside each device's copy of what is frozen.
        held = sum(x.nbytes for x in jax.tree.leaves((self._model.params, self._frozen)))
        return dataclasses.replace(data, facts=data.facts | {"start": facts}, save=save, shared_bytes=held)

    def _weights(self) -> dict[str, Any]:
        return {
            "initial": self._drawn,
            "inherited": as_tree(self._inherited),
            "frozen": as_tree(self._frozen),
            "whole": functools.partial(self._division.whole, self.config.stack()),
        }

    def _drawn(self, key: jax.Array) -> Any:
        zeros = as_tree({path: np.zeros(x.shape, np.float32) for path, x in self._new.items()})
        adapters = tuning.drawn_adapters(self._adapters, jax.random.fold_in(key, _ADAPTERS))
        return as_tree(by_path(redrawn(zeros, self._model.untrained, key)) | adapters)

    def _save(self, stored: StudyCheckpoints, tasks: Sequence[str]) -> None:
        save_frozen(as_tree(self._frozen), stored.start_folder)
        for name, content in self._files.items():
            save_bytes(content, stored.start_folder / name)
        tokenizer = self._model.tokenizer
        if isinstance(tokenizer, RunningText):
            save_bytes(tokenizer.vocabulary.serialised, stored.vocabulary_file(None))
        if isinstance(tokenizer, VocabularyPair):
            for task, vocabulary in {None: tokenizer.target, **dict.fromkeys(tasks, tokenizer.source)}.items():
                save_bytes(vocabulary.serialised, stored.vocabulary_file(task))


def _weights_of(model: Checkpoint) -> tuple[Weights, str]:
    """Its weights with any learned gate, and the suppression that it runs under."""
    if any(path.endswith(LORA_FACTORS) for path in by_path(model.params["params"])):
        model = model.widened()  # An earlier adapter becomes part of the kernels.
    params, variant = {name: part for name, part in model.params.items() if name != TRAINED_UNDER}, "none"
    if TRAINED_UNDER in model.params:
        edit = model.params[TRAINED_UNDER]["edit"]
        if not isinstance(edit, Variant):
            raise InputError(
                "this model was given an edit after it was loaded, which a study cannot store. Start from the model "
                "without it, and in the loss call model.apply(params, batch, intervention=edit)."
            )
        params, variant = params | ({"gate": edit.gate} if edit.gate else {}), edit.name
    weights = by_path(params)
    return {path: np.asarray(x, np.float32) if x.dtype.itemsize > 4 else x for path, x in weights.items()}, variant


def _are_equal(weights: Weights, *paths: str) -> bool:
    """Weights that were tied when they were loaded may have been changed since."""
    return all(path in weights and np.array_equal(weights[path], weights[paths[0]]) for path in paths)


def _tokenizer_files(model: Checkpoint) -> dict[str, bytes]:
    """None for one of geomjax's own tokenizers, which a study stores in its own way."""
    if isinstance(model.tokenizer, Words | RunningText | VocabularyPair):
        return {}
    if not (files := getattr(model.tokenizer, "files", None)):
        raise InputError(
            f"a study cannot store a {type(model.tokenizer).__name__}. Save the tokenizer in the model's folder, and "
            "load both with geomjax.load."
        )
    try:
        return {name: fetch().read_bytes() for name, fetch in files.items()}
    except OSError as error:
        raise InputError(
            f"the study keeps a copy of the model's tokenizer, but {error}. Load the model again."
        ) from error
