"""A compressed copy that the user brings: floating-point weights of the same architecture."""

import contextlib
import dataclasses
import os
import pathlib
from collections.abc import Iterator
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from geomjax.errors import InputError
from geomjax.models import StackConfig, Transformer
from geomjax.precision import dtype_of

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.huggingface.conversion import by_plain_name, convert
from ....checkpoints.huggingface.families import make_plan
from ....checkpoints.huggingface.files import find_files
from ....checkpoints.huggingface.plan import Conversion
from ....checkpoints.huggingface.settings import Settings
from ....checkpoints.huggingface.tensors import Tensor, open_tensors

_PACKED_TENSORS = {"qweight": "AWQ or GPTQ", "weight_packed": "compressed-tensors", "absmax": "bitsandbytes"}
_WITH_OPTION = "load it in transformers with {}"
_UNPACKING = {
    "bitsandbytes": "load it in transformers and call model.dequantize()",
    "compressed-tensors": _WITH_OPTION.format("quantization_config=CompressedTensorsConfig(dequantize=True)"),
    "GGUF": _WITH_OPTION.format("gguf_file=FILE and quantization_config=GgufConfig(dequantize=True)"),
}
_ANY_UNPACKING = (
    "load it with its own library, and replace each packed layer by a torch.nn.Linear whose weight is "
    "(layer(I) - layer(0 * I)).T for the identity matrix I"
)
_LEAST_COSINE = 0.5  # Even two bits leave an embedding far closer than this; a rotation leaves about 0.


@dataclasses.dataclass(frozen=True)
class Copy:
    """A copy whose config and tensors' names have been checked. No weight is read before `load`."""

    place: str
    plan: Conversion
    tensors: dict[str, Tensor]

    def load(self, dense: Checkpoint) -> Checkpoint:
        """The dense model with this copy's weights. The copy needs no tokenizer."""
        with _naming(self.place):
            params = convert(self.plan, self.tensors, dtype_of(dense.params))
            if broken := [path for path, weight in _flat(params["params"]).items() if not jnp.isfinite(weight).all()]:
                raise InputError(f"its {broken[0]} holds a value that is not finite. Compress the model again.")
            ours, theirs = (one["params"]["decoder"]["token_embedding"] for one in (dense.params, params))
            if jnp.vdot(ours, theirs) < _LEAST_COSINE * jnp.linalg.norm(ours) * jnp.linalg.norm(theirs):
                raise InputError(
                    "its token embeddings are unlike the model's, so its blocks cannot read the model's stream. "
                    "Give a copy of this very model, made without rotating the stream."
                )
        # Compression tools often untie the head from the embeddings.
        model = Transformer(dataclasses.replace(dense.model.config, head=self.plan.config.head))
        return dataclasses.replace(dense, model=model, params=params)


def open_copy(place: str | os.PathLike[str], dense: Checkpoint) -> Copy:
    """Opens a Hugging Face folder or name. A packed format, or another architecture, is refused."""
    place = os.fspath(place)
    with _naming(place):
        if dense.intervention is not None:
            raise InputError("the model was trained with suppression, which a Hugging Face copy cannot record.")
        path = pathlib.Path(os.path.expanduser(place))
        if path.suffix.lower() == ".gguf" or (any(path.glob("*.gguf")) and not any(path.glob("*.safetensors"))):
            _refuse_packed("GGUF")
        files = find_files(place, None)
        if "config.json" not in files and "gguf" in path.name.lower():
            _refuse_packed("GGUF")
        settings = Settings(files.json("config.json"))
        if "quantization" in settings:
            _refuse_packed("MLX")
        if "quantization_config" in settings:
            _refuse_packed(settings.section("quantization_config").text("quant_method", "a quantised format"))
        _check_same(dense.model.config.stack(), make_plan(settings, ()).config.decoder)
        tensors = by_plain_name(open_tensors(files))
        for name, tensor in tensors.items():
            if packing := _PACKED_TENSORS.get(name.rpartition(".")[2]):
                _refuse_packed(f"{packing} (it has {tensor.name})")
        for name, tensor in tensors.items():
            if name.endswith(".weight") and not tensor.is_float:
                _refuse_packed(f"integers or 8-bit floats (in {tensor.name})")
        plan = make_plan(settings, tensors)
        if plan.config.head is None:
            raise InputError("it has no language-model head. Save it from AutoModelForCausalLM.")
    return Copy(place, plan, tensors)


def changed_outside_blocks(dense: Checkpoint, copy: Checkpoint) -> list[str]:
    """Weights whose change costs quality but is in no block's error. Rounding to 16 bits does not count."""
    ours, theirs = (_flat(one.params["params"]) for one in (dense, copy))
    if dense.model.config.head != copy.model.config.head:
        for weights in (ours, theirs):
            weights.setdefault("head/unembedding", weights["decoder/token_embedding"])
    return [
        path
        for path in ours
        if "/blocks/" not in path and not np.allclose(ours[path], theirs[path], rtol=2**-7, atol=2**-20)
    ]


def _check_same(dense: StackConfig, copy: StackConfig | None) -> None:
    if copy is None:
        raise InputError("it is not a decoder. Give a copy of the same model.")
    ours, theirs = (_flat(dataclasses.asdict(config)) for config in (dense, copy))
    if differing := [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]:
        name = differing[0]
        raise InputError(
            f"its {name} is {theirs.get(name)!s:.40}, but the model's is {ours.get(name)!s:.40}. "
            "Give a copy of the same architecture, with zeros where weights were removed."
        )


def _refuse_packed(packing: str) -> NoReturn:
    how = _UNPACKING.get(packing.partition(" ")[0], _ANY_UNPACKING)
    raise InputError(
        f"its weights are packed as {packing}, and geomjax reads only floating-point weights. To get those, {how}; "
        "then call save_pretrained, and remove any quantization settings from the new config.json."
    )


def _flat(tree: dict[str, Any]) -> Any:
    return traverse_util.flatten_dict(tree, sep="/")


@contextlib.contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot use the compressed copy {place}: {error}") from error.__cause__
