"""A batch of boards as one player sees them: the pieces, their attacks and their bitboards."""

from __future__ import annotations

import numbers
from functools import cached_property
from typing import Any, Literal, NamedTuple

import tensorweld as tw
from tensorweld import nn

from .._data.records import KING, THEIRS
from .._errors import ChessError
from . import geometry
from .attacks import USUAL_ATTACKS, Attacks, attack_codes, decoded
from .packing import MOST_ENTRIES, look_up, packed


class Limit(NamedTuple):
    """Each position's `number` of something, for which a list has `slots`."""

    what: str
    number: tw.Tensor
    slots: int


class Source:
    """What a board and its views share: the records' words, the pieces, and the lists made."""

    def __init__(
        self, records: tw.Tensor, present: tw.Tensor, square: tw.Tensor, code: tw.Tensor
    ) -> None:
        self.records, self.present, self.square, self.code = records, present, square, code
        self.limits: list[Limit] = []
        # Each feature set's indices, with its kind if it is built in, and whose view they are.
        self.listed: list[tuple[tw.Tensor, dict[str, Any] | None, Literal["stm", "ntm"]]] = []
        self.attacks: dict[int, tw.Tensor] = {}  # by their slots, so that both views share the work

    @cached_property
    def attack_codes(self) -> tw.Tensor:
        return attack_codes(self.records, self.present, self.square, self.code)


class View:
    """Boards as one player sees them: that player is side 0, and moves up.

    `Board.views` makes them. A piece has the same slot in every view.

    Attributes:
        present: `[batch, 32]`, whether a slot holds a piece. Other slots hold nonsense below.
        square: `[batch, 32]`, from 0 (a1) to 63 (h8).
        kind: `[batch, 32]`, from 0 (pawn) to 5 (king).
        theirs: `[batch, 32]`, 0 for the viewer's piece and 1 for the opponent's.
        king: `[batch]`, the square of the viewer's king.
    """

    def __init__(self, source: Source, side: int, king: tw.Tensor, mirrored: bool) -> None:
        self._source, self._side = source, side
        # Copies, since assigning to a tensor's elements would change the other views' too.
        self.present, self.square, self.king = source.present.copy(), source.square.copy(), king
        self.kind, self.theirs = source.code & 7, source.code >> 3
        self._flip: tw.Tensor | int = 56 * side
        if mirrored:
            mirror = ((king >> 2) & 1) * 7
            self.king, self._flip = king ^ mirror, (mirror ^ self._flip)[:, None]
        if mirrored or side:
            self.square, self.theirs = self.square ^ self._flip, self.theirs ^ side

    reach = staticmethod(geometry.reach)

    def attacks(self, slots: int = USUAL_ATTACKS) -> Attacks:
        """Which pieces attack which. A position with more attacks than `slots` is an error.

        The start position has 40, and 256 slots hold those of any position.
        """
        source = self._source
        if slots not in source.attacks:
            source.attacks[slots] = self.packed(source.attack_codes, slots, "attacks on pieces")
        return decoded(source.attacks[slots], self._side, self._flip)

    def packed(self, entries: tw.Tensor, slots: int, what: str = "active inputs") -> tw.Tensor:
        """`[batch, slots]`: the entries of each row that are not -1, in order, and then -1s.

        A position with more of them than `slots` is an error, which calls them `what`.
        """
        entries = tw.asarray(entries)
        if entries.ndim != 2 or not tw.isdtype(entries.dtype, "signed integer"):
            raise ChessError(f"{what} must be [batch, n] signed integers, not {entries!r}")
        if not isinstance(slots, numbers.Integral) or not 1 <= slots <= MOST_ENTRIES:
            raise ChessError(f"{what} can have 1 to {MOST_ENTRIES:,} slots, not {slots!r}")
        if entries.shape[1] > MOST_ENTRIES:
            raise ChessError(f"at most {MOST_ENTRIES:,} {what} can be packed, not {entries!r}")
        found, count = packed(entries, int(slots))
        self._source.limits.append(Limit(what, count, int(slots)))
        # Checked as an index is, so that the step stops before it changes any weight.
        name = f"number of {what} in a position"
        checked = nn.SparseTensor(count[:, None], int(slots) + 1, name=name).indices
        return tw.where(checked >= 0, found, -1)

    def bitboard(self, kind: int | None = None, theirs: int | None = None) -> tw.Tensor:
        """`[batch]` uint64: the squares of all pieces, or of those of one kind or one side."""
        chosen = self.present
        for name, value, most in (("kind", kind, KING), ("theirs", theirs, 1)):
            if value is not None:
                if not isinstance(value, numbers.Integral) or not 0 <= value <= most:
                    raise ChessError(f"{name} must be from 0 to {most}, not {value!r}")
                chosen = chosen & (getattr(self, name) == int(value))
        return tw.sum(chosen.astype(tw.uint64) << self.square.astype(tw.uint64), axis=1)

    def attack_bitboards(self) -> tw.Tensor:
        """`[batch, 32]` uint64: the squares, empty or not, that each slot's piece attacks."""
        found = decoded(self._source.attack_codes, self._side, self._flip)
        shadows = look_up(geometry.shadow_bitboards(), 64 * found.square + found.victim_square)
        shadows = tw.where(found.present, shadows, 0)
        hidden = tw.sum(shadows.reshape(*self.square.shape, geometry.DIRECTIONS), axis=2)
        start = 64 * (THEIRS * self.theirs + self.kind) + self.square
        return tw.where(self.present, look_up(geometry.reach_bitboards(), start) & ~hidden, 0)
