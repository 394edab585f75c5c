"""Checking the indices in an example, which a trace on fake tensors never looks at."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from shardplan._torch import schema
from shardplan.errors import ShardplanError
from shardplan.ir.graph import Graph
from shardplan.ops.kernel import with_arguments
from shardplan.ops.registry import as_sequence, aten

_INDEXED = (aten.embedding.default, aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)


def check_indices(graph: Graph, known: Mapping[int, Tensor]) -> None:
    """Compute the integer tensors that follow from `known` inputs, and check those that pick rows or classes."""
    known = {
        value: x for value, x in known.items() if type(x) is Tensor and not x.is_meta and not x.is_floating_point()
    }
    needed: set[int] = set()  # Only these are computed: a mask may be far larger than this rank's part of it.
    for node in reversed(graph.nodes):
        if node.call.op in _INDEXED:
            needed.add(node.inputs[1])
        elif not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
    for _, node in graph.live_nodes():
        call = node.call
        if node.backward:
            return
        if call.op in _INDEXED:
            if (indices := known.get(node.inputs[1])) is not None:
                ignored = schema.named_arguments(call.op, call.args, call.kwargs).get("ignore_index")
                size = call.args[0].shape[0 if ignored is None else min(1, call.args[0].ndim - 1)]
                wrong = indices[((indices < 0) | (indices >= size)) & (indices != ignored)]
                if wrong.numel():
                    what = f"the embedding `{node.module}`" if ignored is None else "the loss"
                    raise ShardplanError(
                        f"The model rejects the example: {what} gets index {int(wrong[0])}, but takes 0 to {size - 1}. "
                        "Pass an example on which the model runs in one process."
                    )
        elif node.draw is None and not needed.isdisjoint(node.outputs) and all(value in known for value in node.inputs):
            if not any(graph.values[value].dtype.is_floating_point for value in node.outputs):
                function = aten.reshape if call.op in (aten.view.default, aten._unsafe_view.default) else call.op
                results = with_arguments(function, call)(*(known[value] for value in node.inputs))
                known.update(zip(node.outputs, as_sequence(results), strict=False))
