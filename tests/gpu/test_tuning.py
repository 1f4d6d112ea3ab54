"""The search on a GPU keeps what is faster and nothing else. Made-up clocks decide."""

import json
import shutil

import numpy as np
import pytest
from gpu.machines import opened

import tensorweld as tw
from tensorweld import chess
from tensorweld._backends import tuning
from tensorweld._backends.gpu.runner import GpuRunner
from tensorweld._runtime import devices
from tensorweld._schedule.choices import Choices, Chunks, Lines
from tensorweld._schedule.policy import search
from tensorweld._schedule.policy.gpu import neighbours as gpu_neighbours

RANDOM = np.random.default_rng(0)
X = RANDOM.integers(-3, 4, (700, 6)).astype(np.float32)
IDS = RANDOM.integers(0, 20, 700, np.int32)


class Clock:
    """Every launch is run, and is said to take as long as `cost` tells from the choices."""

    def __init__(self, monkeypatch, folder):
        self.now, self.cost, self.searches = 0.0, lambda choices: 0.01, 0
        timed = GpuRunner.timed

        def made_up(runner, arrays, sizes, with_clocks):
            clocks = timed(runner, arrays, sizes, with_clocks)[1]
            each = self.cost(runner.compilation.chooser.choices.by_site.values())
            self.now += 1  # measuring takes far longer than what is measured
            return each * len(runner.compilation.launches), [each] * len(clocks)

        def counted(*arguments):
            self.searches += 1
            return search.search(*arguments)

        monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(folder))
        monkeypatch.setattr(GpuRunner, "timed", made_up)
        monkeypatch.setattr(search, "time", self)
        monkeypatch.setattr(tuning, "search", counted)

    def perf_counter(self):
        return self.now


@pytest.fixture
def clock(monkeypatch, tmp_path):
    return Clock(monkeypatch, tmp_path / "cache")


def chunk_lengths(choices):
    return [x.terms for x in choices if isinstance(x, Chunks)]


def lengths_of(trainer):
    return chunk_lengths(Choices.from_json(trainer.get_choices()).by_site.values())


def shorter_is_faster(choices):
    return 1e-8 * (1 + sum(chunk_lengths(choices)))


def new_trainer(device, **options):
    b = tw.GraphBuilder()
    loss = (b.dense_input("x", (6,)) - b.weights("w", (6,))) ** 2
    return tw.Trainer(b.build(loss, device=device, **options))


@pytest.mark.thorough(but="webgpu|cuda")
def test_it_finds_what_is_faster_in_its_time_and_changes_no_weight(device, clock):
    clock.cost = shorter_is_faster
    plain, tuned = new_trainer(device), new_trainer(device)
    before = tuned.graph.get_weights(), tuned.get_state()
    tuned.tune({"x": X}, 70)
    assert 70 / 6 < clock.now <= 70
    assert sum(lengths_of(tuned)) < sum(lengths_of(plain))
    assert "searched" in str(tuned.plan(700)) and "\n* " in str(tuned.plan(700))
    np.testing.assert_equal((tuned.graph.get_weights(), tuned.get_state()), before)
    for _ in range(2):
        assert tuned.step({"x": X}) == pytest.approx(plain.step({"x": X}), rel=1e-5)

    later, resumed = new_trainer(device, tune=70), new_trainer(device)
    later.step({"x": X})
    assert resumed.set_choices(tuned.get_choices())
    assert later.get_choices() == resumed.get_choices() == tuned.get_choices()
    assert clock.searches == 1
    assert not new_trainer(device, deterministic=True).set_choices(tuned.get_choices())


@pytest.mark.thorough
def test_what_is_no_faster_is_not_kept_and_another_card_searches_again(clock, monkeypatch):
    device = opened("webgpu")
    for card in ("one", "one", "another"):
        monkeypatch.setattr(devices.gpu(device), "description", card)
        trainer = new_trainer(device)
        usual = json.loads(trainer.get_choices())
        trainer.tune({"x": X}, 40)
        assert clock.now > 10 * clock.searches
        assert json.loads(trainer.get_choices()) == usual | {"searched": True}
    assert clock.searches == 2


def test_bad_ids_are_refused_before_any_search(clock):
    with pytest.raises(IndexError, match="index 20"):
        tw.jit(tw.gather, device=opened("webgpu"), tune=40)(X[:20], IDS + 1)
    assert clock.now == 0


@pytest.mark.thorough
def test_a_loop_is_tuned_and_a_donated_argument_is_overwritten_once(device, clock):
    def summed(total, x):
        return tw.fori_loop(0, 3, lambda _, total: total + (x + total).sum(0), total)

    clock.cost, options = (
        shorter_is_faster,
        {"dynamic_axes": {1: {0: "batch"}}, "donate_argnums": 0},
    )
    tuned = tw.jit(summed, device=device, tune=400, **options)
    found = tuned(tw.zeros(6, dtype=tw.float32, device=device), X[:9])
    expected = tw.jit(summed, device="reference")(np.zeros(6, np.float32), X[:9])
    np.testing.assert_array_equal(np.asarray(found), np.asarray(expected))
    assert "\n* " in str(tuned.plan(found, X[:9]))


@pytest.mark.thorough
def test_every_neighbour_is_right():
    def work(table, ids, x, w):
        return (
            tw.scatter_add(table, ids, x),
            x.T @ x,
            (x @ w).sum(1),
            w.T @ w,
            x - x.sum(1)[:, None],
        )

    device, arrays = opened("webgpu"), (X[:20], IDS, X, np.tile(X[:6], 20))
    expected, kinds = tw.jit(work, device="reference")(*arrays), set()
    compiled = tw.jit(work, device=device, dynamic_axes={1: {0: "batch"}, 2: {0: "batch"}})
    runner = compiled.plan(*arrays)._executable.runner
    chooser = runner._model.stretches[0].compilation.chooser
    for site, question in chooser.questions.items():
        for near in gpu_neighbours.neighbours(
            question, chooser.choices.by_site[site], runner._target
        ):
            runner._current = runner._with(chooser.choices.changed({site: near}))
            kinds.add(type(near).__name__)
            for x, y in zip(compiled(*arrays), expected, strict=True):
                np.testing.assert_array_equal(np.asarray(x), np.asarray(y), err_msg=str(near))
    assert kinds >= {"Buckets", "Chunks", "Holding", "Link", "Workgroups"}


def test_a_kind_without_neighbours_is_left_alone():
    class Asked:
        kind = Lines

    assert list(gpu_neighbours.neighbours(Asked(), Lines(), None)) == []


@pytest.mark.thorough
def test_a_tuned_deterministic_run_resumes_exactly_without_its_cache(clock, tmp_path, monkeypatch):
    network, records = chess.standard_network("small", 8), chess.load_sample().training[:900]
    settings = {"batches": 2, "batch_size": 400, "buffer_size": 0, "save_every": 1, "tune": 45}
    recipe = chess.Recipe(superbatches=2, **settings)
    monkeypatch.setattr(search._Verdict, "gains", lambda *_: True)  # every change wins

    def train(out, **options):
        where = {"device": opened("webgpu"), "quiet": True}
        run = chess.train(network, records, tmp_path / out, recipe, **where, **options)
        return run, {path.name: path.read_bytes() for path in run.checkpoint.iterdir()}

    run, expected = train("whole", deterministic=True)
    assert "\n* " in str(run.model.trainer.plan(400))
    shutil.rmtree(tmp_path / "cache")
    shutil.copytree(tmp_path / "whole/small-1", tmp_path / "halves/small-1")
    assert (train("halves", resume=True)[1], clock.searches) == (expected, 1)
