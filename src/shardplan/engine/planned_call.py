"""One call of a parallelized model: its forward is recorded, and each tape runs as a planned segment."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn

from shardplan._torch import autograd, modes
from shardplan.capture.closing import Closing
from shardplan.capture.errors import CaptureError, NotAnOp
from shardplan.capture.invocation import function_name, tensors_among
from shardplan.capture.recording import Recording
from shardplan.capture.stand_in import StandIn
from shardplan.capture.tape import Tape, replay
from shardplan.capture.writer import Library, Writer
from shardplan.comm.agreement import all_gather_object, require_same
from shardplan.eager.global_tensor import GlobalTensor
from shardplan.engine.alignment import Alignment, aligned, summary_of
from shardplan.engine.calls import module_facts
from shardplan.engine.fingerprints import fingerprint, set_fingerprint
from shardplan.engine.generation import Generation
from shardplan.engine.observers import Observers
from shardplan.engine.offsets import checking_offsets
from shardplan.engine.steps import Segment, Step, Steps
from shardplan.errors import ShardplanError
from shardplan.executor.run import run_segment
from shardplan.host.gc_pause import gc_paused
from shardplan.host.source import where_running
from shardplan.ops.pins import PIN

_FUNCTIONS = modes.apply_unseen, modes.function_forward
_SAME_OPS = "The model must do the same on every rank: nothing that it reads, but for weights, may depend on the rank."


class Engine(Protocol):
    library: Library
    steps: Steps
    observers: Observers
    alignments: dict[tuple[int, ...], Alignment]
    ignore_pins: bool
    checkpoint_writes: bool
    """Whether the model has been seen to write to a buffer under `torch.utils.checkpoint`."""
    calls_to_compile: int
    """For how many more calls new steps are compiled."""

    def name_of(self, x: Tensor) -> str | None:
        """The name of one of the model's parameters."""


