"""Draw docs/images/speeds.svg from the README's table of speeds.

python scripts/draw_speeds.py
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt

ROOT = Path(__file__).parents[1]
ROW = re.compile(r"^\| (.+?) \| (.+?) \| ([\d.]+)(?: to ([\d.]+))?× \|$", re.MULTILINE)
AHEAD, BEHIND = "#2a6fb0", "#c8552b"


class Speed(NamedTuple):
    label: str
    low: float
    high: float


def speeds() -> list[Speed]:
    rows = ROW.findall((ROOT / "README.md").read_text(encoding="utf-8").replace("`", ""))
    return [Speed(f"{x}, against {y}", float(low), float(high or low)) for x, y, low, high in rows]


def draw(rows: list[Speed], path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False})
    figure, axes = plt.subplots(figsize=(9, 0.6 + 0.23 * len(rows)), layout="constrained")
    axes.axvline(1, color="grey", linewidth=1)
    for place, (_, low, high) in enumerate(rows):
        level = min(max(low, 1), high)
        for ends, colour in ([low, level], BEHIND), ([level, high], AHEAD):
            axes.plot(ends, [place] * 2, color=colour, linewidth=4, solid_capstyle="butt")
        axes.scatter(
            [low, high], [place] * 2, c=[AHEAD if x >= 1 else BEHIND for x in (low, high)], zorder=3
        )
    axes.set_yticks(range(len(rows)), [row.label for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xscale("log")
    ticks = [0.2, 0.5, 1, 2, 5, 10, 20]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlabel("times the peer's speed, on two cores")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(speeds(), ROOT / "docs/images/speeds.svg")
