"""The programs for a model's tapes.

A tape that was seen before has its programs. One that differs from another only in sizes or numbers gets that one's,
resized. Any other is stitched into a graph, given the plan's choices and lowered. Nothing is ever solved again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter, itemgetter
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor, nn

from shardplan.caches import forget_sizes, size_cache
from shardplan.capture import stitch
from shardplan.capture.links import Links
from shardplan.capture.meta import TensorMeta
from shardplan.capture.tape import Tape
from shardplan.capture.traced import Traced
from shardplan.capture.writer import Library
from shardplan.comm.agreement import digest
from shardplan.engine.accumulating import Accumulation
from shardplan.engine.template import Template, lower_under, working
from shardplan.executor.accumulation import Unsummed
from shardplan.executor.step import Backward, Forward, Target
from shardplan.executor.unread import Habits
from shardplan.ir.graph import Graph, GraphSharding
from shardplan.ir.plan import PlanSpec
from shardplan.layout.sbp import Layout, S
from shardplan.layout.strides import dense_strides, memory_order
from shardplan.program.instructions import Fusion
from shardplan.program.phases import split_phases
from shardplan.program.resizing import CantResize, Resizing, resized_signatures

_log = logging.getLogger(__name__)

MOST_ENTRIES = 150_000
"""Of all the tapes whose steps are kept. As many again are kept with their graphs."""
MOST_TEMPLATES = 6
"""For one family."""
_LEAST_WEIGHT = 300
"""A tape counts as at least so many entries."""
_LEAST_FAMILIES, _MOST_FAMILIES = 4, 1000
_BYTES_AN_ENTRY = 3 << 10
"""Of resident memory. An op of a graph that is lowered counts as one entry, and a kernel as two."""
_DIGEST, _OUTLINE, _SOURCE = attrgetter("traced.digest"), attrgetter("traced.outline"), attrgetter("meta", "layout")
_TRACED, _WIRING = itemgetter(0), itemgetter(slice(1, None))


def _weight(entries: int) -> int:
    return min(max(entries, _LEAST_WEIGHT), MOST_ENTRIES)


class Family:
    """The tapes that differ in sizes and numbers alone."""

    def __init__(self, key: _Hashed, tape: Tape) -> None:
        self.key, self.links, self.weight = key, Links(tape), 3 * len(tape.entries)
        self.usual = self.links.likely_backward()
        """The backward that a forward saves for."""
        self._last: stitch.Backward | None = None
        self.templates: list[Template] = []
        self._latest = tape
        ends = [(x.value, x.name) for x in tape.sources], [(x.value, *x[2:]) for x in tape.outputs]
        self.digest = hash((digest(repr(ends)), *((x.operands, x.region or 0, x.key or 0) for x in tape.entries)))
        """Of how its calls are wired."""

    def sharing(self, tape: Tape) -> Tape:
        """An equal tape, made of the latest one's parts as far as it can be. The collector walks all that is kept."""
        parts = (
            tuple([old if old == new else new for old, new in zip(olds, news, strict=True)])
            for olds, news in zip(self._latest, tape, strict=True)
        )
        self._latest = Tape._make(parts)
        return self._latest

    def note(self, which: stitch.Backward) -> None:
        """The first backward becomes the usual one, and so does any that comes twice in a row."""
        if which.wanted is None:
            self.usual = which if self._last in (None, which) else self.usual
            self._last = which


class Segment:
    """A tape that has been seen."""

    def __init__(self, key: _Hashed, tape: Tape, family: Family) -> None:
        self.key, self.tape, self.family = key, tape, family
        self.steps: dict[stitch.Backward, Step] = {}

    @property
    def weight(self) -> int:
        return _weight(max(len(self.tape.entries), sum(step.weight for step in self.steps.values())))

    @cached_property
    def digest(self) -> int:
        """Equal on ranks that have made the same calls in the same order."""
        sources, entries, outputs = self.tape
        tensors = [*map(_SOURCE, sources), *((x.meta, None) for x in outputs)]
        return hash((self.family.digest, *map(_DIGEST, entries), *itertools.starmap(_digest_of, tensors)))


