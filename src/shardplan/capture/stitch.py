"""From a tape to a graph: its calls' fragments are joined, forward and then backward, and gradients are summed."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from shardplan.caches import size_cache
from shardplan.capture.tape import Entry, Tape
from shardplan.capture.traced import Tangents, Traced
from shardplan.ir.graph import Call, Graph, Node
from shardplan.layout.rule import TensorSpec
from shardplan.layout.shards import Shape
from shardplan.layout.strides import dense_strides, memory_order
from shardplan.ops.registry import aten

_SHARED = (aten.scalar_tensor.default, aten.where.self)
"""Each attention turns the same boolean mask into floats with these. Once will do."""


class Backward(NamedTuple):
    """Which backward of a tape is meant. Outputs are named by their positions."""

    starts: frozenset[int]
    """The outputs at which a gradient arrives."""
    stops: frozenset[int] = frozenset()
    """The outputs whose gradient from later calls is left out, as it has gone through autograd."""
    wanted: int | None = None
    """The output whose gradient from later calls is asked for. None asks for those of the sources."""


class Stitched(NamedTuple):
    graph: Graph
    sources: list[int]
    """The graph's value for each of the tape's sources."""
    fragments: dict[tuple[Traced, Tangents], None]
    """Those that the backward has used, in order."""
    sums: set[Call]


def stitch(tape: Tape, backward: Backward) -> Stitched:
    """The forward's nodes and values are the same for any backward."""
    builder = _Builder()
    sources = [builder.add_value(source.meta.spec, source.meta.strides) for source in tape.sources]
    builder.value_of.update(zip((source.value for source in tape.sources), sources, strict=True))
    placed = [builder.add_forward(entry) for entry in tape.entries]
    outputs = [builder.value_of[output.value] for output in tape.outputs]

    tangents, external = {}, {}
    for position in sorted(backward.starts):
        value, meta = tape.outputs[position][:2]
        external[value] = tangents[position] = builder.add_value(meta.spec, dense_strides(meta.shape, meta.order))
    stopped = {tape.outputs[position].value for position in backward.stops}
    goal = None if backward.wanted is None else tape.outputs[backward.wanted].value
    given = {source.value for source in tape.sources}
    for entry, (values, first_node) in zip(reversed(tape.entries), reversed(placed), strict=True):
        if goal in entry.results:
            break
        arrived: list[int | None] = []
        for value in entry.results:
            inner = None if value in stopped or value in given else builder.gradient_of.get(value)
            arrived.append(builder.add_sum(external.get(value), inner, entry.module))
        if any(each is not None for each in arrived):
            builder.add_backward(entry, values, first_node, arrived)
    ends = [source.value for source in tape.sources if source.meta.requires_grad] if goal is None else [goal]
    gradients = {builder.value_of[value]: builder.gradient_of[value] for value in ends if value in builder.gradient_of}

    named = {source.name: value for source, value in zip(tape.sources, sources, strict=True) if source.name}
    others = [(source, value) for source, value in zip(tape.sources, sources, strict=True) if not source.name]
    graph = Graph(
        builder.values,
        builder.strides,
        builder.nodes,
        parameters=named,
        arguments=[value for _, value in others],
        outputs=outputs,
        constants=builder.constants,
        layouts={value: source.layout for source, value in others if source.layout},
        plain=plain_outputs(tape),
        tangents=tangents,
        gradients=gradients,
    )
    return Stitched(graph, sources, builder.fragments, builder.sums)


def plain_outputs(tape: Tape) -> frozenset[int]:
    """Scalars, and what would be plain op by op: all that comes from plain tensors alone."""
    is_global = {source.value: bool(source.layout or source.name) for source in tape.sources}
    for entry in tape.entries:
        answer = entry.traced.is_global([is_global[value] for value in entry.operands])
        for value in entry.results:
            is_global.setdefault(value, answer)
    plain = []
    for position, output in enumerate(tape.outputs):
        if output.target is not None:
            if not is_global[tape.sources[output.target].value]:
                plain.append(position)
        elif not output.is_view and not (output.meta.shape and is_global[output.value]):
            plain.append(position)
    return frozenset(plain)


@size_cache(1 << 10)
def _sum_call(spec: TensorSpec) -> Call:
    return Call(aten.add.Tensor, (spec, spec), {}, (spec,))


