"""From the patterns in `pins` to the layouts of parameters."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from shardplan.errors import ShardplanError
from shardplan.ir.config import Config
from shardplan.ir.names import modules_around
from shardplan.layout.mesh import Mesh
from shardplan.layout.sbp import Layout, On, P, S
from shardplan.layout.shards import Shape, check_layout
from shardplan.ops.registry import as_sequence


def pinned_layouts(
    config: Config, shapes: Mapping[str, Shape], aliases: Mapping[str, Sequence[str]], mesh: Mesh
) -> dict[str, Layout]:
    """`aliases` gives all the names of each parameter. A pin passes over parameters that lack a dim that it splits."""
    layouts = {}
    for pattern, sbp in {} if config.ignore_pins else config.pins.items():
        matched = [name for name in shapes if any(fnmatchcase(x, pattern) for x in _with_modules(aliases[name]))]
        if not matched:
            guesses = difflib.get_close_matches(pattern, _with_modules(list(shapes)), 1, 0.4)
            hint = f" Did you mean {guesses[0]!r}?" if guesses else ""
            raise ShardplanError(f"The pin {pattern!r} matches no parameter, and no module that has one.{hint}")
        if any(each is P for each in as_sequence(sbp)):
            raise ShardplanError(f"The pin {pattern!r} is {sbp}, but a parameter can't be a partial sum. Use S or B.")
        if any(isinstance(each, On) for each in as_sequence(sbp)):
            raise ShardplanError(f'The pin {pattern!r} is {sbp}, but stages are searched. Pass strategy="pipeline".')
        dims = max((max(each.dim + 1, -each.dim) for each in as_sequence(sbp) if isinstance(each, S)), default=0)
        for name in [name for name in matched if len(shapes[name]) >= dims] or matched:
            try:
                layouts[name] = check_layout(sbp, shapes[name], mesh)
            except ShardplanError as error:
                raise ShardplanError(f"The pin {pattern!r} does not fit {name}: {error}") from None
    return layouts


def _with_modules(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(each for name in names for each in (name, *modules_around(name))))
