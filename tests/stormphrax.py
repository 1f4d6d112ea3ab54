"""Stormphrax 8's inputs, file and integer arithmetic, written plainly and without tensorweld."""

from functools import cache
from itertools import combinations

import numpy as np

PAWN, KNIGHT, BISHOP, ROOK, QUEEN, KING = range(6)
PAIRS, THREATS = 4_560, 59_808
KING_BUCKETS = [*range(8), *[8, 9, 10, 11] * 2, *[12, 12, 13, 13] * 2, *[14, 14, 15, 15] * 2]
VICTIMS = {PAWN: (1, 3), KNIGHT: range(5), BISHOP: range(4), ROOK: range(4), QUEEN: range(5)}
DIAGONAL, STRAIGHT = [(1, 1), (1, -1), (-1, 1), (-1, -1)], [(1, 0), (-1, 0), (0, 1), (0, -1)]
JUMPS = [(1, 2), (2, 1), (2, -1), (1, -2), (-1, -2), (-2, -1), (-2, 1), (-1, 2)]
STEPS = [None, JUMPS, DIAGONAL, STRAIGHT, DIAGONAL + STRAIGHT, DIAGONAL + STRAIGHT]


def attacks(side, kind, square, board):
    """The squares attacked, ascending. A board is `{square: (side, kind)}`."""
    found, forward = [], -1 if side else 1
    for files, ranks in STEPS[kind] or [(-1, forward), (1, forward)]:
        file, rank = square % 8 + files, square // 8 + ranks
        while 0 <= file < 8 and 0 <= rank < 8:
            found.append(8 * rank + file)
            if kind in (PAWN, KNIGHT, KING) or found[-1] in board:
                break
            file, rank = file + files, rank + ranks
    return sorted(found)


@cache
def threat_numbers():
    numbers = {}
    for side in (0, 1):
        for kind, victims in VICTIMS.items():
            squares = range(8, 56) if kind == PAWN else range(64)
            moves = [(start, end) for start in squares for end in attacks(side, kind, start, {})]
            for victim in ((theirs, victim) for theirs in (0, 1) for victim in victims):
                for move in moves:
                    numbers[(side, kind), victim, *move] = len(numbers)
    return numbers


def views(record, mirrored=True):
    raw = record.tobytes()
    squares = [n for n in range(64) if int.from_bytes(raw[:8], "little") >> n & 1]
    codes = [code for byte in raw[8:24] for code in (byte & 15, byte >> 4)]
    for side in (0, 1):
        board = {
            square ^ 56 * side: (code >> 3 ^ side, code & 7)
            for square, code in zip(squares, codes, strict=False)
        }
        flip = 7 * (mirrored and own_king(board) % 8 >= 4)
        yield {square ^ flip: piece for square, piece in board.items()}


def own_king(board):
    return next(square for square, piece in board.items() if piece == (0, KING))


def unmerged_squares(board):
    return [384 * side + 64 * kind + square for square, (side, kind) in board.items()]


def piece_squares(board):
    rank, file = divmod(own_king(board), 8)
    return sorted(
        704 * KING_BUCKETS[4 * rank + file] + 64 * (kind if kind == KING else 6 * side + kind) + at
        for at, (side, kind) in board.items()
    )


