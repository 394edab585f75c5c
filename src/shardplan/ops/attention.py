"""Fused attention, on CPU and CUDA, and its gradients. One template reads each variant's arguments by name.

Factors: b is the batch, h the key-value heads, r the query heads for each of them, and q the queries.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardplan._torch import schema
from shardplan._torch.schema import Op
from shardplan.layout.rule import LocalSizes, Rule, TensorSpec
from shardplan.ops.attention_bands import attend_some
from shardplan.ops.kernel import Shard, zero_results
from shardplan.ops.notation import Named, Outputs, call_with, pattern, tensor_argument_names
from shardplan.ops.registry import aten, kernel_overrides, rule
from shardplan.ops.samples import Sample, sample

CPU = aten._scaled_dot_product_flash_attention_for_cpu.default
CPU_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_MOST_BLOCKS, _LEAST_BLOCK = 32, 256
"""Each rank gets a run of every block of causal queries, so with m blocks the work differs by less than 1 in m."""
_QUERIES_A_CALL = 64
"""A kernel that is called for one run reads all earlier keys, which takes about as long as so many more queries."""
_SCRATCH = 6
"""Times the keys' entries: the gradients of keys and values, as a run's terms and as totals in float32."""


def attention(*, op: Op, named: Named, outputs: Outputs) -> Rule | None:
    query, key, value = named["query"], named["key"], named["value"]
    if (
        query.ndim != 4
        or key.shape[:2] != value.shape[:2]
        or query.shape[0] != key.shape[0]
        or named.get("return_debug_mask")
    ):
        return None
    names, backward = tensor_argument_names(op), "out" in named
    length, is_causal = query.shape[2], named["is_causal"]
    blocks = _blocks(length) if is_causal else 1
    has_mask = any(named.get(name) for name in ("attn_mask", "attn_bias"))
    logsumexp = named["logsumexp"] if backward else outputs[1]
    by_queries = not named["dropout_p"] and logsumexp is not None and logsumexp.shape[2:3] == (length,)
    by_queries &= not is_causal or (key.shape[2] == length and not has_mask)
    q = "_" if not by_queries else f"({blocks} q)" if blocks > 1 else "q"
    per_query, per_key = ["b", "(h r)", q, "_"], ["b", "h", "_", "_"]

    def entry(name: str, spec: TensorSpec | None) -> list[str]:
        ndim = spec.ndim if spec else 0
        if name in ("key", "value"):
            return per_key
        if name in ("attn_mask", "attn_bias"):
            return per_query[4 - ndim :]
        return per_query[:ndim] if name in ("query", "out", "logsumexp", "grad_out", "grad_out_") else ["_"] * ndim

    results = ["query", "key", "value", "attn_bias"] if backward else ["out", "logsumexp"]
    results += ["opaque"] * len(outputs)

    def local(shard: Shard, *tensors: Tensor) -> Any:
        if shard.empty:
            return zero_results(tuple(outputs), shard, tensors[0].device)
        if "q" in shard.factors:
            return attend_some(op, named, shard, tensors, blocks)
        return call_with(op, named, tensors)

    def queries(local: LocalSizes) -> float:
        """As many as would be the same work unsplit. A causal block's last run sees the most keys."""
        if not by_queries:
            return length
        if not is_causal or local.q * blocks == length:
            return local.q * blocks
        return (local.q + _QUERIES_A_CALL) * (blocks + 1 - local.q * blocks / length)

    # The forward is two products for each query and key; the backward is five.
    per_pair = 2 * (3 * key.shape[3] + 2 * value.shape[3] if backward else key.shape[3] + value.shape[3])
    return Rule(
        pattern([entry(name, named[name]) for name in names], map(entry, results, outputs)),
        split="" if backward else "b h q",
        summed="b h q" if backward else "",
        sizes={"h": key.shape[1]},
        contiguous="q" if is_causal and by_queries else "",
        work=lambda local: per_pair * key.shape[2] * local.b * local.h * local.r * queries(local),
        scratch=lambda local: _SCRATCH * local.inputs[2] * (is_causal and queries(local) != length and backward),
        kind="matmul",
        rate="attention",
        local=local,
    )


