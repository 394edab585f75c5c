"""A machine as JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from shardplan.checks import check_names
from shardplan.ir import files
from shardplan.layout.machine import MachineSpec


def machine_to_json(machine: MachineSpec) -> dict[str, Any]:
    return files.with_header(asdict(machine), "machine")


def machine_from_json(data: Mapping[str, Any]) -> MachineSpec:
    given = files.without_header(data, "machine")
    check_names(given, [each.name for each in fields(MachineSpec)], "field")
    return MachineSpec(**given)


def save_machine(path: files.PathLike, machine: MachineSpec) -> None:
    files.write(path, json.dumps(machine_to_json(machine), indent=2) + "\n")


def load_machine(path: files.PathLike) -> MachineSpec:
    with files.reading(path) as data:
        return machine_from_json(data)
