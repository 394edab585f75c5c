"""The public `Machine`."""

from __future__ import annotations

from typing import Any, Self

from shardplan.ir import files
from shardplan.ir.machine_file import load_machine, save_machine
from shardplan.layout.machine import MachineSpec
from shardplan.layout.presets import preset


class Machine(MachineSpec):
    """What one rank can do in a second, what it can hold, and how ranks are linked. It takes its fields as keywords.

    The defaults are round figures for one x86 core, gloo on loopback and 10 Gbit/s Ethernet.
    """

    @classmethod
    def _of(cls, spec: MachineSpec) -> Self:
        return cls(**vars(spec))

    @classmethod
    def measure(cls, device: Any = "cpu", *, refresh: bool = False) -> Self:
        """Measure this machine and its links, in about a second. With a process group, every rank must call this.

        Figures for one machine are cached on disk; `refresh` measures them again.
        """
        from shardplan.calibrate import measure
        from shardplan.comm.default_job import default_job

        return cls._of(measure(default_job(), device, refresh=refresh))

    @classmethod
    def preset(cls, name: str, *, tf32: bool = False) -> Self:
        """A cluster of "a100", "h100", "h200" or "b200" GPUs, 8 to a machine, from published peaks. None was measured.

        "p5" is AWS's cluster of H100s, fitted to other people's measured runs.

        Pass `tf32` if the script lets float32 matmuls use that. Convolutions always do, as in torch by default.
        """
        return cls._of(preset(name, tf32))

    def save(self, path: files.PathLike) -> None:
        """Write the figures as JSON, which may be edited."""
        save_machine(path, self)

    @classmethod
    def load(cls, path: files.PathLike) -> Self:
        """Read what `save` wrote. Fields that are left out have their defaults."""
        return cls._of(load_machine(path))
