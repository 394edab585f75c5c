"""A graph's forward and its backwards, ready to run on the user's tensors."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor

from shardplan.comm.job import JobMesh
from shardplan.eager.global_tensor import GlobalTensor, shard_of, wrap, wrap_later
from shardplan.eager.meta import dense_meta
from shardplan.executor.accumulation import Unsummed, add_to, can_add_to
from shardplan.executor.replay import Replay, is_replayable
from shardplan.executor.unread import Habits, Unread
from shardplan.interpreter.kernels import Kernels, in_memory_order
from shardplan.interpreter.loop import Kernel, Loop
from shardplan.interpreter.staged import StagedLoop
from shardplan.layout.machine import MachineSpec
from shardplan.layout.rule import TensorSpec, shard_bytes
from shardplan.layout.sbp import Layout, On, unplaced
from shardplan.layout.shards import Shape, local_shape
from shardplan.layout.strides import memory_order
from shardplan.program.instructions import KEYS, Action, Convert, Fusion, Program, Register
from shardplan.program.liveness import scaling_in_place
from shardplan.program.lowering import LoweredStep
from shardplan.program.passes import finalize
from shardplan.program.phases import Phases, copied_for, recomputed_from
from shardplan.program.pipeline import Pipeline, backward_pipeline, forward_pipeline, output_stages, pipeline_of
from shardplan.program.resizing import Resizing
from shardplan.program.timetable import rough_seconds, timetable

Held = dict[Register, Any]


class Port(NamedTuple):
    """How a value crosses between a program and the user's tensors."""

    spec: TensorSpec
    order: Shape
    layout: Layout
    job_mesh: JobMesh
    plain: bool = False
    """Whether a result is handed over as a plain tensor. It is then whole on every rank."""
    shared: bool = False
    """Whether something else holds a result's memory too."""

    def shard(self, x: Tensor) -> Tensor:
        local = in_memory_order(shard_of(x, self.layout, self.job_mesh), self.order)
        return local.detach() if local is x else local  # A script may replace its `data` before the backward.

    def own(self, local: Tensor) -> Tensor:
        """From a program's result, which is a mere token if another stage holds the value."""
        sbp, job_mesh = self.layout[0], self.job_mesh
        if isinstance(sbp, On) and sbp.index != job_mesh.coordinate[0]:
            return local.new_empty(
                local_shape(self.spec.shape, self.layout, job_mesh.mesh, job_mesh.coordinate), dtype=self.spec.dtype
            )
        return local

    def tensor(self, local: Tensor) -> Tensor:
        local = in_memory_order(self.own(local.clone() if self.shared else local), self.order)
        if self.plain:
            return local.detach()
        return wrap(local, dense_meta(self.spec.shape, local, self.job_mesh, self.layout, self.order))

    def later(self, compute: Callable[[], Tensor], device: torch.device) -> Tensor:
        like = torch.empty(0, dtype=self.spec.dtype, device=device)
        return wrap_later(compute, dense_meta(self.spec.shape, like, self.job_mesh, self.layout, self.order))


class Later(NamedTuple):
    """Outputs that a forward defers, and that one program computes."""

    positions: Sequence[int]
    inputs: Collection[Register]
    program: Callable[[], Program]
    is_short: bool
    """Whether it needs so few weights that they can be copied."""
    room: float
    """The bytes that the memory limit leaves for them."""
    free: float
    """The same, beside what the forward has saved."""


class Target(NamedTuple):
    """What programs are made for."""

    job_mesh: JobMesh
    device: torch.device
    machine: MachineSpec
    returns_memory: bool = False
    """As for `Loop`."""
    fusion: Fusion | None = None
    replayed: bool = False
    """Whether a program may run as a CUDA graph."""
    limit: int | None = None
    """The memory limit, if the user gave one."""
    most_resident: int = 0
    """Under that limit on CPU, the size of the process up to which a loop may keep freed memory."""
    most_kept: int = 0
    """Under that limit on CPU, the bytes that the steps for other sizes may take, if the tensors leave them."""
    keeps_microbatches: bool = False
    """Whether the user gave their number."""
    habits: Habits | None = None

    def kernels(self, earlier: Kernels | None = None, first_steady: int = 0) -> Kernels:
        return Kernels(self.job_mesh, self.device, earlier, self.most_resident if self.limit else None, first_steady)


