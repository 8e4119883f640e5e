"""From one of Marian's .npz files to a `Checkpoint`."""

import logging
import os
import pathlib
import zipfile

import numpy as np
from jax.typing import DTypeLike

from geomjax.beam_search import Search
from geomjax.errors import InputError
from geomjax.models import Transformer

from ..bundle import Checkpoint
from ..huggingface.conversion import check_memory, convert, weights_type
from ..huggingface.generation import DEFAULT_LENGTH
from ..huggingface.settings import Settings
from ..huggingface.tensors import Tensor
from ..huggingface.tokenizer.sides import SidedTokenizer
from ..memory import return_freed_memory
from ..paths import PathLike
from .files import find_companions, read_yaml
from .plan import make_plan, vocabulary_sizes
from .tokenizer import END, UNKNOWN, read_side

_LOG = logging.getLogger(__name__)
_SETTINGS = "special:model.yml"
_LINE_ENDS = ("<0x0A>", "<0x0D>")  # Like the unknown token, Marian never generates them.


def load_marian(file: PathLike, dtype: DTypeLike = np.float32) -> Checkpoint:
    """Loads a Transformer that Marian trained, with the vocabularies that its decoder.yml names."""
    dtype = weights_type(dtype)
    try:
        return _load(pathlib.Path(os.path.expanduser(file)), dtype)
    except InputError as error:
        raise InputError(f"cannot load {file}: {error}") from error.__cause__
    finally:
        return_freed_memory()


def _load(file: pathlib.Path, dtype: np.dtype) -> Checkpoint:
    arrays = _read_arrays(file)
    if _SETTINGS not in arrays:
        raise InputError(f"it has no {_SETTINGS}, so it is not a model of Marian's. Give model.npz or model.iterN.npz.")
    settings = Settings(read_yaml(arrays.pop(_SETTINGS).tobytes().rstrip(b"\0"), _SETTINGS), _SETTINGS)
    plan = make_plan(settings)
    check_memory(plan.config, dtype)

    companions, sizes = find_companions(file), vocabulary_sizes(settings)
    splitters = companions.splitters or (None, None)
    (source, _), (target, ids) = map(read_side, companions.vocabularies, sizes, splitters)
    search = _search(companions.decoding, ids, start_id=sizes[1])

    if "decoder_ff_logit_out_W" in arrays:  # Older versions store the unembedding the other way round.
        arrays["decoder_ff_logit_out_Wt"] = arrays.pop("decoder_ff_logit_out_W").T
    tensors = {name: Tensor(name, x.shape, x.dtype.kind == "f", x.view) for name, x in arrays.items()}
    return Checkpoint(
        model=Transformer(plan.config),
        params=convert(plan, tensors, dtype),
        tokenizer=SidedTokenizer(source, target, *sizes),
        search=search,
    )


def _read_arrays(file: pathlib.Path) -> dict[str, np.ndarray]:
    if not file.is_file():
        raise InputError("there is no such file. Check the path.")
    try:
        with file.open("rb") as stream:
            return dict(np.lib.npyio.NpzFile(stream, allow_pickle=False))
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"it is cut short or damaged ({error}). Copy it again.") from error


def _search(decoding: Settings, ids: dict[str, int], start_id: int) -> Search:
    if decoding.number("word-penalty", 0):
        _LOG.warning("%s asks for a word-penalty, which beam search here does not apply.", decoding.file)
    return Search(
        start_id=start_id,
        end_id=ids[END],
        max_length=DEFAULT_LENGTH,
        beam_size=decoding.integer("beam-size", Search.beam_size),
        length_penalty=decoding.number("normalize", 0),
        banned_ids=(*(ids[piece] for piece in (UNKNOWN, *_LINE_ENDS) if piece in ids), start_id),
    )
