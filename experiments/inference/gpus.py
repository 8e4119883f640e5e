"""Which of a node's GPUs belong to this process, under Slurm or Open MPI. Loads nothing heavy."""

import re
from collections.abc import Mapping

from geomjax.errors import InputError


def own_gpus(environment: Mapping[str, str]) -> str | None:
    """As JAX's `jax_cuda_visible_devices` takes them: "all", or numbers among the visible ones. None leaves it be."""
    place = _place_on_node(environment)
    if place is None or environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    task, tasks = place
    visible = len([name for name in environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if name])
    is_bound = "SLURM_GPUS_PER_TASK" in environment or 0 < visible < tasks  # The task sees only its own.
    if tasks == 1 or is_bound:
        return "all"
    if not visible:  # Their number is unknown, so take JAX's rule of a task for each.
        return str(task)
    if visible % tasks:
        raise InputError(f"{tasks} tasks cannot share a node's {visible} GPUs evenly. Start one task on each node.")
    share = visible // tasks
    return ",".join(map(str, range(task * share, (task + 1) * share)))


def _place_on_node(environment: Mapping[str, str]) -> tuple[int, int] | None:
    """This task's number on its node, and how many tasks are there."""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:  # First, since mpirun may itself be a step of Slurm.
        return int(environment["OMPI_COMM_WORLD_LOCAL_RANK"]), int(environment["OMPI_COMM_WORLD_LOCAL_SIZE"])
    if "SLURM_STEP_TASKS_PER_NODE" not in environment:
        return None
    # 2(x3),1 is three nodes of two tasks, then a node of one.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    by_node = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    return int(environment["SLURM_LOCALID"]), by_node[int(environment["SLURM_NODEID"])]