def _binder(runs: Program | Pipeline, target: Target) -> Callable[[Kernels, Callable[[Action], Action]], Kernel]:
    """From the kernels, and the actions at some sizes, to a function that runs it on a list of its inputs."""
    if isinstance(runs, Pipeline):
        tasks = timetable(runs, target.job_mesh.mesh, target.machine, partial(rough_seconds, machine=target.machine))
        return StagedLoop(runs, tasks, target.job_mesh, target.device, target.returns_memory).bound
    loop = Loop(runs, target.returns_memory)
    return lambda kernels, resized: partial(loop.run, [kernels(resized(action)) for action in runs.actions])


class _Phase:
    def __init__(self, step: LoweredStep, program: Program, target: Target, pipeline: Pipeline | None) -> None:
        self._graph, self._job_mesh, self._step, self._target = step.graph, target.job_mesh, step, target
        self.program = program if pipeline else finalize(program, step.mesh, target.device.type, target.fusion)
        self.runs = pipeline or self.program
        self.actions, self._bind = self.runs.actions, _binder(self.runs, target)
        self._constants = {step.inputs[value]: x for value, x in step.graph.constants.items()}
        self._takes: dict[int, tuple[Register, Port]] = {}
        """By the position of a source or an output."""
        self._gives: dict[int, Port] = {}
        self._run: Callable[..., list[Any]]
        self._takes_sinks = pipeline is None
        self._device, self._replayed = target.device, target.replayed and not pipeline and is_replayable(program)
        self._fixed = {step.inputs[value] for value in step.graph.parameters.values()} | set(self._constants)
        """The inputs that lie in the same place at each run."""
        self._handed = 0
        self._bound_to: tuple[Kernels, Callable[[Action], Action]]
        self._later_ports: dict[int, Port] = {}

    def _port(self, value: int, layout: Layout, **more: Any) -> Port:
        spec = self._graph.values[value]
        home = self._step.staging.homes.get(value) if self._step.staging and not more.get("plain") else None
        layout = unplaced(layout) if home is None else (On(home), *layout[1:])
        fields = {"order": memory_order(spec.shape, self._graph.strides[value]), **more}
        return Port(spec, layout=layout, job_mesh=self._job_mesh, **fields)

    def bound(self, resizing: Resizing, kernels: Kernels, repeats: bool = False) -> Self:
        """A copy that can run, at the sizes of `resizing`. With `repeats`, those are expected again and again."""

        @cache
        def resized(port: Port) -> Port:
            return port._replace(spec=resizing.spec(port.spec), layout=resizing.layout(port.spec, port.layout))

        phase = copy.copy(self)
        phase._constants = {register: resizing.constant(x) for register, x in self._constants.items()}
        phase._takes = self._takes | {
            at: (register, new) for at, (register, port) in self._takes.items() if (new := resized(port)) != port
        }
        phase._gives = {at: resized(port) for at, port in self._gives.items()}
        phase._later_ports = {at: resized(port) for at, port in self._later_ports.items()}
        phase._bound_to = kernels, resizing.action
        phase._run = self._bind(*phase._bound_to)
        if repeats and self._replayed:
            fixed = {at for at, register in enumerate(self.program.inputs) if register in self._fixed}
            phase._takes_sinks = False
            phase._run = Replay(phase._run, self._job_mesh.job, self._device, fixed, self._handed)
        return phase


