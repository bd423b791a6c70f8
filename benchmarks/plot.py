"""Draw the figures from `throughput.py --json` as ratios to the stock loader."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"SPDL": "#e0a030", "sturdyloader": "#2563a8", "bare ring": "#a6aebb"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    table = json.loads(options.figures.read_text())
    figure, axes = plt.subplots(figsize=(7, 6), layout="constrained")
    for offset, (name, colour) in enumerate(COLOURS.items(), -1):
        ratios = {
            row: results[name]["rate"] / results["stock"]["rate"]
            for row, results in enumerate(table.values())
            if name in results
        }
        places, widths = [row + 0.28 * offset for row in ratios], [r - 1 for r in ratios.values()]
        bars = axes.barh(places, widths, 0.26, left=1, color=colour, label=name)
        axes.bar_label(bars, [f"{ratio:.3g}" for ratio in ratios.values()], padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.6, 300), xlabel="Batches/s as a multiple of the stock loader's")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(table)), list(table))
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(options.image, dpi=110)


if __name__ == "__main__":
    main()
