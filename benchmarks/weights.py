"""Whether `weights=` gives the model that `from_pretrained` gives, and in how much memory.

`types` saves each of transformers' model types at a tiny size, and loads it into a meta model under "zero". Every
tensor must be `from_pretrained`'s, with the same ties. Then `save_pretrained` must write the files that transformers
writes, and `from_pretrained` must read the model back from `shardplan export`. A type counts if its tiny model can be
built, saved and loaded by transformers alone. `architectures.py` tries its forward. A type is "as saved" if
we give it the saved values, some of which `from_pretrained` initialises again.

`pretrained` loads real files by their names on the hub, compares the logits, and measures how much each rank's resident
memory grows while it loads and while it saves.

Both exit with 1 if a model is wrong.
"""

import argparse
import gc
import math
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from harness import Contender, hardware, resident_bytes
from safetensors.torch import load_file
from tiny_models import GROUPS, TYPES, tiny_model
from torch import Tensor, nn

import shardplan
from shardplan.checkpoint.whole import export

SAME, AS_SAVED, REFUSED, WRONG, NOT_COUNTED = VERDICTS = "same", "as saved", "refused", "WRONG", "not counted"
RANKS = 2
MOST_PARAMETERS = 20_000_000
SETTINGS = {"strategy": "zero", "machine": shardplan.Machine(), "device": "cpu"}
TOLERANCE = 1e-4
"""Of the largest logit, as for `verify` in float32."""
PRETRAINED = [
    "google/flan-t5-small",
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
    "openai/whisper-tiny",
    "facebook/bart-large-cnn",
]


def quiet() -> None:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")


def on_meta(kind: type, name: str | Path) -> nn.Module:
    config = kind.config_class.from_pretrained(name)
    with torch.device("meta"):
        return kind(config)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(sorted([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]))


def ties_of(model: nn.Module) -> list[list[str]]:
    names = defaultdict(list)
    for name, parameter in sorted(model.named_parameters(remove_duplicate=False)):
        names[id(parameter)].append(name)
    return sorted(names.values())


def first_difference(got: dict[str, Tensor], want: dict[str, Tensor]) -> str | None:
    if got.keys() != want.keys():
        return min(got.keys() ^ want.keys())
    wholes = {name: shardplan.gather(x.detach()) for name, x in got.items()}
    same = (name for name, x in wholes.items() if x.dtype == want[name].dtype and torch.equal(x, want[name]))
    return min(want.keys() - set(same), default=None)


def stored_in(folder: Path) -> dict[str, Tensor]:
    return load_file(folder / "model.safetensors")


def compare(saved: nn.Module, want: nn.Module, folder: Path) -> tuple[str, str]:
    kind = type(saved)
    model = on_meta(kind, folder / "given")
    model.forward = torch.neg
    shardplan.parallelize(model, torch.ones(RANKS), weights=folder / "given", **SETTINGS)
    if name := first_difference(tensors_of(model), tensors_of(want)):
        if first_difference(tensors_of(model), tensors_of(saved)) is None:
            return AS_SAVED, f"from_pretrained overwrites part of {name}"
        return WRONG, f"{name} is not from_pretrained's"
    if ties_of(model) != ties_of(want):
        return WRONG, "its ties are not from_pretrained's"
    model.save_pretrained(folder / "saved")
    shardplan.save(folder / "checkpoint", model=model)
    if dist.get_rank():
        return SAME, ""
    want.save_pretrained(folder / "theirs")
    if name := first_difference(stored_in(folder / "saved"), stored_in(folder / "theirs")):
        return WRONG, f"save_pretrained's {name} is not transformers'"
    export(folder / "checkpoint", folder / "saved")
    if name := first_difference(tensors_of(kind.from_pretrained(folder / "saved")), tensors_of(want)):
        return WRONG, f"{name} does not come back from export"
    return SAME, ""


def check(model_type: str, folder: Path) -> tuple[str, str]:
    try:
        torch.manual_seed(0)
        model = tiny_model(model_type, MOST_PARAMETERS)
        try:
            if dist.get_rank() == 0:
                model.save_pretrained(folder / "given")
        finally:
            dist.barrier()
        want, report = type(model).from_pretrained(folder / "given", output_loading_info=True)
        if report["missing_keys"]:
            raise ValueError(f"from_pretrained does not find {min(report['missing_keys'])}")
    except Exception:
        return NOT_COUNTED, traceback.format_exc()
    try:
        return compare(model, want, folder)
    except Exception:
        return REFUSED, traceback.format_exc()


def check_each(model_types: list[str], folder: str) -> Iterator[tuple[str, str]]:
    quiet()
    for model_type in model_types:
        gc.collect()
        gc.freeze()  # Or each collection would walk all that has been imported.
        yield check(model_type, Path(folder, model_type))


