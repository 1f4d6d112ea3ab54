"""How a game decoder's call ends: 0, or an index into `GAME_CAUSES`."""

from __future__ import annotations

from .validity import CAUSES

LONGEST_GAME = 65_536  # records; a binpack chain cannot be longer
SEAM_BITS = 19  # a binpack has a seam for each stretch of this many bits' worth of bytes
SLACK = 64  # zero bytes after a decoder's input, so that it may load whole words near the end

BAD_CODE = 2
SHORT, BAD_MOVE, BAD_SCORE, BAD_MAGIC, BAD_CHUNK_SIZE, OVERRUN, ENDLESS, BAD_HEADER = range(
    len(CAUSES), len(CAUSES) + 8
)
GAME_CAUSES = (
    *CAUSES,
    "the file is cut: it ends inside a game",
    "a move of the game that starts here cannot be played",
    "a score of the game that starts here has more than 16 bits",
    "expected a chunk that starts with BINP",
    "the chunk claims to be over 100 MiB",
    "the game that starts here runs past the end of its chunk",
    f"the game that starts here has not ended after {LONGEST_GAME:,} moves",
    "the header of the game that starts here is damaged",
)