def _blocks(length: int) -> int:
    return next((n for n in range(min(_MOST_BLOCKS, length // _LEAST_BLOCK), 1, -1) if length % n == 0), 1)


def _aligned(bias: Tensor) -> Tensor:
    """The memory-efficient kernel wants every row of a bias to start at a multiple of 8 entries."""
    if all(stride % 8 == 0 for stride in bias.stride()[:-1]):
        return bias
    return torch.nn.functional.pad(bias, (0, -bias.shape[-1] % 8))[..., : bias.shape[-1]]


def _with_aligned_bias(op: Op, *args: Any, **kwargs: Any) -> Any:
    named = schema.named_arguments(op, args, kwargs)
    bias = named["attn_bias"]
    args, kwargs = schema.call_form(op, {**named, "attn_bias": bias if bias is None else _aligned(bias)})
    return op(*args, **kwargs)


_Q, _KV, _LSE = (3, 4, 5, 8), (3, 2, 6, 8), (3, 4, 5)
_FULL, _SEED = (3, 4, 6, 8), lambda: torch.zeros((), dtype=torch.int64)
_LONG, _EVEN = (1, 1, 3 * _LEAST_BLOCK, 2), (1, 2, 32, 8)
_SAMPLES: dict[Op, list[Sample]] = {
    CPU: [
        sample(_Q, _KV, _KV, 0.0, True),
        sample(_FULL, _KV, _KV, 0.0, True),
        sample(_LONG, _LONG, _LONG, 0.0, True),
        sample(_Q, _KV, _KV, attn_mask=(3, 1, 5, 6)),
        sample(_Q, _FULL, _FULL, attn_mask=(5, 6)),
    ],
    CPU_BACKWARD: [
        sample(_Q, _Q, _KV, _KV, _Q, _LSE, 0.0, causal, attn_mask=mask)
        for causal, mask in ((True, None), (False, (1, 4, 5, 6)))
    ]
    + [sample(q, q, kv, kv, q, q[:3], 0.0, True) for q, kv in ((_FULL, _KV), (_LONG, _LONG))],
    aten._scaled_dot_product_flash_attention.default: [sample(q, _KV, _KV, 0.0, True) for q in (_Q, _FULL)],
    aten._scaled_dot_product_flash_attention_backward.default: [
        sample(q, q, _KV, _KV, q, q[:3], _SEED, _SEED, q[2], 6, 0.0, True, _SEED, _SEED) for q in (_Q, _FULL)
    ],
    aten._scaled_dot_product_efficient_attention.default: [
        sample(_Q, _FULL, _FULL, (3, 4, 5, 6), True),
        sample(_EVEN, _EVEN, _EVEN, (1, 1, 32, 32), True),
        sample(_EVEN, _EVEN, _EVEN, None, True, 0.0, True),
    ],
    aten._scaled_dot_product_efficient_attention_backward.default: [
        sample(_Q, _Q, _FULL, _FULL, (3, 4, 5, 6), _Q, (3, 4, 32), _SEED, _SEED, 0.0, [True] * 4),
        sample(*[_EVEN] * 4, (1, 2, 32, 32), _EVEN, _EVEN[:3], _SEED, _SEED, 0.0, [True] * 4),
        sample(*[_EVEN] * 4, None, _EVEN, _EVEN[:3], _SEED, _SEED, 0.0, [True] * 3 + [False], True),
    ],
    aten._scaled_dot_product_cudnn_attention.default: [
        sample(_Q, _KV, _KV, (3, 1, 5, 6), True),
        sample(_FULL, _KV, _KV, None, True, 0.0, True),
    ],
    aten._scaled_dot_product_cudnn_attention_backward.default: [
        sample(_Q, _Q, _KV, _KV, _Q, (*_LSE, 1), _SEED, _SEED, (3, 1, 5, 6), _SEED, _SEED, 5, 6, 0.0, False)
    ],
}
for _op, _samples in _SAMPLES.items():
    rule(_op, samples=_samples)(attention)
    if "attn_bias" in tensor_argument_names(_op):
        kernel_overrides[_op] = partial(_with_aligned_bias, _op)
