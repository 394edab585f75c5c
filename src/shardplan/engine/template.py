"""A tape's graph under the plan, lowered to programs that keep the memory limit."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property, partial

from shardplan.capture import stitch
from shardplan.capture.tape import Tape
from shardplan.comm.job import Job
from shardplan.comm.progress import showing
from shardplan.engine.limit import fit
from shardplan.errors import NoPlanFits
from shardplan.executor.step import Backward, Forward, Later, Target
from shardplan.executor.unread import Habits
from shardplan.host.gc_pause import gc_paused
from shardplan.ir.graph import Graph, GraphSharding
from shardplan.ir.plan import WEIGHTS, PlanSpec
from shardplan.layout.sbp import B, Layout, On
from shardplan.planner.application import apply_plan, by_rows
from shardplan.planner.memory import resting_bytes
from shardplan.program.instructions import KEYS, Action, Convert, Fusion, Program, Sliced, needed_for
from shardplan.program.lowering import LoweredStep, lower_step
from shardplan.program.phases import Phases, backward_program
from shardplan.program.regions import MICROBATCH
from shardplan.program.slicing import backward_from_inputs, output_program, phases_of, rows_of
from shardplan.program.stages import staged
from shardplan.program.unsummed import without_last_sums
from shardplan.program.uploads import with_uploads

_log = logging.getLogger(__name__)

_SHOWN_FROM = 200
"""Lowering a tape of so many entries takes long enough to say so."""


@contextlib.contextmanager
def working(job: Job, tape: Tape) -> Iterator[None]:
    is_long = len(tape.entries) >= _SHOWN_FROM
    with gc_paused(), showing(job, "preparing a new kind of step") if is_long else contextlib.nullcontext():
        yield


class Template:
    """A tape's graph, lowered. Its programs also serve the other tapes of its family."""

    def __init__(
        self, tape: Tape, digest: int, which: stitch.Backward, plan: PlanSpec, target: Target, habits: Habits
    ) -> None:
        self.tape, self.which, self._plan, self._accumulates = tape, which, plan, habits.accumulates
        self._target = target
        self.digest = hash((digest, *sorted(which.starts), -1, *sorted(which.stops), target.fusion is Fusion.INDUCTOR))
        self.stitched = stitch.stitch(self.tape, which)
        graph, sources = self.stitched.graph, self.stitched.sources
        layouts = {value: source.layout for value, source in zip(sources, self.tape.sources, strict=True)}
        given = {value: layout for value, layout in layouts.items() if layout}
        step = lower_under(plan, graph, given)
        if plan.microbatches > 1 and (rows := rows_of(step, plan)) and rows.is_blocked_by_layouts:
            self._plan = plan = by_rows(plan, graph)
            step = lower_under(plan, graph, given)
        has_views = any(output.is_view for output in self.tape.outputs)  # Making one would read its base.
        deferrable = [at for at, output in enumerate(self.tape.outputs) if output.target is None and not has_views]
        fitted = None
        if habits.reads_outputs:
            with contextlib.suppress(NoPlanFits):  # Unless this call's are too large; it may not read them.
                fitted, deferrable = fit(step, plan, target, (), self._accumulates), []
        plan, growth, self.room = fitted or fit(step, plan, target, deferrable, self._accumulates)
        self._deferrable = deferrable
        self.kernels = target.kernels(first_steady=int(plan.stages > 1))
        self.growth, self._is_sliced = 0.0 if plan.defers_outputs else growth, plan.is_sliced
        """The factor by which the tensors of a tape that it serves may be larger."""
        phases, self.sharding = phases_of(step, plan, deferrable, target.device), step.sharding
        loops = (each.action for each in phases.forward.instructions if each.origin.module == MICROBATCH)
        if max((each.count for each in loops if isinstance(each, Sliced)), default=1) < plan.microbatches:
            self.growth = min(self.growth, 1.0)  # It has too few rows for all of them.
        orders = [None if output.is_view else output.meta.order for output in self.tape.outputs]
        self.later, self._planned = self._later(step, plan, phases), (step, phases.backward)
        self.forward = Forward(step, phases, self._target, sources, orders, self.later)
        backward = self._backward(self.stitched, which, step, phases.backward)
        self._backwards = {(which, False): (self.stitched, backward)}
        self.kernel_count = _kernel_count({*self.forward.actions, *backward.actions})
        _log.debug("%s\nforward %s\nbackward %s", graph, self.forward.runs, backward.runs)

    def _later(self, step: LoweredStep, plan: PlanSpec, phases: Phases) -> list[Later]:
        groups = [([at], kept) for at, kept in phases.deferred.items() if kept]
        if long := [at for at, kept in phases.deferred.items() if not kept]:
            groups.append((long, ()))
        found, limit = [], self._target.limit
        room = limit - resting_bytes(step, plan) if limit else math.inf
        free = limit - plan.forecast.peak_memory if limit else math.inf
        for positions, kept in groups:
            outputs = tuple(step.outputs[at] for at in positions)
            inputs = Program(needed_for(step.instructions, outputs, {*kept, *phases.inputs}), outputs).inputs
            program = cache(partial(output_program, step, plan, positions, kept))
            found.append(Later(positions, set(inputs), program, bool(kept), room, free))
        return found

    @cached_property
    def unsummed(self) -> Backward | None:
        """The planned backward, without the sums over ranks with which the parameters' gradients end."""
        step, program = self._planned
        if step.staging:
            return None
        weights = set(step.graph.parameters.values())
        program, left = without_last_sums(program, [at for at, value in enumerate(step.gradients) if value in weights])
        return self._backward(self.stitched, self.which, step, program, left) if left else None

    def backward(self, which: stitch.Backward, from_inputs: bool) -> tuple[stitch.Stitched, Backward]:
        """Any but the planned one recomputes what the forward did not save."""
        if (which, from_inputs) not in self._backwards:
            _log.info("lowering another backward, from output(s) %s", sorted(which.starts))
            with working(self._target.job_mesh.job, self.tape):
                stitched = stitch.stitch(self.tape, which)
                backward = self.lowered(stitched, which, self.sharding, from_inputs)
            self._backwards[which, from_inputs] = stitched, backward
        return self._backwards[which, from_inputs]

    def lowered(
        self, stitched: stitch.Stitched, which: stitch.Backward, forward: GraphSharding, from_inputs: bool
    ) -> Backward:
        given = {value: forward.inputs[value] for value in stitched.sources}
        step = lower_under(self._plan, stitched.graph, given, forward)
        at_hand = {*step.inputs.values(), KEYS, *(() if from_inputs else self.forward.saved)}
        plan = fit(step, self._plan, self._target, () if from_inputs else self._deferrable, self._accumulates).plan
        saves = plan.is_sliced or plan.recomputed or self._is_sliced
        backward = self._backward(
            stitched, which, step, backward_from_inputs(step, plan) if saves else backward_program(step, at_hand)
        )
        registers = [step.inputs[value] for value in stitched.sources]
        backward.renamed = dict(zip(registers, self.forward.source_registers, strict=True))
        return backward

    def _backward(
        self,
        stitched: stitch.Stitched,
        which: stitch.Backward,
        step: LoweredStep,
        program: Program,
        unsummed: Mapping[int, Convert] | None = None,
    ) -> Backward:
        if which.wanted is None:
            ends = {value: at for at, value in enumerate(stitched.sources)}
            plain = {at for at, source in enumerate(self.tape.sources) if source.layout is None}
        else:
            ends, plain = {stitched.graph.outputs[which.wanted]: which.wanted}, set()
        return Backward(step, program, self.forward, self._target, ends, plain, unsummed)


def _kernel_count(actions: Iterable[Action]) -> int:
    return sum(1 + (x.count * _kernel_count(x.body.actions) if isinstance(x, Sliced) else 0) for x in actions)


def lower_under(
    plan: PlanSpec, graph: Graph, inputs: Mapping[int, Layout], forward: GraphSharding | None = None
) -> LoweredStep:
    if plan.stage_modules:  # Each stage gets the whole of what is split over the stages.
        inputs = {value: (x if isinstance(x, On) else B, *rest) for value, (x, *rest) in inputs.items()}
    step = lower_step(graph, apply_plan(plan, graph, inputs, forward), plan.mesh, plan.machine, plan.compressed)
    step = staged(step, plan, inputs)
    return with_uploads(step) if WEIGHTS in plan.offloaded else step
