"""From one of Marian's .npz files to a `Checkpoint`."""

import functools
import os
import pathlib
import zipfile
from collections.abc import Sequence

import numpy as np
from jax.typing import DTypeLike

from geomjax.beam_search import Search
from geomjax.errors import InputError

from ..bundle import Checkpoint
from ..huggingface.conversion import check_memory, convert, network, ties_of, weights_type
from ..huggingface.generation import DEFAULT_LENGTH
from ..huggingface.loading import loading
from ..huggingface.settings import Settings
from ..huggingface.tensors import Tensor
from ..paths import PathLike
from .files import find_companions, read_yaml
from .plan import make_plan, vocabulary_sizes
from .tokenizer import END, UNKNOWN, MarianTokenizer, read_side

_SETTINGS = "special:model.yml"
_LINE_ENDS = ("<0x0A>", "<0x0D>")  # Like the unknown token, Marian never generates them.
_OTHER_METHODS = ("output-sampling", "shortlist", "output-approx-knn", "force-decode", "allow-unk", "allow-special")


def load_marian(file: PathLike, dtype: DTypeLike = np.float32) -> Checkpoint:
    """Loads a Transformer that Marian trained, with the vocabularies that its decoder.yml names."""
    dtype = weights_type(dtype)
    with loading(file):
        return _load(pathlib.Path(os.path.expanduser(file)), dtype)


def sample_marian_weight(file: PathLike) -> np.ndarray | None:
    """One weight that training changes. Models that differ in it are not the same."""
    with loading(file):
        weight = _read_arrays(pathlib.Path(os.path.expanduser(file))).get("decoder_l1_self_Wv")
        return None if weight is None else weight.astype(np.float32)


def _load(file: pathlib.Path, dtype: np.dtype) -> Checkpoint:
    arrays = _read_arrays(file)
    if _SETTINGS not in arrays:
        raise InputError(f"it has no {_SETTINGS}, so it is not a model of Marian's. Give model.npz or model.iterN.npz.")
    settings = Settings(read_yaml(arrays.pop(_SETTINGS).tobytes().rstrip(b"\0"), _SETTINGS), _SETTINGS)
    plan = make_plan(settings)
    check_memory(plan.config, dtype)

    companions, sizes = find_companions(file), vocabulary_sizes(settings)
    tokenizer, ids = _tokenizer(companions.vocabularies, companions.splitters, sizes)
    search = _search(companions.decoding, ids, start_id=sizes[1])

    if "decoder_ff_logit_out_W" in arrays:  # Older versions store the unembedding the other way round.
        arrays["decoder_ff_logit_out_Wt"] = arrays.pop("decoder_ff_logit_out_W").T
    tensors = {name: Tensor(name, x.shape, x.dtype.kind == "f", x.view) for name, x in arrays.items()}
    return Checkpoint(
        model=network(plan.config, dtype),
        params=convert(plan, tensors, dtype),
        tokenizer=tokenizer,
        search=search,
        **ties_of(plan),
    )


def read_marian_tokenizer(folder: pathlib.Path, sizes: Sequence[int]) -> MarianTokenizer:
    """From copies of a tokenizer's `files`."""
    return _tokenizer(sorted(folder.glob("vocabulary-*")), sorted(folder.glob("splitter-*")), sizes)[0]


def _tokenizer(
    vocabularies: Sequence[pathlib.Path], splitters: Sequence[pathlib.Path], sizes: Sequence[int]
) -> tuple[MarianTokenizer, dict[str, int]]:
    """Also the ids of the target's pieces."""
    (source, _), (target, ids) = map(read_side, vocabularies, sizes, splitters or (None, None))
    files = {
        f"{kind}-{side}{path.suffix}": functools.partial(pathlib.Path, path.absolute())
        for kind, paths in (("vocabulary", vocabularies), ("splitter", splitters))
        for side, path in zip(("source", "target"), paths, strict=False)
    }
    return MarianTokenizer(source, target, sizes[0], sizes[1], files=files), ids


def _read_arrays(file: pathlib.Path) -> dict[str, np.ndarray]:
    if not file.is_file():
        raise InputError("there is no such file. Check the path.")
    try:
        with file.open("rb") as stream:
            return dict(np.lib.npyio.NpzFile(stream, allow_pickle=False))
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"it is cut short or damaged ({error}). Copy it again.") from error


def _search(decoding: Settings, ids: dict[str, int], start_id: int) -> Search:
    others = [name for name in _OTHER_METHODS if decoding.values.get(name)]
    if len(decoding.items("models")) > 1:
        others.append("an ensemble of models")
    return Search(
        start_id=start_id,
        end_id=ids[END],
        max_length=DEFAULT_LENGTH,
        beam_size=decoding.integer("beam-size", Search.beam_size),
        length_penalty=decoding.number("normalize", 0),
        word_penalty=decoding.number("word-penalty", 0),
        early_stopping="marian",
        banned_ids=(*(ids[piece] for piece in (UNKNOWN, *_LINE_ENDS) if piece in ids), start_id),
        other_method=" and ".join(others) or None,
    )