@size_cache(1 << 10)
def _digest_of(meta: TensorMeta, layout: Layout | None) -> int:
    return digest(repr((meta, layout)))


class Steps:
    def __init__(
        self, plan: PlanSpec, target: Target, library: Library, in_backward: Callable[[bool], Any], reads_outputs: bool
    ) -> None:
        self.plan, self.device, self.in_backward = plan, target.device, in_backward
        self.job_mesh, self.library = target.job_mesh, library
        self._added = self._last_added = 0
        """The weight of the steps that were made since any were last forgotten, and that of the latest."""
        self._room: float = target.most_kept or math.inf
        """The bytes that they may take."""
        self._segments = LRUCache[_Hashed, Segment](MOST_ENTRIES, lambda each: each.weight)
        most = 2 * min(target.most_kept // _BYTES_AN_ENTRY or MOST_ENTRIES, MOST_ENTRIES)
        self._families = LRUCache[Any, Family](
            most, lambda each: min(max(each.weight, most // _MOST_FAMILIES), most // _LEAST_FAMILIES)
        )
        self.unsummed, self.accumulation = Unsummed(self.job_mesh, self.device), Accumulation(plan)
        self.habits = Habits(reads_outputs=reads_outputs)
        self.fitted_to = dataclasses.replace(self.habits)
        self.target = target._replace(habits=self.habits if target.limit else None)

    def note_habits(self, tensors: Sequence[Tensor]) -> None:
        """Steps that were fitted to the limit without one are made anew."""
        if self.target.limit:
            self.habits.accumulates |= any(isinstance(x, nn.Parameter) and x.grad is not None for x in tensors)
            if self.habits != self.fitted_to:
                self.fitted_to = dataclasses.replace(self.habits)
                self._segments.clear()
                self._families.clear()

    def segment(self, tape: Tape) -> Segment:
        key = _Hashed(tape)
        found = self._segments.get(key)
        if found is None:
            if self._added and (self._added + self._last_added) * _BYTES_AN_ENTRY > self._room:
                self._forget(tape)
            outline = _Hashed(_outline(tape))
            family = self._families.get(outline) or self._families.setdefault(outline, Family(outline, tape))
            key.items = tape = family.sharing(tape)
            found = self._segments[key] = Segment(key, tape, family)
        return found

    def _forget(self, coming: Tape) -> None:
        """All but the latest template of each family."""
        tapes = [coming]
        for family in list(self._families.values()):
            del family.templates[1:]
            tapes += [each.tape for each in family.templates]
        kept, calls = set(map(id, tapes)), {entry.traced for tape in tapes for entry in tape.entries}
        for key in [key for key, each in self._segments.items() if id(each.tape) not in kept]:
            del self._segments[key]
        for call in [call for call, traced in self.library.items() if traced not in calls]:
            del self.library[call]
        forget_sizes()
        self._added = 0

    def _add(self, segment: Segment, template: Template) -> Step:
        step = segment.steps[segment.family.usual] = Step(self, segment, template)
        self._segments[segment.key], self._last_added = segment, segment.weight  # It weighs more now.
        self._added += self._last_added
        return step

    def known_step(self, segment: Segment, may_resize: bool) -> Step | None:
        """A step that needs no lowering."""
        family = segment.family
        if family.usual not in segment.steps and may_resize:
            for template in (each for each in family.templates if each.which == family.usual and each.growth):
                with contextlib.suppress(CantResize):
                    self._add(segment, template)
                    _log.info("resized a segment of %d torch calls", len(segment.tape.entries))
                    break
        return segment.steps.get(family.usual)

    def new_step(self, segment: Segment, compiled: bool) -> Step:
        family = segment.family
        _log.info("lowering a new segment of %d torch calls", len(segment.tape.entries))
        with working(self.job_mesh.job, segment.tape):
            fusion = Fusion.INDUCTOR if compiled else self.target.fusion
            target = self.target._replace(fusion=fusion, replayed=compiled and self.target.replayed)
            template = Template(segment.tape, segment.digest, family.usual, self.plan, target, self.fitted_to)
            family.templates = [template, *family.templates[: MOST_TEMPLATES - 1]]
            family.weight = max(family.weight, len(template.stitched.graph.nodes) + template.kernel_count)
            self._families[family.key] = family
            self._room = min(self._room, template.room) if target.most_kept else math.inf
            return self._add(segment, template)


class _Hashed:
    """A long tuple as a key that is hashed once."""

    __slots__ = ("_hash", "items")

    def __init__(self, items: tuple[Any, ...]) -> None:
        self.items, self._hash = items, hash(items)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Hashed) or self._hash != other._hash:
            return False
        if self.items is not other.items and self.items == other.items:
            other.items = self.items  # A cache compares several times for one look-up.
        return self.items is other.items


def _outline(tape: Tape) -> tuple[Any, ...]:
    sources = tuple((value, meta.outline, _unblocked(layout), name) for value, meta, layout, name in tape.sources)
    entries = tuple(map(_OUTLINE, tape.entries)), tuple(map(_WIRING, tape.entries))
    return sources, entries, tuple((value, meta.outline, *rest) for value, meta, *rest in tape.outputs)


@size_cache(1 << 10)
def _unblocked(layout: Layout | None) -> tuple[Any, ...] | None:
    return layout and tuple(sbp.dim if type(sbp) is S else sbp for sbp in layout)


class Step:
    """A template at the sizes of one tape. Raises `CantResize` if it does not fit them."""

    def __init__(self, steps: Steps, segment: Segment, template: Template) -> None:
        self.tape, self.links, self.job_mesh = segment.tape, segment.family.links, steps.job_mesh
        self.digest, self.in_backward = template.digest, steps.in_backward
        self._note, self._template, self._plan, self._device = segment.family.note, template, steps.plan, steps.device
        self.unsummed, self._accumulation, self._is_limited = (
            steps.unsummed,
            steps.accumulation,
            bool(steps.target.limit),
        )
        self.note_backward: Callable[[bool], None] = steps.accumulation.note_backward
        self._resizing, self._kernels = self._same_sizes(), template.kernels
        self._stand_for: dict[Traced, Traced] = {}
        """This tape's calls, by the template's. It is empty if they are the same."""
        stitched, backward = template.backward(template.which, from_inputs=False)
        if self.tape is not template.tape:
            self._kernels = steps.target.kernels(template.kernels)
            later = (action for each in template.later for action in each.program().actions)
            self._match(stitched, [*template.forward.actions, *backward.actions, *later])
        repeats = self.tape is template.tape
        self.forward = template.forward.bound(self._resizing, self._kernels, repeats)
        self._backwards = {(template.which, False): backward.bound(self._resizing, self._kernels, repeats)}
        self.weight = 2 * template.kernel_count + len(stitched.graph.nodes) * repeats
        """The same on all ranks, so that they keep the same steps."""

    def _same_sizes(self) -> Resizing:
        return Resizing(self._plan.mesh, self._plan.machine)

    def _match(self, stitched: stitch.Stitched, actions: Sequence[Any]) -> None:
        old_tape, resizing = self._template.tape, self._resizing
        pairs = dict.fromkeys(zip(map(_TRACED, old_tape.entries), map(_TRACED, self.tape.entries), strict=True))
        self._stand_for = dict(iter(pairs))
        if len(self._stand_for) < len(pairs):
            raise CantResize
        sources = dict.fromkeys(zip(map(_SOURCE, old_tape.sources), map(_SOURCE, self.tape.sources), strict=True))
        for (old_meta, _), (new_meta, _) in sources:
            resizing.add_spec(old_meta.spec, new_meta.spec)
        for old_call, new_call in pairs:
            _add_fragments(resizing, old_call.forward, new_call.forward)
        self._match_backward(resizing, stitched)
        if resizing.growth() > self._template.growth:
            raise CantResize
        layouts = [(meta.spec, old, new) for (meta, old), (_, new) in sources if old]
        resizing.add_actions(actions, layouts)

    def _match_backward(self, resizing: Resizing, stitched: stitch.Stitched) -> None:
        for old, tangents in stitched.fragments:
            new = self._stand_for[old]
            resized = tuple(
                strides and (resizing.strides(a.meta.spec.shape, strides) or _dense_like(strides, a.meta, b.meta))
                for strides, a, b in zip(tangents, old.results, new.results, strict=True)
            )
            _add_fragments(resizing, old.fragment(tangents), new.fragment(resized))
        for call in stitched.sums:
            resizing.add_sum(call)

    def backward(self, which: stitch.Backward, from_inputs: bool) -> Backward:
        self._note(which)
        if (which, from_inputs) not in self._backwards:
            self._backwards[which, from_inputs] = self._other_backward(which, from_inputs)
        return self._backwards[which, from_inputs]

    def unsummed_backward(self, which: stitch.Backward) -> Backward | None:
        if self._accumulation.count < 2 or which != self._template.which or self._template.unsummed is None:
            return None
        return self._unsummed if self._accumulation.pays(self._template.unsummed.unsummed.values()) else None

    @cached_property
    def _unsummed(self) -> Backward:
        assert self._template.unsummed is not None
        return self._template.unsummed.bound(self._resizing, self._kernels)

    def _other_backward(self, which: stitch.Backward, from_inputs: bool) -> Backward:
        if not self._stand_for:
            return self._template.backward(which, from_inputs)[1].bound(self._resizing, self._kernels)
        if not self._is_limited:  # Or it must be fitted at its own sizes.
            stitched, backward = self._template.backward(which, from_inputs)
            with contextlib.suppress(CantResize):
                self._match_backward(resizing := self._resizing.copy(), stitched)
                resizing.add_actions(backward.actions)
                return backward.bound(resizing, self._kernels)
        own = self._template.lowered(stitch.stitch(self.tape, which), which, self._sharding(), from_inputs=True)
        return own.bound(self._same_sizes(), self._kernels)

    def _sharding(self) -> GraphSharding:
        """Of the forward, at this tape's sizes."""
        graph, sharding = self._template.stitched.graph, self._template.sharding
        inputs = {value: self._resizing.layout(graph.values[value], old) for value, old in sharding.inputs.items()}
        return GraphSharding(resized_signatures(graph, sharding.signatures, self._resizing), inputs, ())

    def draws(self, tensors: Sequence[Tensor], keys: Sequence[int]) -> Mapping[tuple[int, int], Sequence[Tensor]]:
        if not keys:
            return {}
        stitched, forward = stitch.stitch(self.tape, stitch.Backward(frozenset())), self._sharding()
        nodes = [node for index, node in enumerate(stitched.graph.nodes) if node.draw and index in forward.signatures]
        values = [value for node in nodes for value in node.outputs]
        graph = dataclasses.replace(stitched.graph, outputs=values, plain=frozenset())
        step = lower_under(self._plan, graph, {value: forward.inputs[value] for value in stitched.sources}, forward)
        orders = [memory_order(graph.values[value].shape, graph.strides[value]) for value in values]
        drawing = Forward(
            step, split_phases(step), Target(self.job_mesh, self._device, self._plan.machine), stitched.sources, orders
        )
        with torch.no_grad():
            results = iter(drawing.bound(self._same_sizes(), self._kernels)(tensors, keys)[0].values())
        return {node.draw: [next(results) for _ in node.outputs] for node in nodes if node.draw}


def _add_fragments(resizing: Resizing, old: Graph, new: Graph) -> None:
    if new is not old and new.outline != old.outline:
        raise CantResize
    resizing.add_graphs(old, new)


def _dense_like(strides: Sequence[int], old: Any, new: Any) -> tuple[int, ...]:
    return dense_strides(new.shape, memory_order(old.shape, strides))