def sweep(model_types: list[str], size: int) -> Iterator[tuple[str, str, str]]:
    """Each type, its verdict and the reason. The ranks start afresh if one is stuck."""
    remaining = list(model_types)
    while remaining:
        with tempfile.TemporaryDirectory() as folder:
            ranks = Contender(size, check_each, remaining, folder)
            try:
                while remaining:
                    outcomes = list(ranks.arrivals(60))
                    yield remaining.pop(0), *max(outcomes, key=lambda outcome: VERDICTS.index(outcome[0]))
            except (TimeoutError, EOFError, ConnectionError):
                yield remaining.pop(0), REFUSED, "a rank died or gave no result"
            ranks.kill()


def run_types(options: argparse.Namespace) -> bool:
    os.environ["HF_HUB_OFFLINE"] = "1"  # Some default configs name a backbone on the hub.
    names = [name for name in options.only or sorted(TYPES) if TYPES[name].group in options.group]
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for name, verdict, reason in sweep(names[options.slice[0] :: options.slice[1]], options.ranks):
        for group in (TYPES[name].group, "all"):
            counts[group][verdict] += 1
        last = reason.strip().rpartition("\n")[2][:200]
        print(f"{TYPES[name].group:11}{name:31}{verdict:12}{reason if options.tracebacks else last}", flush=True)
    print(f"\n{'':12}" + "".join(f"{verdict:>13}" for verdict in VERDICTS))
    for group in (*options.group, "all"):
        print(f"{group:12}" + "".join(f"{counts[group][verdict]:13}" for verdict in VERDICTS))
    return not counts["all"][WRONG]


def example_for(model: nn.Module) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(5, 1000, (RANKS, 8), generator=generator)
    inputs = {
        "input_ids": lambda: ids,
        "pixel_values": lambda: torch.randn(RANKS, 3, 224, 224, generator=generator),
        "input_features": lambda: torch.randn(RANKS, model.config.num_mel_bins, 3000, generator=generator),
        "input_values": lambda: torch.randn(RANKS, 4000, generator=generator),
    }
    example = {model.main_input_name: inputs[model.main_input_name]()}
    return example | ({"decoder_input_ids": ids, "use_cache": False} if model.config.is_encoder_decoder else {})


def growth(run: Callable[[], object]) -> int:
    """How far resident memory rises above what it is now. It takes Linux."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes()
    run()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 - before


def load_pretrained(name: str, folder: str | None) -> Iterator[dict[str, float]]:
    quiet()
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    model = on_meta(kind, name).eval()
    example, start = example_for(model), time.perf_counter()
    found = {"load": growth(lambda: shardplan.parallelize(model, example, weights=name, **SETTINGS))}
    found["seconds"] = time.perf_counter() - start
    found["save"] = growth(lambda: model.save_pretrained(folder)) if folder else math.nan
    sizes = [p.numel() * p.element_size() for p in model.parameters()]
    with torch.no_grad():
        got = shardplan.gather(model(**example)[0])
        # One rank compares with the hub's files, and the other with those just saved.
        want = kind.from_pretrained(folder if folder and dist.get_rank() else name, dtype=torch.float32)(**example)[0]
    error = ((got - want).abs().max() / want.abs().max()).item()
    yield found | {"size": sum(sizes), "largest": max(sizes), "error": error}


def run_pretrained(options: argparse.Namespace) -> bool:
    columns = ("weights", "largest", "load grows", "of weights", "save grows", "seconds", "logits off")
    print(f"{'MiB':32}" + "".join(f"{column:>12}" for column in columns))
    is_right = True
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            ranks = Contender(options.ranks, load_pretrained, name, None if options.load_only else folder, fresh=True)
            results = ranks.advance()
            ranks.close()
        worst = {key: max(each[key] for each in results) for key in results[0]}
        size, largest, load, save = (worst[key] / 2**20 for key in ("size", "largest", "load", "save"))
        print(
            f"{name:32}{size:12.0f}{largest:12.0f}{load:12.0f}{load / size:11.2f}×{save:12.0f}"
            f"{worst['seconds']:12.1f}{worst['error']:12.0e}",
            flush=True,
        )
        is_right = is_right and all(each["error"] <= TOLERANCE for each in results)
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=RANKS)
    commands = parser.add_subparsers(required=True)
    types = commands.add_parser("types")
    types.add_argument("--only", nargs="+", choices=sorted(TYPES), metavar="TYPE", help="model types, such as gemma3")
    types.add_argument("--group", nargs="+", choices=GROUPS, default=GROUPS)
    types.add_argument("--slice", nargs=2, type=int, default=(0, 1), metavar=("I", "N"), help="every Nth, from the Ith")
    types.add_argument("--tracebacks", action="store_true")
    types.set_defaults(run=run_types)
    pretrained = commands.add_parser("pretrained")
    pretrained.add_argument("names", nargs="*", default=PRETRAINED)
    pretrained.add_argument("--load-only", action="store_true", help="write nothing to disk")
    pretrained.set_defaults(run=run_pretrained)
    options = parser.parse_args()
    print(f"{options.ranks} rank(s) on {hardware()}, transformers {transformers.__version__}")
    sys.exit(not options.run(options))


if __name__ == "__main__":
    main()
