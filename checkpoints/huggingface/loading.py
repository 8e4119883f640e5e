"""From a name or a folder to a `Checkpoint`."""

import contextlib
import dataclasses
import os
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from geomjax.errors import InputError
from geomjax.models import Transformer

from ..bundle import Checkpoint, Tokenizer
from ..memory import return_freed_memory
from .conversion import by_plain_name, check_memory, convert, weights_type
from .families import make_plan
from .files import ModelFiles, find_files
from .generation import read_search
from .lora import Adapter
from .settings import Settings
from .tensors import open_tensors
from .tokenizer import has_tokenizer, multilingual, read_tokenizer
from .tokenizer.multilingual import Languages
from .tokenizer.options import Options


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pretrained(Checkpoint):
    commit: str | None = None  # On the Hub, of all its files. None for a folder.
    base_commit: str | None = None  # Of the model that an adapter was merged into.
    languages: Languages | None = None  # Of a multilingual model.
    start_id: int | None = None  # What stands before a text that has no context.
    end_ids: tuple[int, ...] = ()  # What ends a text that the model writes.

    @property
    def origin(self) -> dict[str, Any]:
        """What a manifest records, where it applies."""
        facts = {
            "commit": self.commit,
            "base_commit": self.base_commit,
            "languages": self.languages and list(self.languages),
        }
        return {name: value for name, value in facts.items() if value}


def load_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: DTypeLike = np.float32,
    source_language: str | None = None,
    target_language: str | None = None,
    shard: bool = False,
) -> Checkpoint:
    """Loads a Hugging Face model with its tokenizer. No code from the model's folder is ever run.

    Args:
        name_or_folder: A folder written by `save_pretrained`, or a name on the Hub, such as "gpt2". A LoRA
            adapter is merged into its base model.
        revision: A branch, tag or commit on the Hub, such as Pythia's "step1000".
        dtype: The type of the weights, in which the model then computes. float64 needs `jax.enable_x64`.
        source_language: For M2M100, NLLB and mBART, in the model's own code: "fr", "fra_Latn" or "fr_XX".
        target_language: Likewise.
        shard: Split the weights among this host's devices.

    Raises:
        InputError: A file or tensor is missing, unknown or misshapen, a setting is not implemented, the Hub
            cannot be reached, or the weights would not fit in memory.
    """
    dtype = weights_type(dtype)
    try:
        return _load(find_files(name_or_folder, revision), dtype, Languages(source_language, target_language), shard)
    except InputError as error:
        raise InputError(f"cannot load {name_or_folder}: {error}") from error.__cause__
    finally:
        return_freed_memory()


def _load(named: ModelFiles, dtype: np.dtype, languages: Languages, shard: bool) -> Checkpoint:
    # All that can be refused without the weights comes before their download.
    adapter = Adapter.find(named)
    files = adapter.base if adapter else named
    vocabulary = named if has_tokenizer(named) else files
    settings = Settings(files.json("config.json"))
    outline = make_plan(settings, ()).config
    check_memory(outline, dtype, shard)
    bilingual = multilingual.read(vocabulary, settings, Options.read(vocabulary), languages)
    if any(languages) and not bilingual:
        raise InputError("it has no tokens for languages. Leave out source_language and target_language.")
    tokenizer, search = read_tokenizer(vocabulary, settings.text("model_type"), outline, bilingual), None
    if outline.is_encoder_decoder:
        search = read_search(files, settings, outline.stack(), bilingual.generation if bilingual else {})

    tensors = by_plain_name(open_tensors(files))
    plan = make_plan(settings, tensors)
    if adapter:
        plan, tensors = adapter.merged(plan, tensors, np.dtype(np.float64 if dtype == np.float64 else np.float32))
    return Pretrained(
        model=Transformer(plan.config),
        params=convert(plan, tensors, dtype, shard),
        tokenizer=tokenizer,
        search=search,
        mask_id=None if plan.config.decoder else _mask_id(vocabulary, tokenizer),
        commit=named.commit,
        base_commit=files.commit if files is not named else None,
        languages=bilingual and bilingual.languages,
        start_id=next(iter(_ids(settings, "bos_token_id") + _ids(settings, "eos_token_id")), None),
        end_ids=_ids(settings, "eos_token_id"),
    )


def _ids(settings: Settings, name: str) -> tuple[int, ...]:
    value = settings.values.get(name)
    return tuple(one for one in (value if isinstance(value, list) else [value]) if type(one) is int)


def _mask_id(files: ModelFiles, tokenizer: Tokenizer) -> int | None:
    for text in (Options.read(files).token("mask", "[MASK]"), "<mask>"):
        with contextlib.suppress(InputError):  # A model may embed fewer tokens than its tokenizer has.
            (ids,) = tokenizer.encode([text])
            if text in (pieces := [piece.strip() for piece in tokenizer.pieces(ids)]):
                return ids[pieces.index(text)]
    return None
