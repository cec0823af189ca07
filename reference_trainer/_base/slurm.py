"""What SLURM's variables say about this process."""

import os
import re

from reference_trainer._base.errors import MisconfigurationException

_INTERACTIVE_NAMES = ("bash", "interactive")
"""The default names of the jobs of `srun --pty bash` and of `salloc`. Users also give them to turn detection off."""
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""From here up, the ids are those of the batch script, of the shell of `salloc`, and the like."""


def number(*names: str, default: int | None = None) -> int:
    """Return the value of the first of these variables that is set."""
    name = next((name for name in names if name in os.environ), None)
    if name is None and default is not None:
        return default
    if name is None or not os.environ[name].isdecimal():
        raise MisconfigurationException(
            f"The environment has no number for {name or names[-1]}. Start the program with `srun`, or pass "
            "`plugins=LightningEnvironment()` to ignore SLURM."
        )
    return int(os.environ[name])


def is_in_job() -> bool:
    return "SLURM_JOB_ID" in os.environ or "SLURM_NTASKS" in os.environ


def is_task() -> bool:
    """Whether `srun` has started this program. A batch script and a shell have most of a task's variables too."""
    if "SLURM_PROCID" not in os.environ or os.environ.get("OMPI_COMM_WORLD_SIZE", "1") != "1":
        return False
    if (step := os.environ.get("SLURM_STEP_ID", "")).isdecimal():
        return int(step) < _FIRST_SPECIAL_STEP and not _is_batch_script() and not _was_typed_into_task()
    # Some containers are given only a few of the variables.
    is_script_or_shell = os.environ.get("ENVIRONMENT") == "BATCH" or has_interactive_name()
    return "SLURM_NTASKS" in os.environ and not is_script_or_shell


def is_interactive() -> bool:
    """Whether someone has started this by hand in an allocation, which SLURM cannot start again."""
    return has_interactive_name() or _was_typed_into_task()


def has_interactive_name() -> bool:
    return os.environ.get("SLURM_JOB_NAME") in _INTERACTIVE_NAMES


def _is_batch_script() -> bool:
    """Tell a batch script that has inherited a step's variables from the shell in which `sbatch` was called."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS")
    return os.environ.get("ENVIRONMENT") == "BATCH" and tasks not in (None, os.environ.get("SLURM_NTASKS", tasks))


def _was_typed_into_task() -> bool:
    """Whether the task is a shell with a terminal, as under `srun --pty bash`, and this is one of its commands."""
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    # The variable is inherited by later steps. Only a task with a terminal leads a session, and only an interactive
    # shell puts a command into a process group of its own.
    try:
        task = int(os.environ["SLURM_TASK_PID"])
        return os.getsid(task) == task and os.getpgrp() != task
    except (KeyError, ValueError, OSError):  # A container may hide the task.
        return True


def step_size() -> int:
    return number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")


def tasks_on_nodes() -> list[int]:
    """Return how many of this step's tasks each of its nodes has. SLURM writes `[2, 2, 1]` as `2(x2),1`."""
    size = step_size()
    for name in ("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"):
        groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get(name, ""))
        counts = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
        if sum(counts) == size:
            return counts
    on_each = number("SLURM_NTASKS_PER_NODE", default=size) or size
    nodes = number("SLURM_STEP_NUM_NODES", "SLURM_NNODES", default=max(size // on_each, 1))
    return [len(range(node, size, nodes)) for node in range(nodes)]


def first_node(nodes: str) -> str:
    """Return the first name in a list such as `gpu[01-03,07],x5`. Containers often lack `scontrol`, which could."""
    with_first_of_each_range = re.sub(r"\[([^\],-]*)[^\]]*\]", r"\1", nodes.strip())
    return re.split(r"[,\s]", with_first_of_each_range)[0]


def job_to_requeue() -> str | None:
    """Return what `scontrol` calls this job. In an array, the plain id of one element also stands for all of them."""
    job = os.environ.get("SLURM_JOB_ID", "")
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ.get('SLURM_ARRAY_TASK_ID', '')}"
    return job if re.fullmatch(r"[0-9]+(_[0-9]+)?", job) else None


def restarts() -> int:
    """Return how often this job has been requeued."""
    return number("SLURM_RESTART_COUNT", default=0)
