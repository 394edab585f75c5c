"""Prints docs/api.md from the docstrings of the public names."""

from collections.abc import Iterator
from pathlib import Path

import griffe

import shardplan

HEAD = """\
# API reference

Every public name, from its docstring. All other modules are private. This page is the output of
`python scripts/api_reference.py`."""
PACKAGE = griffe.load("shardplan", search_paths=[Path(shardplan.__file__).parents[1]], allow_inspection=False)
RETURNED = ("ir.plan.Forecast", "api.profiling.Profile", "ops.kernel.Shard")
"""Classes that users are handed, and never name."""
NOT_BUILT = ("GlobalTensor", *(path.rpartition(".")[2] for path in RETURNED))


def signature(name: str, function: griffe.Function) -> str:
    kinds, parts = griffe.ParameterKind, []
    for parameter in function.parameters:
        if parameter.kind is kinds.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if stars := {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind):
            parts.append(stars + parameter.name)
        elif parameter.name not in ("self", "cls"):
            parts.append(parameter.name if parameter.default is None else f"{parameter.name}={parameter.default}")
    return f"{name}({', '.join(parts)})"


def members(cls: griffe.Class) -> Iterator[str]:
    """A row for each that has a docstring, inherited ones first."""
    for name, member in {**cls.inherited_members, **cls.members}.items():
        if member.docstring and not name.startswith("_"):
            if member.is_function:
                label = signature(name, member)
            else:
                is_default = isinstance(member.value, str)  # Other values are expressions.
                label = f"{name} = {member.value}" if is_default else name
            yield f"| `{label}` | {' '.join(member.docstring.value.split())} |"


def section(name: str, item: griffe.Object) -> Iterator[str]:
    yield f"### {name}"
    constructor = item.members.get("__init__") or item.members.get("__new__") if item.is_class else item
    if constructor and constructor.is_function and constructor.lineno and name not in NOT_BUILT:
        yield f"`{signature(name, constructor)}`"
    yield item.docstring.value
    if item.is_class and (rows := list(members(item))):
        yield "\n".join(["| member | meaning |", "|---|---|", *rows])


blocks = [HEAD]
for module, public in ((PACKAGE, shardplan), (PACKAGE["moe"], shardplan.moe), (PACKAGE["dgc"], shardplan.dgc)):
    blocks.append(f"## {public.__name__}")
    for name in sorted(
        set(getattr(public, "_NAMES", public.__all__)) - {"moe", "dgc"}, key=lambda name: (name.lower(), name)
    ):
        blocks += section(name, module[name].final_target)
blocks.append("## Objects that you are given")
for path in RETURNED:
    blocks += section(PACKAGE[path].name, PACKAGE[path])
print("\n\n".join(blocks))
