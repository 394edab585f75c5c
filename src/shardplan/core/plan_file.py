"""A plan as JSON. Its mesh and its parameters are the contract; all else may be left out."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

from shardplan.core import files
from shardplan.core.checks import check_names
from shardplan.core.errors import ShardplanError
from shardplan.core.machine import Machine
from shardplan.core.mesh import Mesh
from shardplan.core.plan import Plan
from shardplan.core.sbp import P, layout_text, parse_layout
from shardplan.core.shards import check_layout
from shardplan.core.signatures import Choice, Linear, Split

Reader = Callable[[Any], Any]


def _expect(wanted: str, test: Callable[[Any], bool]) -> Reader:
    def read(value: Any) -> Any:
        if not test(value):
            raise ShardplanError(f"it must be {wanted}, not {value!r:.60}.")
        return value

    return read


_text = _expect("text", lambda x: isinstance(x, str))
_count = _expect("a whole number, 0 or more", lambda x: type(x) is int and 0 <= x < 1 << 63)
_number = _expect("a number, 0 or more", lambda x: type(x) in (int, float) and 0 <= x < math.inf)
_object = _expect("an object, in braces", lambda x: isinstance(x, dict))


def _at(name: str, read: Reader, value: Any) -> Any:
    try:
        return read(value)
    except ShardplanError as error:
        raise ShardplanError(f"In {name!r}: {error}") from None


def _list(read: Reader) -> Reader:
    return lambda value: tuple(map(read, _expect("a list", lambda x: isinstance(x, list))(value)))


def _pair(first: Reader, second: Reader) -> Reader:
    check = _expect("a list of two", lambda x: isinstance(x, list) and len(x) == 2)
    return lambda value: (first(check(value)[0]), second(value[1]))


def _table(read: Reader) -> Reader:
    return lambda value: {name: _at(name, read, each) for name, each in _object(value).items()}


def _optional(read: Reader) -> Reader:
    return lambda value: None if value is None else read(value)


def _choice(value: Any) -> Choice:
    """As JSON writes the tuples: null, [[operands]], or [factor, outer, inner]."""
    if isinstance(value, list) and len(value) == 3 and all(map(_count, value[1:])):
        return Split(_text(value[0]), *value[1:])
    value = _expect("a choice", lambda x: x is None or (isinstance(x, list) and len(x) == 1))(value)
    return value and Linear(_list(_count)(value[0]))


_READERS: dict[str, Reader] = {
    "strategy": _text,
    "optimizer": _text,
    "regathered": _list(_text),
    "recomputed": _list(_list(_text)),
    "compressed": _table(_list(_count)),
    **dict.fromkeys(["compute_time", "communication_time", "optimizer_time", "gap"], _number),
    "by_turns": _expect("true or false", lambda x: isinstance(x, bool)),
    "obstacle": _optional(_text),
    "memory_limit": _optional(_count),
    "peak_memory": _count,
    "peak_at": _text,
    "peak_parts": _table(_count),
    "memory_curve": _table(_list(_count)),
    "conversions": _table(_count),
    "without_rule": _table(_number),
    "module_times": _table(_pair(_number, _number)),
    "choices": _table(_pair(_text, _list(_choice))),
}


def plan_to_json(plan: Plan, compared: bool = True) -> dict[str, Any]:
    parameters = {name: {"shape": plan.shapes[name], "layout": layout_text(x)} for name, x in plan.layouts.items()}
    head = {"mesh": plan.mesh.shape, "step_time": plan.step_time, "comparison": plan.comparison() if compared else {}}
    rest = {"machine": plan.machine.to_json(), **{name: getattr(plan, name) for name in _READERS}}
    return files.with_header({**head, "parameters": parameters, **rest}, "plan")


def plan_json(plan: Plan) -> str:
    """JSON with a line for each parameter, module and op."""

    def lines(value: Any, depth: int) -> str:
        if not isinstance(value, Mapping) or not value or depth == 2:
            return json.dumps(value)
        items = (f"\n{'  ' * (depth + 1)}{json.dumps(name)}: {lines(x, depth + 1)}" for name, x in value.items())
        return "{" + ",".join(items) + f"\n{'  ' * depth}}}"

    return lines(plan_to_json(plan), 0) + "\n"


def plan_from_json(data: Mapping[str, Any]) -> Plan:
    given = files.without_header(data, "plan")
    if missing := [name for name in ("mesh", "parameters") if name not in given]:
        raise ShardplanError(f"The field {missing[0]!r} is missing. Pass a file that Plan.save wrote.")
    check_names(given, ["mesh", "step_time", "comparison", "parameters", "machine", *_READERS], "field")
    mesh = _at("mesh", Mesh, given["mesh"])

    def parameter(value: Any) -> Any:
        shape = _at("shape", _list(_count), _object(value).get("shape"))
        layout = _at("layout", lambda x: check_layout(parse_layout(_text(x)), shape, mesh), value.get("layout"))
        return shape, _expect("S(dim) or B on each axis", lambda x: P not in x)(layout)

    parameters = _at("parameters", _table(parameter), given["parameters"])
    rest = {name: _at(name, read, given[name]) for name, read in _READERS.items() if name in given}
    rest["choices"] = {place: each for place, each in rest.get("choices", {}).items() if len(each[1]) == mesh.ndim}
    return Plan(
        mesh=mesh,
        shapes={name: shape for name, (shape, _) in parameters.items()},
        layouts={name: layout for name, (_, layout) in parameters.items()},
        machine=_at("machine", lambda x: Machine.from_json(_object(x)), given.get("machine", {})),
        _comparison=_at("comparison", _table(_pair(_number, _count)), given.get("comparison", {})),
        **{"strategy": "auto", **rest},
    )


def plan_in_manifest(data: Mapping[str, Any]) -> Mapping[str, Any]:
    objects = _at("objects", _table(_object), files.without_header(data, "checkpoint").get("objects"))
    plans = [each["plan"] for each in objects.values() if "plan" in each]
    if not plans:
        raise ShardplanError("This checkpoint holds no plan: its model was not parallelized. Leave out plan=.")
    return _at("plan", _object, plans[0])
