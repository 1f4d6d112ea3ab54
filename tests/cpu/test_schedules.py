"""Each way of scheduling a step gives the reference's answer, and keeps to its budget."""

import re

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import nn
from tensorweld._schedule.policy.cpu import sums

FEATURES = 600


def network(width, **options):
    b = tw.GraphBuilder(seed=1)
    first = b.affine("l0", FEATURES, width, effective_inputs=40)
    sides = [nn.screlu(first(b.sparse_input(name, size=FEATURES, nnz=19))) for name in "xy"]
    bucket = b.dense_input("bucket", (), dtype=tw.int32)
    hidden = nn.select(b.affine("l1", 2 * width, 3 * 12)(tw.concat(sides, axis=-1)), bucket, 3)
    return b.build(b.affine("l2", 12, 1)(tw.tanh(hidden)) ** 2, **options)


def batch(size):
    random = np.random.default_rng(size)
    ids = random.integers(0, FEATURES, (2, size, 19), np.int32)
    ids[random.random(ids.shape) < 0.4] = -1
    return {"x": ids[0], "y": ids[1], "bucket": random.integers(0, 3, size, np.int32)}


def assert_gradients_match(graph, width, sizes):
    oracle = network(width, device="reference")
    for size in sizes:
        found = graph.gradients(batch(size))
        for name, expected in oracle.gradients(batch(size)).items():
            scale = np.abs(expected).max()
            np.testing.assert_allclose(found[name], expected, atol=2e-5 * scale, err_msg=name)


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
@pytest.mark.parametrize("width", [128, 261])
@pytest.mark.thorough(but="128-2|261-(3|16)")
def test_any_thread_count_gives_the_references_gradients(width, threads):
    assert_gradients_match(network(width, threads=threads), width, [1, 97, 700])


def test_a_table_too_large_to_copy_is_summed_in_rounds(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))  # its key cannot know of the patch
    monkeypatch.setattr(sums, "_MOST_BYTES", 1 << 20)
    graph = network(261, threads=3)
    plan = tw.Trainer(graph).plan(5000)
    assert all("rounds of" in k.schedule for k in plan.kernels if k.name == "scatter_add")
    assert_gradients_match(graph, 261, [3, 1024, 1100])


def test_wide_scatters_are_sorted_and_narrow_ones_are_not():
    def sorts(width):
        plan = tw.Trainer(network(width, threads=2)).plan()
        return sum(kernel.name == "sort ids" for kernel in plan.preparations)

    assert sorts(1024) == sorts(32) + 2


def test_sixteen_threads_each_get_a_task_of_a_small_network():
    plan = tw.Trainer(network(128, threads=16)).plan(16_384)
    heavy = [k for k in plan.kernels if k.operations > 5_000_000]
    assert len(heavy) >= 4
    assert min(int(re.search(r"(\d+) task", k.schedule)[1]) for k in heavy) >= 16


@pytest.mark.parametrize("threads", [2, 16])
def test_memory_does_not_grow_with_the_batch(threads):
    b = tw.GraphBuilder()
    hidden = nn.crelu(b.affine("l0", 7680, 1024)(b.sparse_input("x", size=7680, nnz=32)))
    trainer = tw.Trainer(b.build(b.affine("l1", 1024, 1)(hidden) ** 2, threads=threads))
    plans = map(trainer.plan, (16_384, 163_840, 1_638_400))
    usual, large, huge = (plan.scratch_bytes + plan.workspace_bytes for plan in plans)
    assert large == huge and max(usual, large) < 150e6


@pytest.mark.parametrize(("rows", "width"), [(768, 128), (768, 1024), (7680, 1024), (3001, 333)])
@pytest.mark.thorough(but="^768")
def test_each_further_thread_adds_under_a_megabyte(rows, width):
    def held(threads):
        b = tw.GraphBuilder()
        first = b.affine("l0", rows, width)
        sides = [nn.screlu(first(b.sparse_input(name, size=rows, nnz=32))) for name in "xy"]
        bucket = b.dense_input("bucket", (), dtype=tw.int32)
        hidden = nn.select(b.affine("l1", 2 * width, 8 * 4)(tw.concat(sides, axis=-1)), bucket, 8)
        plan = tw.Trainer(b.build(hidden**2, threads=threads)).plan(16_384)
        return plan.scratch_bytes + plan.workspace_bytes

    few = held(2)
    assert all(held(threads) - few <= 1e6 * (threads - 2) for threads in (3, 12, 64))


