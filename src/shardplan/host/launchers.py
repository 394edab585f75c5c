"""How this process was started: by torchrun, `mpirun` or `srun`, or alone. All is read from the environment."""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from typing import NamedTuple

import psutil

from shardplan.errors import ShardplanError

LOOPBACK = "127.0.0.1"
_ALONE = "To run each process by itself, set WORLD_SIZE=1."
_PORTS = range(20_000, 30_000)
"""Below those that Linux hands out by itself."""
_SPECIAL_STEPS = 0xFFFFFFF0
"""Slurm numbers a batch script and the shell of `salloc` from here up."""


class Launch(NamedTuple):
    """This process's place in its job."""

    rank: int
    world_size: int
    local_rank: int
    """Its number among the ranks of its machine."""


class _Launcher(NamedTuple):
    """The names of its variables. Of several, the first that is set counts."""

    rank: str
    size: tuple[str, ...]
    local_rank: tuple[str, ...] = ()
    local_size: tuple[str, ...] = ()
    job: tuple[str, ...] = ()


_TORCHRUN = _Launcher("RANK", ("WORLD_SIZE",), ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"))
_SRUN = _Launcher("SLURM_PROCID", ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), ("SLURM_LOCALID",), job=("SLURM_JOB_ID",))
_OPEN_MPI = _Launcher(
    "OMPI_COMM_WORLD_RANK",
    ("OMPI_COMM_WORLD_SIZE",),
    ("OMPI_COMM_WORLD_LOCAL_RANK",),
    ("OMPI_COMM_WORLD_LOCAL_SIZE",),
    ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
)
_MVAPICH = _Launcher(
    "MV2_COMM_WORLD_RANK", ("MV2_COMM_WORLD_SIZE",), ("MV2_COMM_WORLD_LOCAL_RANK",), ("MV2_COMM_WORLD_LOCAL_SIZE",)
)
_HYDRA = _Launcher("PMI_RANK", ("PMI_SIZE",), ("MPI_LOCALRANKID",), ("MPI_LOCALNRANKS",))
"""Of MPICH and Intel MPI."""
_PALS = _Launcher("PALS_RANKID", ("PMI_SIZE", "WORLD_SIZE"), ("PALS_LOCAL_RANKID",), job=("PALS_APID",))
_PMIX = _Launcher("PMIX_RANK", ("WORLD_SIZE",), job=("PMIX_NAMESPACE",))


def find_launch() -> Launch:
    launcher = _launcher()
    if launcher is None:
        if (size := _number(("WORLD_SIZE",))) not in (None, 1):
            raise ShardplanError(
                f"WORLD_SIZE is {size}, but RANK is not set. Start the script with torchrun, srun or mpirun. {_ALONE}"
            )
        return Launch(0, 1, local_rank())
    rank, size = _number((launcher.rank,)) or 0, _number(launcher.size)
    if size is None:
        raise ShardplanError(
            f"{launcher.rank} is {rank}, but nothing tells how many ranks the job has. Set WORLD_SIZE to that. {_ALONE}"
        )
    if rank >= size:
        name = next(each for each in launcher.size if os.environ.get(each))
        raise ShardplanError(f"{launcher.rank} is {rank}, but {name} is {size}. Ranks count from 0: correct one.")
    if launcher is _SRUN and size > 1 and "SLURM_PTY_PORT" in os.environ:
        raise ShardplanError(
            f"This is one of {size} tasks of `srun --pty`, of which only the first has the terminal. Start the script "
            f"itself with srun or torchrun. {_ALONE}"
        )
    return Launch(rank, size, local_rank())


def local_rank() -> int:
    launcher = _launcher()
    return _number((*(launcher.local_rank if launcher else ()), "LOCAL_RANK")) or 0


def _launcher() -> _Launcher | None:
    """The innermost: srun may start torchrun, or the daemons of `mpirun`."""
    env = os.environ
    if env.get("WORLD_SIZE") == "1":
        return None
    if env.get("RANK") and env.get("WORLD_SIZE"):
        return _TORCHRUN
    is_task = _is_task_of_srun()
    # srun sets PMI's variables too, but not those of a machine's own ranks.
    hydra = () if is_task and "MPI_LOCALRANKID" not in env else (_HYDRA,)
    for launcher in (_OPEN_MPI, _MVAPICH, _PALS, *hydra, *((_SRUN,) if is_task else (_PMIX,))):
        if env.get(launcher.rank):
            return launcher
    return _TORCHRUN if env.get("RANK", "0") not in ("", "0") else None


def _is_task_of_srun() -> bool:
    """A batch script has a rank and a number of tasks too, though it is one process."""
    if not os.environ.get("SLURM_PROCID"):
        return False
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID")
    if step:
        return step.isdecimal() and int(step) < _SPECIAL_STEPS
    return "SLURM_STEP_NUM_TASKS" in os.environ or os.environ["SLURM_PROCID"] != "0"


def _number(names: tuple[str, ...]) -> int | None:
    for name in names:
        if (text := os.environ.get(name, "")) not in ("", "-1"):  # Scripts write -1 for "none".
            if not re.fullmatch(r"\s*[0-9]{1,9}\s*", text):
                raise ShardplanError(f"The variable {name} must be a whole number, 0 or more, not {text!r}.")
            return int(text)
    return None


class MeetingPoint(NamedTuple):
    host: str
    """Rank 0's."""
    port: int
    job: str
    """Tells this job from another that has come to the same port."""


def meeting_point() -> MeetingPoint | None:
    """Where the ranks find each other. None under torchrun's variables, which torch reads itself."""
    launcher, launch, env = _launcher(), find_launch(), os.environ
    if launcher is None or launcher is _TORCHRUN:
        if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not env.get(name)]:
            raise ShardplanError(
                f"RANK and WORLD_SIZE are set, but not {' and '.join(missing)}. Set where rank 0 listens, or start the "
                "script with torchrun."
            )
        return None
    if launcher is _SRUN:
        is_one_machine = _number(("SLURM_STEP_NUM_NODES", "SLURM_NNODES")) == 1
        nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST")
    else:
        is_one_machine, nodes = _number(launcher.local_size) == launch.world_size, None
    host = env.get("MASTER_ADDR") or (LOOPBACK if is_one_machine else nodes and first_host(nodes))
    if not host:
        raise ShardplanError(
            f"This is rank {launch.rank} of {launch.world_size} by {launcher.rank}, but the launcher does not tell "
            "where rank 0 runs. Set MASTER_ADDR to that machine on all ranks, as in "
            f"`mpirun env MASTER_ADDR=node1 python train.py`. {_ALONE}"
        )
    job = next((env[name] for name in launcher.job if env.get(name)), "")
    if launcher is _SRUN:
        job += f".{env.get('SLURM_STEP_ID') or env.get('SLURM_STEPID')}"
    port = _number(("MASTER_PORT",))
    if port is None:
        job = job or (_daemon(launcher.rank) if is_one_machine else "")
        port = _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]
    elif not 0 < port < 1 << 16:
        raise ShardplanError(f"MASTER_PORT must be a port from 1 to 65535, not {port}.")
    return MeetingPoint(host, port, job)


def first_host(nodes: str) -> str:
    """Of a list as Slurm writes them: `gpu03` of `gpu[03-05,09],cpu1`."""
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _daemon(variable: str) -> str:
    """The process that has started this machine's ranks: the nearest ancestor that is not part of a rank."""
    for parent in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            if variable in parent.environ():
                continue
        return str(parent.pid)
    return ""
