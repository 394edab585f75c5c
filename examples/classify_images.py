"""Train a small ResNet on scikit-learn's 8×8 digits. Run it with torchrun, srun or mpirun, or alone.

It loads data as a DDP script does: each rank reads its own rows, through a DistributedSampler.
"""

import argparse

import torch
import torch.nn.functional as F
import transformers
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import shardplan

RANK, RANKS, LOCAL_RANK = shardplan.launch_info()
HELD_OUT = 297


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=32, help="rows on each rank")
    options = parser.parse_args()
    device = f"cuda:{LOCAL_RANK}" if torch.cuda.is_available() else "cpu"

    torch.manual_seed(0)
    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(digits))
    images = F.interpolate(pixels[order].float().view(-1, 1, 8, 8) / 16, scale_factor=4).to(device)
    labels = digits[order].to(device)
    training = TensorDataset(images[HELD_OUT:], labels[HELD_OUT:])
    sampler = DistributedSampler(training, RANKS, RANK)
    config = transformers.ResNetConfig(
        num_channels=1, embedding_size=32, hidden_sizes=[32, 64], depths=[1, 1], layer_type="basic", num_labels=10
    )
    model = transformers.ResNetForImageClassification(config).to(device)

    model = shardplan.parallelize(model, images[: options.batch_size], inputs="local")
    if RANK == 0:
        print(f"{shardplan.plan_of(model)}\n")

    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs)
    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        model.train()
        for x, y in DataLoader(training, options.batch_size, sampler=sampler):
            F.cross_entropy(model(x).logits, y).backward()
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()
        model.eval()
        # Every rank makes the call, but rank 0 alone passes rows, so it gets all the results.
        rows = HELD_OUT if RANK == 0 else 0
        with torch.no_grad():
            right = model(images[:rows]).logits.argmax(1) == labels[:rows]
        if RANK == 0:
            print(f"epoch {epoch + 1}: held-out accuracy {right.float().mean():.1%}")


if __name__ == "__main__":
    main()
