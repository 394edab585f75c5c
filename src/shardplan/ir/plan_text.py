"""A plan in words, with repeated blocks folded."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Iterable
from typing import TypeVar

from shardplan.errors import first_few, printable
from shardplan.ir.plan import PlanSpec
from shardplan.layout.sbp import layout_text
from shardplan.layout.shards import Shape
from shardplan.units import size_text, time_text

Key = TypeVar("Key", bound=Hashable)


def folded(items: Iterable[tuple[str, Key]]) -> list[tuple[str, Key, list[str]]]:
    """Names that differ in their first number alone, and have the same key, as one: `h.{0..5}.mlp`."""
    groups: dict[tuple[str, str, Key], dict[str, int]] = {}
    for name, key in items:
        match = re.fullmatch(r"((?:.*?\.)??)([0-9]{1,9})(\..*|)", name, re.DOTALL)
        group = groups.setdefault((match[1], match[3], key) if match else (name, "", key), {})
        group[name] = int(match[2]) if match else -1
    return [
        (before + _runs(set(names.values())) + after if len(names) > 1 else next(iter(names)), key, list(names))
        for (before, after, key), names in groups.items()
    ]


def _runs(numbers: set[int]) -> str:
    starts, ends = (sorted(n for n in numbers if n + step not in numbers) for step in (-1, 1))
    return "{" + ",".join(str(a) if a == b else f"{a}..{b}" for a, b in zip(starts, ends, strict=True)) + "}"


def _names(names: Iterable[str]) -> str:
    groups = [name for name, *_ in folded((name, None) for name in names)]
    return first_few(groups, 3)


def shape_text(shape: Shape) -> str:
    return "×".join(map(str, shape)) or "scalar"


def title(plan: PlanSpec) -> str:
    return printable(f'Plan for {plan.mesh}, strategy "{plan.strategy}"')


def facts(plan: PlanSpec) -> dict[str, str]:
    """The plan's headline figures, by label. Those that it does not have are left out."""
    found = {"no search": plan.obstacle and f"the model {plan.obstacle}"}
    if plan.forecast.step_time:
        forecast = plan.forecast
        parts = {"compute": forecast.compute_time, "communication": forecast.communication_time}
        parts |= ({"bubbles": forecast.idle_time} if plan.stage_modules else {}) | {
            "optimizer": forecast.optimizer_time
        }
        limit = f", of a limit of {size_text(plan.memory_limit)}" if plan.memory_limit else ""
        turns = ", on each axis with the others fixed" if plan.forecast.by_turns else ""
        found |= {
            "job": _job(plan),
            "step": f"{time_text(forecast.step_time)} predicted: "
            + ", ".join(f"{name} {time_text(x)}" for name, x in parts.items()),
            "speed": _speed(plan),
            "memory": f"{size_text(plan.forecast.peak_memory)} a rank at the peak, with {plan.optimizer}{limit}",
            **plan.forecast.splits,
            "stages": _stages(plan),
            "slices": _slices(plan),
            "converts": ", ".join(f"{count} × {kind}" for kind, count in plan.forecast.conversions.items())
            or "nothing",
            "regathers": _names(plan.regathered),
            "recomputes": _recomputed(plan),
            "offloads": " and ".join(plan.offloaded),
            "compresses": "; ".join(
                f"{_names(name for name, each in plan.compressed.items() if each == axes)} on axis "
                f"{' and '.join(map(str, axes))}"
                for axes in dict.fromkeys(plan.compressed.values())
            ),
            "no rule": ", ".join(f"{op} ({time_text(seconds)})" for op, seconds in plan.forecast.without_rule.items()),
            "solver": f"gap {plan.forecast.gap:.2%}{turns}",
            "machine": plan.machine.source,
        }
    return {label: printable(text) for label, text in found.items() if text}


def _job(plan: PlanSpec) -> str:
    forecast, entries = plan.forecast, sum(map(math.prod, plan.shapes.values()))
    if not forecast.dtype:
        return ""
    trained = f", {forecast.trained:,} of them trained" if forecast.trained != entries else ""
    mixed = f", under {plan.autocast} autocast" if plan.autocast else ""
    batch = (
        f"; a batch of {shape_text(forecast.example)}{' tokens' * bool(forecast.tokens)}" if forecast.example else ""
    )
    return f"{entries:,} parameters in {forecast.dtype}{trained}{mixed}{batch}"


def _speed(plan: PlanSpec) -> str:
    forecast = plan.forecast
    parts = [
        forecast.tokens and f"{forecast.tokens / forecast.step_time:,.0f} tokens a second",
        forecast.time_at_peak and f"{forecast.time_at_peak / forecast.step_time:.0%} of the peak FLOP/s",
        forecast.remote_bytes and f"{size_text(forecast.remote_bytes)} a rank and step across machines",
    ]
    return ", ".join(part for part in parts if isinstance(part, str))


def _stages(plan: PlanSpec) -> str:
    stages = [_names(names) for names in plan.stage_modules]
    shown = stages if len(stages) <= 4 else [*stages[:2], f"{len(stages) - 3} more", stages[-1]]
    return " | ".join(shown) + "; weights' gradients fill the bubbles" * plan.defers_weight_gradients


def _slices(plan: PlanSpec) -> str:
    parts = [f"{name or 'the model'} in {count}" for name, count, _ in folded(plan.forecast.slices.items())]
    return ", ".join([f"{plan.microbatches} microbatches"] * (plan.microbatches > 1) + parts)


def _recomputed(plan: PlanSpec) -> str:
    whole, cheap = (_names(name for run in runs for name in run) for runs in (plan.recomputed, plan.recomputed_ops))
    return "; ".join(filter(None, [whole, cheap and f"the cheap ops of {cheap}"]))


def parameter_rows(plan: PlanSpec) -> list[tuple[str, str, str]]:
    groups = folded((name, (plan.shapes[name], layout)) for name, layout in plan.layouts.items())
    return [(printable(name), shape_text(shape), layout_text(layout)) for name, (shape, layout), _ in groups]


def describe(plan: PlanSpec) -> str:
    rows = [("parameter", "shape", "layout"), *parameter_rows(plan)]
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    table = (f"  {name:{widths[0]}}  {shape:{widths[1]}}  {sbp}" for name, shape, sbp in rows)
    return "\n".join([title(plan), *(f"  {label:12}{text}" for label, text in facts(plan).items()), "", *table])
