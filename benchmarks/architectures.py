"""Whether transformers' model types, at tiny sizes, give one process's results on 2 ranks, and run wholly planned.

A type counts if it trains in one process, with results that can be repeated. The ranks have different hash seeds. Two
steps, each on its own batch, are compared with a plain copy: the outputs, every gradient and every buffer. Exits with 1
if any type is wrong.
"""

import argparse
import copy
import math
import os
import sys
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
import transformers
from harness import Contender, hardware
from tiny_models import GROUPS, TYPES, Tiny, build, step
from torch import Tensor, nn

import shardplan

PLANNED, PARTLY, ERROR, WRONG = VERDICTS = "wholly planned", "partly op by op", "error", "WRONG"
RUNS, NOT_COUNTED = "runs", "not counted"
RANKS = 2
START_SECONDS = 300
# Compute is so dear here that "auto" splits even tiny models.
MACHINE = shardplan.Machine(
    matmul_rate=1e5, conv_rate=1e5, memory_bandwidth=1e6, optimizer_rate=1e4, local_bandwidth=1e6
)
# Splitting only reorders sums, so results differ by rounding. Even in float64 that is float32's, since models cast to
# it for norms, softmax and the loss. Those few ops get 100 roundings, and a model that is all in float32 gets 1,000.
TOLERANCES = {torch.float64: 100 * torch.finfo(torch.float32).eps, torch.float32: 1000 * torch.finfo(torch.float32).eps}
# A gradient whose terms cancel, such as that of the keys' bias, holds only the rounding of much larger numbers.
GRADIENT_FLOOR = 0.01
# Beyond this, as where rounding breaks ties in a top-k, one process has no result to compare with.
MOST_NOISE = 1e-3


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""
    more: str = ""
    """The traceback, or the profile."""


def failure(verdict: str, error: Exception) -> Outcome:
    message = " ".join(f"{type(error).__name__}: {error}".split())
    return Outcome(verdict, message[:200], "".join(traceback.format_exception(error)))


def difference(got: Tensor | None, want: Tensor | None, floor: float = 0.0) -> float:
    """The largest error, as a share of the largest finite entry of `want`, or of `floor` if that is more."""
    if got is None or want is None:
        return 0.0 if got is want else math.inf
    got, want = shardplan.gather(got.detach()).to_dense(), want.detach().to_dense()
    if got.shape != want.shape or got.dtype != want.dtype:
        return math.inf
    differs = (got != want) & ~(got.isnan() & want.isnan())
    if not differs.any():
        return 0.0
    if not want.is_floating_point():
        return math.inf
    # Masked scores hold the lowest number of their type, which says nothing of the others' size.
    scale = want.abs().where(want.abs() < 1e30, 0).max().clamp(min=floor)
    return ((got - want)[differs].abs().max() / scale).nan_to_num(math.inf, math.inf).item()


def differences(
    parallel: nn.Module, plain: nn.Module, got: dict[str, Tensor], want: dict[str, Tensor]
) -> dict[str, float]:
    """After a step of each. Names are sorted, since every rank must gather in the same order."""
    found = {f"output {name}": difference(got.get(name), want.get(name)) for name in sorted({*got, *want})}
    gradients = {name: p.grad for name, p in sorted(plain.named_parameters())}
    largest = max(x.to_dense().abs().max().item() for x in gradients.values() if x is not None and x.numel())
    for name, gradient in gradients.items():
        found[f"gradient of {name}"] = difference(parallel.get_parameter(name).grad, gradient, GRADIENT_FLOOR * largest)
    for name, buffer in sorted(plain.named_buffers()):
        # A running mean of values that cancel is as small as their rounding.
        found[f"buffer {name}"] = difference(parallel.get_buffer(name), buffer, GRADIENT_FLOOR)
    return found


def tolerance_for(tiny: Tiny) -> float:
    """More than usual for a model that magnifies rounding, as a plain copy with weights off by one rounding shows."""
    plain, nudged = copy.deepcopy(tiny.model), copy.deepcopy(tiny.model)
    for _, parameter in sorted(nudged.named_parameters()):
        if parameter.is_floating_point():
            parameter.detach().mul_(1 + torch.finfo(tiny.dtype).eps * torch.randn_like(parameter))
    noise = 0.0
    for batch in tiny.batches:
        noise = max(noise, *differences(nudged, plain, step(nudged, batch), step(plain, batch)).values())
    if noise > MOST_NOISE:
        raise ValueError(f"one rounding of its weights changes its results by {noise:.0e}")
    return max(TOLERANCES[tiny.dtype], 10 * noise)


def compare(tiny: Tiny, strategy: str, tolerance: float) -> Outcome:
    for _, tensor in sorted([*tiny.model.named_parameters(), *tiny.model.named_buffers()]):
        first = tensor.detach().clone(memory_format=torch.contiguous_format)
        dist.broadcast(first, 0)  # Initial values may depend on the hash seed.
        if not torch.equal(tensor, first):
            tensor.detach().copy_(first)
    plain = copy.deepcopy(tiny.model)
    parallel = shardplan.parallelize(tiny.model, copy.deepcopy(tiny.batches[0]), strategy=strategy, machine=MACHINE)
    errors, reports = {}, []
    for number, batch in enumerate(tiny.batches, 1):
        with shardplan.profile(parallel) as report:
            got = step(parallel, batch)
        reports.append(report)
        found = differences(parallel, plain, got, step(plain, batch))
        errors |= {f"step {number}'s {name}": error for name, error in found.items()}
    precision, tables = str(tiny.dtype).removeprefix("torch."), "\n".join(map(str, reports))
    if wrong := [name for name, error in errors.items() if error > tolerance]:
        detail = f"{wrong[0]} is off by {errors[wrong[0]]:.1e} in {precision}; {len(wrong)} of {len(errors)} differ"
        return Outcome(WRONG, detail, "\n".join([*(f"{name}: {errors[name]:.1e}" for name in wrong), tables]))
    if not all(report.wholly_planned for report in reports):
        reason = next((reason for report in reports for reason in report.op_by_op), "")
        return Outcome(PARTLY, reason.replace(f"{transformers.__path__[0]}/", ""), tables)
    return Outcome(PLANNED, f"{reports[-1].segments} segment(s); within {max(errors.values()):.0e} in {precision}")


