"""One script that fine-tunes all of distilgpt2 with SFTTrainer, under DDP and under Shardplan, from start to finish.

Each run is a torchrun of 2 ranks, with its imports, loading and planning. Both have the same global batch of rows of
varying length, fused AdamW and no activation checkpointing. DDP's gradients are views of its buckets.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from harness import hardware, peak_resident_bytes

RANKS, SIDES = 2, ("DDP", "Shardplan")


def train(options: argparse.Namespace) -> None:
    import datasets
    import trl

    cls, rows = trl.SFTTrainer, options.rows // RANKS
    if options.side == "Shardplan":
        import shardplan

        cls, rows = shardplan.trainer(cls), options.rows
    paragraphs = [each for text in topics.values() for each in text.split("\n\n") if len(each.split()) > 15]
    config = trl.SFTConfig(
        options.folder,
        per_device_train_batch_size=rows,
        max_steps=options.steps,
        max_length=options.length,
        pad_to_multiple_of=options.pad,
        bf16=options.bf16,
        activation_checkpointing=False,
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = cls("distilbert/distilgpt2", config, train_dataset=datasets.Dataset.from_dict({"text": paragraphs}))
    if options.side == "DDP":
        trainer.accelerator.ddp_handler.gradient_as_bucket_view = True
    metrics = trainer.train().metrics
    found = {"loss": metrics["train_loss"], "training": metrics["train_runtime"], "bytes": peak_resident_bytes()}
    Path(options.folder, f"{os.environ['RANK']}.json").write_text(json.dumps(found))


def launch(side: str) -> tuple[float, int]:
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *launcher, __file__, *sys.argv[1:], f"--side={side}", f"--folder={folder}"]
        start = time.perf_counter()
        done = subprocess.run(command, env=os.environ | variables | {"SHARDPLAN_CACHE": folder}, capture_output=True)
        seconds = time.perf_counter() - start
        if done.returncode:
            sys.exit(done.stderr.decode())
        ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(RANKS)]
    size, (training, loss) = max(each["bytes"] for each in ranks), (ranks[0][key] for key in ("training", "loss"))
    print(f"  {side:10}{seconds:6.0f} s, {training:.0f} of them in train(); {size >> 20} MiB a rank; loss {loss:.3f}")
    return seconds, size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rows", type=int, default=4, help="in the global batch")
    parser.add_argument("--length", type=int, default=128, help="the most tokens in a row")
    parser.add_argument("--pad", type=int, help="pad batches to a multiple of this")
    parser.add_argument("--bf16", action="store_true", help="autocast")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        return train(options)
    print(f"{RANKS} ranks × 1 thread on {hardware()}")
    theirs, ours = map(launch, SIDES)
    print(f"  speed {theirs[0] / ours[0]:.2f}×, memory {ours[1] / theirs[1]:.2f}×")


if __name__ == "__main__":
    main()
