"""A policy that answers at random, with any legal choice, however slow its code would be."""

import math
import random
from dataclasses import replace

from tensorweld._backends.cpu import host
from tensorweld._backends.cpu.compile import Compilation
from tensorweld._backends.gpu.compile import Compilation as GpuCompilation
from tensorweld._control.callbacks import callbacks_in
from tensorweld._schedule import choices as c
from tensorweld._schedule.access import indices, range_of
from tensorweld._schedule.policy.costs import usual
from tensorweld._schedule.policy.parts import parts_of_steps
from tensorweld._stages.nested import is_nested, prepared

TRIES = 200
MOST_ELEMENTS = 1 << 22  # of a pack


def drawn_choices(executable, seed):
    policy, options = Drawer(seed), executable.options
    if callbacks_in(executable.program.nodes):  # each part between them has its own schedule
        return None
    if options.device == "cpu":
        target = host.processor().target(options.threads or host.usable_cores())
        made = Compilation(prepared(executable.program), target, policy=policy)
        # A search may come upon any schedule, and must tell whose time each kernel's is.
        assert set(parts_of_steps(made.steps, made.chooser).kernels) <= set(made.chooser.questions)
        return made.choices
    runner = executable.runner
    if is_nested(executable.program):
        return None
    return GpuCompilation(runner._program, runner._target, policy=policy).chooser.choices


