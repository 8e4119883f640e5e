"""LoRA adapters as the peft library saves them, merged into their base model's tensors: W + (alpha / r) B A."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from geomjax.errors import InputError

from .conversion import by_plain_name, plain_name, weight_shapes
from .files import ModelFiles, find_files
from .merged import includes_changes, is_base_or_merged
from .plan import Conversion, Stored
from .settings import Settings
from .tensors import LowRank, Tensor, has_weights, open_tensors

_LOG = logging.getLogger(__name__)
_SETTINGS = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<embedding>[AB]))")

# Those that are read, that the tensors show anyway, or that matter only in training. Any other must be switched off.
_HARMLESS = {
    *("peft_type", "base_model_name_or_path", "revision", "lora_alpha", "alpha_pattern", "use_rslora"),
    *("init_lora_weights", "r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "modules_to_save", "bias", "fan_in_fan_out", "task_type", "auto_mapping", "peft_version"),
    *("inference_mode", "lora_dropout", "eva_config", "megatron_core", "qalora_group_size"),
}
_KEEPING_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and its like train against a changed one.


class _Update(NamedTuple):
    """What an adapter adds to one tensor."""

    a: Tensor
    b: Tensor
    scale: float
    turned: bool  # The tensor is stored as inputs by outputs.
    dtype: np.dtype

    def factors(self) -> tuple[np.ndarray, np.ndarray]:
        return self.a.read().astype(self.dtype), self.scale * self.b.read().astype(self.dtype)

    def change(self) -> np.ndarray:
        change = self.scale * (self.b.read().astype(self.dtype) @ self.a.read().astype(self.dtype))
        return change.T if self.turned else change

    def added_to(self, weight: Tensor) -> np.ndarray:
        return weight.read().astype(self.dtype) + self.change()


@dataclasses.dataclass(frozen=True)
class Adapter:
    files: ModelFiles
    base: ModelFiles  # The folder itself, if that holds whole weights.
    settings: Settings

    @classmethod
    def find(cls, files: ModelFiles) -> "Adapter | None":
        if not any(file in files for file in (_SETTINGS, *_WEIGHTS)):
            return None
        settings = Settings(files.json(_SETTINGS), _SETTINGS)
        if settings.text("peft_type") != "LORA":
            settings.refuse("peft_type", "LORA")
        if settings.values.get("init_lora_weights", True) not in _KEEPING_THE_BASE:
            settings.refuse("init_lora_weights", ", ".join(map(json.dumps, _KEEPING_THE_BASE)))
        for name, value in settings.values.items():
            if value and name not in _HARMLESS:
                settings.refuse(name, "plain LoRA: merge this adapter with peft's merge_and_unload")
        is_whole = "config.json" in files and has_weights(files)
        return cls(files, files if is_whole else _base_of(files, settings), settings)

    def merged(
        self, plan: Conversion, tensors: Mapping[str, Tensor], dtype: np.dtype
    ) -> tuple[Conversion, dict[str, Tensor]]:
        """`tensors` are the base model's, by plain name. Sums are taken in `dtype` when they are read."""
        factors: dict[str, dict[str, Tensor]] = {}
        whole: dict[str, Tensor] = {}  # Trained biases, and modules that were saved in full.
        for tensor in open_tensors(self.files, _WEIGHTS):
            name = tensor.name.removeprefix("base_model.model.")
            if match := _FACTOR.fullmatch(name):
                factors.setdefault(match["module"], {})[match["linear"] or match["embedding"]] = tensor
            else:
                whole[plain_name(name.replace(".base_layer.", "."))] = tensor._replace(is_adapted=True)
        if not factors:
            raise InputError("its adapter holds no LoRA weights. Save it again with peft's save_pretrained.")
        targets = {module: plain_name(f"{module}.weight") for module in factors}
        tied = _tied_names(plan)
        plan, tensors = _untied(plan, tensors, {*targets.values(), *whole})
        tensors |= whole
        inputs_first = _stored_inputs_first(plan)
        updates: dict[str, _Update] = {}
        for module, name in targets.items():
            if name not in tensors or factors[module].keys() != {"A", "B"}:
                raise InputError(
                    f"its adapter's {module} lacks a factor, or is not in {self.base.name}. Check the base model."
                )
            a, b = factors[module]["A"], factors[module]["B"]
            turned = name in inputs_first or "lora_embedding" in a.name
            outputs, inputs = _outputs_and_inputs(tensors[name], turned)
            if a.shape[1:] != (inputs,) or b.shape != (outputs, a.shape[0]):
                raise InputError(f"{a.name} and {b.name} do not fit {name} of {self.base.name}. Check the base model.")
            updates[name] = _Update(a, b, self._scale(module, a.shape[0]), turned, dtype)
        unmerged = self._unmerged({name: tensors[name] for name in updates if name not in whole}, updates, tied)
        for name, weight in ({name: whole[name] for name in updates if name in whole} | unmerged).items():
            read, parts = functools.partial(updates[name].added_to, weight), LowRank(weight, updates[name].factors)
            tensors[name] = weight._replace(read=read, is_adapted=True, low_rank=parts)
        _LOG.info("Merging a LoRA adapter into %d weights of %s.", len(unmerged), self.base.name)
        return plan, tensors

    def _unmerged(self, stored: dict[str, Tensor], updates: dict[str, _Update], tied: list[str]) -> dict[str, Tensor]:
        """The tensors to add the updates to. None of them, if the adapter lies beside weights that include it."""
        base_name = self.settings.text("base_model_name_or_path", "")
        if self.base is not self.files or not stored or (base_name and _is_folder_of(self.files, base_name)):
            return stored

        def with_change(name: str) -> tuple[np.ndarray, np.ndarray]:
            return stored[name].read().astype(updates[name].dtype), updates[name].change()

        with contextlib.suppress(InputError):  # The base may be out of reach.
            base = _under_every_name(by_plain_name(open_tensors(_base_of(self.files, self.settings))), tied)
            if all(name in base and base[name].shape == tensor.shape for name, tensor in stored.items()) and all(
                is_base_or_merged(*with_change(name), base[name].read().astype(updates[name].dtype)) for name in stored
            ):
                return {name: base[name] for name in stored}
        is_included = includes_changes(map(with_change, stored))
        if is_included is None:
            raise InputError(
                "it holds an adapter beside whole weights, and neither they nor its base show whether they include it "
                "already. If they do, remove the adapter's files. If they do not, set base_model_name_or_path to "
                f'"." in {_SETTINGS}.'
            )
        return {} if is_included else stored

    def _scale(self, module: str, rank: int) -> float:
        alpha, patterns = self.settings.number("lora_alpha"), self.settings.section("alpha_pattern")
        for pattern in patterns.values:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                alpha = patterns.number(pattern)
                break
        return alpha / (rank**0.5 if self.settings.flag("use_rslora", False) else rank)


