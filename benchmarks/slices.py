"""Slices in time: their memory and their time, FSDP2 in the same memory, and the plans for large jobs."""

import argparse
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers
from harness import Contender, hardware, peak_resident_bytes, resident_bytes

import shardplan

LIMIT = 600 << 20
SMALL = {"vocab_size": 30000, "hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4}
LLAMA_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}


def small_job(rows: int, length: int) -> tuple[Any, dict[str, torch.Tensor]]:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_attention_heads=4, use_cache=False, **SMALL)
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(config.vocab_size, (rows, length))
    return model, {"input_ids": ids, "labels": ids}


def steps(model: Any, backward: Any, before: int) -> Iterator[tuple[float, int]]:
    """Each step's seconds, and the growth of resident memory so far."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    while True:
        dist.barrier()
        start = time.perf_counter()
        backward()
        optimizer.step()
        optimizer.zero_grad()
        yield time.perf_counter() - start, peak_resident_bytes() - before


def ours(rows: int, length: int, settings: dict[str, Any]) -> Iterator[Any]:
    before, (model, batch) = resident_bytes(), small_job(rows, length)
    plan = shardplan.plan_of(shardplan.parallelize(model, batch, **settings))
    if not dist.get_rank():
        print(str(plan).split("\n\n")[0], flush=True)
    return steps(model, lambda: model(**batch).loss.backward(), before)


def fsdp(rows: int, length: int, at_once: int, checkpoints: bool) -> Iterator[Any]:
    """Weights stay gathered, and gradients are sent once a step."""
    from torch.distributed.fsdp import fully_shard

    before, (model, batch) = resident_bytes(), small_job(rows, length)
    if checkpoints:
        model.activation_checkpointing_enable()
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    parts = batch["input_ids"].chunk(dist.get_world_size())[dist.get_rank()].split(at_once)

    def backward() -> None:
        for ids in parts:
            model.set_requires_gradient_sync(ids is parts[-1])
            model.set_reshard_after_backward(ids is parts[-1])
            (model(input_ids=ids, labels=ids).loss / len(parts)).backward()

    return steps(model, backward, before)


def medians(contenders: dict[str, Contender], count: int) -> dict[str, tuple[float, int]]:
    """Seconds and bytes. The first step is not timed."""
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in contenders}
    for _ in range(count + 1):
        for name, contender in contenders.items():
            seconds, sizes = zip(*contender.advance(), strict=True)
            runs[name].append((max(seconds), max(sizes)))
    found = {name: (statistics.median(x for x, _ in each[1:]), each[-1][1]) for name, each in runs.items()}
    for name, (seconds, size) in found.items():
        contenders[name].close()
        print(f"  {name:40}{seconds * 1e3:7.0f} ms {size / 2**20:6.0f} MiB more", flush=True)
    return found


def checked(rows: int, length: int) -> Iterator[tuple[int, float]]:
    """The growth over two steps; then the gradients' largest error, against plain PyTorch with a loss in pieces."""
    before, (model, batch) = resident_bytes(), small_job(rows, length)
    shardplan.parallelize(model, batch, memory_limit=LIMIT)
    optimizer = torch.optim.AdamW(model.parameters(), 0.0)
    for _ in range(2):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    growth, plain = peak_resident_bytes() - before, small_job(rows, length)[0]
    for ids in batch["input_ids"].split(8)[dist.get_rank() :: 2]:
        hidden = plain.model(ids).last_hidden_state[:, :-1].flatten(0, 1)
        leaf = hidden.detach().requires_grad_()
        for part, labels in zip(leaf.split(1024), ids[:, 1:].flatten().split(1024), strict=True):
            loss = torch.nn.functional.cross_entropy(plain.lm_head(part), labels, reduction="sum")
            (loss / (rows * (length - 1))).backward()
        hidden.backward(leaf.grad)
    errors = []
    for got, want in zip(model.parameters(), plain.parameters(), strict=True):
        dist.all_reduce(total := torch.zeros_like(want) if want.grad is None else want.grad)
        errors.append(float((shardplan.gather(got.grad) - total).abs().max() / total.abs().max()))
    if not dist.get_rank():
        print(str(shardplan.plan_of(model)).split("\n\n")[0], flush=True)
    yield growth, max(errors)


def memory(_: int) -> None:
    for rows, length in ((96, 256), (1, 12288)):
        contender = Contender(2, checked, rows, length)
        growth, error = map(max, zip(*contender.advance(), strict=True))
        contender.close()
        print(f"{rows} × {length} tokens: {growth / 2**20:.0f} MiB more; gradients differ by {error:.0e}\n", flush=True)


def overhead(count: int) -> None:
    found = medians({f"{n} microbatch(es)": Contender(2, ours, 16, 256, {"microbatches": n}) for n in (1, 4)}, count)
    (whole, _), (sliced, _) = found.values()
    print(f"4 microbatches take {sliced / whole:.2f}× the unsliced step\n")


def peer(count: int) -> None:
    contenders = {"Shardplan": Contender(2, ours, 16, 256, {"memory_limit": LIMIT})}
    for at_once, checkpoints in ((1, True), (2, True), (4, True), (1, False), (2, False)):
        name = f"FSDP2, {at_once} row(s) at once{', checkpoints' * checkpoints}"
        contenders[name] = Contender(2, fsdp, 16, 256, at_once, checkpoints)
    found = medians(contenders, count)
    seconds, _ = found.pop("Shardplan")
    for kind in (", checkpoints", ""):
        fitting = [each for name, (each, size) in found.items() if name.endswith(kind) and size <= LIMIT]
        best = min(fitting or [each for name, (each, _) in found.items() if name.endswith(kind)])
        print(f"speed {best / seconds:.2f}× the best FSDP2{kind}{' that fits' if fitting else '; none fits'}")


class Tables(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = torch.nn.ModuleList(torch.nn.EmbeddingBag((24 << 30) // 512, 128) for _ in range(2))
        self.out = torch.nn.Linear(128, 1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.out(sum(table(ids) for table in self.tables)).square().mean()


def simulated(_: int) -> None:
    config = transformers.LlamaConfig(num_attention_heads=32, num_key_value_heads=8, use_cache=False, **LLAMA_8B)
    with torch.device("meta"):
        decoder, tables = transformers.LlamaForCausalLM(config), Tables()
    batches = (torch.zeros(shape, dtype=torch.int64) for shape in ((128, 8192), (8, 32768), (1, 262144)))
    jobs: list[Any] = [(decoder, {"input_ids": ids, "labels": ids}, {"autocast": torch.bfloat16}) for ids in batches]
    jobs.append((tables, torch.zeros(65536, 32, dtype=torch.int64), {"optimizer": "sgd"}))
    for model, batch, settings in jobs:
        start, machine = time.perf_counter(), shardplan.Machine.preset("h100")
        plan = shardplan.plan(model, batch, mesh=shardplan.Mesh(8), machine=machine, **settings)
        print(f"planned in {time.perf_counter() - start:.0f} s:", str(plan).split("\n\n")[0], "\n", flush=True)


PARTS = {each.__name__: each for each in (memory, overhead, peer, simulated)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--steps", type=int, default=5, help="timed steps of each contender")
    options = parser.parse_args()
    print(f"2 ranks × 1 thread on {hardware()}")
    for name in options.only:
        PARTS[name](options.steps)


if __name__ == "__main__":
    main()
