"""Small study folders whose answers are known, because each series is made by a formula."""

import dataclasses
import itertools

import numpy as np
import pandas as pd


@dataclasses.dataclass
class Run:
    """What a formula may use. Arrays run along the checkpoints, and then along the sentences."""

    task: int
    seed: int
    progress: np.ndarray  # From just above 0 to 1.
    quality: np.ndarray
    rng: np.random.Generator
    length: np.ndarray | None = None

    def noise(self, size=1.0):
        return size * self.rng.normal(size=self.quality.shape)


def rising(run):
    return 50 * run.progress + run.noise(3)


def write_study(folder, series, *, tasks=2, seeds=4, steps=20, terms=3, quality=rising, forced=None, score="bleu"):
    """`series` maps a scheme to the formula of all its terms. `forced` maps one to f(run, beam values)."""
    rng, geometry, scores = np.random.default_rng(0), [], []
    for task, seed in itertools.product(range(tasks), range(seeds)):
        labels = {
            "task": f"t{task}",
            "run": f"t{task}-s{seed}",
            "seed": seed,
            "step": 100 * np.arange(1, steps + 1),
        }
        run = Run(task, seed, np.arange(1, steps + 1) / steps, np.zeros(steps), rng)
        run.quality = quality(run)
        scores.append(pd.DataFrame(labels | {score: run.quality}))
        for (scheme, formula), term in itertools.product(series.items(), range(terms)):
            name = labels | {"scheme": scheme, "layer": 1, "term": f"term{term}", "indicator": "cosine"}
            values = formula(run)
            geometry.append(pd.DataFrame(name | {"decoding": "beam", "value": values}))
            if forced:
                geometry.append(pd.DataFrame(name | {"decoding": "forced", "value": forced[scheme](run, values)}))
    folder.mkdir(exist_ok=True)
    pd.concat(geometry).to_csv(folder / "geometry.csv", index=False)
    pd.concat(scores).to_csv(folder / "quality.csv", index=False)
    return folder


def write_sentences(folder, series, *, sentences=60, score="chrf"):
    """Adds sentences/ to a study. Longer sentences score lower, and all improve with training."""
    rng = np.random.default_rng(1)
    length = rng.integers(4, 30, sentences)
    (folder / "sentences").mkdir()
    for (task, name), rows in pd.read_csv(folder / "quality.csv").groupby(["task", "run"]):
        progress = rows["step"].to_numpy()[:, None] / rows["step"].max()
        quality = 60 + 30 * progress - 2 * length + 8 * rng.normal(size=(len(rows), sentences))
        run = Run(0, 0, progress, quality, rng, length)
        values = {scheme: formula(run) for scheme, formula in series.items()}
        for place, step in enumerate(rows["step"]):
            shared = {
                "task": task,
                "run": name,
                "step": step,
                "decoding": "beam",
                "layer": 1,
                "term": "term0",
            }
            shared |= {
                "indicator": "cosine",
                "sentence": range(sentences),
                "length": length,
                score: quality[place],
            }
            parts = [pd.DataFrame(shared | {"scheme": s, "value": v[place]}) for s, v in values.items()]
            pd.concat(parts).to_parquet(folder / "sentences" / f"{name}-{step}.parquet", index=False)