def pawn_pairs(board):
    pawns = sorted(48 * side + at - 8 for at, (side, kind) in board.items() if kind == PAWN)
    near = ((low, high) for low, high in combinations(pawns, 2) if abs(low % 8 - high % 8) <= 1)
    return sorted(high * (high - 1) // 2 + low for low, high in near)


def threats(board):
    found = (
        threat_numbers().get((piece, board[end], start, end))
        for start, piece in board.items()
        for end in attacks(*piece, start, board)
        if end in board and (board[end][1] != piece[1] or start > end)
    )
    return sorted(number for number in found if number is not None)


def second_table(board):
    return pawn_pairs(board) + [PAIRS + number for number in threats(board)]


def shapes(hidden):
    """The file's tensors after its 64 bytes of header."""
    return [
        ("<i2", (11_264, hidden)), ("i1", (PAIRS + THREATS, hidden)), ("<i2", (hidden,)),
        ("i1", (8, hidden // 4, 32, 4)), ("<i4", (8, 32)), ("<i4", (8, 64, 64)), ("<i4", (8, 64)),
        ("<i4", (8, 64)), ("<i4", (8,)),
    ]  # fmt: skip


def read(data):
    tensors, offset = [], 64
    for dtype, shape in shapes(int.from_bytes(data[11:13], "little")):
        tensors.append(np.frombuffer(data, dtype, np.prod(shape), offset).reshape(shape))
        offset += tensors[-1].nbytes
    assert offset == len(data)
    return tensors


def evaluate(tensors, record):
    a, b, b0, w1, b1, w2, b2, w3, b3 = tensors
    halves = []
    for board in views(record):
        rows = [b0[None], a[piece_squares(board)], b[second_table(board)]]
        first, second = np.split(np.concatenate(rows).sum(0, np.int16).clip(0, 255).astype("i4"), 2)
        halves.append(first * second >> 9)
    k, h = (len(board) - 2) // 4, np.concatenate(halves).reshape(-1, 1, 4)
    z = ((h * w1[k]).sum((0, 2), np.int32) >> 2) + b1[k]
    u = np.concatenate([z.clip(0, 2**12) * 64, np.minimum(z * z, 2**24) >> 6])
    y = ((u >> 6) @ w2[k] + b2[k]).clip(0, 2**18) + u
    return int(int(y @ w3[k] + b3[k]) * 400 / 2**24)


def random_fens(count, seed=0):
    """Boards of 2 to 32 pieces of any kinds, with up to 16 pawns."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        cells, letters = ["1"] * 64, random.choice(list("PPpNnBbRrQqp"), random.integers(31))
        pawns = 0
        for square, letter in zip(random.permutation(64), ["K", "k", *letters], strict=False):
            pawn = letter in "Pp"
            if not pawn or (8 <= square < 56 and pawns < 16):
                cells[square], pawns = letter, pawns + pawn
        ranks = ("".join(cells[start : start + 8]) for start in range(0, 64, 8))
        yield f"{'/'.join(ranks)} {random.choice(['w', 'b'])}"


def torch_losses(weights, records, steps):
    """With bullet's AdamW, a factoriser, the weight limits, and 0.2 of the result in the target."""
    import torch

    p = {name: torch.tensor(value, requires_grad=True) for name, value in weights.items()}
    boards = [board for side in zip(*map(views, records), strict=True) for board in side]
    bags = {}
    for name, rule in {"l0w": piece_squares, "l0f": unmerged_squares, "l0w2": second_table}.items():
        lists = list(map(rule, boards))
        starts = np.cumsum([0, *map(len, lists[:-1])])
        bags[name] = torch.tensor([n for row in lists for n in row]), torch.tensor(starts)
    size = len(records)
    bucket = torch.tensor([(len(board) - 2) // 4 for board in boards[:size]])
    score, result = (torch.tensor(records[name].astype("f4")) for name in ("score", "result"))
    target = 0.2 * result / 2 + 0.8 * (score / 400).sigmoid()
    limits = {"l0w": 0.99, "l0f": 0.99, "l0w2": 127 / 255, "l1w": 127 / 128 * (255 / 256) ** 2}
    moments = {name: (torch.zeros_like(x), torch.zeros_like(x)) for name, x in p.items()}

    def layer(name, x):
        return (x @ p[name + "w"] + p[name + "b"]).view(size, 8, -1)[torch.arange(size), bucket]

    for _ in range(steps):
        embed = torch.nn.functional.embedding_bag
        sums = sum(embed(ids, p[name], starts, mode="sum") for name, (ids, starts) in bags.items())
        first, second = (sums + p["l0b"]).clamp(0, 1).chunk(2, dim=1)
        z = layer("l1", torch.cat((first * second).chunk(2), dim=1))
        u = torch.cat([z.clamp(0, 1), (z * z).clamp(max=1)], dim=1)
        loss = ((layer("l3", layer("l2", u).clamp(0, 1) + u)[:, 0].sigmoid() - target) ** 2).mean()
        gradients = torch.autograd.grad(loss, list(p.values()))
        with torch.no_grad():
            for (name, value), gradient in zip(p.items(), gradients, strict=True):
                m, v = moments[name]
                m.lerp_(gradient, 0.1)
                v.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
                value.mul_(1 - 1e-5).addcdiv_(m, v.sqrt().add_(1e-8), value=-1e-3)
                value.clamp_(-limits.get(name, 1.98), limits.get(name, 1.98))
        yield float(loss.detach())


FORMULA_RANGES = [(-40, 40), (-20, 20), (0, 127), (-30, 30), (-2048, 2048), (-20, 20),
                  (-(2**17), 2**17), (-32, 32), (-(2**22), 2**22)]  # fmt: skip


def formula_tensors(hidden):
    for number, (dtype, shape) in enumerate(shapes(hidden)):
        x = np.arange(number << 28, (number << 28) + np.prod(shape), dtype=np.uint32)
        for _ in range(2):
            x *= np.uint32(2654435761)
            x ^= x >> 15
        low, high = FORMULA_RANGES[number]
        x %= np.uint32(high - low + 1)
        yield (x.view("i4") + low).astype(dtype).reshape(shape)
