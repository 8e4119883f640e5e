"""The peak memory of a long text, and of loading in each type. Each is measured in a process of its own:

python -m benchmarks.large --wikitext=wiki.test.raw.gz
"""

import concurrent.futures
import gzip
import multiprocessing
import resource
import time
from collections.abc import Callable
from typing import Any

from absl import app, flags

import geomjax


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def loading(name: str, dtype: str) -> tuple[float, float]:
    """The peak of the whole process, and what it held before loading."""
    load, before = geomjax.load, peak_mb()
    load(name, dtype=dtype)
    return peak_mb(), before


def long_text(name: str, path: str, length: int) -> str:
    model = geomjax.load(name)
    with gzip.open(path, "rt", encoding="utf-8") as file:
        (ids,) = model.checkpoint.tokenizer.encode([file.read(8 * length)])
    start = time.perf_counter()
    result: Any = model.decompose(model.checkpoint.tokenizer.decode(ids[:length]))
    seconds = time.perf_counter() - start
    return (
        f"{len(result.tokens)} tokens: {peak_mb():.0f} MB, {seconds:.0f} s, terms sum within {result.error.max():.0e}"
    )


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(_: list[str]) -> None:
    given = flags.FLAGS
    for name in given.load:
        apart(loading, name, "bfloat16")  # Downloads it.
        (wide, before), (narrow, _before) = (apart(loading, name, dtype) for dtype in ("float32", "bfloat16"))
        ratios = (
            f"{narrow / wide:.2f}, or {(narrow - before) / (wide - before):.2f} beyond the {before:.0f} MB of imports"
        )
        print(f"{name} loads in {wide:.0f} MB in float32 and {narrow:.0f} MB in bfloat16: {ratios}", flush=True)
    if given.wikitext:
        print(f"{given.model}, {apart(long_text, given.model, given.wikitext, given.tokens)}")


if __name__ == "__main__":
    flags.DEFINE_list("load", ["HuggingFaceTB/SmolLM2-135M", "facebook/bart-large-cnn"], "Models to load.")
    flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M", "The model that reads the long text.")
    flags.DEFINE_string("wikitext", None, "WikiText-2's raw test file, gzipped.")
    flags.DEFINE_integer("tokens", 8192, "The length of the text.")
    app.run(main)
