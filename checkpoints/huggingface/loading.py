"""From a name or a folder to a `Checkpoint`."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from geomjax.errors import InputError
from geomjax.models import Transformer

from ..bundle import Checkpoint
from ..host_memory import return_freed_memory
from .conversion import by_plain_name, check_memory, convert, network, ties_of, weights_type
from .families import make_plan
from .families.classifiers import POOLER
from .files import ModelFiles, find_files
from .generation import GENERATION_FILE, generation_settings, read_search, token_ids
from .lora import Adapter
from .plan import Conversion
from .settings import Settings
from .tensors import Tensor, extra_params, open_tensors
from .tokenizer import TOKENIZER_FILES, has_tokenizer, multilingual, read_tokenizer
from .tokenizer.multilingual import Languages
from .tokenizer.options import Options
from .tokenizer.special import mask_id, special_id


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
        dtype: The type of the weights. The model computes in it, or in float32 if it is narrower. float64 needs
            `jax.enable_x64`.
        source_language: For M2M100, NLLB and mBART, in the model's own code: "fr", "fra_Latn" or "fr_XX".
        target_language: Likewise.
        shard: Split the weights among this host's devices.

    Raises:
        InputError: A file or tensor is missing, unknown or misshapen, a setting is not implemented, the Hub
            cannot be reached, or the weights would not fit in memory.
    """
    dtype = weights_type(dtype)
    with loading(name_or_folder):
        return _load(find_files(name_or_folder, revision), dtype, Languages(source_language, target_language), shard)


def sample_weight(name_or_folder: str, revision: str | None) -> np.ndarray | None:
    """One weight that training changes, read without the rest. Models that differ in it are not the same."""
    with loading(name_or_folder):
        named = find_files(name_or_folder, revision)
        adapter = Adapter.find(named)
        files = adapter.base if adapter else named
        settings = Settings(files.json("config.json"))
        make_plan(settings, ())  # Refuses before the download.
        plan, tensors = _open_weights(files, settings, adapter, np.dtype(np.float32))
        stored = plan.stored(f"{plan.config.last_stack}/blocks/self_attention/value/kernel")
        tensor = tensors.get(stored.name.format(plan.config.stack().layers - 1))
        return tensor and tensor.read().astype(np.float32)


@contextlib.contextmanager
def loading(name: str | os.PathLike[str]) -> Iterator[None]:
    """Names the model in any refusal, and frees what its weights passed through."""
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot load {name}: {error}") from error.__cause__
    finally:
        return_freed_memory()


def _load(named: ModelFiles, dtype: np.dtype, languages: Languages, shard: bool) -> Checkpoint:
    # All that can be refused without the weights comes before their download.
    adapter = Adapter.find(named)
    files = adapter.base if adapter else named
    settings = Settings(files.json("config.json"))
    check_memory(make_plan(settings, ()).config, dtype, shard)
    outline = load_without_weights(named, languages, files)
    plan, tensors = _open_weights(files, settings, adapter, dtype)
    is_bert = settings.text("model_type") == "bert"
    return dataclasses.replace(
        outline,
        model=network(plan.config, dtype),
        params=convert(plan, tensors, dtype, shard) | extra_params(named, dtype),
        pooler=_pooler(tensors, plan.config.stack().width, dtype) if is_bert else None,
        **ties_of(plan),
    )


def load_without_weights(named: ModelFiles, languages: Languages, base: ModelFiles | None = None) -> Checkpoint:
    """All that the other files say. `base` is an adapter's base model."""
    files = base or named
    vocabulary = named if has_tokenizer(named) else files
    settings = Settings(files.json("config.json"))
    outline = make_plan(settings, ()).config
    model_type, options = settings.text("model_type"), Options.read(vocabulary)
    bilingual = multilingual.read(vocabulary, settings, options, languages)
    if any(languages) and not bilingual:
        raise InputError("it has no tokens for languages. Leave out source_language and target_language.")
    tokenizer, search = read_tokenizer(vocabulary, model_type, outline, bilingual), None
    homes = {"config.json": files, GENERATION_FILE: named if GENERATION_FILE in named else files}
    homes |= dict.fromkeys(TOKENIZER_FILES, vocabulary)
    read_from = {name: functools.partial(home.path, name) for name, home in homes.items() if name in home}
    generation = generation_settings(homes[GENERATION_FILE], settings)
    if outline.is_encoder_decoder:
        search = read_search(generation, outline.stack(), bilingual.generation if bilingual else {})
    start_id, end_id = (special_id(tokenizer, options, model_type, role) for role in ("bos", "eos"))
    start_ids = [start_id, end_id, *token_ids(generation, "bos_token_id"), *token_ids(generation, "eos_token_id")]
    end_ids = dict.fromkeys([end_id, *token_ids(generation, "eos_token_id")])
    origin = {
        "commit": named.commit,
        "base_commit": files is not named and files.commit,  # Of the model that an adapter was merged into.
        "languages": bilingual and list(bilingual.languages),
    }
    return Checkpoint(
        model=Transformer(outline),
        params={},
        tokenizer=dataclasses.replace(tokenizer, files=read_from),
        search=search,
        mask_id=None if outline.decoder else mask_id(tokenizer, options),
        origin={name: value for name, value in origin.items() if value},
        start_id=next((one for one in start_ids if one is not None), None),
        end_ids=tuple(one for one in end_ids if one is not None),
        generation=generation,
        settings=settings,
    )


def _pooler(tensors: dict[str, Tensor], width: int, dtype: np.dtype) -> dict[str, jax.Array] | None:
    kernel, bias = (tensors.get(f"{POOLER}.{name}") for name in ("weight", "bias"))
    if kernel is None or bias is None or (kernel.shape, bias.shape) != ((width, width), (width,)):
        return None
    return {"kernel": jnp.asarray(kernel.read().T, dtype), "bias": jnp.asarray(bias.read(), dtype)}


def _open_weights(
    files: ModelFiles, settings: Settings, adapter: Adapter | None, dtype: np.dtype
) -> tuple[Conversion, dict[str, Tensor]]:
    tensors = by_plain_name(open_tensors(files))
    plan = make_plan(settings, tensors)
    if adapter is None:
        return plan, tensors
    return adapter.merged(plan, tensors, np.dtype(np.float64 if dtype == np.float64 else np.float32))
