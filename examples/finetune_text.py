"""Fine-tune distilgpt2 on Python's language reference. Run it with torchrun, srun or mpirun, or alone.

It is an ordinary one-process script but for `shardplan.parallelize`, for printing on rank 0 alone, and for the profile
of its last step. With --checkpoint it goes on from its last save, so `torchrun --max-restarts 3` survives a lost rank.
On SIGTERM, as when a cluster preempts it, all ranks finish the same step, save and exit.
"""

import argparse
import os
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import transformers
from tqdm import tqdm

import shardplan

LAUNCH = shardplan.launch_info()
FIRST_RANK = LAUNCH.rank == 0
HELD_OUT_ROWS = 16


def say(text: object) -> None:
    if FIRST_RANK:
        tqdm.write(str(text))


def load(name: str, text: str) -> tuple[torch.nn.Module, torch.Tensor, float]:
    """The model, the text as its tokens, and a learning rate that suits it."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
    except OSError as error:
        say(f"Could not load {name}: {str(error).splitlines()[0]}\nTraining a small byte-level GPT-2 from scratch.")
        config = transformers.GPT2Config(
            vocab_size=256, n_embd=128, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
        )
        return transformers.GPT2LMHeadModel(config), torch.tensor(list(text.encode())), 1e-3
    return model, torch.tensor(tokenizer(text).input_ids), 1e-4


@torch.no_grad()
def held_out_loss(model: torch.nn.Module, rows: torch.Tensor, batch_size: int) -> float:
    model.eval()
    total = sum(model(input_ids=ids, labels=ids).loss.item() * len(ids) for ids in rows.split(batch_size))
    model.train()
    return total / len(rows)


def main(should_stop: Callable[[], bool]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=4, help="rows in the global batch")
    parser.add_argument("--length", type=int, default=64, help="tokens in a row")
    parser.add_argument("--checkpoint", help="a folder to save to, and to resume from if it exists")
    parser.add_argument("--save-every", type=int, default=10, help="steps")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    if not FIRST_RANK:
        transformers.logging.disable_progress_bar()
    device = f"cuda:{LAUNCH.local_rank}" if torch.cuda.is_available() else "cpu"

    torch.manual_seed(0)  # Every rank draws the same batches.
    model, tokens, learning_rate = load(options.model, "\n".join(dict.fromkeys(topics.values())))
    rows = tokens.unfold(0, options.length, options.length)
    rows = rows[torch.randperm(len(rows))].to(device)
    held_out, training = rows[:HELD_OUT_ROWS], rows[HELD_OUT_ROWS:]
    model.to(device).train()
    model.config.use_cache = False

    example = training[: options.batch_size]
    saved = options.checkpoint if options.checkpoint and os.path.isfile(f"{options.checkpoint}/manifest.json") else None
    same_ranks = saved and shardplan.Plan.load(saved).mesh.size == LAUNCH.world_size
    model = shardplan.parallelize(model, {"input_ids": example, "labels": example}, plan=saved if same_ranks else None)
    say(f"{shardplan.plan_of(model)}\n")

    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)
    done = shardplan.load(saved, model=model, optimizer=optimizer)["step"] if saved else 0
    say(f"step {done:4}: held-out loss {held_out_loss(model, held_out, options.batch_size):.3f}")
    seconds = 0.0
    for step in (bar := tqdm(range(done + 1, options.steps + 1), desc="training", unit="step", disable=not FIRST_RANK)):
        ids = training[torch.randint(len(training), (options.batch_size,))]
        start = time.perf_counter()
        with shardplan.profile(model) as profile:
            loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        seconds += time.perf_counter() - start
        stopping = should_stop()
        if options.checkpoint and (stopping or step % options.save_every == 0 or step == options.steps):
            shardplan.save(options.checkpoint, model=model, optimizer=optimizer, step=step)
        if stopping:
            say(f"step {step:4}: stopped by a signal")
            break
        if step % 10 == 0 or step == options.steps:
            measured = held_out_loss(model, held_out, options.batch_size)
            say(f"step {step:4}: held-out loss {measured:.3f}, {(step - done) * ids.numel() / seconds:.0f} tokens/s")
        if step == options.steps:
            say(f"\n{profile}")


if __name__ == "__main__":
    with shardplan.preemption() as should_stop:
        main(should_stop)