def _sharing_key(node: Node, inputs: tuple[int, ...], fragment: Graph, entry: Entry) -> Hashable | None:
    """Equal for a forward's ops of which one will do.

    Autocast casts an activation anew for each projection that reads it. Only sibling modules share such a cast, so that
    it lives no longer, and is recomputed with its block.
    """
    if node.call.op is aten._to_copy.default and node.outputs[0] not in fragment.outputs:
        return node.call, inputs, entry.module.rpartition(".")[0], entry.region
    return (node.call, inputs) if node.call.op in _SHARED else None


class _Builder:
    def __init__(self) -> None:
        self.values: list[TensorSpec] = []
        self.strides: list[Shape] = []
        self.nodes: list[Node] = []
        self.constants: dict[int, Any] = {}
        self.value_of: dict[int, int] = {}
        """For each of the tape's values."""
        self.gradient_of: dict[int, int] = {}
        """For some of the tape's values, the sum of the gradients from the calls that read it."""
        self.fragments: dict[tuple[Traced, Tangents], None] = {}
        self.sums: set[Call] = set()
        self._constant_values: dict[int, int] = {}
        self._shared: dict[Hashable, tuple[int, ...]] = {}
        self._drawn: dict[tuple[tuple[int, int], Call], int] = {}

    def add_value(self, spec: TensorSpec, strides: Shape) -> int:
        self.values.append(spec)
        self.strides.append(strides)
        return len(self.values) - 1

    def add_forward(self, entry: Entry) -> tuple[dict[int, int], list[int]]:
        """The graph's value for each of the fragment's, and the index of each node."""
        fragment = entry.traced.forward
        values = {slot: self.value_of[value] for slot, value in enumerate(entry.operands)}
        indices: list[int] = []
        for node in fragment.nodes:
            indices.append(len(self.nodes))
            self._add_node(node, fragment, entry, values, indices)
        for value, output in zip(entry.results, fragment.outputs, strict=True):
            self.value_of.setdefault(value, self._value(output, fragment, values))
        return values, indices

    def add_backward(
        self, entry: Entry, forward: dict[int, int], indices: Sequence[int], arrived: Sequence[int | None]
    ) -> None:
        tangents = tuple(None if each is None else self.strides[each] for each in arrived)
        self.fragments[entry.traced, tangents] = None
        fragment = entry.traced.fragment(tangents)
        values = forward | {seed: arrived[index] for index, seed in fragment.tangents.items()}
        for node in fragment.nodes[len(indices) :]:
            self._add_node(node, fragment, entry, values, indices)  # type: ignore[arg-type]
        for slot, gradient in fragment.gradients.items():
            operand, term = entry.operands[slot], self._value(gradient, fragment, values)  # type: ignore[arg-type]
            self.gradient_of[operand] = self.add_sum(self.gradient_of.get(operand), term, entry.module)  # type: ignore[assignment]

    def add_sum(self, a: int | None, b: int | None, module: str) -> int | None:
        if a is None or b is None:
            return b if a is None else a
        spec = self.values[a]
        total = self.add_value(spec, dense_strides(spec.shape, memory_order(spec.shape, self.strides[a])))
        self.sums.add(call := _sum_call(spec))
        self.nodes.append(Node(call, (a, b), (total,), module, backward=True))
        return total

    def _value(self, value: int, fragment: Graph, values: dict[int, int]) -> int:
        if value not in values:
            constant = fragment.constants[value]
            if id(constant) not in self._constant_values:
                self._constant_values[id(constant)] = new = self.add_value(fragment.values[value], constant.stride())
                self.constants[new] = constant
            values[value] = self._constant_values[id(constant)]
        return values[value]

    def _add_node(
        self, node: Node, fragment: Graph, entry: Entry, values: dict[int, int], indices: Sequence[int]
    ) -> None:
        call, inputs = node.call, tuple([self._value(value, fragment, values) for value in node.inputs])
        key = None if node.backward else _sharing_key(node, inputs, fragment, entry)
        if key in self._shared:
            values.update(zip(node.outputs, self._shared[key], strict=True))
            return
        outputs = tuple([self.add_value(fragment.values[value], fragment.strides[value]) for value in node.outputs])
        values.update(zip(node.outputs, outputs, strict=True))
        if key is not None:
            self._shared[key] = outputs
        draw, same_rng_as = None, None if node.same_rng_as is None else indices[node.same_rng_as]
        if node.draw is not None:
            assert entry.key is not None
            draw = entry.key, node.draw[1]
            first = self._drawn.setdefault((draw, call), len(self.nodes))
            same_rng_as = first if first < len(self.nodes) else None
        self.nodes.append(Node(call, inputs, outputs, entry.module, node.backward, draw, same_rng_as, entry.region))
