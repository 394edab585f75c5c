"""Planning Llama 3's shapes for clusters of H100s that are not there. Step times and memory are predictions."""

import argparse
import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from harness import Contender, hardware, peak_resident_bytes
from torch._subclasses.fake_tensor import FakeTensorMode

import shardplan
from shardplan.api.example import rehearse
from shardplan.comm import world
from shardplan.core.shards import local_shape
from shardplan.executor.kernels import Kernels
from shardplan.planner import search
from shardplan.planner.follow import follow
from shardplan.program.lowering import KEYS, Lowering
from shardplan.program.phases import Phases

# Width, feed-forward width, layers, heads and mesh.
SHAPES = {"8B": (4096, 14336, 32, 32, (8, 8)), "70B": (8192, 28672, 80, 64, (64, 8))}
LENGTH = 8192


class SimulatedGroup:
    """Checks what NCCL would be given, and sends nothing."""

    native = True

    def __init__(self, size: int, index: int, calls: Counter[str]) -> None:
        self.size, self.index, self._calls = size, index, calls

    def _call(self, name: str, valid: bool) -> Any:
        assert valid, name
        self._calls[name] += 1
        return lambda: None

    def all_reduce(self, tensor: torch.Tensor, what: str) -> Any:
        return self._call("all-reduce", tensor.is_contiguous())

    def all_gather(self, whole: torch.Tensor, part: torch.Tensor, what: str) -> Any:
        return self._call("all-gather", whole.numel() == part.numel() * self.size and part.is_contiguous())

    def reduce_scatter(self, part: torch.Tensor, whole: torch.Tensor, what: str) -> Any:
        return self._call("reduce-scatter", whole.numel() == part.numel() * self.size and whole.is_contiguous())

    def exchange(self, outgoing: list[torch.Tensor], incoming: list[torch.Tensor], what: str) -> Any:
        return self._call("all-to-all", len(outgoing) == len(incoming) == self.size)

    def stack(self, tensor: torch.Tensor) -> torch.Tensor:
        self._call("exchange inside an op", True)
        return tensor.new_empty(self.size, *tensor.shape)


def simulate(model: torch.nn.Module, batch: dict[str, torch.Tensor], plan: shardplan.Plan, rank: int) -> str:
    """Run one rank's programs on fake tensors, and check the shape of every result against its layout."""
    captured = rehearse(model, ((), batch), {}, torch.device("cpu"), plan.mesh, ignore_pins=False)
    graph, mesh, place, calls, checked = captured.graph, plan.mesh, plan.mesh.coordinate(rank), Counter(), 0

    def shape(register: Any) -> tuple[int, ...]:
        return local_shape(graph.values[register[0]].shape, register[1], mesh, place)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(world, "coordinate", lambda mesh: place))
        groups = [SimulatedGroup(size, index, calls) for size, index in zip(mesh.shape, place, strict=True)]
        stack.enter_context(mock.patch.object(world, "group", lambda mesh, axis, device: groups[axis]))
        lowering = Lowering(graph, follow(plan, graph, {graph.parameters[n]: x for n, x in plan.layouts.items()}), plan)
        kernels = Kernels(mesh, torch.device("cpu"))
        phases = Phases(graph, lowering, plan.regathered, plan.recomputed)
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        given = (*lowering.inputs.values(), *lowering.tangents.values())
        held = {KEYS: [0]} | {each: torch.empty(shape(each), dtype=graph.values[each[0]].dtype) for each in given}
        for each in (*phases.forward.instructions, *phases.backward.instructions):
            results = kernels(each.action)(*map(held.__getitem__, each.inputs))
            held.update(zip(each.outputs, [results] if len(each.outputs) == 1 else results, strict=True))
            for register in () if each.lingers else each.outputs:
                assert held[register].shape == shape(register), (each.module, register)
                checked += 1
    return f"simulated rank {rank}: {checked} shapes are right; " + ", ".join(f"{n} {x}" for x, n in calls.items())


def plan_one(name: str, layers: int | None) -> Iterator[str]:
    width, inner, usual_layers, heads, shape = SHAPES[name]
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(
        vocab_size=128256, num_hidden_layers=layers or usual_layers, use_cache=False, **sizes
    )
    with torch.device("meta"):
        model, mesh = transformers.LlamaForCausalLM(config).bfloat16(), shardplan.Mesh(shape)
    ids = torch.zeros(mesh.size, LENGTH, dtype=torch.int64)
    batch, plan_for, machine = {"input_ids": ids, "labels": ids}, shardplan.plan, shardplan.Machine.preset("h100")
    start, solving, run = time.perf_counter(), [], search.Search.run

    def timed(*args: Any) -> search.Answer:
        solving.append(-time.perf_counter())
        answer = run(*args)
        solving.append(time.perf_counter())
        return answer

    with mock.patch.object(search.Search, "run", timed):
        plan = plan_for(model, batch, mesh=mesh, machine=machine)
    seconds, memory = time.perf_counter() - start, peak_resident_bytes() / 2**30
    head = f"{name}, {config.num_hidden_layers} layers: captured and planned in {seconds:.1f} s and {memory:.2f} GiB"
    head += f"; {len(solving) // 2} search(es) took {sum(solving):.1f} s"
    yield "\n".join([f"\n{head}", *str(plan).split("\n\n")[0].splitlines()])
    yield simulate(model, batch, plan, mesh.size - 1)
    start = time.perf_counter()
    with mock.patch.object(search, "_JOINT_BELOW", math.inf):
        best = plan_for(model, batch, mesh=mesh, machine=machine)
    over = plan.step_time / (best.step_time * (1 - best.gap)) - 1
    yield f"with both axes in one program ({time.perf_counter() - start:.0f} s), the plan is {over:.2%} over the bound"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SHAPES)
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    options = parser.parse_args()
    print(f"On {hardware()}; bfloat16, one row of {LENGTH} tokens for each device")
    for name in [options.only] if options.only else SHAPES:
        contender = Contender(1, plan_one, name, options.layers, fresh=True)
        for _ in range(3 if name == "8B" and not options.layers else 1):
            print(contender.advance()[0], flush=True)
        contender.close()


if __name__ == "__main__":
    main()
