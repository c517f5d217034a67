"""Draw the results that `compare.py --json` wrote: python chart.py RESULTS.json OUT.svg"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from report import closest_peer, speed_ups


def main(results, picture):
    table = json.loads(Path(results).read_text())
    ratios = speed_ups(table)
    peers = [closest_peer(name, table[name])[0] for name in ratios]
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 0.35 * len(ratios) + 1), layout="constrained")
    bars = axes.barh(list(ratios), list(ratios.values()), color="#2b6cb0")
    labels = (f"{ratio:.1f}x {peer}" for ratio, peer in zip(ratios.values(), peers, strict=True))
    axes.bar_label(bars, list(labels), padding=4)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set(xlabel="Speed-up over the closest peer", xlim=(0, 1.25 * max(ratios.values())))
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
