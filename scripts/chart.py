"""Draws docs/speed.png from the first table of docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
CONTENDERS = {"DDP with ZeRO-1": "#9db4c8", "FSDP2": "#c8b79d", "by hand": "#a5c49a", "Shardplan": "#d9534f"}

table = re.search(r"(^\|.*\n)+", (DOCS / "benchmarks.md").read_text(), re.MULTILINE)[0]
head, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
_, axes = plt.subplots(figsize=(8.4, 3.2), layout="constrained")
for offset, (name, colour) in enumerate(CONTENDERS.items()):
    times = {at: [row[head.index(each)].split(" /")[0] for each in ("DDP", name)] for at, row in enumerate(rows)}
    speeds = {at + (offset - 1.5) / 5: int(ddp) / int(own) for at, (ddp, own) in times.items() if own}
    axes.bar(speeds.keys(), speeds.values(), 0.2, color=colour, label=name)
axes.axhline(1, color="grey", linewidth=0.8)
axes.set_xticks(range(len(rows)), [row[0].split(":")[0].replace(" ", "\n", 1) for row in rows])
axes.set(ylabel="speed over DDP", title="A training step on 2 CPU ranks")
axes.legend(ncols=4, loc="upper center", frameon=False)
axes.margins(y=0.2)
plt.savefig(DOCS / "speed.png", dpi=110)