@pytest.mark.parametrize(("width", "how"), [(24, "classes="), (300, "pieces=")])
def test_many_threads_own_the_rows_or_the_columns_of_a_large_table(width, how):
    random = np.random.default_rng(0)
    ids = random.integers(-1, 9000, (5000, 9), np.int32)
    rows = random.integers(-4, 5, (5000, width)).astype(np.float32)
    b = tw.GraphBuilder()
    looked_up = b.sparse_input("ids", size=9000, nnz=9) @ b.weights("table", (9000, width))
    graph = b.build(looked_up * b.dense_input("rows", (width,)), reduce="sum", threads=40)
    plan = tw.Trainer(graph).plan(5000)
    (scatter,) = (kernel for kernel in plan.kernels if kernel.name == "scatter_add")
    assert how in str(plan)
    assert int(re.search(r"(\d+) tasks", scatter.schedule)[1]) >= 34
    expected = np.zeros((9001, width), np.float32)
    np.add.at(expected, ids, rows[:, None])
    found = graph.gradients({"ids": ids, "rows": rows})["table"]
    np.testing.assert_array_equal(found, expected[:-1])


@pytest.mark.parametrize("threads", [2, 8])
@pytest.mark.parametrize("name", ["max", "min", "prod", "sum"])
def test_a_scatter_into_another_kind_of_sum_over_the_same_rows(name, threads):
    random = np.random.default_rng(0)
    x = random.choice(np.float32([-1, 1]), (20_000, 8))
    ids, values = random.integers(0, 8, 20_000), random.integers(1, 4, 20_000).astype(np.float32)
    expected = getattr(x, name)(0)
    np.add.at(expected, ids, values)
    run = tw.jit(lambda x, *rest: tw.scatter_add(getattr(x, name)(0), *rest), threads=threads)
    np.testing.assert_array_equal(run(x, ids, values), expected)


def test_the_same_thread_count_gives_the_same_bits():
    graph, inputs = network(128, threads=3), batch(2000)
    first = graph.gradients(inputs)
    for _ in range(20):
        for name, gradient in graph.gradients(inputs).items():
            np.testing.assert_array_equal(gradient, first[name])


def test_a_fused_value_reaches_its_second_and_third_reader():
    def chain(x):
        a = tw.exp(x)
        b = tw.log(a + x) - x
        return a + b, b * tw.sqrt(a), tw.tanh(b * a)

    x = np.linspace(0.1, 2, 37, dtype=np.float32)
    compiled = tw.jit(chain)
    assert (len(compiled.plan(x).kernels), compiled.plan(x).scratch_bytes) == (1, 0)
    for found, expected in zip(compiled(x), tw.jit(chain, device="reference")(x), strict=True):
        np.testing.assert_allclose(np.asarray(found), np.asarray(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "inner", "columns"),
    [(1, 1031, 1029), (7, 1024, 1024), (33, 9001, 20), (301, 130, 277), (2100, 37, 515)],
)
@pytest.mark.parametrize("stored", ["ij,jk", "ji,jk", "ij,kj"])
def test_products_of_every_shape_and_layout(rows, inner, columns, stored):
    sizes, random = {"i": rows, "j": inner, "k": columns}, np.random.default_rng(0)
    a, b = (random.integers(-4, 5, [sizes[n] for n in part]) for part in stored.split(","))
    product = tw.jit(lambda a, b: tw.einsum(stored + "->ik", a, b), threads=3)
    expected = np.einsum(stored + "->ik", a.astype(float), b.astype(float), optimize=True)
    np.testing.assert_array_equal(product(a.astype(np.float32), b.astype(np.float32)), expected)