def check(model_type: str, strategy: str | None) -> Outcome:
    """Without a strategy, only whether it trains in one process."""
    try:
        tiny = build(model_type)
        tolerance = tolerance_for(tiny)
    except Exception as error:
        return failure(NOT_COUNTED, error)
    if strategy is None:
        return Outcome(RUNS, f"{str(tiny.dtype).removeprefix('torch.')}, with a tolerance of {tolerance:.0e}")
    try:
        return compare(tiny, strategy, tolerance)
    except Exception as error:
        return failure(ERROR, error)


def check_each(model_types: list[str], strategy: str | None) -> Iterator[Outcome | None]:
    """Yields None once the rank has started."""
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    yield None
    for model_type in model_types:
        yield check(model_type, strategy)


def next_outcome(ranks: Contender, seconds: float) -> Outcome:
    """The worst of the ranks' outcomes. After an error, the other ranks may never finish."""
    outcomes = []
    try:
        for outcome in ranks.arrivals(seconds):
            if outcome.verdict == ERROR:
                return outcome
            outcomes.append(outcome)
    except TimeoutError:
        return Outcome(ERROR, f"no result in {seconds:g} s")
    except (EOFError, ConnectionError):
        return Outcome(ERROR, "a rank died")
    return max(outcomes, key=lambda outcome: (outcome.verdict == WRONG, outcome.verdict == PARTLY))


def sweep(model_types: list[str], options: argparse.Namespace) -> Iterator[tuple[str, Outcome, float]]:
    """Each type, its outcome and its seconds. The ranks start afresh after an error."""
    size, strategy = (1, None) if options.one_process else (RANKS, options.strategy)
    environments = [{"PYTHONHASHSEED": str(options.hash_seed + rank)} for rank in range(size)]
    remaining = list(model_types)
    while remaining:
        ranks = Contender(size, check_each, remaining, strategy, environments=environments)
        list(ranks.arrivals(START_SECONDS))
        while remaining:
            start = time.perf_counter()
            outcome = next_outcome(ranks, options.timeout)
            yield remaining.pop(0), outcome, time.perf_counter() - start
            if outcome.verdict == ERROR:
                ranks.kill()
                break
        else:
            ranks.close()


def print_counts(verdicts: dict[str, str], columns: list[str]) -> None:
    print(f"\n{'':12}" + "".join(f"{column:>17}" for column in ("counted", *columns, NOT_COUNTED)))
    for group in (*GROUPS, "all"):
        counts = Counter(verdict for name, verdict in verdicts.items() if group in (TYPES[name].group, "all"))
        counted = counts.total() - counts[NOT_COUNTED]
        print(f"{group:12}{counted:17}" + "".join(f"{counts[column]:17}" for column in (*columns, NOT_COUNTED)))
    if counted and PLANNED in columns:
        print(f"{counts[PLANNED] / counted:.1%} of those counted are wholly planned")
    for verdict in (PARTLY, ERROR, WRONG):
        if names := [name for name in verdicts if verdicts[name] == verdict]:
            print(f"{verdict}: {' '.join(names)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="TYPE", help="model types, such as gemma3")
    parser.add_argument("--group", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--strategy", choices=["tensor", "auto", "data", "zero"], default="tensor")
    parser.add_argument("--one-process", action="store_true", help="only find the types that count")
    parser.add_argument("--tracebacks", action="store_true", help="print tracebacks, and profiles with op by op parts")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for a type")
    parser.add_argument("--hash-seed", type=int, default=1, help="rank 0's; the next rank's is one more")
    options = parser.parse_args()
    if unknown := set(options.only or ()) - set(TYPES):
        parser.error(f"unknown type {', '.join(sorted(unknown))}")
    names = options.only or sorted(TYPES)
    names = [name for group in options.group for name in names if TYPES[name].group == group]
    os.environ["HF_HUB_OFFLINE"] = "1"  # Some default configs name a backbone on the hub.
    setting = "one process" if options.one_process else f'{RANKS} ranks, strategy "{options.strategy}",'
    print(f"{setting} on {hardware()}, transformers {transformers.__version__}")
    verdicts = {}
    for name, outcome, seconds in sweep(names, options):
        verdicts[name] = outcome.verdict
        print(f"{TYPES[name].group:11}{name:31}{seconds:5.1f} s  {outcome.verdict:16} {outcome.detail}", flush=True)
        if options.tracebacks and outcome.more:
            print(outcome.more, flush=True)
    print_counts(verdicts, [RUNS] if options.one_process else list(VERDICTS))
    sys.exit(WRONG in verdicts.values())


if __name__ == "__main__":
    main()
