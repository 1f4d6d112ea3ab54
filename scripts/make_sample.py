"""Make the demo's sample: quiet positions from Stockfish playing itself.

    python scripts/make_sample.py src/tensorweld/chess/_data/sample.npz

Needs a `stockfish` program and the `chess` package. The same Stockfish version and options give
the same positions; the bundled file comes from Stockfish 15.1 and the defaults.
"""

from __future__ import annotations

import argparse
import random
import subprocess
from pathlib import Path

import chess
import numpy as np

VERSION = 1
OPENING_PLIES = (8, 9)  # random moves, so that no two games are alike
LOPSIDED_OPENING, DECIDED, MATE = 400, 1500, 30_000
LEVEL, LEVEL_PLIES, LONGEST_GAME = 10, 12, 240

Row = tuple[bytes, bool, int]  # the squares, whether Black is to move, White's score


class Engine:
    """Just enough UCI. A search takes under a millisecond, so a full client would dominate."""

    def __init__(self, program: str, depth: int) -> None:
        self.depth = depth
        self.process = subprocess.Popen(
            [program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )
        self.send("setoption name Hash value 1")

    def send(self, command: str) -> None:
        self.process.stdin.write(command + "\n")

    def search(self, moves: list[str]) -> tuple[str, int]:
        """The best move and its score for the side to move."""
        self.send(f"position startpos moves {' '.join(moves)}\ngo depth {self.depth}")
        scored = ""
        for line in self.process.stdout:
            if line.startswith("bestmove"):
                unit, value = scored.split(" score ")[1].split()[:2]
                mate = MATE if int(value) > 0 else -MATE
                return line.split()[1], int(value) if unit == "cp" else mate
            if " score " in line:
                scored = line
        raise RuntimeError("the engine stopped")


def squares(board: chess.Board) -> bytes:
    """A byte a square: 0 empty, 1-6 White's pawn to king, 9-14 Black's."""
    codes = bytearray(64)
    for colour, offset in ((chess.WHITE, 0), (chess.BLACK, 8)):
        for kind in chess.PIECE_TYPES:
            for square in chess.scan_forward(board.pieces_mask(kind, colour)):
                codes[square] = kind + offset
    return bytes(codes)


def play(engine: Engine, generator: random.Random) -> tuple[list[Row], int]:
    """One game's quiet positions, and White's result as 0, 1 or 2."""
    board, rows, level = chess.Board(), [], 0
    for _ in range(generator.choice(OPENING_PLIES)):
        if not (legal := list(board.legal_moves)):
            return [], 1
        board.push(generator.choice(legal))
    moves = [move.uci() for move in board.move_stack]
    engine.send("ucinewgame")
    while len(moves) < LONGEST_GAME and level < LEVEL_PLIES and board.halfmove_clock < 60:
        best, score = engine.search(moves)
        black = board.turn == chess.BLACK
        score = -score if black else score
        if len(moves) in OPENING_PLIES and abs(score) > LOPSIDED_OPENING:
            return [], 1
        if abs(score) >= DECIDED:
            return rows, 2 * (score > 0)
        if best == "(none)":
            break
        move = chess.Move.from_uci(best)
        if not (board.is_check() or board.is_capture(move) or move.promotion):
            rows.append((squares(board), black, score))
        level = level + 1 if abs(score) <= LEVEL and len(moves) > 60 else 0
        board.push(move)
        moves.append(best)
    return rows, 1


def save(path: Path, games: list[tuple[list[Row], int]]) -> None:
    rows = [row for game, _ in games for row in game]
    boards = np.frombuffer(b"".join(row[0] for row in rows), np.uint8).reshape(-1, 64)
    changes = boards.copy()
    changes[1:] ^= boards[:-1]  # neighbours differ in a few squares, which compresses well
    np.savez_compressed(
        path,
        version=VERSION,
        changes=changes,
        black_to_move=np.array([row[1] for row in rows]),
        score=np.array([row[2] for row in rows], np.int16),
        game_length=np.array([len(game) for game, _ in games], np.uint16),
        game_result=np.array([result for _, result in games], np.uint8),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--stockfish", default="stockfish")
    parser.add_argument("--positions", type=int, default=200_000)
    parser.add_argument("--depth", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    engine, generator = Engine(options.stockfish, options.depth), random.Random(options.seed)
    games, total = [], 0
    with engine.process:
        while total < options.positions:
            rows, result = play(engine, generator)
            if rows:
                games.append((rows, result))
                total += len(rows)
                print(f"\r{total:,} positions from {len(games):,} games", end="", flush=True)
    save(options.output, games)
    print(f"\nwrote {options.output}")


if __name__ == "__main__":
    main()
