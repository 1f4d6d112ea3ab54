"""The shim fails the launches that a GPU could get wrong, and counts what a GPU would move."""

import re
from pathlib import Path

import numpy as np
import pytest
from fuzz.guards import guarded_bytes
from gpu import shim
from gpu.counting import counted, total
from gpu.machines import fresh_shim, mocked
from gpu.resources import resources
from gpu.shim import Counts, LaunchError

import tensorweld as tw
from tensorweld._runtime import devices

BARRIER = "__syncthreads();"
PLAIN_ADDITIONS = """
template <class T> T plain_add(T* p, T x) { return (*p += x) - x; }
void plain_add4(float* p, float a, float b, float c, float d) {
  p[0] += a, p[1] += b, p[2] += c, p[3] += d;
}
#define atomicAdd plain_add
#define atomic_add4 plain_add4
"""


@pytest.fixture
def mutant(tmp_path):
    """Runs a function after `mutate` has changed the source that was generated for it."""

    def run(mutate, function, *arrays, **options):
        device = fresh_shim()[0]

        def cubin(source, architecture):
            path = tmp_path / device
            shim.build(mutate(source), path)
            return bytes(path) + b"\0"

        devices.gpu(device)._compiler.cubin = cubin
        return np.asarray(tw.jit(function, device=device, **options)(*arrays))

    return run


def test_a_dropped_atomic_is_caught(mutant):
    def occurrences(table, ids):
        return tw.grad(lambda table: tw.take(table, ids, axis=0).sum())(table)

    arrays = np.zeros(1000, np.float32), np.arange(600, dtype=np.int32) // 2
    assert mutant(str, occurrences, *arrays).tolist() == [2] * 300 + [0] * 700
    with pytest.raises(LaunchError, match=r"kernel\d+: race between .* in global memory"):
        mutant(lambda source: PLAIN_ADDITIONS + source, occurrences, *arrays)


def barriers_that_matter(source):
    """The lines of those that shared memory is used after, if only in a loop's next trip."""
    lines = source.splitlines()
    used = re.compile(r"\b({})\b".format("|".join(re.findall(r"__shared__ .*?(\w+)\[", source))))
    loops = []  # the line and the indentation of each that is open
    for n, line in enumerate(lines):
        depth = len(line) - len(line.lstrip())
        loops = [loop for loop in loops if loop[1] < depth or line.startswith("#")]
        if line.lstrip().startswith("for ("):
            loops.append((n, depth))
        start = loops[0][0] if loops else n
        if BARRIER in line and any(map(used.search, lines[start : lines.index("}", n)])):
            yield n


@pytest.mark.parametrize(
    ("function", "shapes", "fast_math"),
    [
        (tw.matmul, [(70, 100), (100, 90)], False),
        (tw.matmul, [(70, 100), (100, 90)], True),
        (lambda x: x.sum(1), [(3, 4001)], False),
    ],
    ids=["tiles", "tensor cores", "shared sum"],
)
def test_each_dropped_barrier_is_caught(mutant, function, shapes, fast_math):
    arrays, sources = [np.ones(shape, np.float32) for shape in shapes], []
    found = mutant(lambda x: sources.append(x) or x, function, *arrays, fast_math=fast_math)
    assert (found == shapes[0][1]).all()
    barriers = list(barriers_that_matter(*sources))
    assert barriers
    for n in barriers:

        def without_barrier(source, n=n):
            lines = source.splitlines()
            return "\n".join([*lines[:n], lines[n].replace(BARRIER, ";"), *lines[n + 1 :]])

        with pytest.raises(LaunchError, match=r"race between .* in shared memory"):
            mutant(without_barrier, function, *arrays, fast_math=fast_math)


class Examples:
    """Launches the kernels of `shim_examples.cu`, on floats `y` that start at zero and `x`."""

    def __init__(self, kernels):
        self.kernels, self.blocks = kernels, [guarded_bytes(4096, True, 256) for _ in "yx"]
        self.y, self.x = (block.view(np.float32) for block in self.blocks)
        self.y[:], self.x[:] = 0, np.arange(1024)

    def __call__(self, name, which, n=0, blocks=1, threads=64):
        starts = {block.ctypes.data: block for block in self.blocks}
        values = [*starts, n, which]
        return self.kernels[name].launch(blocks, threads, values, starts.get, counting=True)


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    mocked()
    path = tmp_path_factory.mktemp("shim") / "examples"
    shim.build(Path(__file__).with_name("shim_examples.cu").read_text(), path)
    return shim.load(path)