def test_columns_that_a_scatter_leaves_alone_are_not_read_from_its_partial_sums():
    def split_table(table, ids, rows):
        updated = tw.scatter_add(table, ids, tw.pad(rows, ((0, 0), (0, 24))))
        return updated[:, 40:] * 2, updated[:, :40] * 3

    random = np.random.default_rng(0)
    table, rows = (random.integers(1, 9, (4000, n)).astype(np.float32) for n in (64, 40))
    ids = random.integers(0, 4000, 4000)
    expected = table.copy()
    np.add.at(expected[:, :40], ids, rows)
    for threads in (1, 2, 3):
        right, left = tw.jit(split_table, threads=threads)(table, ids, rows)
        np.testing.assert_array_equal(right, expected[:, 40:] * 2)
        np.testing.assert_array_equal(left, expected[:, :40] * 3)


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("rows", [9001, 12_288])
def test_tasks_of_unequal_length_cover_each_row_once(rows, threads):
    a, b = np.random.default_rng(0).integers(-4, 5, (2, rows, 64)).astype(np.float32)
    compiled = tw.jit(lambda a, b: (a.T @ b, a + b), threads=threads)
    assert re.search(
        r"cuts=\[0, \d+, \d+, \d+\]" if threads == 2 else "cuts=", str(compiled.plan(a, b))
    )
    for found, expected in zip(compiled(a, b), (a.T @ b, a + b), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_workers_neither_lose_nor_repeat_a_task(threads):
    """Short jobs of changing sizes, so that workers often arrive late and find the next job."""
    options = {"threads": threads, "donate_argnums": 0, "dynamic_axes": {"x": {0: "size"}}}
    count = tw.jit(lambda x: x + 1, **options)
    counters = [tw.asarray(np.zeros(size, np.int32)) for size in (60_000, 170_001, 900_000)]
    for _ in range(300):
        counters = [count(x) for x in counters]
    assert all((np.asarray(x) == 300).all() for x in counters)


@pytest.mark.parametrize("slots", [3, 8, 31, 32, 33, 70])
@pytest.mark.parametrize("width", [40, 256])
@pytest.mark.thorough(but="40-(3|32)$|256-(31|33|70)")
def test_unused_slots_may_stand_anywhere_in_rows_of_any_length(slots, width):
    random = np.random.default_rng(slots)
    ids = random.integers(0, 130, (200, slots), np.int32)
    ids[:100][random.random((100, slots)) < 0.5] = -1
    ids[100:][np.arange(slots) >= random.integers(0, slots + 1, (100, 1))] = -1
    counts = (ids[..., None] == np.arange(130)).sum(1)
    b = tw.GraphBuilder()
    table = b.weights("table", (130, width))
    graph = b.build((b.sparse_input("x", size=130, nnz=slots) @ table) ** 2, reduce="sum")
    weights = random.integers(-4, 5, (130, width)).astype(np.float32)
    graph.set_weights({"table": weights})
    found = graph.gradients({"x": ids})["table"]
    np.testing.assert_array_equal(found, 2 * counts.T @ (counts @ weights))


@pytest.mark.parametrize("rows", [1, 5, 8, 103])
def test_a_function_of_a_dot_product_and_a_looked_up_bias(rows):
    random = np.random.default_rng(0)
    x, w, bias = (random.standard_normal(shape, np.float32) for shape in ((rows, 96), 96, 5))
    picks = random.integers(0, 5, rows)
    expected = np.tanh(x @ w / 9 + bias[picks])
    for axes in ({}, {"x": {0: "rows"}, "picks": {0: "rows"}}):
        found = tw.jit(
            lambda x, w, bias, picks: tw.tanh(x @ w / 9 + bias[picks]), dynamic_axes=axes
        )
        np.testing.assert_allclose(found(x, w, bias, picks), expected, atol=1e-5)


def test_no_backward_kernel_reads_a_buckets_weights_an_element_at_a_time():
    b = tw.GraphBuilder()
    hidden = nn.screlu(b.affine("l0", 100, 256)(b.sparse_input("x", size=100, nnz=8)))
    out = nn.select(b.affine("l1", 256, 8)(hidden), b.dense_input("bucket", (), dtype=tw.int32), 8)
    kernels = tw.Trainer(b.build(out**2)).plan().kernels
    (kernel,) = (kernel for kernel in kernels if kernel.name.startswith("where+scatter_add"))
    assert "_packed" in kernel.formula


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_small_image_with_many_channels_runs_in_whole_blocks(threads):
    random = np.random.default_rng(0)
    x, weight = (random.standard_normal(s, np.float32) for s in [(1, 96, 7, 7), (192, 96, 3, 3)])
    ours = tw.jit(lambda x, weight: nn.conv2d(x, weight, padding=1), threads=threads)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x[0], 1)[1:-1], (3, 3), (1, 2))
    expected = np.einsum("cyxuv,ocuv->oyx", windows, weight, dtype=np.float64)
    np.testing.assert_allclose(ours(x, weight)[0], expected, atol=3e-4)
    busiest = max(ours.plan(x, weight).kernels, key=lambda kernel: kernel.operations)
    assert "rows" not in busiest.formula


def test_a_matrix_that_one_vector_multiplies_is_dealt_out_by_rows_and_prefetched():
    matrix = np.random.default_rng(0).integers(-9, 9, (512, 8192)).astype(np.float32)
    product = tw.jit(lambda matrix, x: matrix @ x, threads=2)
    np.testing.assert_array_equal(product(matrix, matrix[0]), matrix @ matrix[0])
    plan = product.plan(matrix, matrix[0])
    (kernel,) = plan.kernels
    assert "prefetch" in kernel.source
    assert plan.workspace_bytes == 0


def test_rows_that_are_read_twice_keep_short_tiles():
    plan = tw.jit(lambda x: x - x.sum(-1, keepdims=True), threads=2).plan(
        tw.ShapeDtypeStruct((4096, 4096), tw.float32)
    )
    assert int(re.search(r"Tiles\(rows=(\d+)", str(plan))[1]) <= 128


@pytest.mark.parametrize(("rows", "prefetches"), [(50, False), (50_000, True)])
def test_rows_that_ids_pick_from_a_large_table_are_prefetched(rows, prefetches):
    random = np.random.default_rng(0)
    table, ids = random.standard_normal((rows, 64), np.float32), random.integers(rows, size=301)
    ours = tw.jit(lambda table, ids: nn.embedding(ids, table) * 2)
    np.testing.assert_array_equal(ours(table, ids), table[ids] * 2)
    assert any("prefetch" in x.source for x in ours.plan(table, ids).kernels) == prefetches
