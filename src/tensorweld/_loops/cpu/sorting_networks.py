"""Sort the lanes of a few vectors in registers, by a bitonic network.

While it works, neighbouring elements lie in the same lane of neighbouring vectors. Most of its
comparisons then need no shuffle.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld._loops.ir import Register


def ordered_pair(first: Register, second: Register) -> tuple[Register, Register]:
    is_less = first < second
    return is_less.choose(first, second), is_less.choose(second, first)


def sorted_vectors(given: Sequence[Register]) -> list[Register]:
    """The same elements, ascending. There must be a power of two of vectors, and of lanes."""
    vectors, total = list(given), len(given) * given[0].lanes
    for run in (1 << n for n in range(1, total.bit_length())):
        _exchange(vectors, run - 1)  # each half of a run against the other's mirror image
        for bit in reversed(range(run.bit_length() - 2)):
            _exchange(vectors, 1 << bit)
    for _ in range(len(vectors).bit_length() - 1):
        half = len(vectors) // 2
        vectors = [x for n in range(half) for x in _interleaved(vectors[n], vectors[n + half])]
    return vectors


def _exchange(vectors: list[Register], flipped: int) -> None:
    """Order each element with the one whose number differs in the `flipped` bits."""
    across, among = divmod(flipped, len(vectors))
    lanes = range(vectors[0].lanes)
    partners = [lane ^ across for lane in lanes]
    lower_first = [lane + len(lanes) * (lane > partners[lane]) for lane in lanes]
    for own, other in ((n, n ^ among) for n in range(len(vectors)) if n <= n ^ among):
        if not across:
            vectors[own], vectors[other] = ordered_pair(vectors[own], vectors[other])
            continue
        low, high = ordered_pair(vectors[own], vectors[other].shuffled(partners))
        if own != other:
            vectors[other] = high.shuffled(lower_first, low).shuffled(partners)
        vectors[own] = low.shuffled(lower_first, high)


def _interleaved(first: Register, second: Register) -> list[Register]:
    lanes = first.lanes
    places = [lane + lanes * side for lane in range(lanes) for side in (0, 1)]
    return [first.shuffled(places[start : start + lanes], second) for start in (0, lanes)]
