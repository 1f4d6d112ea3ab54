"""Ending a text at a stop string."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence


class Cutter:
    """Passes text on up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._longest = stops, max(map(len, stops), default=0)
        self.held, self.found = "", False

    def add(self, piece: str) -> str:
        text = self.held + piece
        if places := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.held, self.found = "", True
            return text[: min(places)]
        safe = max(len(text) - self._longest, 0)
        while safe < len(text) and not any(x.startswith(text[safe:]) for x in self._stops):
            safe += 1
        self.held = text[safe:]
        return text[:safe]


def until(stops: Sequence[str], pieces: Iterable[str]) -> Iterator[str]:
    """The text of `pieces` that comes before any of `stops`."""
    cutter = Cutter(stops)
    for piece in pieces:
        if safe := cutter.add(piece):
            yield safe
        if cutter.found:
            return
    if cutter.held:
        yield cutter.held
