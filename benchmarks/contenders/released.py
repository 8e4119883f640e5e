"""Commit 4303f34's side of a row. It is run with that checkout on the path, so every import here is from there."""

import jax

from benchmarks.contenders.ours import train
from benchmarks.contenders.worker import Work, serve
from benchmarks.workloads import tokenised
from geomjax.checkpoints.study import Run
from geomjax.experiments import devices
from geomjax.experiments.translation.batches import Batches
from geomjax.mapping import RunMesh


def host(pairs: str, runs: int, steps: int) -> Work:
    devices.start(runs=runs)
    settings, stores = tokenised(pairs)
    mesh = RunMesh.over(runs, jax.devices())
    batches = Batches([Run("task", seed) for seed in range(runs)], stores, settings, mesh.row_multiple)

    def work() -> None:
        for step in range(1, steps + 1):
            jax.block_until_ready(mesh.place(batches.at(step), rows=True))

    return work


if __name__ == "__main__":
    serve({"train": train, "host": host})