class Forward(_Phase):
    def __init__(
        self,
        step: LoweredStep,
        phases: Phases,
        target: Target,
        sources: Sequence[int],
        orders: Sequence[Shape | None],
        later: Sequence[Later] = (),
    ) -> None:
        """`sources` are the values of the tensors that it is given. An output without an order is not handed over."""
        pipeline, self.stages_of_saved = (
            forward_pipeline(step, phases, target.device.type, target.fusion) if step.staging else (None, {})
        )
        super().__init__(step, phases.forward, target, pipeline)
        graph, sharding = step.graph, step.sharding
        self.sources, self._habits = sources, target.habits
        self.source_registers = [step.inputs[value] for value in sources]
        read = {value for node in graph.nodes for value in node.inputs}.union(graph.outputs)
        for at, value in enumerate(sources):
            if value in read:
                self._takes[at] = step.inputs[value], self._port(value, sharding.inputs[value])
        computed = [at for at in range(len(orders)) if at not in phases.deferred]
        handed = [at for at in computed if orders[at] is not None]
        self._places, self._later = {at: place for place, at in enumerate(computed)}, later
        self._later_ports = {
            at: self._port(graph.outputs[at], sharding.outputs[at], order=orders[at]) for at in phases.deferred
        }
        shared = _shared([*(step.outputs[at] for at in handed), *phases.kept], phases.forward)
        self._kept = {register: (len(computed) + i, shared[len(handed) + i]) for i, register in enumerate(phases.kept)}
        for at, is_shared in zip(handed, shared, strict=False):
            fields = {"order": orders[at], "plain": at in graph.plain, "shared": is_shared}
            self._gives[at] = self._port(graph.outputs[at], sharding.outputs[at], **fields)
        self._copied = [step.inputs[value] for value in copied_for(graph, phases.backward, step.mesh)]
        self.saved, self.owner = phases.saved, phases.forward.owners
        self.output_memories = {
            at: self.owner.get(step.outputs[at], step.outputs[at])
            for at, port in self._gives.items()
            if not port.shared
        }
        saved_memories = {self.owner.get(register, register) for register in self.saved}
        self.saved_outputs = {at for at, memory in self.output_memories.items() if memory in saved_memories}
        memories = Counter(map(phases.forward.owner, (*phases.forward.outputs, *phases.forward.inputs)))
        self.saved_alone = {x for x in self.saved if memories[phases.forward.owner(x)] == 1}
        """Those whose memory nothing else has."""
        self.inputs, self._handed = phases.inputs, len(computed) + len(phases.kept)

    def __call__(self, tensors: Sequence[Tensor], keys: Sequence[int]) -> tuple[dict[int, Tensor], Held, Held]:
        """The outputs by position; the inputs, which serve any backward; and what the planned one needs."""
        inputs: Held = {register: port.shard(tensors[at]) for at, (register, port) in self._takes.items()}
        inputs |= {register: inputs[register].clone() for register in self._copied}
        inputs |= {**self._constants, KEYS: keys}
        results = self._run([inputs[register] for register in self.program.inputs])
        saved = dict(zip(self.saved, results[len(results) - len(self.saved) :], strict=True))
        outputs = {at: port.tensor(results[self._places[at]]) for at, port in self._gives.items()}
        for later in self._later:
            unread = self._unread(later, tensors, inputs, results, saved)
            outputs |= {
                at: self._later_ports[at].later(partial(unread.shard, at), self._device) for at in later.positions
            }
        return outputs, inputs, saved

    def _unread(
        self, later: Later, tensors: Sequence[Tensor], inputs: Held, results: Sequence[Any], saved: Held
    ) -> Unread:
        given = {register: tensors[at] for at, (register, _) in self._takes.items() if register in later.inputs}
        watched = {r: x for r, x in given.items() if isinstance(x, GlobalTensor) and not later.is_short}
        held = {r: x.clone() if r in given and r not in watched else x for r, x in inputs.items() if r in later.inputs}
        for register, (place, is_shared) in self._kept.items():
            if register in later.inputs:
                held[register] = results[place].clone() if is_shared else results[place]
        ports = (self._later_ports[at] for at in later.positions)
        size = sum(shard_bytes(port.spec, port.layout, self._job_mesh.mesh) for port in ports)

        def before() -> None:
            if self._habits:
                self._habits.reads_outputs = True
            if size > later.free:  # The backward then starts from the inputs.
                saved.clear()

        return Unread(
            self._job_mesh.job, partial(self._compute, later), held, list(watched.values()), size - later.room, before
        )

    def _compute(self, later: Later, held: Held) -> dict[int, Tensor]:
        program, step, ports = later.program(), self._step, self._later_ports
        runs: Program | Pipeline
        if step.staging:
            runs = pipeline_of(
                program, step, self.stages_of_saved, output_stages(step, later.positions), self._device.type
            )
        else:
            runs = finalize(program, step.mesh, self._device.type)
        results = _binder(runs, self._target)(*self._bound_to)([held[register] for register in runs.inputs])
        return {
            at: in_memory_order(ports[at].own(x.clone() if is_shared else x), ports[at].order)
            for at, x, is_shared in zip(later.positions, results, _shared(program.outputs, program), strict=True)
        }


