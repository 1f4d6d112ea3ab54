"""The loss plot, as SVG."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape

from .checkpoints import LogRow

WIDTH, HEIGHT = 720, 420
LEFT, RIGHT, TOP, BOTTOM = 80, 695, 45, 365
COLOURS = {"training": "#0072b2", "validation": "#d55e00"}


def loss_plot(title: str, log: Sequence[LogRow]) -> str:
    series = {
        "training": _finite([(row.superbatch, row.loss) for row in log]),
        "validation": _finite([(row.superbatch, row.validation_loss) for row in log]),
    }
    losses = [loss for points in series.values() for _, loss in points] or [0.0]
    across = ticks(0, max(len(log), 5))
    up = ticks(min(losses), max(losses))

    def x(superbatch: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * superbatch / across[-1], 1)

    def y(loss: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (loss - up[0]) / (up[-1] - up[0]), 1)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        'font-family="sans-serif" font-size="13">',
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        label(LEFT, TOP - 18, f"{title}: loss", "start"),
        label((LEFT + RIGHT) / 2, HEIGHT - 12, "superbatch", "middle"),
    ]
    for loss in up:
        parts.append(f'<path d="M{LEFT} {y(loss)}H{RIGHT}" stroke="#ddd"/>')
        parts.append(label(LEFT - 8, y(loss) + 4, f"{loss:.6g}", "end"))
    parts += [
        label(x(superbatch), BOTTOM + 20, f"{superbatch:g}", "middle") for superbatch in across
    ]
    for number, (name, points) in enumerate(item for item in series.items() if item[1]):
        colour, places = COLOURS[name], [(x(superbatch), y(loss)) for superbatch, loss in points]
        line = " ".join(f"{a},{b}" for a, b in places)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<circle cx="{places[-1][0]}" cy="{places[-1][1]}" r="3" fill="{colour}"/>')
        parts.append(label(RIGHT - 80 * number, TOP - 18, name, "end", colour))
    return "\n".join([*parts, "</svg>\n"])


def _finite(points: Sequence[tuple[int, float | None]]) -> list[tuple[int, float]]:
    return [(x, y) for x, y in points if y is not None and math.isfinite(y)]


def ticks(low: float, high: float) -> list[float]:
    """A few round numbers, evenly spaced, that span from `low` to `high`."""
    rough = max(high - low, abs(high) / 1000, 1e-12) / 6
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * n for n in (1, 2, 5, 10) if unit * n >= rough)
    first = math.floor(low / step)
    return [step * n for n in range(first, max(math.ceil(high / step), first + 1) + 1)]


def label(x: float, y: float, words: str, anchor: str, colour: str = "#222") -> str:
    return (
        f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'
    )
