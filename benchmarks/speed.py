"""Measures geomjax beside its peers, and prints a Markdown table. Run it on a quiet machine, from the checkout:

python -m benchmarks.speed --pairs=rus-eng.tsv.gz --marian=MARIAN_DIR --wikitext=wiki.test.raw.gz
python -m benchmarks.speed --rows=gpu,cost --cost_steps=640 --torch_python=python  # Offline, on the built-in corpus.
"""

import dataclasses
import json
import os
import pathlib
import platform
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import matplotlib.figure
import numpy as np
import sacrebleu
from absl import app, flags

from benchmarks import marian_base, workloads
from benchmarks.racing import ROOT, Contender, Timing, race, race_afresh
from geomjax.checkpoints import load_pretrained

CORES = len(os.sched_getaffinity(0))

FLAGS = flags.FLAGS
flags.DEFINE_list(
    "rows",
    [
        "calls",
        "tiny",
        "training",
        "terms",
        "sentences",
        "gpt2",
        "heads",
        "paths",
        "attribution",
        "long_attribution",
        "beam",
        "base_beam",
        "cost",
    ],
    "These, finetune and gpu.",
)
flags.DEFINE_string("release", None, "A checkout of commit 0e4ba47, as a further peer in the rows calls and training.")
flags.DEFINE_string("pairs", "cldr:ru", "Parallel text, as for geomjax study.")
flags.DEFINE_string("marian", None, "A Marian folder that translates --pairs, for the beam rows.")
flags.DEFINE_string("wikitext", None, "WikiText-2's raw test file, for the gpt2 row.")
flags.DEFINE_string("sst2", None, "SST-2's training sentences as TSV, for the finetune row.")
flags.DEFINE_string("torch_python", ".venv-parity/bin/python", "A Python with torch and transformers.")
flags.DEFINE_string("lens_python", ".venv-lens/bin/python", "A Python with transformer-lens.")
flags.DEFINE_string("ctranslate2_python", ".venv-ctranslate2/bin/python", "A Python with ctranslate2.")
flags.DEFINE_list(
    "ctranslate2_settings",
    [f"32x{CORES}", f"64x{CORES}", f"128x{CORES}", "64x1"],
    "Those to try, as SENTENCESxTRANSLATORS: the size of a batch, and how many are translated at a time.",
)
flags.DEFINE_string("out", "out/benchmarks", "The folder for inputs, raw timings and the plot.")
flags.DEFINE_integer("rounds", 5, "Timings of each contender, after one to warm up.")
flags.DEFINE_string("gpu", "cuda", "PyTorch's device in the gpu row. cpu tries the row without a GPU.")
flags.DEFINE_bool("gpu_compile", True, "Time torch.compile in the gpu row too, which takes minutes to compile.")
flags.DEFINE_integer("gpu_runs", 32, "Runs in the gpu row.")
flags.DEFINE_integer("cost_steps", 16, "Steps, over all runs, in a timing of the cost row. Use 640 on a GPU.")
flags.DEFINE_list("run_counts", ["1", "2", "4", "8", "16", "32"], "The numbers of runs in the cost row.")


def ours(label: str, setup: str, share: float = 1, **arguments: Any) -> Contender:
    return Contender(f"geomjax{label}", sys.executable, "ours", setup, [arguments], share)


def pytorch(label: str, setup: str, *arguments: dict[str, Any], share: float = 1) -> Contender:
    return Contender(label, FLAGS.torch_python, "pytorch", setup, arguments, share)


def released(contender: Contender, *, with_its_script: bool) -> Iterator[Contender]:
    """The same contender with the geomjax of --release, if that is given."""
    if FLAGS.release:
        checkout = pathlib.Path(FLAGS.release).resolve()
        scripts = checkout if with_its_script else ROOT
        yield dataclasses.replace(contender, label="commit 0e4ba47", checkout=checkout, scripts=scripts)


def a_share_a_core(arguments: dict[str, Any]) -> list[dict[str, Any]]:
    return [arguments | {"part": core, "parts": CORES} for core in range(CORES)]


def saved(name: str, content: Any) -> str:
    path = pathlib.Path(FLAGS.out, f"{name}.json")
    path.write_text(json.dumps(content))
    return str(path)


