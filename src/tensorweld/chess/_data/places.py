"""A stream's position, to and from the JSON-able values that are stored."""

from __future__ import annotations

import json
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from .._errors import ChessError
from .filters import Counts, Filter, name_of
from .mixing import Mark, first_mark
from .reading import Dataset

# It must change with anything that changes the order of records. In version 1, a piece of binpack
# does not end at a seam. A stream keeps the version of the position that it resumes.
VERSION = 2
# Seeds are promised their order, so data that version 1 can describe stays with it.
_FILTERS_OF_VERSION_2 = (
    *("wdl_model", "filter_guessed_filler", "filter_captures", "max_exchange", "min_imbalance"),
    *("soft_min_ply", "piece_count_target"),
)


class Order(NamedTuple):
    """What a resumed stream takes over, so that its order goes on as it began."""

    version: int
    lengths: tuple[int, ...]  # a compressed file's is an estimate, which a library could change

    @property
    def seams(self) -> bool:
        return self.version > 1


class Place(NamedTuple):
    mark: Mark
    taken: int  # records handed out from the buffer that begins at `mark`
    counts: Counts  # up to the end of that buffer
    choice: int | None = None  # that buffer's


def beginning(data: Dataset) -> tuple[Order, Place]:
    lengths = tuple(reader.length for reader in data._readers)
    rules = data._sieve.filters["binpack"]
    later = any(getattr(rules, name) != getattr(Filter, name) for name in _FILTERS_OF_VERSION_2)
    return Order(VERSION if later or data.weights else 1, lengths), Place(
        first_mark(data), 0, Counts()
    )


def describe(data: Dataset, buffer_size: int) -> dict[str, Any]:
    """All that decides the order of records. Files are known by content, so they may move."""
    files = [
        [reader.format, reader.stored_size, zlib.crc32(reader.bytes_at(0, 4096))]
        for reader in data._readers
    ]
    filters = {
        format: {
            name: value
            for name, value in asdict(data._sieve.filters[format]).items()
            if value != getattr(Filter, name)
        }
        for format in data.formats
    }
    keep = [name_of(function) for function in data._sieve.functions]
    settings = {"files": files, "seed": data.seed, "buffer_size": buffer_size}
    settings |= {"filter": filters, "keep": keep}
    return _plain(settings | ({"weights": data.weights} if data.weights else {}))


def store(order: Order, place: Place, settings: dict[str, Any]) -> dict[str, Any]:
    state = {"version": order.version, "settings": settings, "taken": place.taken}
    state |= {name: value for name, value in vars(place.mark).items() if value != ()}
    state |= {"counts": vars(place.mark.counts)}
    if list(order.lengths) != [size for _, size, _ in settings["files"]]:
        state["lengths"] = order.lengths
    return _plain(state | ({} if place.choice is None else {"choice": place.choice}))


def restore(
    position: Mapping[str, Any], settings: dict[str, Any], data: Dataset
) -> tuple[Order, Place]:
    try:
        if position["version"] not in (1, VERSION):
            raise ChessError(f"cannot resume a stream position of version {position['version']}")
        _refuse_changes(position["settings"], settings, data)
        saved = position["counts"]
        counts = Counts(saved["read"], Counter(saved["dropped"]), Counter(saved["bad"]))
        cursors = tuple(tuple(cursor) for cursor in position["cursors"])
        laps, drawn = (tuple(position.get(name, ())) for name in ("laps", "drawn"))
        mark = Mark(position["epoch"], position["buffer"], cursors, counts, laps, drawn)
        lengths = position.get("lengths", [reader.stored_size for reader in data._readers])
        order = Order(position["version"], tuple(lengths))
        place = Place(mark, position["taken"], counts, position.get("choice"))
        sound = _is_sound(order, place, data)
    except (KeyError, TypeError, IndexError) as error:
        raise ChessError(f"the stream position is damaged: {error!r}") from error
    if not sound:
        raise ChessError("the stream position is damaged: it points outside the data")
    return order, place


def _is_sound(order: Order, place: Place, data: Dataset) -> bool:
    mark, readers = place.mark, data._readers
    numbers = [mark.epoch, mark.buffer, place.taken, *mark.laps, *mark.drawn]
    numbers += [cursor[0] for cursor in mark.cursors] + [length - 1 for length in order.lengths]
    inside = [cursor[0] < r.size for cursor, r in zip(mark.cursors, readers, strict=False)]
    return (
        all(isinstance(number, int) and number >= 0 for number in numbers)
        and [len(cursor) for cursor in mark.cursors] == [len(r.start) for r in readers]
        and len(order.lengths) == len(readers)
        and len(mark.laps) == len(mark.drawn) == len(data.weights or ())
        and (all(inside) and min(mark.laps) == mark.epoch if data.weights else any(inside))
    )


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = json.loads(json.dumps(values, default=lambda value: value.item()))
    return plain


def _refuse_changes(before: Mapping[str, Any], now: dict[str, Any], data: Dataset) -> None:
    if (count := len(before["files"])) != len(now["files"]):
        raise ChessError(f"cannot resume: there were {count} data files, not {len(now['files'])}")
    for reader, old, new in zip(data._readers, before["files"], now["files"], strict=True):
        if old != new:
            raise ChessError(
                f"cannot resume: {reader.path} is not the data file that was in its place "
                f"({old[0]}, {old[1]:,} bytes)"
            )
    before = {"weights": None, **before}
    for name, value in {**now, "weights": now.get("weights")}.items():
        if before[name] != value:
            raise ChessError(f"cannot resume: {name} was {before[name]} and is now {value}")
