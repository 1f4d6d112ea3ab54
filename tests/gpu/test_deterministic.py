"""With `deterministic=True`, results are right and no float depends on the order of threads."""

import shutil
from functools import partial

import numpy as np
import pytest
from fuzz.atomics import unordered_kernels
from fuzz.moves import generate
from fuzz.run import fault_in_case
from gpu.machines import opened, restricted
from gpu.test_operations import is_out_of_reach

import tensorweld as tw
from tensorweld import chess, nn, optim
from tensorweld._backends.gpu.tuning import TunableGpuRunner
from tensorweld._cli.main import main
from tensorweld._schedule.apply.gpu import integers

RANDOM = np.random.default_rng(0)
BATCH = {0: "batch"}


def whole(*shape):
    """Small whole numbers, whose sums are exact in any order."""
    return RANDOM.integers(-3, 4, shape).astype(np.float32)


def skewed(rows, *shape):
    """Ids of which about half name one row."""
    ids = RANDOM.integers(0, rows, shape, np.int32)
    return np.where(RANDOM.random(shape) < 0.5, np.int32(rows // 3), ids)


@pytest.fixture
def unordered(monkeypatch):
    """Gives the kernels, of all that has run on a GPU, that combine floats in any order."""
    calls, call = {}, TunableGpuRunner.__call__

    def noted(runner, arrays, sizes):
        calls[runner] = sizes
        return call(runner, arrays, sizes)

    def found():
        assert calls
        return [x for runner, sizes in calls.items() for x in unordered_kernels(runner, sizes)]

    monkeypatch.setattr(TunableGpuRunner, "__call__", noted)
    return found


def agree(device, function, *calls, **options):
    """Check each of the `calls` against the reference, and give the last one's plan."""
    compiled = tw.jit(function, device=device, deterministic=True, **options)
    for arrays in calls:
        expected = tw.jit(function, device="reference")(*arrays)
        for x, y in zip(*map(tw.tree.leaves, (compiled(*arrays), expected)), strict=True):
            np.testing.assert_array_equal(np.asarray(x), np.asarray(y), strict=True)
    return compiled.plan(*arrays)


def sorting_passes(plan):
    formulas = (kernel.formula for kernel in (*plan.kernels, *plan.preparations))
    return sum(text.count("\n  order[") for text in formulas)


def test_without_the_option_a_scatter_is_found_to_be_unordered(unordered):
    tw.jit(tw.scatter_add, device=opened("webgpu"))(whole(40, 3), skewed(40, 50), whole(50, 3))
    assert len(unordered()) == 1


@pytest.mark.thorough(but="least|cuda")
def test_scatters_of_any_length(any_device, unordered):
    """Fewer entries than rows and more, whole blocks and parts of them, and none at all."""
    calls = [(whole(300, 3), skewed(300, n), whole(n, 3)) for n in (0, 1, 256, 299, 300, 1500)]
    agree(any_device, tw.scatter_add, *calls, dynamic_axes={1: BATCH, 2: BATCH})
    assert not unordered()


@pytest.mark.thorough
@pytest.mark.parametrize("rows", [3, 40, 70_000])
def test_a_row_with_more_entries_than_a_loop_may_take(rows):
    ids = np.where(RANDOM.random(700_001) < 0.9, np.int32(1), skewed(rows, 700_001))
    sizes = {0: {0: "rows"}, 1: BATCH, 2: BATCH}
    arrays = whole(rows, 2), ids, whole(len(ids), 2)
    agree(opened("webgpu"), tw.scatter_add, arrays, dynamic_axes=sizes)


def test_a_few_entries_do_not_walk_a_large_donated_table():
    device, ids, rows = opened("webgpu"), skewed(50_000, 20), whole(20, 8)
    add = tw.jit(tw.scatter_add, device=device, deterministic=True, donate_argnums=0)
    expected = whole(50_000, 8)
    table = tw.asarray(expected.copy(), device=device)
    assert sum(kernel.operations for kernel in add.plan(table, ids, rows).kernels) < 50_000
    np.add.at(expected, ids, rows)
    table = add(table, ids, rows)
    np.testing.assert_array_equal(np.asarray(table), expected)
    with pytest.raises(IndexError, match="50000"):
        add(table, np.full(20, 50_000, np.int32), rows)
    np.testing.assert_array_equal(np.asarray(table), expected)


def bags(table, other, ids):
    def loss(table, other):
        bag = nn.SparseTensor(ids, len(table))
        return ((bag @ table) ** 2).sum() + (bag @ other).sum()

    return tw.grad(loss, (0, 1))(table, other)


def along_rows(x, ids):
    return tw.grad(lambda x: (tw.take_along_axis(x, ids, axis=1) ** 2).sum())(x)


def two_lookups(x, rows, columns):
    return tw.grad(lambda x: (x[rows, columns] ** 2).sum())(x)


def of_products(table, single, ids, x, w):
    return tw.scatter_add(table, ids, x @ w), tw.scatter_add(single, ids * 0, x @ (w + 1))


def of_remainders(table, ids, x):
    return tw.scatter_add(table, ids, x % 3)


def of_many_buffers(table, ids, *parts):
    return tw.scatter_add(table, ids, sum(parts))


def extremes(table, ids, rows):
    return tw.scatter_max(table, ids, rows), tw.scatter_min(table, ids, rows)


def bucketed(w, x, bucket):
    return tw.grad(lambda w: (nn.select(x @ w, bucket, buckets=3) ** 2).sum())(w)


FORMS = {
    bags: (whole(49, 5), whole(49, 2), skewed(50, 100, 6) - 1),
    along_rows: (whole(30, 7), skewed(7, 30, 12)),
    two_lookups: (whole(6, 5, 2), skewed(6, 40), skewed(5, 40)),
    of_products: (whole(20, 9), whole(1, 9), skewed(20, 300), whole(300, 11), whole(11, 9)),
    of_remainders: (whole(20, 2), skewed(20, 900), whole(900, 2)),
    of_many_buffers: (whole(20, 2), skewed(20, 600), *(whole(600, 2) for _ in range(6))),
    extremes: (whole(20, 3), skewed(20, 600), 50 * whole(600, 3) + whole(600, 3)),
    bucketed: (whole(24, 48), whole(900, 24), skewed(3, 900)),
}


@pytest.mark.thorough(but="least-bags")
@pytest.mark.parametrize("function", FORMS, ids=lambda x: x.__name__)
def test_scatters_of_every_form(any_device, function, unordered):
    agree(any_device, function, FORMS[function])
    assert not unordered()


@pytest.mark.thorough
def test_it_needs_no_int64():
    agree(restricted([]), tw.scatter_add, (whole(20, 2), skewed(20, 300), whole(300, 2)))


def test_scatters_by_the_same_ids_share_a_sort():
    def one(table, ids, rows):
        return tw.scatter_max(table, ids, rows)

    arrays, compiled = FORMS[extremes], tw.jit(device=opened("webgpu"), deterministic=True)
    both, alone = (sorting_passes(compiled(x).plan(*arrays)) for x in (extremes, one))
    assert both == alone > 0


@pytest.mark.thorough(but="webgpu-3-2-1|cuda")
@pytest.mark.parametrize(
    ("size", "stride", "dilation"), [(3, 1, 1), (3, 2, 1), (2, 3, 1), (3, 2, 2), (4, 3, 2)]
)
def test_overlapping_windows_need_no_sort(device, size, stride, dilation, unordered):
    def gradient(x, w):
        return tw.grad(lambda x: (nn.conv1d(x, w, None, stride, 1, dilation) ** 2).sum())(x)

    w = whole(4, 3, size)
    calls = [(whole(2, 3, length), w) for length in (7, 12, 13)]
    plan = agree(device, gradient, *calls, dynamic_axes={0: {2: "length"}})
    assert not sorting_passes(plan) and not unordered()


@pytest.mark.thorough
def test_the_bits_are_the_same_on_every_run():
    """Mesa spreads workgroups over its threads, so with atomics these sums vary."""
    ids, rows = skewed(20, 6000), RANDOM.normal(size=(6000, 32)).astype(np.float32)
    add = tw.jit(tw.scatter_add, device=opened("webgpu"), deterministic=True)
    runs = {np.asarray(add(np.zeros((20, 32), np.float32), ids, rows)).tobytes() for _ in range(5)}
    assert len(runs) == 1


def test_sizes_beyond_its_counts_are_refused(monkeypatch):
    add = tw.jit(
        tw.scatter_add,
        device=opened("webgpu"),
        deterministic=True,
        dynamic_axes={1: BATCH, 2: BATCH},
    )
    monkeypatch.setattr(integers, "MOST", 99)
    with pytest.raises(tw.DeviceError, match="a scatter may have up to"):
        add(whole(40), skewed(40, 100), whole(100))


@pytest.mark.thorough
def test_a_convolutional_network(device, unordered):
    layers = [nn.Conv2d(1, 8, 3, padding=1), nn.relu, nn.MaxPool2d(3, 2), nn.Conv2d(8, 16, 3)]
    start, optimiser = nn.Sequential(*layers, nn.flatten, nn.Linear(144, 10)), optim.AdamW()
    images, labels = RANDOM.random((16, 1, 12, 12), np.float32), RANDOM.integers(0, 10, 16)

    def loss(model):
        return nn.softmax_cross_entropy(model(images), labels).mean()

    def losses(device):
        step = partial(optim.step, optimiser, loss)
        train = tw.jit(lambda *xs: step(*xs), device=device, deterministic=True)
        model, state = start, optim.init(optimiser, start)
        for _ in range(3):
            value, model, state = train(model, state)
            yield float(value)

    np.testing.assert_allclose(list(losses(device)), list(losses("cpu")), rtol=1e-4)
    assert not unordered()


@pytest.mark.thorough
@pytest.mark.parametrize("net", ["small", "kings", "deep", "threats"])
def test_chess_networks_learn_as_on_the_cpu(device, net, unordered):
    network, records = chess.standard_network(net, 16), chess.load_sample().training[:600]
    ours, host = (chess.Model(network, device=x, deterministic=True) for x in (device, "cpu"))
    for _ in range(2):
        loss = host.trainer.step(host.batch(records))
        assert ours.trainer.step(ours.batch(records)) == pytest.approx(loss, rel=1e-5)
    found, expected = (x.trainer.get_state()["momentum"] for x in (ours, host))
    for name, array in expected.items():
        assert abs(found[name] - array).max() < 1e-4 * abs(array).max(), name
    assert not unordered()


@pytest.mark.thorough
@pytest.mark.parametrize(("kind", "seeds"), [("webgpu", range(100)), ("shim", range(12))])
def test_random_graphs(kind, seeds):
    device, cases = opened(kind), {seed: generate(seed) for seed in seeds}
    cases = {seed: case for seed, case in cases.items() if not is_out_of_reach(case, device)}
    found = {seed: fault_in_case(x, device, seed, deterministic=True) for seed, x in cases.items()}
    assert len(found) > len(seeds) / 4
    assert {seed: fault for seed, fault in found.items() if fault} == {}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_run_resumes_exactly_and_stays_deterministic(tmp_path, unordered):
    network, records = chess.standard_network("small", 8), chess.load_sample().training[:900]
    recipe = chess.Recipe(superbatches=2, batches=2, batch_size=200, buffer_size=0, save_every=1)

    def train(out, **options):
        where = {"device": opened("webgpu"), "quiet": True}
        return chess.train(network, records, tmp_path / out, recipe, **where, **options).checkpoint

    expected = train("whole", deterministic=True)
    shutil.copytree(tmp_path / "whole/small-1", tmp_path / "halves/small-1")
    assert contents(train("halves", resume=True)) == contents(expected)
    assert not unordered()


@pytest.mark.thorough
def test_the_command_takes_it_from_a_file_and_a_resumed_run_may_drop_it(
    tmp_path, monkeypatch, capsys
):
    def train(flags):
        options = "--hidden 8 --batches 1 --batch-size 64 --save-every 1"
        with pytest.raises(SystemExit) as exit:
            main(f"train games.bf {options} --device {opened('webgpu')} {flags}".split())
        assert exit.value.code == 0

    monkeypatch.chdir(tmp_path)
    chess.load_sample().training[:900].tofile("games.bf")
    (tmp_path / "run.toml").write_text("deterministic = true")
    train("run.toml --superbatches 1")
    train("--superbatches 2 --resume --no-deterministic")
    assert "no longer apply" in capsys.readouterr().out
    first, second = (chess.load_checkpoint(f"checkpoints/small-{n}") for n in (1, 2))
    assert first.deterministic and "deterministic" in first.choices
    assert not second.deterministic and "deterministic" not in second.choices
