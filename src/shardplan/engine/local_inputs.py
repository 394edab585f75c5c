"""`inputs="local"`: a call joins the ranks' rows, and hands each rank its rows of the outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from shardplan.comm.agreement import all_gather_object, require_same
from shardplan.comm.job import JobMesh
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.engine.batches import Padding, check_padding, join_tensors
from shardplan.engine.leaves import Arguments, Path, argument_name, by_key, children_of, leaves, with_argument_leaves
from shardplan.engine.local_backward import USE_JOIN
from shardplan.engine.local_outputs import own_rows
from shardplan.engine.offsets import mark_as_local
from shardplan.engine.outlines import Counts, Part, has_rows, is_record
from shardplan.engine.tracking import untracked_rows
from shardplan.errors import ShardplanError

SAME_BUT_FOR_ROWS = (
    'Under inputs="local" every rank must make the same call. Only tensors with as many rows as the first one may '
    f"differ, which rules out ragged batches. {USE_JOIN}"
)

Run = Callable[[Sequence[Any], Mapping[str, Any]], Any]


def check_inputs(inputs: object, padding: object) -> None:
    if inputs not in ("global", "local"):
        raise ShardplanError(f"inputs={inputs!r} is unknown. Choose 'global' (the same batch on all ranks) or 'local'.")
    if padding is not None and inputs != "local":
        raise ShardplanError('padding is for batches that differ between ranks. Pass inputs="local", or leave it out.')
    check_padding(padding)


class LocalInputs:
    """Turns one model's calls on own rows into calls on the global batch."""

    def __init__(self, padding: Padding | None, job_mesh: JobMesh) -> None:
        self._padding, self._job_mesh = dict(padding or {}), job_mesh
        self._generating = False

    def call(self, run: Run, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """This rank's rows of `run(args, kwargs)` on the global batch."""
        if self._generating:
            return run(args, kwargs)
        arguments, counts = join_arguments(self._job_mesh, args, kwargs, self._padding)
        return own_rows(self._job_mesh.job, run(*arguments), counts)

    def generate(self, generate: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Join once for all of the model's `generate`, so that its loop ends on all ranks together."""
        if self._generating:
            return generate(*args, **kwargs)
        (args, kwargs), counts = join_arguments(self._job_mesh, args, kwargs, None, generating=True)
        self._generating = True
        try:
            return own_rows(self._job_mesh.job, generate(*args, **kwargs), counts, repeats=True)
        finally:
            self._generating = False


def join_arguments(
    job_mesh: JobMesh,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    padding: Padding | None,
    generating: bool = False,
) -> tuple[Arguments, Counts | None]:
    """The arguments of the global call, and each rank's number of rows; None if the script has joined the batch.

    A tensor is part of the batch if it has as many rows as the first one. The caller checks that the rest is equal.
    """
    args, kwargs = with_argument_leaves(lambda _, x: untracked_rows(x), args, kwargs)
    job, named = job_mesh.job, by_key(args, kwargs)
    if _is_joined(named):
        return (args, kwargs), None
    tensors = {path: x for path, x in leaves(named) if has_rows(x)}
    lists = dict(_lists_in(named))
    names = {path: argument_name(path) for path in tensors}
    facts = {
        "the call": "generate" if generating else "a forward",
        **{f"the length of {argument_name(path)}": len(items) for path, items in lists.items()},
        **dict.fromkeys(names.values(), "a tensor"),
    }
    require_same(job, facts, SAME_BUT_FOR_ROWS)
    if not tensors:
        raise ShardplanError('inputs="local" joins the tensors that the ranks pass, but no argument has rows.')
    by_rank = all_gather_object(job, [Part.of(x) for x in tensors.values()])
    parts = dict(zip(tensors, zip(*by_rank, strict=True), strict=True))
    first = next(iter(parts))
    counts = _counts(parts[first])
    if len(counts) > 1:
        _refuse_samples(lists, first, counts)
    batch = {path: each for path, each in parts.items() if _counts(each) == counts}
    if generating:
        _require_one_length(batch)
    joined: dict[Path, Tensor] = dict(join_tensors(tensors, batch, names, padding, job_mesh))
    for path, each in parts.items():
        if path not in batch and sum(map(bool, counts)) > 1 and all(part.like_offsets for part in each):
            joined[path] = mark_as_local(tensors[path].detach())
    return with_argument_leaves(joined.get, args, kwargs), counts


def _counts(parts: Sequence[Part]) -> Counts:
    return tuple(part.shape[0] for part in parts)


def _is_joined(named: Mapping[Any, Any]) -> bool:
    data = (x for _, x in leaves(named) if isinstance(x, Tensor) and x.ndim and not isinstance(x, nn.Parameter))
    return isinstance(next(data, None), GlobalTensor)


def _lists_in(item: Any, path: Path = ()) -> Iterator[tuple[Path, list[Any]]]:
    if isinstance(item, list):
        yield path, item
    for key, child in children_of(item) or ():
        yield from _lists_in(child, (*path, key))


def _refuse_samples(lists: Mapping[Path, list[Any]], first: Path, counts: Counts) -> None:
    """Raise for a list that may have an item for each sample, as joining its tensors one by one would mix them up."""
    for path, items in lists.items():
        if items and (set(counts) == {len(items)} or first[: len(path)] == path or all(map(is_record, items))):
            raise ShardplanError(
                f'Under inputs="local", {argument_name(path)} is a list that may have an item for each sample. If it '
                f"has not, pass a tuple. {USE_JOIN}"
            )


def _require_one_length(batch: Mapping[Path, Sequence[Part]]) -> None:
    """Padding goes at the end of a row, which is where a prompt is continued."""
    for path, parts in batch.items():
        if len({part.shape[1:] for part in parts if part.shape[0]}) > 1:
            raise ShardplanError(
                f"The ranks' prompts can't be joined: by rank, {argument_name(path)} of generate has the shapes "
                f"{[part.shape for part in parts]}. Pad the prompts of all ranks to one length, on the left."
            )
