"""The figures and shapes that `page.html` draws. The template escapes all text."""

from __future__ import annotations

import itertools
from importlib import resources
from typing import Any

import jinja2

from shardplan.ir import plan_text
from shardplan.ir.plan import PlanSpec
from shardplan.layout.sbp import Layout, On, S, layout_text
from shardplan.layout.shards import Shape
from shardplan.units import size_text, time_text

_MOST_STRIPES = 12
_MOST_MODULES = 14
_PHASE_WIDTHS = {"forward": 0.36, "backward": 0.52, "optimizer": 0.12}


def page(plan: PlanSpec) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"size": size_text, "time": time_text}
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    strategies = {"this plan": (plan.forecast.step_time, plan.forecast.peak_memory), **plan.forecast.fixed_strategies}
    scaled = [each for name, each in strategies.items() if name != "replicate"]  # Which would dwarf the others.
    groups = plan_text.folded((name, (plan.shapes[name], layout)) for name, layout in plan.layouts.items())
    return template.render(
        plan=plan,
        title=plan_text.title(plan),
        facts=plan_text.facts(plan),
        strategies=strategies,
        longest=max(seconds for seconds, _ in scaled) or 1,
        largest=max(size for _, size in scaled) or 1,
        times=(times := _times(plan)),
        slowest=max(compute + talk for _, compute, talk in times) or 1,
        memory=_memory(plan),
        timeline=_timeline(plan),
        parameters=[
            (name, plan_text.shape_text(shape), layout_text(layout), _tiles(shape, layout, plan.mesh.shape))
            for name, (shape, layout), _ in groups
        ],
    )


def _times(plan: PlanSpec) -> list[tuple[str, float, float]]:
    """The modules that take longest, with their seconds of compute and of communication."""
    rows: list[Any] = [
        (name or "the model itself", *map(sum, zip(*(plan.forecast.module_times[each] for each in names), strict=True)))
        for name, _, names in plan_text.folded((name, None) for name in plan.forecast.module_times)
    ]
    rows = sorted([*rows, ("the optimizer", plan.forecast.optimizer_time, 0.0)], key=lambda row: -row[1] - row[2])
    if rest := rows[_MOST_MODULES:]:
        rows[_MOST_MODULES:] = [("all others", sum(row[1] for row in rest), sum(row[2] for row in rest))]
    return rows


def _timeline(plan: PlanSpec) -> list[tuple[str, list[tuple[str, float, float]]]]:
    """For each stage, its ranks and its bars. Their starts and widths are percentages of the step."""
    forecast, width = plan.forecast, plan.mesh.size // plan.stages
    last = "optimizer", forecast.step_time - forecast.optimizer_time, forecast.step_time
    scale = 100 / (forecast.step_time or 1)
    return [
        (
            f"rank {stage}" if width == 1 else f"ranks {stage * width} to {stage * width + width - 1}",
            [(kind, start * scale, (end - start) * scale) for kind, start, end in (*bars, last)],
        )
        for stage, bars in enumerate(forecast.timeline)
    ]


def _memory(plan: PlanSpec) -> dict[str, Any]:
    """Positions are percentages of the chart. A limit that is far above the peak is left off it."""
    limit = plan.memory_limit if plan.memory_limit and plan.memory_limit < 4 * plan.forecast.peak_memory else 0
    top, start, phases = 1.15 * max(limit, plan.forecast.peak_memory, 1), 0.0, []
    for name, share in _PHASE_WIDTHS.items():
        if curve := plan.forecast.memory_curve.get(name):
            edges = [start + 100 * share * i / len(curve) for i in range(len(curve) + 1)]
            steps = [
                (x, 100 - 100 * size / top)
                for size, xs in zip(curve, itertools.pairwise(edges), strict=True)
                for x in xs
            ]
            points = " ".join(f"{x:.2f},{y:.2f}" for x, y in [(start, 100), *steps, (edges[-1], 100)])
            phases.append({"name": name, "start": start, "points": points, "peak": max(curve)})
            start = edges[-1]
    return {"phases": phases, "limit": limit and 100 - 100 * limit / top}


def _tiles(shape: Shape, layout: Layout, sizes: Shape) -> list[list[dict[str, float]]]:
    """For each axis, the rectangles of a unit square, each with its rank. Dim 0 runs down, any other across."""
    pictures = []
    for sbp, ranks in zip(layout, sizes, strict=True):
        tiles = []
        if isinstance(sbp, On):
            tiles.append({"x": 0.0, "y": 0.0, "width": 1.0, "height": 1.0, "rank": sbp.index})
        elif isinstance(sbp, S):
            shown = min(ranks, _MOST_STRIPES // min(sbp.outer, 3))
            stripes = shown * min(sbp.outer, 3)
            for stripe in range(stripes):
                at, side = ("y", "height") if sbp.dim == 0 and len(shape) > 1 else ("x", "width")
                tile = {"x": 0.0, "y": 0.0, "width": 1.0, "height": 1.0, at: stripe / stripes, side: 1 / stripes}
                tiles.append({**tile, "rank": stripe % shown})
        pictures.append(tiles)
    return pictures