@pytest.fixture
def run(kernels):
    return Examples(kernels)


def test_interleaving_loses_updates_that_atomics_keep(run):
    run("sharing", 1, threads=32)
    assert run.y[0] == 32
    with pytest.raises(LaunchError, match="race"):
        run("sharing", 0, threads=32)
    assert run.y[0] == 33


@pytest.mark.parametrize(
    ("which", "n", "blocks", "threads", "first", "second"),
    [
        (0, 0, 2, 1, "a store by thread 0 of block 1", "a load by thread 0 of block 0"),
        (3, 0, 1, 2, "a store by thread 1 of block 0", "a store by thread 0 of block 0"),
        (3, 0, 2, 1, "a store by thread 0 of block 1", "a store by thread 0 of block 0"),
        # Every thread stores the same value, but has loaded it, or one has stored another before.
        (4, 0, 1, 2, "a load by thread 0 of block 0", "a store by thread 1 of block 0"),
        (5, 1, 1, 2, "a store by thread 1 of block 0", "a store by thread 0 of block 0"),
        (6, 0, 1, 2, "an atomic by thread 1 of block 0", "a load by thread 0 of block 0"),
        (8, 1, 1, 2, "a store by thread 1 of block 0", "an atomic by thread 0 of block 0"),
        (9, 0, 1, 2, "a volatile load by thread 1 of block 0", "a store by thread 0 of block 0"),
        (9, 0, 2, 1, "a volatile load by another block", "a store by thread 0 of block 0"),
        (11, 3, 1, 2, "a store by thread 1 of block 0", "a store by thread 0 of block 0"),
    ],
)
def test_a_race_names_both_accesses(run, which, n, blocks, threads, first, second):
    with pytest.raises(LaunchError, match=f"sharing: race between {first} and {second}, in global"):
        run("sharing", which, n, blocks, threads)


def test_what_does_not_race_passes(run):
    run("sharing", 2, blocks=2)
    run("sharing", 7, 5)
    assert run.y[:2].tolist() == [7, 7]
    run("sharing", 10)
    assert run.blocks[0][:64].tolist() == list(range(64))


@pytest.mark.parametrize("memory", ["shared", "global"])
def test_only_a_barrier_orders_the_accesses_of_a_block(run, memory):
    run("passing", 1, memory == "global", blocks=2)
    assert run.y[:128].tolist() == [n % 64 ^ 1 for n in range(128)]
    for nothing_or_shuffle in 0, 2:
        with pytest.raises(LaunchError, match=f"race .* in {memory} memory"):
            run("passing", nothing_or_shuffle, memory == "global")


def test_a_barrier_does_not_reach_another_block(run):
    with pytest.raises(LaunchError, match=r"race .* of block 1 and .* of block 0, in global"):
        run("passing", 3, 1, blocks=2)
    with pytest.raises(LaunchError, match="block 0 reads shared memory that the block has not"):
        run("passing", 4, blocks=2)


@pytest.mark.parametrize(
    ("which", "wrong", "right", "message"),
    [
        (0, 2, 4, "a load of 16 bytes .* is misaligned"),
        (1, 1, 2, "a store of 8 bytes .* is misaligned"),
        (2, 2, 4, "an atomic of 16 bytes .* is misaligned"),
        (3, 1024, 1023, "outside the memory that the kernel was given"),
        (4, 40, 32, "not all 32 lanes of warp 1"),
        (5, 32, 64, "parted ways at a barrier"),
    ],
)
def test_a_fault_fails_only_its_own_launch(run, which, wrong, right, message):
    with pytest.raises(LaunchError, match=message):
        run("faults", which, wrong)
    run("faults", which, right)


@pytest.mark.parametrize(("which", "lane_mask"), [(0, 1), (1, 16)])
def test_a_shuffle_swaps_between_lanes(run, which, lane_mask):
    run("exchange", which, lane_mask)
    assert run.y[:64].tolist() == [n ^ lane_mask for n in range(64)]


