"""What a new sequence length costs on 2 ranks, against one that repeats; or with --long, what many shapes cost."""

import argparse
import random
import statistics
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
import transformers
from harness import Contender, hardware, resident_bytes

import shardplan

RANKS, ROWS, WARM_UP, BLOCKS = 2, 4, 3, 10
DECODER = {"n_layer": 24, "n_embd": 192, "n_head": 4, "vocab_size": 2048}
DISTILGPT2 = {"n_layer": 6, "n_embd": 768, "n_head": 12, "vocab_size": 50257}
SMALL_DECODER = {"n_layer": 4, "n_embd": 64, "n_head": 4, "vocab_size": 512}

Shape = tuple[int, int]


def train(sizes: dict[str, int], shapes: list[Shape]) -> Iterator[tuple[float, int]]:
    """A step on each shape, of which the first is also the example's. Yields its seconds, and the resident memory."""
    transformers.logging.set_verbosity_error()
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False))
    chance = torch.Generator().manual_seed(0)
    ids = torch.randint(sizes["vocab_size"], shapes[0], generator=chance)
    model = shardplan.parallelize(model, {"input_ids": ids, "labels": ids})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for shape in shapes:
        ids = torch.randint(sizes["vocab_size"], shape, generator=chance)
        dist.barrier()
        start = time.perf_counter()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield time.perf_counter() - start, resident_bytes()


def steps(sizes: dict[str, int], shapes: list[Shape]) -> Iterator[tuple[float, int]]:
    """Each step's seconds and resident memory, on the rank that has most. The ranks are new, so nothing is warm."""
    ranks = Contender(RANKS, train, sizes, shapes)
    for _ in shapes:
        seconds, memory = zip(*ranks.advance(), strict=True)
        yield max(seconds), max(memory)
    ranks.close()


def new_against_repeated(title: str, sizes: dict[str, int], length: int, pairs: int) -> None:
    """After a warm-up at `length`, each length near it runs twice in a row: once new, and once as a repeat."""
    lengths = [length + sign * gap for gap in range(1, pairs + 2) for sign in (1, -1)][: pairs + 1]
    schedule = [length] * WARM_UP + [each for each in lengths for _ in range(2)] + [length] * WARM_UP
    times = [seconds for seconds, _ in steps(sizes, [(ROWS, each) for each in schedule])]
    first, first_again, *paired = times[WARM_UP:-WARM_UP]
    usual = statistics.median(times[1:WARM_UP] + times[-WARM_UP:])
    print(f"\n{title}: {sizes['n_layer']} layers of width {sizes['n_embd']}, on about {ROWS} × {length} tokens")
    print(f"  the example's length  {usual * 1e3:7.0f} ms")
    if paired:
        new, repeated = statistics.median(paired[::2]), statistics.median(paired[1::2])
        print(f"  a length that repeats {repeated * 1e3:7.0f} ms  (median of {pairs})")
        print(f"  a length that is new  {new * 1e3:7.0f} ms  {new / repeated:.2f}× that")
    # Against the faster of the two, so that work which is put off until the repeat can't shrink the figure.
    extra = first - min(first_again, usual)
    print(f"  the first new length  {first * 1e3:7.0f} ms  {extra:.2f} s more than a repeat", flush=True)


def many_shapes(count: int, distinct: int) -> None:
    """Every shape comes at least once, in a random order, so new ones arrive until the end."""
    chance = random.Random(0)
    longest = 8 + distinct // 7
    pool = chance.sample([(rows, length) for rows in range(2, 9) for length in range(8, longest + 1)], distinct)
    shapes = pool + chance.choices(pool, k=count - distinct)
    chance.shuffle(shapes)
    shapes.insert(0, (ROWS, longest // 2))
    results = steps(SMALL_DECODER, shapes)
    next(results)  # The example's step.
    print(f"\n{count:,} steps over {distinct:,} shapes of 2 to 8 rows and 8 to {longest} tokens", end=", ")
    print(f"on {SMALL_DECODER['n_layer']} layers of width {SMALL_DECODER['n_embd']}")
    print(f"{'steps':>8}{'shapes so far':>15}{'µs a token':>12}{'resident MiB':>14}")
    seconds, tokens = 0.0, 0
    for number, (taken, memory) in enumerate(results, 1):
        rows, length = shapes[number]
        seconds, tokens = seconds + taken, tokens + rows * length
        if number % max(1, count // BLOCKS) == 0 or number == count:
            seen = len(set(shapes[1 : number + 1]))
            print(f"{number:8}{seen:15}{seconds / tokens * 1e6:12.1f}{memory / 2**20:14.0f}", flush=True)
            seconds, tokens = 0.0, 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=DECODER["n_layer"], help="of the decoder")
    parser.add_argument("--pairs", type=int, default=20, help="new lengths that are timed, after the first")
    parser.add_argument("--without-distilgpt2", action="store_true")
    parser.add_argument("--long", action="store_true", help="a long run over many shapes, in place of the above")
    parser.add_argument("--steps", type=int, default=3000, help="of the long run")
    parser.add_argument("--shapes", type=int, default=1400, help="distinct ones in the long run")
    options = parser.parse_args()
    if not 0 < options.shapes <= options.steps:
        parser.error("--shapes must be from 1 to --steps")
    print(f"{RANKS} ranks × 1 thread on {hardware()}")
    if options.long:
        many_shapes(options.steps, options.shapes)
        return
    new_against_repeated("a decoder", DECODER | {"n_layer": options.layers}, 128, options.pairs)
    if not options.without_distilgpt2:
        new_against_repeated("distilgpt2's shape", DISTILGPT2, 64, pairs=0)


if __name__ == "__main__":
    main()
