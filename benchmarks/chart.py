"""Draws the docs' chart from the times of loading.py: python chart.py TIMES.json OUT.png"""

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
OURS = ("PyG's loader, wrapped", "ours")


def main(source: str, target: str) -> None:
    """Draws a panel of bars for each case in the file `source`, and saves them as `target`."""
    results = json.loads(Path(source).read_text())
    figure, axes = plt.subplots(1, len(results), figsize=(12, 2.6), sharey=True, squeeze=False)
    for axis, (case, times) in zip(axes[0], results.items(), strict=True):
        best_stock = min(times[name] for name in STOCK)
        bars = axis.barh(
            ["stock loader", *STOCK[1:], *OURS],
            [times[name] for name in (*STOCK, *OURS)],
            color=["#9aa5b1"] * len(STOCK) + ["#1f6feb"] * len(OURS),
        )
        speedups = [f" {best_stock / times[name]:.1f}x" for name in OURS]
        axis.bar_label(bars, [""] * len(STOCK) + speedups)
        axis.set(title=TITLES[case], xlabel="ms per batch, 2 CPU cores")
        axis.spines[["top", "right"]].set_visible(False)
    axes[0][0].invert_yaxis()
    figure.savefig(target, dpi=110, bbox_inches="tight")


if __name__ == "__main__":
    main(*sys.argv[1:])
