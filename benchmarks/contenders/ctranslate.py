"""The peer in CTranslate2, in float32. A piece is named by its id, so it reads the very tokens that geomjax does."""

import pathlib
import tempfile
from typing import Any

import ctranslate2
import numpy as np
from ctranslate2.specs import Activation, TransformerSpec

from benchmarks.contenders.worker import Work, read, serve


def beam(model: str, ids: str, longest: int, batch_size: int, translators: int, threads: int) -> Work:
    """It sorts the sentences by length itself, and gives each batch to a translator that is free."""
    facts, sources = read(f"{model}/model.json"), [list(map(str, row)) for row in read(ids)]
    with tempfile.TemporaryDirectory() as folder:
        _convert(pathlib.Path(model), facts).save(folder)
        translator = ctranslate2.Translator(
            folder, compute_type="float32", inter_threads=translators, intra_threads=threads
        )
    search = facts["search"]
    banned = [[str(piece)] for piece in search["banned_ids"]]

    def work() -> list[list[int]]:
        results = translator.translate_batch(
            sources,
            max_batch_size=batch_size,
            beam_size=4,
            max_decoding_length=longest - 1,
            min_decoding_length=0,
            suppress_sequences=banned,
        )
        return [[*map(int, result.hypotheses[0]), search["end_id"]] for result in results]

    return work


def _convert(folder: pathlib.Path, facts: Any) -> Any:
    weights, config, search = dict(np.load(folder / "weights.npz")), facts["config"]["decoder"], facts["search"]
    spec = TransformerSpec.from_config(config["layers"], config["heads"], pre_norm=False, activation=Activation.SWISH)
    for name, stack in (("encoder", spec.encoder), ("decoder", spec.decoder)):
        stack.scale_embeddings = config["embedding_scale"]
        stack.position_encodings.encodings = weights[f"{name}.position_embedding"]
        (stack.embeddings[0] if name == "encoder" else stack.embeddings).weight = weights[f"{name}.token_embedding"]
        for number, layer in enumerate(stack.layer):
            start = f"{name}.blocks."
            _fill(layer, {key.removeprefix(start): x[number] for key, x in weights.items() if key.startswith(start)})
    spec.decoder.projection.weight = weights["decoder.token_embedding"]
    spec.decoder.projection.bias = weights["head.bias"]
    pieces = list(map(str, range(config["vocabulary_size"])))
    spec.register_source_vocabulary(pieces)
    spec.register_target_vocabulary(pieces)
    spec.config.bos_token = spec.config.decoder_start_token = str(search["start_id"])
    spec.config.eos_token, spec.config.unk_token = str(search["end_id"]), pieces[-1]
    spec.validate()
    spec.optimize()
    return spec


def _fill(layer: Any, block: dict[str, np.ndarray]) -> None:
    def branch(spec: Any, linears: Any, kind: str, *fused: list[str]) -> None:
        spec.layer_norm.gamma, spec.layer_norm.beta = block[f"norm_{kind}.gain"], block[f"norm_{kind}.offset"]
        for linear, names in zip(linears, fused, strict=True):
            linear.weight = np.ascontiguousarray(np.hstack([block[f"{kind}.{name}.kernel"] for name in names]).T)
            linear.bias = np.hstack([block[f"{kind}.{name}.bias"] for name in names])

    branch(layer.self_attention, layer.self_attention.linear, "self_attention", ["query", "key", "value"], ["output"])
    branch(layer.ffn, [layer.ffn.linear_0, layer.ffn.linear_1], "feed_forward", ["up"], ["down"])
    if hasattr(layer, "attention"):
        branch(layer.attention, layer.attention.linear, "cross_attention", ["query"], ["key", "value"], ["output"])


if __name__ == "__main__":
    serve({"beam": beam})
