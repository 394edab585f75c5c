"""Greedy `generate()` on 2 ranks of a model that was parallelized for training, against one process on one thread."""

import argparse
import itertools
import os
import statistics
import time
from collections.abc import Iterator

import torch
import transformers
from harness import Contender, hardware
from training import KEEP_MEMORY

ROWS, TOKENS, PROMPT = 4, 32, 16


def generate(is_parallel: bool) -> Iterator[tuple[float, list[list[int]]]]:
    """Seconds a token, and the tokens. Each length of the prompt comes twice, and shares no length with the others."""
    transformers.logging.set_verbosity_error()
    sizes = {"hidden_size": 640, "intermediate_size": 1920, "num_attention_heads": 10, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(vocab_size=8000, num_hidden_layers=12, head_dim=64, **sizes)
    model, ids = transformers.Qwen3ForCausalLM(config), torch.randint(1, 8000, (ROWS, 512))
    if is_parallel:
        import shardplan

        shardplan.parallelize(model, {"input_ids": ids[:, :128], "labels": ids[:, :128], "use_cache": False})
    model.eval()
    for turn in itertools.count():
        prompt, marks = ids[:, : PROMPT + turn // 2 * TOKENS], []
        hook = model.register_forward_pre_hook(lambda *_, marks=marks: marks.append(time.perf_counter()))
        tokens = model.generate(prompt, max_new_tokens=TOKENS, min_new_tokens=TOKENS, do_sample=False).tolist()
        hook.remove()
        yield (time.perf_counter() - marks[1]) / (TOKENS - 1), tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    os.environ.update(KEEP_MEMORY)
    print(f"On {hardware()}: a Qwen3 of width 640 and 12 layers, {ROWS} rows; median of {rounds} generations")
    contenders = Contender(2, generate, True), Contender(1, generate, False)
    results = [[each.advance()[0] for each in contenders] for _ in range(2 + 2 * rounds)]
    for each in contenders:
        each.close()
    for name, turns in (
        ("the first generation", results[:1]),
        ("new lengths", results[2::2]),
        ("known", results[3::2]),
    ):
        ours, alone = (statistics.median(turn[at][0] for turn in turns) for at in range(2))
        print(f"  {name:22}{ours * 1e3:5.0f} ms a token; one process {alone * 1e3:.0f} ms; speed {alone / ours:.2f}×")
    print(f"  the same tokens in {sum(ours[1] == alone[1] for ours, alone in results)} of {len(results)} generations")


if __name__ == "__main__":
    main()