class Drawer:
    """It proposes without regard to the rules, so that `allows` alone decides what is legal."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def __call__(self, question):
        propose = getattr(self, question.kind.__name__.lower())
        for attempt in range(TRIES):
            self.boldness = 1 - attempt / (TRIES - 1)
            if question.allows(choice := propose(question)):
                return choice
        raise AssertionError(f"nothing is legal for {question.kind.__name__} of {question.subject}")

    def maybe(self, chance=0.5):
        return self.random.random() < chance * self.boldness

    def some(self, plain, *others, chance=0.7):
        return self.random.choice(others) if others and self.maybe(chance) else plain

    def subset(self, items, chance=0.6):
        return tuple(x for x in items if self.maybe(chance))

    def order(self, count):
        return self.random.sample(range(count), count) if self.maybe() else list(range(count))

    def columns(self, question):
        return c.Columns(self.subset(range(len(question.tables)), 0.4))

    def slabs(self, question):
        buffers = list(enumerate(question.buffers))
        copied = self.subset(n for n, x in buffers if question.can_copy(x))
        able = [n for n, x in buffers if question.can_trim(x, n in copied)]
        staged = self.subset(range(len(question.group.members)))
        return c.Slabs(copied, self.subset(able, 0.8), staged)

    def lines(self, question):
        sizes = (self.some(1, 2, 7, 100, 5000) for _ in range(3))
        return c.Lines(*sizes, self.some(0, 1, 2, 5))

    def strips(self, question):
        return c.Strips(self.some(None, 2, 3, 8, 100, chance=0.8))

    def rows(self, question):
        options = list(question.options)
        usual_ones = [*(x for feed in question.feeds for x in feed.rows), *options[:1]]
        choice = self.some(c.Rows(), *options, *usual_ones * 3, chance=0.93)
        return replace(choice, apart=self.maybe(0.15))

    def recompute(self, question):
        able = [n for n, buffer in enumerate(question.buffers) if question.can_remake(buffer)]
        return c.Recompute(self.subset(able, 0.8))

    def sharing(self, question):
        def owners(member):
            axis = self.some(None, *range(len(member.stage.axes)))
            pieces = 1 if axis is None else self.some(2, 3, 5)
            return c.Owners(axis, pieces, self.some(2, 3, 8, 16), self.some(1, 2, 3, chance=0.5))

        def one(shared):
            deferred = tuple(map(owners, shared.adders)) if self.maybe(0.7) else ()
            slab = self.some(None, 1, 3, 8, chance=0.3)
            return c.Sum(deferred, self.some(1, 2, 3), slab, self.maybe())

        rows = usual(question.group.rows)
        round_rows = self.some(rows, 1 + rows // 40, 2 + rows // 7, 5, 64)
        return c.Sharing(tuple(map(one, question.sums)), self.some(1, 2, 3, 4, 6), round_rows)

    def tiles(self, question):
        granule, tasks = self.some(1, 2, 3, 8, 16, chance=0.5), question.group.tasks
        cuts = self.some((0,), (0, 700), (0, 1, 1023), chance=0.25)
        shelved = question.group.owning.pieces > 1 and self.maybe(0.8)
        return c.Tiles(
            rows=granule * (1 if shelved else self.some(1, 2, 3, 5, 16, 100, chance=0.9)),
            tasks=tasks or len(cuts) * self.some(1, 2, 3, 7),
            granule=granule,
            least=self.some(1, 2, 5, chance=0.2),
            ample=self.some(1, 4, chance=0.2),
            cuts=cuts,
            streams=self.maybe(0.3),
            shelved=shelved,
        )

    def pitch(self, question):
        return c.Pitch(self.some(0, 1, 5, 16))

    def sort(self, question):
        return c.Sort(self.some(None, *range(len(question.options))), self.some(0, 1, 63))

    def slots(self, question):
        return c.Slots(tuple(self.some(None, 0, 2, 63, chance=0.8) for _ in question.options))

    def spelling(self, question):
        return c.Spelling(self.subset(n for n, terms in question.options.items() if terms <= 9))

    def dots(self, question):
        by_total = {x.total: x for x in self.random.sample(question.options, len(question.options))}
        return c.Dots(self.subset(by_total.values(), 0.9))

    def prefetch(self, question):
        return c.Prefetch(self.subset(range(len(question.options)), 0.8), self.some(1, 7))

    def blocks(self, question):
        stage, lanes = question.stage, self.some(4, 2, 8, 16)
        count = len(stage.axes)
        vector = self.some(None, *range(count), *["sum"] * 2 * bool(stage.reductions), chance=0.9)
        blocked = self.random.sample(range(count), min(count, self.some(0, 1, 2)))
        loops = []
        for n in self.order(count):
            copies = self.some(2, 3, 4) if n in blocked else 1
            spread = copies > 1 and self.maybe(0.3)
            loops.append(c.Block(n, lanes if n == vector else 1, copies, spread))
            if len(loops) > 1 and not spread and self.maybe(0.3):
                loops[-1] = replace(loops[-1], merged=question._allows_merging(*loops[-2:]))
        return c.Blocks(
            loops=tuple(loops),
            orders=tuple(tuple(self.order(len(total.axes))) for total in stage.reductions),
            sum_lanes=lanes if vector == "sum" else 1,
            sum_copies=self.some(1, 2, 3) if vector == "sum" else 1,
            joins=vector == "sum" and self.maybe(),
            unrolled=self.some(1, 2, 4, chance=0.3),
            written_out=self.some(0, 3, 7),
            spills=self.maybe(0.3),
        )

    def packs(self, question):
        stage, found = question.nest.stage, []
        for number, load in enumerate(stage.loads):
            small = math.prod(usual(range_of(x)) for x in indices(load.offset)) < MOST_ELEMENTS
            for _ in range(4 * (small and self.maybe(0.4))):
                total = self.some(None, *range(len(stage.reductions)))
                axes = len(stage.axes) + (0 if total is None else len(stage.reductions[total].axes))
                block, axis = self.some(None, 1, 3, 8), self.random.randrange(axes or 1)
                flags = self.maybe(), self.maybe(0.3), bool(block) and self.maybe()
                pack = c.Pack(number, axis, total, block, self.some(1, 4), *flags)
                if question.allows(c.Packs((pack,))):
                    found.append(pack)
                    break
        return c.Packs(tuple(found))

    def transposes(self, question):
        chosen = self.subset(question.options)
        return c.Transposes(tuple((n, self.order(len(question.options[n]))[0]) for n in chosen))

    def ends(self, question):
        return c.Ends(self.subset(range(len(question.options))))

    def link(self, question):
        return c.Link(self.some(0, 1, 1, 1, 1, 1, 2, chance=0.95))

    def grouping(self, question):
        return c.Grouping(self.some(None, *range(len(question.picks))), self.some(1, 5, 16, 256))

    def waiting(self, question):
        return c.Waiting(self.maybe())

    def holding(self, question):
        return c.Holding(self.some(1, 2, 3, 8, 50), self.subset(range(len(question.options)), 0.8))

    def bundles(self, question):
        return c.Bundles(self.some(1, 2, 64, 64, chance=0.9), self.some(0, 1, 100))

    def buckets(self, question):
        return c.Buckets(int(question.pick.size) <= 6 and self.maybe())

    def chunks(self, question):
        terms = math.prod(usual(axis.extent) for axis in question.summed)
        return c.Chunks(self.some(question.longest, *(n + terms // 300 for n in (1, 2, 7, 64))))

    def workgroups(self, question):
        if question.sides and self.maybe():
            tile = self.some(16, 32, 64), self.some(16, 32, 48), self.some(16, 8)
            return c.Workgroups(tile=tile, tensor_cores=self.maybe(0.3))
        unrolled = self.some(1, 2, 3, 4, chance=0.5) if question.stage.reductions else 1
        if question.stage.reductions and (question.is_too_long or self.maybe()):
            return c.Workgroups(self.some(256, 2, 8, 32, 64), unrolled=unrolled)
        serial = self.some(None, *range(len(question.stage.axes)), chance=0.4)
        copies = self.some(1, 2, 3, 4, 4, 8)
        adjacent = copies > 1 and self.maybe(0.8)
        return c.Workgroups(1, serial, copies, adjacent=adjacent, unrolled=unrolled)
