"""Running a program of `programs` in one process and on ranks, and comparing all that it notes."""

import linecache
import re
import sys
import warnings
from collections.abc import Mapping

import torch

import shardplan as sp
from support.compare import SLOW_CORES

TOLERANCE = 1e-9
"""Of a tensor's largest entry, or of 1 if that is more. All values are float64."""
_LARGEST = 1e4
"""A program whose values grow past this has diverged, and magnifies rounding."""


REJECTED = "Plain PyTorch does not run this program to its end, with moderate values."


class PlainRun:
    """The `run` of a program in one process. `rank` says only which rows of local outputs are noted."""

    def __init__(self, program, rank):
        self.program, self.rank = program, rank
        self.notes, self.wholes = [], []

    def execute(self):
        """Each time in a new namespace, so that runs share no class, closure or global."""
        source, path = self.program.source, f"program_{self.program.seed}.py"
        linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing|None of the inputs have requires_grad")
            warnings.filterwarnings("ignore", ".* is in a checkpoint of a model that updates buffers")
            exec(compile(source, path, "exec"), {"__name__": "program", "run": self})
        return self.notes

    def parallelize(self, model, example):
        pass

    def own_rows(self, batch, counts):
        return batch

    def join(self, batch):
        return batch

    def note(self, *values):
        self._note(values, lambda x: x)

    def note_own_rows(self, value, counts):
        self._note(value, lambda x: x.split(counts)[self.rank] if x.ndim else x)

    def note_model(self, model, *state):
        parameters = dict(model.named_parameters())
        gradients = {name: p.grad for name, p in parameters.items()}
        found = {"gradient": gradients, "buffer": dict(model.named_buffers()), "state": state, "weight": parameters}
        self._note(found, lambda x: x)

    def _note(self, value, select):
        line = sys._getframe(2).f_lineno
        for place, x in _leaves(value, f"line {line}"):
            if isinstance(x, torch.Tensor):
                self.wholes.append(sp.gather(x.detach()).clone())
                x = select(self.wholes[-1])
            self.notes.append((place, x))


class ParallelRun(PlainRun):
    def parallelize(self, model, example):
        inputs = "local" if self.program.feeding == "local" else "global"
        settings = {"strategy": self.program.strategy, "inputs": inputs, "machine": SLOW_CORES}
        count = 1 + self.program.seed % 3 * (".data.mul_" not in self.program.source)  # That rules out recomputing.
        attempts = [{"microbatches": count}, {}]
        if self.program.seed % 4 == 3:
            attempts = [each | {"strategy": "pipeline"} for each in attempts] + attempts
        for more in attempts:
            try:
                sp.parallelize(model, example, **settings | more)
                return
            except sp.ShardplanError as error:
                if more is attempts[-1] or not re.search(
                    "needs all rows at once|too few for|cut into stages", str(error)
                ):
                    raise

    def own_rows(self, batch, counts):
        return tuple(x.split(counts)[self.rank].clone() for x in batch)

    def join(self, batch):
        return sp.join(batch)

    def note_own_rows(self, value, counts):
        self._note(value, lambda x: x)


def _leaves(value, place):
    """A container comes with its length, so that a call too many of a hook shows as that."""
    if isinstance(value, Mapping):
        yield f"{place}, keys", sorted(value)
        for key in sorted(value):
            yield from _leaves(value[key], f"{place}, {key}")
    elif isinstance(value, tuple | list):
        yield f"{place}, length", len(value)
        for index, item in enumerate(value):
            yield from _leaves(item, f"{place}[{index}]")
    else:
        yield place, value


def plain_notes(program, rank=0):
    """None if the program is rejected, which does not depend on `rank`."""
    run = PlainRun(program, rank)
    try:
        run.execute()
    except RuntimeError:
        return None
    moderate = torch.cat([x.flatten() for x in run.wholes]).abs().le(_LARGEST).all()
    return run.notes if moderate else None


def first_difference(got, want):
    """A sentence on the first note that differs, or None."""
    for (place, x), (wanted_place, y) in zip(got, want, strict=False):
        if place != wanted_place or not _same(x, y):
            return f"At {place}:\n{x}\nbut one process has, at {wanted_place}:\n{y}"
    return None if len(got) == len(want) else f"{len(got)} values were noted, but {len(want)} in one process."


def _same(x, y):
    if not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)):
        return type(x) is type(y) and x == y
    if (x.shape, x.dtype) != (y.shape, y.dtype):
        return False
    return not y.numel() or (x - y).abs().max().item() <= TOLERANCE * max(y.abs().max().item(), 1)


def compare_on_this_rank(program):
    """Every rank runs the plain script too, and checks what it sees itself."""
    rank = torch.distributed.get_rank()
    want = plain_notes(program, rank)
    return REJECTED if want is None else first_difference(ParallelRun(program, rank).execute(), want)
