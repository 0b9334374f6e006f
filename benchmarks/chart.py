"""Draws the chart in the docs: python chart.py TIMES.json OUT.png"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot as plt

TITLES = {
    "large": "Large graph, 15,10,5",
    "small": "Small graph, 10,10",
    "hetero": "Heterogeneous, 10,10",
    "link": "Link prediction, 15,10,5",
}
STOCK = ("NeighborLoader", "with 2 workers", "PyG PrefetchLoader")
OURS = ("ours, keeping pyg-lib", "ours")


def main(source: str, target: str) -> None:
    results = json.loads(Path(source).read_text())
    figure, axes = plt.subplots(1, len(results), figsize=(12, 2.6), sharey=True, squeeze=False)
    for axis, (case, times) in zip(axes[0], results.items(), strict=True):
        best = min(times[name] for name in STOCK)
        bars = axis.barh(
            ["stock loader", *STOCK[1:], *OURS],
            [times[name] for name in (*STOCK, *OURS)],
            color=["#9aa5b1"] * len(STOCK) + ["#1f6feb"] * len(OURS),
        )
        axis.bar_label(bars, [""] * len(STOCK) + [f" {best / times[n]:.1f}x" for n in OURS])
        axis.set(title=TITLES[case], xlabel="ms per batch, 2 CPU cores")
        axis.spines[["top", "right"]].set_visible(False)
    axes[0][0].invert_yaxis()
    figure.savefig(target, dpi=110, bbox_inches="tight")


if __name__ == "__main__":
    main(*sys.argv[1:])