def calls() -> Iterator[Contender]:
    """32 tiny seeds for 50 steps, from Python"""
    arguments = {"seeds": 32, "steps": 50}
    yield (mine := Contender("geomjax.train", sys.executable, "addition", "calls", [arguments]))
    yield from released(mine, with_its_script=False)
    yield pytorch("torch.func.vmap ensemble", "addition", arguments)


def tiny() -> Iterator[Contender]:
    """A step of 32 tiny seeds, from Python"""
    seeds, steps = 32, 50
    mine = {"seeds": seeds, "steps": 8 * steps}
    yield Contender("geomjax.train", sys.executable, "addition", "further_steps", [mine], 8 * steps)
    yield pytorch("torch.func.vmap ensemble", "addition", {"seeds": seeds, "steps": steps}, share=steps)
    each = [{"seeds": seeds // CORES, "steps": steps, "parts": CORES}] * CORES
    yield pytorch("the same, a process a core", "addition", *each, share=steps)


def training() -> Iterator[Contender]:
    """Training, a step of one run"""
    cores, steps = CORES, 16
    runs = 2 * cores
    common = {"batches": saved("batches", workloads.training_batches(FLAGS.pairs, runs, steps))}
    common |= {"vocabulary": workloads.VOCABULARY}
    yield (mine := ours(f", {runs} runs", "train", runs * steps, pairs=FLAGS.pairs, runs=runs, steps=steps))
    yield from released(mine, with_its_script=True)
    # The time of a step's matrix products alone, padding included, at the rate of large ones.
    size, repeats = 2048, 4
    as_steps = cores * repeats * 2 * size**3 / workloads.step_operations(FLAGS.pairs, runs)
    yield ours(", as many operations in large products", "matrix_product", as_steps, size=size, repeats=repeats)
    yield pytorch("PyTorch eager, in turn", "train", common | {"seeds": [*range(runs)]}, share=runs * steps)
    each = [common | {"seeds": [*range(core, runs, cores)], "threads": 1} for core in range(cores)]
    yield pytorch("PyTorch eager, a process a core", "train", *each, share=runs * steps)


def finetune() -> Iterator[Contender]:
    """Fine-tuning all-MiniLM-L6-v2 on SST-2, a step of one run"""
    steps = 3
    common = {"model": "sentence-transformers/all-MiniLM-L6-v2", "sentences": needed("sst2"), "steps": steps}
    yield ours(f", {CORES} runs", "finetune", CORES * steps, runs=CORES, **common)
    # Three parts of like lengths are PyTorch's fastest way through a batch, of one to four.
    each = [common | {"parts": 3, "seed": core, "processes": CORES} for core in range(CORES)]
    yield pytorch("PyTorch eager, a process a core", "finetune", *each, share=CORES * steps)


def gpu() -> Iterator[Contender]:
    """Training on a GPU, a step of one run"""
    runs, steps = FLAGS.gpu_runs, 32 if FLAGS.gpu == "cuda" else 2
    common = {"batches": saved("batches", workloads.training_batches(FLAGS.pairs, runs, steps)), "device": FLAGS.gpu}
    common |= {"vocabulary": workloads.VOCABULARY, "seeds": [*range(runs)]}
    mine = {"pairs": FLAGS.pairs, "runs": runs, "steps": steps, "mapping": "vmap", "dtype": "bfloat16"}
    mine |= {"needs_gpu": FLAGS.gpu == "cuda"}
    yield ours(f", {runs} runs", "train", runs * steps, **mine)
    yield pytorch("PyTorch eager, in turn", "train", common, share=runs * steps)
    if FLAGS.gpu_compile:
        yield pytorch("torch.compile, in turn", "train", common | {"compiled": True}, share=runs * steps)
    yield pytorch("torch.func.vmap ensemble", "ensemble", common, share=runs * steps)


def terms() -> Iterator[Contender]:
    """Indicators at all layers, Marian base, 32 x 32 tokens"""
    for scheme in (None, "sublayer", "tokenwise"):
        yield ours(f", {scheme or 'plain forward pass'}", "forward", scheme=scheme, rows=32, length=32)


def sentences() -> Iterator[Contender]:
    """`sublayer` indicators of 192 sentence pairs, Marian base"""
    ids = saved("ids", [pair for batch in workloads.training_batches(FLAGS.pairs, 1, 3)[0] for pair in batch])
    yield ours("", "sentences", ids=ids)
    yield pytorch("PyTorch float64 forward pass, a sentence at a time", "sentences", {"ids": ids})
    yield pytorch("the same, a process a core", "sentences", *a_share_a_core({"ids": ids}))


def gpt2() -> Iterator[Contender]:
    """GPT-2's `sublayer` indicators on 24 WikiText paragraphs"""
    texts = saved("paragraphs", workloads.paragraphs(needed("wikitext"), 24))
    yield ours("", "paragraphs", model="openai-community/gpt2", texts=texts)
    for size in (1, 4):
        arguments = {"model": "openai-community/gpt2", "texts": texts, "batch_size": size}
        yield Contender(f"TransformerLens, batches of {size}", FLAGS.lens_python, "lens", "paragraphs", [arguments])


def heads() -> Iterator[Contender]:
    """GPT-2's 144 heads on 8 prompts: direct effects, and patching each in turn"""
    prompts = list(map(json.loads, (ROOT / "benchmarks/indirect_objects.jsonl").read_text().splitlines()))
    arguments = {"model": "openai-community/gpt2", "prompts": saved("prompts", prompts)}
    yield ours("", "heads", **arguments)
    yield Contender("TransformerLens", FLAGS.lens_python, "lens", "heads", [arguments])


def paths() -> Iterator[Contender]:
    """GPT-2 on 4 prompts: the path from each head of layers 7 to 10 to the name movers' queries"""
    prompts = list(map(json.loads, (ROOT / "benchmarks/indirect_objects.jsonl").read_text().splitlines()))[:4]
    arguments = {"model": "openai-community/gpt2", "prompts": saved("four-prompts", prompts)}
    arguments |= {"senders": list(np.ndindex(11, 12))[7 * 12 :], "receivers": [(10, 9), (10, 6), (11, 0)]}
    yield ours("", "paths", **arguments)
    yield Contender("TransformerLens", FLAGS.lens_python, "lens", "paths", [arguments])


def attribution(length: int = 128) -> Iterator[Contender]:
    """One logit of GPT-2 by token, over 128 tokens"""
    arguments = {"model": "openai-community/gpt2", "text": " one two three four" * (length // 4), "token": " five"}
    yield ours("", "attribution", **arguments)
    yield ours(", a forward pass", "all_logits", **arguments)
    yield ours(", a forward pass to that logit alone", "one_logit", **arguments)
    yield pytorch("PyTorch, gradient × input, with frozen weights", "gradient", arguments)


def long_attribution() -> Iterator[Contender]:
    """The same over 1,024 tokens"""
    return attribution(1024)


def beam() -> Iterator[Contender]:
    """Beam 4 over the held-out sentences"""
    common = {
        "model": needed("marian"),
        "texts": saved("sources", workloads.held_out(FLAGS.pairs)),
        "longest": 47,
    }
    yield ours("", "beam", **common)
    for size in (32, 128):
        yield pytorch(f"`generate`, sorted batches of {size}", "beam", common | {"batch_size": size})
    yield pytorch("`generate`, batches of 32, a process a core", "beam", *a_share_a_core(common | {"batch_size": 32}))


def base_beam() -> Iterator[Contender]:
    """Beam 4 over the held-out sentences, Marian base"""
    small, folder = load_pretrained(needed("marian")), pathlib.Path(FLAGS.out, "marian-base")
    marian_base.save(marian_base.enlarged(small), folder)
    ids = saved("source-ids", small.tokenizer.encode(workloads.held_out(FLAGS.pairs), source=True))
    common = {"model": str(folder), "ids": ids, "longest": 47}
    yield ours("", "base_beam", **common)
    for choice in FLAGS.ctranslate2_settings:
        size, translators = map(int, choice.split("x"))
        settings = {"batch_size": size, "translators": translators, "threads": CORES // translators}
        label = f"CTranslate2, batches of {size}, translators: {translators}"
        yield Contender(label, FLAGS.ctranslate2_python, "ctranslate", "beam", [common | settings])


def cost() -> Iterator[Contender]:
    """Training, a step of one run, by the number of runs"""
    for mapping in ("loop", "vmap"):
        for runs in map(int, FLAGS.run_counts):
            steps = max(2, FLAGS.cost_steps // runs)
            yield ours(
                f", {mapping}, {runs}",
                "train",
                runs * steps,
                pairs=FLAGS.pairs,
                runs=runs,
                steps=steps,
                mapping=mapping,
            )


ROWS: dict[str, Callable[[], Iterator[Contender]]] = {
    row.__name__: row
    for row in (
        calls,
        tiny,
        training,
        finetune,
        gpu,
        terms,
        sentences,
        gpt2,
        heads,
        paths,
        attribution,
        long_attribution,
        beam,
        base_beam,
        cost,
    )
}


def needed(name: str) -> str:
    if not FLAGS[name].value:
        raise app.UsageError(f"this row needs --{name}. Give it, or leave the row out of --rows.")
    return FLAGS[name].value


def agreement(first: Any, other: Any) -> str:
    if first is None or other is None or other is first:
        return ""
    if isinstance(first[0], list):
        return f"{sum(a == b for a, b in zip(first, other, strict=True))} of {len(first)} the same"
    return f"within {np.abs(np.subtract(first, other)).max():.0e}"


def table_lines(title: str, timings: Sequence[Timing]) -> Iterator[str]:
    """Ratios are to the first contender, within each round."""
    first = timings[0]
    yield f"| **{title}** | | | | | |"
    for timing in timings:
        ratios = [mine / base for mine, base in zip(timing.seconds, first.seconds, strict=True)]
        spread = f"{1e3 * timing.median:.2f} ({1e3 * min(timing.seconds):.2f}–{1e3 * max(timing.seconds):.2f})"
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})" * (timing is not first)
        memory = f"{timing.peak_mb:.0f} / {timing.loading_mb:.0f}" if timing.peak_mb else ""
        cells = [
            timing.label,
            spread,
            ratio,
            f"{timing.compile_seconds:.1f}",
            memory,
            agreement(first.result, timing.result),
        ]
        yield f"| {' | '.join(cells)} |"


def bleu(translations: Sequence[list[int]]) -> float:
    decode = load_pretrained(needed("marian")).tokenizer.decode
    return sacrebleu.corpus_bleu(list(map(decode, translations)), [workloads.held_out(FLAGS.pairs, "reference")]).score


def plot_cost(timings: Sequence[Timing]) -> None:
    figure, counts = matplotlib.figure.Figure((6, 3.2), dpi=150, layout="constrained"), list(map(int, FLAGS.run_counts))
    axes = figure.subplots()
    for name, part in (("lax.map (loop)", timings[: len(counts)]), ("vmap", timings[len(counts) :])):
        low, middle, high = np.percentile([timing.seconds for timing in part], [0, 50, 100], axis=1) * 1e3
        axes.errorbar(counts, middle, [middle - low, high - middle], marker="o", capsize=3, label=name)
    axes.set(xscale="log", xlabel="runs trained together", ylabel="ms for one step of one run", ylim=(0, None))
    axes.set_xticks(counts, map(str, counts))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(pathlib.Path(FLAGS.out, "cost-per-run.png"))


def main(_: list[str]) -> None:
    if unknown := set(FLAGS.rows) - set(ROWS):
        raise app.UsageError(f"there is no row {', '.join(unknown)}. Choose from {', '.join(ROWS)}.")
    pathlib.Path(FLAGS.out).mkdir(parents=True, exist_ok=True)
    print(f"{CORES} cores, {platform.platform()}\n")
    print(
        "| Contender | ms, median (range) | Time over the first's | Compile, s | Peak MB, working / loading | Results |"
    )
    print("|---|---|---|---|---|---|")
    for name in FLAGS.rows:
        contenders, title = list(ROWS[name]()), ROWS[name].__doc__ or name
        if name == "calls":
            titles = f"{title}: the first call", f"{title}: the second"
            tables = dict(zip(titles, race_afresh(contenders, FLAGS.rounds), strict=True))
        else:
            tables = {title: race(contenders, FLAGS.rounds)}
        every = [timing for timings in tables.values() for timing in timings]
        saved(f"timings-{name}", [dataclasses.asdict(timing) | {"result": None} for timing in every])
        for title, timings in tables.items():
            print(*table_lines(title, timings), sep="\n", flush=True)
        if name == "cost":
            plot_cost(every)
        if name == "base_beam":
            print(*(f"| {one.label} | | | | | BLEU {bleu(one.result):.2f} |" for one in every), sep="\n")


if __name__ == "__main__":
    app.run(main)
