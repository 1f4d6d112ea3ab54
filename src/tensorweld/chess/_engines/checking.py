"""`tensorweld check`: a network's survey and its comparison with an engine, as text and a plot."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._data.fen import to_fens
from .._data.positions import Positions
from .._data.reading import Dataset
from .._data.records import Array
from .._data.sample import load_sample
from .._errors import ChessError
from .._training.plot import COLOURS, label, ticks
from .diagnosis import Case, diagnose
from .loading import IntegerNetwork
from .survey import Survey
from .uci import Engine, ask

MOST_POSITIONS = 1_000_000
_POOL = 50  # times as many are read as are used, so that they come from many games
_DIAGNOSED, _SHOWN = 2000, 3
_WIDTH, _PANEL, _LEFT, _RIGHT = 720, 190, 70, 695


def some_records(data: Dataset | None, count: int) -> Array:
    """Evenly spread over the start of `data`, or over the bundled games."""
    if not 1 <= count <= MOST_POSITIONS:
        raise ChessError(f"positions must be from 1 to {MOST_POSITIONS:,}, not {count}")
    pieces, held = [] if data else [np.concatenate(load_sample())], 0
    for positions in data or ():
        pieces.append(positions.records)
        if (held := held + len(positions)) >= min(_POOL * count, _POOL * 100_000):
            break
    if not sum(map(len, pieces)):
        raise ChessError("the data holds no position")
    records = np.concatenate(pieces)
    return records.take(np.linspace(0, len(records) - 1, min(count, len(records))).astype(int))


def survey_lines(found: Survey) -> Iterator[str]:
    errors = found.integers - found.exact
    source = "the checkpoint's floats" if found.has_floats else "the same weights in exact steps"
    yield f"Quantisation error on {len(errors):,} positions, against {source}:"
    yield (
        f"  mean {errors.mean():+.2f}, mean size {np.abs(errors).mean():.2f}, largest "
        f"{np.abs(errors).max():.1f}; evaluations have a deviation of {found.exact.std():.1f}"
    )
    rows = [["sum", "type", "seen", "worst case", ""]]
    for room in found.rooms:
        verdict = (
            "OVERFLOWS" if room.exceeds(room.seen) else "could overflow" * room.exceeds(room.worst)
        )
        spans = ("{:,.0f} to {:,.0f}".format(*span) for span in (room.seen, room.worst))
        rows.append([room.name, room.type, *spans, verdict or "safe"])
    yield from _table(rows)
    rows = [["activation", "neurons", "dead", "saturated", "values at 0", "at the top"]]
    for name, low, high in found.neurons:
        counts = len(low), (low == 1).sum(), (high == 1).sum()
        rows.append([name, *map(str, counts), f"{low.mean():.0%}", f"{high.mean():.0%}"])
    yield from _table(rows)


def _table(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in [[""] * len(widths), *rows] if rows[1:] else ():
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


class Comparison(NamedTuple):
    agrees: bool
    lines: list[str]


def compare(network: IntegerNetwork, records: Array, engine: Engine) -> Comparison:
    """Every other position has Black to move. Those in check are left out, as engines give none."""
    if network._steps[-1].width != 1:
        raise ChessError("an engine's evaluation is one number, and this network gives several")
    records = records[~Positions(records).in_check]
    if not len(records):
        raise ChessError("every position is in check, where engines give no evaluation")
    black = np.arange(len(records)) % 2 == 1
    fens = [_for_black(x) if turn else x for x, turn in zip(to_fens(records), black, strict=True)]
    name, reading, theirs, slack = ask(engine, fens)
    slack = slack + any(x.type == "f64" for x in network._steps)  # its floats add in another order
    ours = network.evaluate(records)
    wrong = np.flatnonzero(np.abs(ours - theirs) > slack)
    side = "White" if reading.for_white else "the side to move"
    how = f"its numbers were read as for {side}, times {reading.unit:g}"
    if not len(wrong):
        return Comparison(True, [f"{name} agrees on all {len(fens):,} positions ({how})"])
    lines = [f"{name} disagrees on {len(wrong):,} of {len(fens):,} positions ({how}):"]
    lines += [f"  {fens[n]}: ours {ours[n]}, the engine's {theirs[n]:.0f}" for n in wrong[:_SHOWN]]
    some = np.union1d(np.arange(len(fens))[:_DIAGNOSED], wrong[:_DIAGNOSED])
    parts = network._opened, network._evaluator, network._tensors
    case = Case(*parts, records[some], black[some], theirs[some], slack[some])
    return Comparison(False, [*lines, f"Likely cause: {diagnose(case)}."])


def _for_black(fen: str) -> str:
    return "/".join(reversed(fen.split()[0].split("/"))).swapcase() + " b - - 0 1"


def plot(title: str, found: Survey) -> str:
    """SVG: the errors, and for each activation how often each of its neurons is at either end."""
    blue, orange = COLOURS.values()
    errors = np.nan_to_num(found.integers - found.exact).ravel()
    counts, edges = np.histogram(errors, 60)
    shares = 100 * counts / len(errors)
    panels = [(f"{title}: quantisation error, % of positions", edges, [(shares, blue)])]
    for name, low, high in found.neurons:
        order, heading = np.lexsort((high, -low)), f"{name}: % above 0, and % at the top, by neuron"
        series = [(100 - 100 * low[order], blue), (100 * high[order], orange)]
        panels.append((heading, np.arange(len(low) + 1), series))
    parts = [x for n, panel in enumerate(panels) for x in _panel(n * _PANEL, *panel)]
    size = f'width="{_WIDTH}" height="{_PANEL * len(panels)}"'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _panel(top: int, title: str, edges: Array, series: list[tuple[Array, str]]) -> Iterator[str]:
    bottom, height = top + _PANEL - 35, _PANEL - 75
    up = ticks(0, max(float(max(values.max() for values, _ in series)), 1))

    def x(value: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * float((value - edges[0]) / np.ptp(edges)), 1)

    yield label(_LEFT, top + 25, title, "start")
    for value in up:
        level = round(bottom - height * value / up[-1], 1)
        yield f'<path d="M{_LEFT} {level}H{_RIGHT}" stroke="#ddd"/>'
        yield label(_LEFT - 8, level + 4, f"{value:g}", "end")
    for value in ticks(float(edges[0]), float(edges[-1])):
        if edges[0] <= value <= edges[-1]:
            yield label(x(value), bottom + 18, f"{value:.6g}", "middle")
    for values, colour in series:
        levels = (bottom - height * values / up[-1]).round(1)
        bars = "".join(f"V{y}H{x(edge)}" for y, edge in zip(levels, edges[1:], strict=True))
        yield f'<path d="M{_LEFT} {bottom}{bars}V{bottom}Z" fill="{colour}"/>'
