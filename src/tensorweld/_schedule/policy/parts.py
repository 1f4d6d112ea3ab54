"""The parts of a schedule that a search can time apart, and the choices that bear on each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tensorweld._schedule.choices import Choice, Recompute, Rows, Sharing, Tiles
from tensorweld._schedule.chooser import Chooser, StageQuestion
from tensorweld._schedule.steps import Step, kernels_of, regions_of
from tensorweld._stages.expression import Buffer


class Parts(NamedTuple):
    """A part has the same name in every schedule of a program."""

    clocks: Sequence[str]  # the part that each clock counts for
    kernels: Mapping[str, Sequence[str]]  # the sites that are judged by each part's time
    tiles: Sequence[str]  # sites that are parts themselves
    groups: Mapping[str, Sequence[str]]  # sites that are judged by the whole, if their part is busy
    others: Sequence[str]  # and those that belong to no part
    outline: object = None  # the parts of two schedules do the same work if this is equal


def parts_of_steps(steps: Sequence[Step], chooser: Chooser) -> Parts:
    """On a CPU, a part is named by the first site of a kernel, or by that of a region's tiles."""

    def sites(*kinds: type[Choice]) -> list[str]:
        return [site for site, x in chooser.questions.items() if x.kind in kinds]

    kernels, regions = list(kernels_of(steps)), list(regions_of(steps))
    clocks = [x.sites[0] for x in kernels] + [x.sites[-1] if x.sites else "-" for x in regions]
    own: dict[str, list[str]] = defaultdict(list)
    for kernel in reversed(kernels):  # each before its preparations
        own[kernel.sites[0]] += kernel.sites
    wanted = set(sites(Sharing, Rows))
    groups = {x.sites[-1]: [site for site in x.sites if site in wanted] for x in regions if x.sites}
    return Parts(clocks, own, sites(Tiles), groups, sites(Recompute))


class Traffic(NamedTuple):
    """The buffers that one launch uses, and those of them that it writes."""

    used: Collection[Buffer]
    written: Collection[Buffer]


def parts_of_launches(
    launches: Sequence[Traffic], results: Collection[Buffer], chooser: Chooser, prefix: str
) -> Parts:
    """On a GPU, a part is all the launches that work towards the same of the stages' `results`.

    A choice may change how many launches those are, and what they pass each other.
    """
    part_of: dict[Buffer, str] = {}
    clocks = []
    for used, written in reversed(launches):
        names = sorted(x.name for x in written if x in results)
        served = min((part_of[x] for x in written if x in part_of), default="-")
        clocks.append(part := f"{prefix}:{' '.join(names)}" if names else served)
        for buffer in (*written, *(x for x in used if x not in results)):
            part_of.setdefault(buffer, part)
    kernels: dict[str, list[str]] = defaultdict(list)
    others: list[str] = []
    for site, question in chooser.questions.items():
        written = question.stage.written if isinstance(question, StageQuestion) else ()
        found = {part_of[x] for x in written if x in part_of}
        (kernels[min(found)] if found else others).append(site)
    return Parts(clocks[::-1], kernels, (), {}, others, frozenset(clocks))


def joined(stretches: Sequence[Parts]) -> Parts:
    """Of a GPU program's straight stretches, whose clocks follow each other."""
    return Parts(
        [part for x in stretches for part in x.clocks],
        {part: sites for x in stretches for part, sites in x.kernels.items()},
        (),
        {},
        [site for x in stretches for site in x.others],
        [x.outline for x in stretches],
    )
