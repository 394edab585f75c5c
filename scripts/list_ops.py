"""Prints docs/ops.md from the registry of rules."""

import textwrap
from collections import defaultdict

import shardplan.moe  # noqa: F401  (it registers every rule)
from shardplan._torch import schema
from shardplan.ops import registry
from shardplan.ops.pins import PIN

HEAD = """\
# Ops with rules

These ops can be split. So can their in-place and `out=` forms, the ops that torch defines by them (such as
`linear`, `einsum` and `cross_entropy`), and every op that torch tags as pointwise. Any other op gives the right result
too, by running whole on every rank; a plan lists those with their cost. See [Adding an op](adding-an-op.md).

This page is the output of `python scripts/list_ops.py`."""

families = defaultdict(set)
for op, entry in registry.entries.items():
    if op is not PIN:  # Only graphs have it.
        family = entry.function.__module__.removeprefix("shardplan.").removeprefix("ops.").partition(".")[0]
        families[family].add(schema.base_name(op))
print(HEAD)
for family, names in sorted(families.items()):
    print(f"\n## {family.capitalize()}\n\n" + textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 120))
