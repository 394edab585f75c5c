"""The integer program, on arrays alone.

Each node n takes one candidate c: x[n, c] ∈ {0, 1} and Σ_c x[n, c] = 1. A flow is a tensor that one node gives in a
layout i and that each of its uses u takes in a layout j:

    minimise   Σ cost[n, c]·x[n, c] + Σ price[i, j]·y[i, j]
    Σ_j f[u, i, j] = Σ x[source, c] over the c that give i        for each use and each i
    Σ_i f[u, i, j] = Σ x[u, c] over the c that take j             for each use and each j
    y[i, j] ≥ f[u, i, j]                                          so a conversion that uses share is paid once

The relaxation is nearly always integral. Where it is not, the nodes that are stay fixed; the rest is a MIP.
Its work is limited by counts, never by a clock, so a busy machine finds the same plan. Any choice of candidates is
valid: if the MIP finds none, each node takes the one that the relaxation favours.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

_SETTLED = 1 - 1e-6
_MOST_INTEGERS, _MOST_BRANCHES = 1000, 200
_DEAREST = 1e15
"""Larger costs are scaled down: HiGHS takes 1e20 for infinite."""
_EXACT_COLUMNS = 2000
"""A program this small is solved whole."""


class End(NamedTuple):
    node: int
    layouts: Integers
    """For each of the node's candidates, the row (at the source) or column (at a use) of the price."""


class Flow(NamedTuple):
    source: End
    uses: Sequence[End]
    price: Floats


class _Matrix:
    """Collects a sparse matrix, block by block."""

    def __init__(self) -> None:
        self.costs: list[Floats] = []
        self.lower: list[Floats] = []
        self.upper: list[Floats] = []
        self.entries: list[tuple[Integers, Integers, Floats]] = []
        self.column_count = self.row_count = 0

    def columns(self, costs: Floats) -> Integers:
        self.costs.append(costs.ravel())
        self.column_count += costs.size
        return np.arange(self.column_count - costs.size, self.column_count).reshape(costs.shape)

    def rows(self, count: int, lower: float, upper: float) -> Integers:
        self.lower.append(np.full(count, lower, dtype=float))
        self.upper.append(np.full(count, upper, dtype=float))
        self.row_count += count
        return np.arange(self.row_count - count, self.row_count)

    def put(self, rows: Integers, columns: Integers, value: float) -> None:
        rows, columns = np.broadcast_arrays(rows, columns)
        self.entries.append((rows.ravel(), columns.ravel(), np.full(rows.size, value, dtype=float)))


def total_cost(costs: Sequence[Floats], flows: Sequence[Flow], picks: Sequence[int]) -> float:
    total = sum(float(each[pick]) for each, pick in zip(costs, picks, strict=True))
    for source, uses, price in flows:
        total += price[source.layouts[picks[source.node]], list({use.layouts[picks[use.node]] for use in uses})].sum()
    return total


def solve(costs: Sequence[Floats], flows: Sequence[Flow]) -> tuple[list[int], float]:
    """The cheapest candidate of each node, and a lower bound on the cost. Costs should be microseconds, not seconds."""
    if all(len(each) == 1 for each in costs):
        return (picks := [0] * len(costs)), total_cost(costs, flows, picks)
    program = _Matrix()
    x = [program.columns(each) for each in costs]
    for columns in x:
        program.put(program.rows(1, 1, 1), columns, 1)
    for source, uses, price in flows:
        if not price.any():
            continue
        paid = price > 0
        y = program.columns(price[paid]) if len(uses) > 1 else None
        for use in uses:
            f = program.columns(price if y is None else np.zeros_like(price))
            for end, marginal in ((source, f), (use, f.T)):
                rows = program.rows(len(marginal), 0, 0)
                program.put(rows[:, None], marginal, 1)
                program.put(rows[end.layouts], x[end.node], -1)
            if y is not None:
                rows = program.rows(len(y), 0, np.inf)
                program.put(rows, y, 1)
                program.put(rows, f[paid], -1)
    values, bound = _run_highs(program, x)
    if values is None:
        return [int(each.argmin()) for each in costs], bound
    return [int(values[columns].argmax()) for columns in x], bound


def _run_highs(program: _Matrix, x: Sequence[Integers]) -> tuple[Floats | None, float]:
    import highspy

    rows, columns, entries = map(np.concatenate, zip(*program.entries, strict=True))
    order = np.argsort(columns, kind="stable")
    lp = highspy.HighsLp()
    lp.num_col_, lp.num_row_ = program.column_count, program.row_count
    costs = np.concatenate(program.costs)
    scale = _DEAREST / max(costs.max(), _DEAREST)
    lp.col_cost_ = costs * scale
    lp.col_lower_, lp.col_upper_ = np.zeros(lp.num_col_), np.ones(lp.num_col_)
    lp.row_lower_, lp.row_upper_ = np.concatenate(program.lower), np.concatenate(program.upper)
    lp.a_matrix_.start_ = np.searchsorted(columns[order], np.arange(lp.num_col_ + 1))
    lp.a_matrix_.index_, lp.a_matrix_.value_ = rows[order], entries[order]
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    highs.passModel(lp)
    highs.run()
    if (values := _solution(highs)) is None:
        return None, 0.0
    bound = highs.getInfo().objective_function_value
    if not (unsettled := _unsettled(values, x)):
        return values, bound / scale
    exact = program.column_count <= _EXACT_COLUMNS
    if not exact:
        for node in x:
            if values[node].max() > _SETTLED:
                _fix(highs, node, values)
        values = _dive(highs, values, unsettled)
    integers = np.concatenate(x).astype(np.int32)
    highs.changeColsIntegrality(len(integers), integers, np.full(len(integers), highspy.HighsVarType.kInteger))
    highs.setOptionValue("mip_max_nodes", _MOST_BRANCHES)
    highs.run()
    found = _solution(highs)
    if found is not None and exact:
        bound = max(bound, highs.getInfo().mip_dual_bound)
    return values if found is None else found, bound / scale


def _solution(highs: Any) -> Floats | None:
    """HiGHS hands back a vector even when it has found nothing."""
    import highspy

    if highs.getInfo().primal_solution_status != highspy.SolutionStatus.kSolutionStatusFeasible:
        return None
    return np.array(highs.getSolution().col_value)


def _unsettled(values: Floats, nodes: Sequence[Integers]) -> list[Integers]:
    return [node for node in nodes if values[node].max() <= _SETTLED]


def _fix(highs: Any, node: Integers, values: Floats) -> None:
    """To its most likely candidate."""
    chosen = (np.arange(len(node)) == values[node].argmax()).astype(float)
    highs.changeColsBounds(len(node), node.astype(np.int32), chosen, chosen)


def _dive(highs: Any, values: Floats, nodes: list[Integers]) -> Floats:
    """Fix the surest of `nodes` and solve again, until the rest are few enough to branch on."""
    while sum(map(len, nodes)) > _MOST_INTEGERS:
        nodes = sorted(nodes, key=lambda node: -values[node].max())
        count = max(1, len(nodes) // 4, len(nodes) - len(_unsettled(values, nodes)))
        for node in nodes[:count]:
            _fix(highs, node, values)
        nodes = nodes[count:]
        highs.run()
        if (found := _solution(highs)) is not None:
            values = found
    return values
