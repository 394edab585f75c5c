"""The trainers' own files, which hold whole tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.serialization import config

from shardplan.checkpoint.whole import with_wholes_on_first_rank
from shardplan.comm.default_job import default_job
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.engine.leaves import leaves, with_leaves
from shardplan.errors import ShardplanError
from shardplan.ir.files import PathLike


def write_whole(state: Any, folder: PathLike, write: Callable[[Any], object]) -> None:
    """Every rank calls this. Rank 0 runs `write`, on a `state` with whole tensors, for a file in `folder`."""

    def work(wholes: Mapping[int, Tensor]) -> None:
        write(with_leaves(lambda _, x: wholes.get(id(x), x), state))

    tensors = [x for _, x in leaves(state) if isinstance(x, GlobalTensor)]
    with_wholes_on_first_rank(default_job(), tensors, Path(folder), f"Saving to {folder}", work)


def mapping_files() -> contextlib.AbstractContextManager[Any]:
    """In the block, `torch.load` reads only what is used."""
    return config.patch("load.mmap", True)  # type: ignore[attr-defined]


def refuse(given: Mapping[str, object]) -> None:
    """For the trainers' settings that Shardplan replaces."""
    if names := [name for name, value in given.items() if value]:
        raise ShardplanError(
            f"{names[0]} can't be used with Shardplan, which splits and saves the model. Leave it out."
        )
