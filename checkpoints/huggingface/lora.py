"""LoRA adapters as the peft library saves them, merged into their base model's tensors: W + (alpha / r) B A."""

import dataclasses
import functools
import json
import logging
import os
import re
from collections.abc import Mapping

import numpy as np

from geomjax.errors import InputError

from .conversion import plain_name, weight_shapes
from .files import ModelFiles, find_files
from .plan import Plan, Stored
from .settings import Settings
from .tensors import Tensor, has_weights, open_tensors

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


@dataclasses.dataclass(frozen=True)
class Adapter:
    files: ModelFiles
    base: ModelFiles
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
        return cls(files, _base_of(files, settings), settings)

    def merged(self, plan: Plan, tensors: Mapping[str, Tensor], dtype: np.dtype) -> tuple[Plan, dict[str, Tensor]]:
        """`tensors` are the base model's, by plain name. Sums are taken in `dtype` when they are read."""
        factors: dict[str, dict[str, Tensor]] = {}
        whole: dict[str, Tensor] = {}  # Trained biases, and modules that were saved in full.
        for tensor in open_tensors(self.files, _WEIGHTS):
            name = tensor.name.removeprefix("base_model.model.")
            if match := _FACTOR.fullmatch(name):
                factors.setdefault(match["module"], {})[match["linear"] or match["embedding"]] = tensor
            else:
                whole[plain_name(name.replace(".base_layer.", "."))] = tensor
        if not factors:
            raise InputError("its adapter holds no LoRA weights. Save it again with peft's save_pretrained.")
        targets = {module: plain_name(f"{module}.weight") for module in factors}
        plan, tensors = _untied(plan, tensors, {*targets.values(), *whole})
        tensors |= whole
        inputs_first = _stored_inputs_first(plan)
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
            read = functools.partial(_sum, tensors[name], a, b, self._scale(module, a.shape[0]), turned, dtype)
            tensors[name] = tensors[name]._replace(read=read)
        _LOG.info("Merging a LoRA adapter into %d weights of %s.", len(targets), self.base.name)
        return plan, tensors

    def _scale(self, module: str, rank: int) -> float:
        alpha, patterns = self.settings.number("lora_alpha"), self.settings.section("alpha_pattern")
        for pattern in patterns.values:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                alpha = patterns.number(pattern)
                break
        return alpha / (rank**0.5 if self.settings.flag("use_rslora", False) else rank)


def _base_of(files: ModelFiles, settings: Settings) -> ModelFiles:
    if "config.json" in files and has_weights(files):  # As in transformers.
        _LOG.warning(
            "%s holds an adapter beside whole weights, and the adapter is added to them. If they include it already, "
            "remove the adapter's files.",
            files.name,
        )
        return files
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


def _untied(plan: Plan, tensors: Mapping[str, Tensor], changed: set[str]) -> tuple[Plan, dict[str, Tensor]]:
    """An adapter of the embedding or of the head changes only that one, even where the base model ties them."""
    config, tensors = plan.config, dict(tensors)
    path = f"{config.last_stack}/token_embedding"
    stored = plan.stored(path)
    tied = [stored.name, *stored.copies]
    if not stored.copies or not changed.intersection(tied):
        return plan, tensors
    if config.encoder or config.head is None:
        raise InputError(
            f"its adapter changes {min(changed.intersection(tied))}, which is tied to other weights. That is "
            "implemented only for causal language models."
        )
    for shared in [tensors[name] for name in tied if name in tensors][:1]:
        tensors = dict.fromkeys(tied, shared) | tensors
    config = dataclasses.replace(config, head=dataclasses.replace(config.head, tied=False))
    return dataclasses.replace(plan, config=config, table=plan.table | {path: Stored(stored.name)}), tensors


def _stored_inputs_first(plan: Plan) -> set[str]:
    """GPT-2's kernels. `fan_in_fan_out` does not tell, since peft corrects it for each layer."""
    kernels = [plan.stored(path) for path in weight_shapes(plan.config) if path.endswith("/kernel")]
    layers = range(plan.config.stack().layers)
    return {kernel.name.format(layer) for kernel in kernels if not kernel.transposed for layer in layers}


def _outputs_and_inputs(weight: Tensor, turned: bool) -> tuple[int, int]:
    return (weight.shape[-1], weight.shape[0]) if turned else (weight.shape[0], weight.shape[-1])


def _sum(weight: Tensor, a: Tensor, b: Tensor, scale: float, turned: bool, dtype: np.dtype) -> np.ndarray:
    change = scale * (b.read().astype(dtype) @ a.read().astype(dtype))
    return weight.read().astype(dtype) + (change.T if turned else change)
