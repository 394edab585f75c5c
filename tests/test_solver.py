"""The integer program finds what brute force does."""

import itertools
from unittest import mock

import highspy
import numpy as np
import pytest

from shardplan.planner import solver
from shardplan.planner.solver import End, Flow, solve


def random_problem(seed):
    chance = np.random.default_rng(seed)
    sizes = chance.integers(1, 4, 6)
    costs = [chance.uniform(1, 10, size) for size in sizes]

    def end(node):
        return End(int(node), chance.integers(0, 3, sizes[node]))

    flows = []
    for source in range(len(sizes)):
        uses = chance.choice([n for n in range(len(sizes)) if n != source], chance.integers(1, 4), replace=False)
        flows.append(Flow(end(source), list(map(end, uses)), chance.uniform(0, 20, (3, 3)) * (1 - np.eye(3))))
    return costs, flows


def cost_of(picks, costs, flows):
    conversions = {
        (number, flow.source.layouts[picks[flow.source.node]], use.layouts[picks[use.node]])
        for number, flow in enumerate(flows)
        for use in flow.uses
    }
    return sum(each[pick] for each, pick in zip(costs, picks, strict=True)) + sum(
        flows[number].price[source, target] for number, source, target in conversions
    )


@pytest.mark.parametrize("seed", range(60))
def test_the_solver_matches_brute_force(seed):
    costs, flows = random_problem(seed)
    best = min(cost_of(picks, costs, flows) for picks in itertools.product(*map(range, map(len, costs))))
    picks, bound = solve(costs, flows)
    assert cost_of(picks, costs, flows) == pytest.approx(best)
    assert bound == pytest.approx(best, rel=1e-3)


def test_a_conversion_that_two_ops_share_is_paid_once():
    both = np.array([0, 1])
    flow = Flow(End(0, np.array([0])), [End(1, both), End(2, both)], np.array([[0.0, 15.0]]))
    assert solve([np.array([0.0]), np.array([10.0, 0.0]), np.array([10.0, 0.0])], [flow])[0] == [0, 1, 1]


def colouring(nodes, seed=0):
    """Neighbours pay for equal picks. The relaxation splits every node, and pays nothing."""
    chance, same = np.random.default_rng(seed), np.arange(3)
    pairs = [chance.choice(nodes, 2, replace=False) for _ in range(3 * nodes)]
    flows = [Flow(End(a, same), [End(b, same)], np.eye(3) * chance.uniform(5, 10)) for a, b in pairs]
    return [chance.uniform(0, 1, 3) for _ in range(nodes)], flows


def test_a_hard_program_gets_a_good_answer_and_no_clock_decides_it(monkeypatch):
    costs, flows = colouring(70)
    monkeypatch.setattr(solver, "_MOST_INTEGERS", 30)
    real = highspy.Highs.setOptionValue
    with mock.patch.object(highspy.Highs, "setOptionValue", lambda *args: (names.append(args[1]), real(*args))):
        names = []
        picks, bound = solve(costs, flows)
    assert names and not any("time" in name for name in names)
    assert bound <= cost_of(picks, costs, flows) < cost_of([each.argmin() for each in costs], costs, flows) / 2
    assert solve(costs, flows) == (picks, bound)


@pytest.mark.parametrize("answers", [0, 1], ids=["the relaxation", "the integer program"])
def test_a_solver_that_finds_nothing_still_gives_picks(monkeypatch, answers):
    costs, flows = colouring(20)
    real, calls = solver._solution, itertools.count()
    monkeypatch.setattr(solver, "_solution", lambda highs: real(highs) if next(calls) < answers else None)
    picks, bound = solve(costs, flows)
    assert next(calls) == answers + 1
    assert bound <= cost_of(picks, costs, flows)


def test_costs_beyond_what_highs_takes_for_infinite():
    costs, flows = random_problem(0)
    picks, bound = solve([each * 1e40 for each in costs], [flow._replace(price=flow.price * 1e40) for flow in flows])
    assert (picks, bound / 1e40) == (solve(costs, flows)[0], pytest.approx(cost_of(picks, costs, flows), rel=1e-3))
