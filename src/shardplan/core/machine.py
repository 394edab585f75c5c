"""The rates that turn work and bytes into seconds."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from shardplan.core import files
from shardplan.core.checks import check_names
from shardplan.core.errors import ShardplanError
from shardplan.core.mesh import Mesh
from shardplan.core.units import parse_size

COLLECTIVES = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all")


@dataclass(frozen=True, kw_only=True)
class Machine:
    """What one rank can do in a second, what it can hold, and how ranks are linked.

    `Machine.measure()` gives the figures of the machine at hand. The defaults are round figures for one x86 core,
    gloo on loopback and 10 Gbit/s Ethernet; the eager path ranks its choices by them, so that all ranks choose alike.
    """

    source: str = "round figures"
    """Where the figures come from."""
    device: str = "cpu"
    """Or "cuda", where stock optimizers make temporaries for all parameters at once."""
    matmul_rate: float = 60e9
    """Operations a second in a float32 matmul."""
    conv_rate: float = 50e9
    """Operations a second in a float32 convolution."""
    half_precision_gain: float = 1.0
    """How many times faster both are in bfloat16 or float16."""
    memory_bandwidth: float = 10e9
    """Bytes a second that a pointwise op reads and writes."""
    allocation_bandwidth: float | None = None
    """Bytes a second at which the system provides fresh memory. None for an allocator that keeps what is freed."""
    optimizer_rate: float = 200e6
    """Parameter entries a second that stock AdamW updates."""
    op_overhead: float = 5e-6
    """Seconds to launch one op."""
    transfer_cost: float = 5e-6
    """Seconds of a rank's own time that each collective takes, and that nothing can hide."""
    local_latency: float = 300e-6
    """Seconds that a rank then waits for a collective between ranks of one machine, however small it is."""
    local_bandwidth: float = 1e9
    """Bytes a second that a rank sends, while it receives as many, to ranks of its own machine."""
    remote_latency: float = 500e-6
    """As `local_latency`, between machines."""
    remote_bandwidth: float = 0.5e9
    """As `local_bandwidth`, between machines."""
    collectives: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """Latency and bandwidth where one collective differs from its link's, under names such as "local all-reduce"."""
    hidden_share: float = 0.0
    """The share of the time for sending gradients and gathering weights during which ops can run."""
    ranks_per_machine: int | None = None
    """How many consecutive ranks share a machine. None means all of them."""
    memory: int | None = None
    """Bytes that a rank has. Text such as "80GB" will do. None means no limit."""
    reserved_memory: int = 0
    """Bytes that a rank needs beside tensors, for code and for libraries' own buffers."""

    def __post_init__(self) -> None:
        for each in fields(self):
            object.__setattr__(self, each.name, _checked(each.name, getattr(self, each.name), each.default is None))

    def __hash__(self) -> int:
        """Of a few fields: `collectives` has no hash, and every lookup of a route asks for this one."""
        return hash((self.matmul_rate, self.local_bandwidth, self.remote_bandwidth))

    def link(self, mesh: Mesh, axis: int, collective: str = "") -> tuple[float, float]:
        """The latency and bandwidth of `axis`: the local ones if none of its groups crosses a machine's edge."""
        together = self.ranks_per_machine
        if together is None or mesh.size <= together or together % math.prod(mesh.shape[axis:]) == 0:
            return self.collectives.get(f"local {collective}", (self.local_latency, self.local_bandwidth))
        return self.collectives.get(f"remote {collective}", (self.remote_latency, self.remote_bandwidth))

    @staticmethod
    def measure(device: Any = "cpu", *, refresh: bool = False) -> Machine:
        """Measure this machine and its links, in about a second. With a process group, every rank must call this.

        Figures for one machine are cached on disk; `refresh` measures them again.
        """
        from shardplan.calibrate import measure

        return measure(device, refresh=refresh)

    @staticmethod
    def preset(name: str) -> Machine:
        """A cluster of "a100" or "h100" GPUs, 8 to a machine, from published peak figures. None was measured."""
        check_names([key := str(name).lower()], _PRESETS, "preset")
        float32, half, memory_bandwidth, nvlink, network = _PRESETS[key]
        return Machine(
            source=f"published figures for the {key.upper()} SXM 80 GB, at an assumed {_REACHED:.0%} of each peak",
            device="cuda",
            matmul_rate=_REACHED * float32,
            conv_rate=_REACHED * float32,
            half_precision_gain=half / float32,
            memory_bandwidth=_REACHED * memory_bandwidth,
            optimizer_rate=_REACHED * memory_bandwidth / (20 * 4),
            transfer_cost=10e-6,
            local_latency=10e-6,
            local_bandwidth=_REACHED * nvlink,
            remote_latency=50e-6,
            remote_bandwidth=_REACHED * network,
            hidden_share=0.8,
            ranks_per_machine=8,
            memory=80 * 10**9,
            reserved_memory=2**31,
        )

    def to_json(self) -> dict[str, Any]:
        return files.with_header(asdict(self), "machine")

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Machine:
        given = files.without_header(data, "machine")
        check_names(given, [each.name for each in fields(Machine)], "field")
        return Machine(**given)

    def save(self, path: files.PathLike) -> None:
        """Write the figures as JSON, which may be edited."""
        files.write(path, json.dumps(self.to_json(), indent=2) + "\n")

    @staticmethod
    def load(path: files.PathLike) -> Machine:
        """Read what `save` wrote. Fields that are left out have their defaults."""
        with files.reading(path) as data:
            return Machine.from_json(data)


_REACHED = 0.7
# Float32 and dense bfloat16 operations a second, then bytes a second: of memory, of NVLink each way, of the network.
# The first four are NVIDIA's, as listed at glennklockwood.com/garden/processors. The last assumes a card for each GPU.
_PRESETS = {
    "a100": (19.5e12, 312e12, 2.039e12, 300e9, 200e9 / 8),
    "h100": (66.9e12, 989.4e12, 3.35e12, 450e9, 400e9 / 8),
}


def _checked(name: str, value: Any, optional: bool) -> Any:
    if (value is None and optional) or (name == "reserved_memory" and value == 0):
        return value
    if name.endswith("memory"):
        return parse_size(value, f"Machine's {name}")
    if name == "collectives":
        if isinstance(value, Mapping) and all(isinstance(x, list | tuple) and len(x) == 2 for x in value.values()):
            check_names(value, [f"{a} {b}" for a in ("local", "remote") for b in COLLECTIVES], "collective")
            return {key: tuple(_checked(f"{name}[{key!r}]", x, False) for x in pair) for key, pair in value.items()}
        valid, wanted = False, 'like {"local all-reduce": [latency, bandwidth]}'
    elif name in ("source", "device"):
        valid, wanted = (
            (isinstance(value, str), "text") if name == "source" else (value in ("cpu", "cuda"), "cpu or cuda")
        )
    else:
        number = isinstance(value, int | float) and not isinstance(value, bool)
        valid, wanted = number and 0 < value < math.inf, "a positive number, with no unit and no quotes"
        if name == "hidden_share":
            valid, wanted = number and 0 <= value <= 1, "a number from 0 to 1"
        elif name == "ranks_per_machine":
            valid, wanted = valid and value == int(value), "a positive integer or None"
            value = int(value) if valid else value
    if not valid:
        raise ShardplanError(f"Machine's {name} must be {wanted}, not {value!r}.")
    return value


NOMINAL = Machine()