class Backward(_Phase):
    def __init__(
        self,
        step: LoweredStep,
        program: Program,
        forward: Forward,
        target: Target,
        ends: Mapping[int, int],
        plain: Collection[int],
        unsummed: Mapping[int, Convert] | None = None,
    ) -> None:
        """`ends` has the position of each value that may get a gradient. Those that are `plain` get a plain one.

        `unsummed` has the step that is left to take for some of the program's outputs.
        """
        saved = forward.stages_of_saved
        program, self.overwritten = scaling_in_place(program, () if target.replayed else forward.saved_alone)
        """What it writes over, of what the forward has saved."""
        super().__init__(
            step,
            program,
            target,
            backward_pipeline(step, program, saved, target.device.type, target.fusion) if step.staging else None,
        )
        self._fixed.update(forward.saved)
        for at, register in step.tangents.items():
            self._takes[at] = register, self._port(step.graph.tangents[at], step.sharding.outputs[at])
        shared = _shared(program.outputs, program)
        for (value, layout), is_shared in zip(step.gradient_layouts.items(), shared, strict=True):
            self._gives[ends[value]] = self._port(value, layout, plain=ends[value] in plain, shared=is_shared)
        self.unsummed = {at: unsummed[place] for place, at in enumerate(self._gives) if unsummed and place in unsummed}
        needed = {forward.owner.get(register, register) for register in program.inputs}
        values = {register.value for register in needed if register.layout}  # In any layout.
        self.needs_sources = [at for at, value in enumerate(forward.sources) if value in values]
        again = recomputed_from(step.graph, program, step.mesh)
        self.recomputes_from = [at for at, value in enumerate(forward.sources) if value in again]
        self.needs_outputs = [at for at, memory in forward.output_memories.items() if memory in needed]
        self.renamed: Mapping[Register, Register] = {}
        """For inputs that have another register in the forward."""

    def __call__(
        self, held: Held, tangents: dict[int, Tensor], leaves: Mapping[int, GlobalTensor], terms: Unsummed
    ) -> dict[int, Tensor]:
        """Takes the first two over, so that what the caller has let go of is freed after its last use.

        The gradient of a source in `leaves` may go straight to its `grad`; if it is unsummed, by way of `terms`.
        """
        held |= self._constants
        for at, (register, port) in self._takes.items():
            held[register] = port.shard(tangents.pop(at))
        arguments = [held[self.renamed.get(register, register)] for register in self.program.inputs]
        held.clear()
        sinks: dict[int, Callable[[Tensor], None]] = {}
        for place, (at, port) in enumerate(self._gives.items() if leaves else ()):
            if at in self.unsummed:
                sinks[place] = partial(terms.add, leaves[at], self.unsummed[at], port.shared or not self._takes_sinks)
            elif at in leaves and can_add_to(leaves[at]) and leaves[at].sbp == port.layout:
                sinks[place] = partial(add_to, total := cast(GlobalTensor, leaves[at].grad), total._local)
        results = (self._run(arguments, sinks) if sinks and self._takes_sinks else self._run(arguments))[::-1]
        arguments.clear()
        gradients = {}
        for place, (at, port) in enumerate(self._gives.items()):
            if (shard := results.pop()) is not None and place in sinks:
                sinks[place](port.own(shard))
            elif shard is not None:
                gradients[at] = port.tensor(shard)
        return gradients


def _shared(registers: Iterable[Register], program: Program) -> list[bool]:
    """Which results lie in the memory of an input, or of an earlier result."""
    free = {register for each in program.instructions if not each.is_view for register in each.outputs}
    shared = []
    for register in registers:
        memory = program.owner(register)
        shared.append(memory not in free)
        free.discard(memory)
    return shared
