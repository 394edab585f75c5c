"""Clusters of GPUs, from their makers' figures."""

from shardplan.checks import check_names
from shardplan.layout.machine import MachineSpec

_REACHED = 0.7
# Float32 and dense bfloat16 operations a second, then bytes a second: of memory, of NVLink each way, of the network.
# The first four are NVIDIA's, as listed at glennklockwood.com/garden/processors. The last assumes a card for each GPU.
_PRESETS = {
    "a100": (19.5e12, 312e12, 2.039e12, 300e9, 200e9 / 8),
    "h100": (66.9e12, 989.4e12, 3.35e12, 450e9, 400e9 / 8),
}


def preset(name: str) -> MachineSpec:
    check_names([key := str(name).lower()], _PRESETS, "preset")
    float32, half, memory_bandwidth, nvlink, network = _PRESETS[key]
    return MachineSpec(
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
