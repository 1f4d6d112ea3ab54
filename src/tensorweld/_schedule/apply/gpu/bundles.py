"""Let parts that need nothing of each other share a launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

from tensorweld._core.index import bounds
from tensorweld._schedule.choices import Bundles
from tensorweld._schedule.chooser import Chooser, Question
from tensorweld._schedule.launches import Grid, Launch, Part, bindings, buffers_of, nests_of
from tensorweld._schedule.target import GpuTarget
from tensorweld._stages.expression import Buffer


class BundlesQuestion(Question[Bundles]):
    kind = Bundles
    key: Hashable = ()
    subject = "launches"

    def allows(self, choice: Bundles) -> bool:
        return choice.most > 0 and choice.reach >= 0


@dataclass(eq=False)
class _Bundle:
    parts: list[Part]
    buffers: set[Buffer]


def bundled(
    parts: Sequence[Part],
    needs: Mapping[Part, Collection[Part]],
    target: GpuTarget,
    chooser: Chooser,
) -> list[Launch]:
    """Going backwards, each part joins the latest launch that comes before all who need it.

    Chains and tiles stay alone, since their registers and memory would limit the others' threads.
    """
    choice = chooser.ask(BundlesQuestion()) if len(parts) > 1 else Bundles()
    bundles: list[_Bundle] = []  # from the last to the first
    followed: dict[Part, int] = defaultdict(int)  # by so many bundles at least
    for part in reversed(parts):
        buffers = {x for nest in nests_of(part) for x in buffers_of(nest.stage)}
        first = followed[part]
        if not _may_wait(part):
            first = max(first, len(bundles) - 1 - choice.reach)
        for number in range(first, len(bundles) if isinstance(part, Grid) else 0):
            host = bundles[number]
            has_room = isinstance(host.parts[0], Grid) and len(host.parts) < choice.most
            if has_room and bindings(host.buffers | buffers, target) <= target.most_buffers:
                break
        else:
            number = len(bundles)
            bundles.append(_Bundle([], set()))
        bundles[number].parts.insert(0, part)
        bundles[number].buffers |= buffers
        for earlier in needs[part]:
            followed[earlier] = max(followed[earlier], number + 1)
    return [Launch(tuple(bundle.parts)) for bundle in reversed(bundles)]


def _may_wait(part: Part) -> bool:
    """Whether the intermediates that it keeps alive are no larger than what it writes."""
    stages = [nest.stage for nest in nests_of(part)]
    read = {x.buffer for stage in stages for x in stage.loads if x.buffer.role == "scratch"}
    written = {buffer for stage in stages for buffer in stage.written}
    kept, made = (sum(bounds(x.bytes)[1] for x in buffers) for buffers in (read, written))
    return kept <= made
