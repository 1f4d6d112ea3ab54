"""The search keeps what is faster and nothing else. Made-up clocks decide, so nothing is timed."""

import json
import random

import numpy as np
import pytest
from cpu.test_schedules import batch, network
from targets.programs import matrix_product

import tensorweld as tw
from tensorweld._backends import tuning
from tensorweld._backends.cpu import host
from tensorweld._backends.cpu.compile import Compilation
from tensorweld._schedule.policy import search
from tensorweld._schedule.policy.parts import parts_of_steps
from tensorweld._schedule.steps import kernels_of, regions_of

TARGET = host.processor().target(2)


class Bench:
    """Schedules a product, and says that each kernel takes as long as `cost` tells."""

    def __init__(self, monkeypatch, cost, noise=0.0, compiling=0.1):
        self.now, self.cost, self.noise, self.compiling = 0.0, cost, noise, compiling
        self.program, self.random = matrix_product().normal(), random.Random(0)
        monkeypatch.setattr(search, "time", self)

    def perf_counter(self):
        return self.now

    def __call__(self, given):
        made = Compilation(self.program, TARGET, given)

        def timer(with_clocks):
            self.now += self.compiling

            def run():
                def jitter():
                    return 1 + self.noise * self.random.uniform(-1, 1)

                times = {x: self.cost(x) * jitter() for x in kernels_of(made.steps)}
                regions = [sum(map(times.get, x.body)) for x in regions_of(made.steps)]
                self.now += sum(regions)
                return sum(regions), [*times.values(), *regions] * with_clocks

            return run

        parts = parts_of_steps(made.steps, made.chooser)
        return search.Candidate(made.chooser.choices, made.chooser.questions, parts, 0, timer)

    def unrolling(self, choices):
        steps = Compilation(self.program, TARGET, choices).steps
        return [x.summing.unrolled for x in kernels_of(steps) if x.stage.reductions]


def test_it_finds_the_choice_that_is_faster(monkeypatch):
    bench = Bench(monkeypatch, lambda kernel: 0.005 if kernel.summing.unrolled == 2 else 0.01, 0.02)
    assert bench.unrolling(None) != [2]
    found = search.search(bench, TARGET, 60)
    assert found.searched and bench.unrolling(found) == [2]


def test_noise_leaves_the_models_choices(monkeypatch):
    bench = Bench(monkeypatch, lambda kernel: 0.01 * bool(kernel.stage.reductions), 0.1)
    assert search.search(bench, TARGET, 60).by_site == bench(None).choices.by_site


@pytest.mark.parametrize("seconds", [3, 8, 20])
def test_it_keeps_to_its_budget(monkeypatch, seconds):
    bench = Bench(monkeypatch, lambda kernel: 0.01 / kernel.summing.unrolled, compiling=0.5)
    search.search(bench, TARGET, seconds)
    assert seconds / 6 < bench.now <= seconds


@pytest.mark.thorough
def test_a_real_search_runs_once_changes_no_weight_and_is_kept(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))
    searches, trials = [], iter(range(10**6))
    monkeypatch.setattr(tuning, "search", lambda *x: searches.append(1) or search.search(*x))
    # One trial of each kind, and every change wins.
    monkeypatch.setattr(search._Search, "has_time", lambda *_: next(trials) % 2 == 0)
    monkeypatch.setattr(search._Verdict, "gains", lambda *_: True)
    plain, *tuned = (tw.Trainer(network(40, threads=2, tune=tune)) for tune in (False, 1, 1.0))
    losses = [[trainer.step(batch(500)) for _ in range(3)] for trainer in (plain, *tuned)]
    assert len(searches) == 1
    assert losses[1] == losses[2]
    np.testing.assert_allclose(losses[1], losses[0], rtol=1e-4)
    later = tw.Trainer(network(40, threads=2, tune=1))
    assert str(later.plan(500)) == str(tuned[0].plan(500))
    assert "searched" in str(later.plan(500)) and "\n* " in str(later.plan(500))

    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path / "gone"))
    resumed = tw.Trainer(network(40, threads=2, tune=1))
    assert resumed.set_choices(tuned[0].get_choices())
    assert [resumed.step(batch(500)) for _ in range(3)] == losses[1]
    assert len(searches) == 1


def test_a_trainer_and_a_function_can_be_tuned():
    trainer = tw.Trainer(network(24, threads=2))
    before = trainer.graph.get_weights()
    trainer.tune(batch(100), 0.01)
    assert json.loads(trainer.get_choices())["searched"] and trainer.steps == 0
    np.testing.assert_equal(trainer.graph.get_weights(), before)
    count = tw.jit(lambda x: x + 1, donate_argnums=0, tune=0.5)
    assert count(count(tw.zeros(5))).tolist() == [2] * 5


@pytest.mark.parametrize("tune", ["no", -1, float("nan"), float("inf")])
def test_a_budget_must_be_seconds(tune):
    with pytest.raises(tw.InputError, match="tune must be True, False or up to"):
        tw.jit(tw.abs, tune=tune)