class PlannedCall(Recording):
    def __init__(
        self, engine: Engine, module: nn.Module, name: str, arguments: Sequence[Tensor], generation: Generation | None
    ) -> None:
        self._generation, self._steps = generation, engine.steps
        self._engine, self._model, self._arguments = engine, module, set(map(id, arguments))
        super().__init__(engine.library, engine.steps.plan.mesh, engine.ignore_pins)
        self.module, self._job = name, engine.steps.job_mesh.job
        self.made: list[weakref.ref[Tensor]] = []
        """The global tensors that the call has computed."""
        self._has_failed = False
        self._compiles, self._has_compiled = engine.calls_to_compile > 0 and not generation, False

    def new_writer(self) -> Writer:
        return Writer(self.library, self.mesh, self._engine.name_of)

    def plans_checkpoints(self) -> bool:
        return not self._checkpoints_may_write

    def has_hooked_weights(self) -> bool:
        return self._has_hooked_weights

    @cached_property
    def _has_hooked_weights(self) -> bool:
        return any(
            p.requires_grad and autograd.hook_count(p) > isinstance(p, GlobalTensor) for p in self._model.parameters()
        )

    @cached_property
    def _checkpoints_may_write(self) -> bool:
        norms = (each for each in self._model.modules() if getattr(each, "track_running_stats", False))
        return self._engine.checkpoint_writes or any(each.training for each in norms)

    def is_alike_on_all_ranks(self, x: Tensor) -> bool:
        return type(x) is StandIn or isinstance(x, GlobalTensor) or id(x) in self._arguments

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        offsets = checking_offsets(args, kwargs)
        job = self._job
        outer, job.in_forward = job.in_forward, True
        with gc_paused():
            try:
                with self.recording(), offsets:
                    returned = function(*args, **kwargs)
            except Exception as error:
                # What it has done so far holds, as in one process. And if only some ranks fail, all must learn of it.
                if self.stopped:  # The others may wait in any op.
                    job.report(error)
                if not self._has_failed and job.network.cause is None:
                    self._run(f"raises {type(error).__name__}: {error}", None)
                raise
            else:
                self._run("returns", None)
            finally:
                job.in_forward = outer
                self.writer.release()
        return returned

    def run_tape(self, why: str) -> None:
        if self.writer.entries:
            self._run("looks at a value", why)
        else:
            self.take_writer().release()

    def _run(self, outcome: str, why: str | None) -> None:
        """Without a reason `why` the tape ends here, the call does."""
        writer = self.take_writer()
        self._has_failed = True
        self._engine.checkpoint_writes |= writer.checkpoint_writes
        try:
            with self._plainly(writer):
                closing = Closing(writer)
                if why is not None and _is_plain(closing.tape):
                    self._run_plain(closing)
                else:
                    self._run_planned(closing, outcome, why)
                self.made += [weakref.ref(x) for x in closing.finish() if isinstance(x, GlobalTensor)]
        except Exception as error:
            self._job.report(error)
            raise
        finally:
            writer.release()
        self._has_failed = False

    @contextlib.contextmanager
    def _plainly(self, writer: Writer) -> Iterator[None]:
        """Whatever the forward is in the middle of, calls that were made with gradients on get them."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.as_current(None))
            stack.enter_context(modes.unwatched())
            if torch.is_inference_mode_enabled() and any(each.meta.requires_grad for each in writer.variables):
                stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            yield

    def _run_plain(self, closing: Closing) -> None:
        """Nothing in it is global, so each rank computes all of it, as one process would."""
        tape = closing.tape
        origin = hash((*(entry.traced.digest for entry in tape.entries), *map(fingerprint, closing.tensors)))
        values = {source.value: x for source, x in zip(tape.sources, closing.tensors, strict=True)}
        replay(tape.entries, values, {output.value for output in tape.outputs})
        for entry in tape.entries:  # Ranks may come to compare it, as with the weights of a layer that is being built.
            if entry.traced.invocation.function is torch.empty and entry.first in values:
                values[entry.first].zero_()
        for position, output in enumerate(tape.outputs):
            x = closing.deliver(position, values.pop(output.value).detach())
            set_fingerprint(x, hash((origin, position)))

    def _run_planned(self, closing: Closing, outcome: str, why: str | None) -> None:
        tape, tensors = closing.tape, closing.tensors
        # Copies of weights get no gradient.
        generation = None if any(output.differentiable for output in tape.outputs) else self._generation
        tape = generation.with_layouts(tape) if generation else tape
        self._steps = steps = generation.steps if generation else self._engine.steps
        steps.note_habits(tensors)
        segment, positions = steps.segment(tape), None
        prints = list(map(fingerprint, tensors)) if self._job.size > 1 else []
        step, rows = self._agree(segment, prints, closing.keys, outcome)
        if len({tuple(row[:2]) for row in rows}) > 1:
            alignment, step, rows = self._align(segment, prints, closing.keys, tuple(row[0] for row in rows))
            segment, positions = steps.segment(alignment.tape), alignment.outputs
            tensors = [tensors[at] for at in alignment.sources]
        if _is_plain(segment.tape) and positions is None:
            return self._run_plain(closing)
        if step is None or len({row[2] for row in rows}) > 1:
            step = steps.new_step(segment, self._compiles)
            self._engine.calls_to_compile -= self._compiles and not self._has_compiled
            self._has_compiled = True
        origin = tuple(rows[0][:2])

        def deliver(position: int, x: Tensor | None) -> Tensor:
            own = position if positions is None else positions[position]
            held = x if own is None else closing.deliver(own, x)
            assert held is not None
            set_fingerprint(held, hash((*origin, position)))
            return held

        self._engine.observers.note_segment(len(segment.tape.entries), why)
        tensors = generation.moved(segment.tape.sources, tensors) if generation else tensors
        run_segment(step, tensors, closing.keys, deliver)

    def _agree(
        self, segment: Segment, prints: Sequence[int], keys: Sequence[int], outcome: str
    ) -> tuple[Step | None, list[list[int]]]:
        """The step that this rank has, and for each rank, digests of its tape, its tensors and its step."""
        step = None
        if not _is_plain(segment.tape):
            step = self._steps.known_step(segment, may_resize=not self._compiles)
        own = segment.digest, hash((*prints, *keys)), step.digest if step else 0
        facts = {
            "the call": f"a forward of {type(self._model).__name__}",
            "what its forward does next": f"it {outcome}",
            "what the script does that takes memory": self._steps.fitted_to,
        }
        return step, require_same(self._job, facts, _SAME_OPS, own, lambda: module_facts(self._model))

    def _align(
        self, segment: Segment, prints: Sequence[int], keys: Sequence[int], digests: tuple[int, ...]
    ) -> tuple[Alignment, Step | None, list[list[int]]]:
        """An earlier call's alignment is tried first."""
        alignments = self._engine.alignments
        for alignment in (alignments.get(digests), None):
            alignment = alignment or aligned(
                segment.tape, all_gather_object(self._job, summary_of(segment.tape, prints)), self._job.rank
            )
            if alignment is None:
                break
            other = self._steps.segment(alignment.tape)
            step, rows = self._agree(other, [prints[at] for at in alignment.sources], keys, "orders its calls")
            if len({tuple(row[:2]) for row in rows}) == 1:
                alignments[digests] = alignment
                return alignment, step, rows
        self._explain(segment.tape, prints, keys)

    def _explain(self, tape: Tape, prints: Sequence[int], keys: Sequence[int]) -> NoReturn:
        counts = all_gather_object(self._job, Counter(entry.traced.digest for entry in tape.entries))
        odd = (entry for entry in tape.entries if len({each[entry.traced.digest] for each in counts}) > 1)
        entry = next(odd, None)
        facts: dict[str, object] = {
            "the ops that the model runs": f"{entry.traced.invocation} in `{entry.module}`" if entry else "no such call"
        }
        for source, number in zip(tape.sources, prints, strict=True):
            reader = next((entry for entry in tape.entries if source.value in entry.operands), None)
            use = f" that `{reader.module or 'the model'}` gives {reader.traced.invocation.name}" if reader else ""
            facts[f"tensor {source.value}{use}"] = f"{source.name or source.meta}, checksum {number % (1 << 32):08x}"
        facts |= {
            "the state of torch's generator": hash(tuple(keys)),
            "the tensors that the forward keeps": tape.outputs,
        }
        require_same(self._job, module_facts(self._model) | facts, _SAME_OPS)
        raise ShardplanError(f"Ranks disagree on the order of the ops that the model runs. {_SAME_OPS}")

    def run_for_real(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], why: CaptureError) -> Any:
        name = function_name(function)
        named = isinstance(why, NotAnOp) or function in _FUNCTIONS or why is self.stopped
        reason = str(why) if named else f"calls {name}, which {why}"
        is_method = bool(args) and type(args[0]) is StandIn and getattr(Tensor, name, None) is function
        self.run_tape(reason)
        if is_method:  # The object may now be a global tensor, which has its own.
            function = getattr(type(args[0]), name)
        # A checkpoint would run all its Python again in the backward, and expect the same tensors to be saved.
        planned = modes.without_saved_tensor_hooks(lambda pack: modes.is_checkpoints(pack) and self.plans_checkpoints())
        try:
            with self.as_current(None), planned:
                returned = function(*args, **kwargs)
        except Exception as error:
            if not isinstance(why, NotAnOp):
                self._job.report(error)
            raise
        operands = [modes.unwrapped(x) for x in tensors_among((args, dict(kwargs)))]
        operands = [x for x in operands if isinstance(x, GlobalTensor)]
        origin = hash(tuple(hash((fingerprint(x), *(self._engine.name_of(x) or "").encode())) for x in operands))
        given = set(map(id, operands))
        for position, x in enumerate(tensors_among(returned)):
            if isinstance(x, GlobalTensor) and id(x) not in given:
                set_fingerprint(x, hash((origin, position)))
                self.made.append(weakref.ref(x))
        if operands and not isinstance(why, NotAnOp):
            warn = function not in _FUNCTIONS and any(isinstance(x, nn.Parameter) for x in operands)
            self._engine.observers.note_op_by_op(lambda: reason + where_running(sys._getframe()), warn)
        return returned


def _is_plain(tape: Tape) -> bool:
    if any(source.layout or source.meta.requires_grad for source in tape.sources):
        return False
    return not any(entry.key is not None or entry.traced.invocation.function is PIN for entry in tape.entries)
