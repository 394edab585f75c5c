"""Draws docs/speed.png from the first table of docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
SERIES = {"AVX-512": "#c8553d", "AVX2": "#588b8b"}

table = re.search(r"(^\|.*\n)+", (DOCS / "benchmarks.md").read_text(), re.MULTILINE)[0]
rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()[2:]]
_, axes = plt.subplots(figsize=(8.4, 3.2), layout="constrained")
for column, (name, colour) in enumerate(SERIES.items(), 1):
    places, labels = [at + (column - 1.5) * 0.38 for at in range(len(rows))], [row[column] for row in rows]
    bars = axes.bar(places, [float(label.rstrip("×")) for label in labels], 0.38, color=colour, label=name)
    axes.bar_label(bars, labels, fontsize=8, padding=-12, color="white")
axes.axhline(1, color="grey", linewidth=0.8, zorder=0)
axes.set_xticks(range(len(rows)), [row[0].split(":")[0].replace(" ", "\n", 1) for row in rows])
axes.set(ylabel="speed over the best tuned peer", title="A float32 training step on 2 CPU ranks of an AMD EPYC")
axes.legend(frameon=False)
axes.margins(y=0.1)
plt.savefig(DOCS / "speed.png", dpi=110)