def _base_of(files: ModelFiles, settings: Settings) -> ModelFiles:
    name = settings.text("base_model_name_or_path")
    beside = os.path.join(os.path.expanduser(files.name), name)
    try:
        base = find_files(beside if name and os.path.isdir(beside) else name, settings.values.get("revision"))
        if any(file in base for file in (_SETTINGS, *_WEIGHTS)):
            raise InputError("it holds an adapter too. Merge that one first, with peft's merge_and_unload.")
        base.path("config.json")
    except InputError as error:
        raise InputError(f"it is an adapter of {name!r}, as {_SETTINGS} says, and {error}") from error.__cause__
    return base


def _is_folder_of(files: ModelFiles, name: str) -> bool:
    """Whether the adapter names the place where it lies as its base."""
    folder = os.path.expanduser(files.name)
    return name == files.name or os.path.realpath(os.path.join(folder, name)) == os.path.realpath(folder)


def _tied_names(plan: Conversion) -> list[str]:
    stored = plan.stored(f"{plan.config.last_stack}/token_embedding")
    return [stored.name, *stored.copies]


def _under_every_name(tensors: dict[str, Tensor], tied: list[str]) -> dict[str, Tensor]:
    shared = next((tensors[name] for name in tied if name in tensors), None)
    return dict.fromkeys(tied, shared) | tensors if shared else tensors


def _untied(plan: Conversion, tensors: Mapping[str, Tensor], changed: set[str]) -> tuple[Conversion, dict[str, Tensor]]:
    """An adapter of the embedding or of the head changes only that one, even where the base model ties them."""
    config, tensors = plan.config, dict(tensors)
    path = f"{config.last_stack}/token_embedding"
    stored, tied = plan.stored(path), _tied_names(plan)
    if not stored.copies or not changed.intersection(tied):
        return plan, tensors
    if config.encoder or config.head is None:
        raise InputError(
            f"its adapter changes {min(changed.intersection(tied))}, which is tied to other weights. That is "
            "implemented only for causal language models."
        )
    tensors = _under_every_name(tensors, tied)
    config = dataclasses.replace(config, head=dataclasses.replace(config.head, tied=False))
    return dataclasses.replace(plan, config=config, table=plan.table | {path: Stored(stored.name)}), tensors


def _stored_inputs_first(plan: Conversion) -> set[str]:
    """GPT-2's kernels. `fan_in_fan_out` does not tell, since peft corrects it for each layer."""
    kernels = [plan.stored(path) for path in weight_shapes(plan.config) if path.endswith("/kernel")]
    layers = range(plan.config.stack().layers)
    return {kernel.name.format(layer) for kernel in kernels if not kernel.transposed for layer in layers}


def _outputs_and_inputs(weight: Tensor, turned: bool) -> tuple[int, int]:
    return (weight.shape[-1], weight.shape[0]) if turned else (weight.shape[0], weight.shape[-1])