def test_bfloat16_fragments_are_those_of_the_manual(run):
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-9, 9, x).astype(np.float32) for x in [(16, 16), (16, 8), (16, 8)])
    group, member = np.divmod(np.arange(32)[:, None], 4)
    i, j = np.arange(8), np.arange(4)
    left = a[group + 8 * np.isin(i, [2, 3, 6, 7]), 2 * member + i % 2 + 8 * (i >= 4)]
    right = b[2 * member + j % 2 + 8 * (j >= 2), group]
    sums = group + 8 * (j >= 2), 2 * member + j % 2
    run.x.view(np.uint16)[: 32 * 12] = np.hstack([left, right]).view(np.uint32).ravel() >> 16
    run.y[:128] = c[sums].ravel()
    run("exchange", 2, threads=32)
    np.testing.assert_array_equal(run.y[:128], (a @ b + c)[sums].ravel())


def copied(requests, sectors, distinct):
    """The counts of some loads, after which each of four warps stores a word a lane."""
    return Counts(requests + 4, sectors, 16, distinct_read=distinct, distinct_written=16)


@pytest.mark.parametrize(
    ("which", "n", "expected"),
    [
        (0, 0, copied(4, 4, 1)),
        (0, 1, copied(4, 16, 8)),
        (0, 2, copied(4, 32, 16)),
        (0, 9, copied(4, 128, 64)),
        (1, 8, copied(4, 8, 2)),
        (2, 0, Counts(8, 64, 64, distinct_read=64, distinct_written=64)),
        (3, 0, Counts(4, atomic_sectors=4, atomics=128, distinct_read=1, distinct_written=1)),
        (3, 1, Counts(4, atomic_sectors=16, atomics=128, distinct_read=8, distinct_written=8)),
        (4, 0, Counts(4, atomic_sectors=64, atomics=128, distinct_read=32, distinct_written=32)),
        (5, 8, copied(4 * 8, 4 * 8, 1)),
        (6, 4, copied(4 * 2 * (3 + 1), 4 * 2 * (3 + 1), 3)),
    ],
)
def test_sectors_are_counted_by_request(run, which, n, expected):
    assert run("moving", which, n, blocks=2) == expected


@pytest.mark.parametrize(
    ("words", "stride", "conflicts"),
    [
        (1, 0, 0),
        (1, 1, 0),
        (1, 2, 1),
        (1, 32, 31),
        (1, 33, 0),
        (2, 1, 0),
        (2, 2, 2),
        (4, 1, 0),
        (4, 8, 28),
    ],
)
def test_bank_conflicts(run, words, stride, conflicts):
    assert run("banking", words, stride, threads=32).bank_conflicts == conflicts


def test_the_launches_of_a_call_are_counted_and_named():
    device, x = fresh_shim()[0], np.ones(4096, np.float32)
    negated = tw.jit(tw.negative, device=device)
    plan = negated.plan(x)
    negated(x)  # still queued, and not to be counted
    launches = counted(device, lambda: negated(x), plan)
    assert [launch.name for launch in launches] == [kernel.name for kernel in plan.kernels]
    assert total(launches).traffic == total(launches).distinct_traffic == 2 * x.nbytes


def test_ptxas_tells_of_spills_and_shared_memory():
    mocked()
    loads = "".join(f"float v{n} = x[{n}];" for n in range(80))
    stores = "".join(f"x[{n}] = v{n};" for n in range(80))
    bodies = {
        "crowded": loads + stores,
        "sharing": "__shared__ volatile float kept[256]; kept[threadIdx.x] = *x;",
        "newer": "atomic_add4(x, 1, 2, 3, 4);",
    }
    kernel = 'extern "C" __global__ void __launch_bounds__(1024) %s(volatile float* x) {\n%s\n}\n'
    found = resources("".join(kernel % x for x in bodies.items()), 75)
    assert set(found) == {"crowded", "sharing"}
    assert found["sharing"].registers < found["crowded"].registers <= 64
    assert found["sharing"].spill_bytes == 0 < found["crowded"].spill_bytes
    assert (found["sharing"].shared_bytes, found["crowded"].shared_bytes) == (1024, 0)
