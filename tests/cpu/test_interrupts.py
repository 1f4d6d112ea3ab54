"""A signal's handler runs during a native call, and what it raises leaves the state whole.

The calls that must be stopped would take many minutes, so no test here needs a clock.
"""

import contextlib
import signal
import threading

import numpy as np
import pytest

import tensorweld as tw
from tensorweld._backends.cpu.call import Call
from tensorweld._schedule.choices import Tiles
from tensorweld._schedule.policy.cpu import model

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
ENDLESS = 3_000_000  # squared


@pytest.fixture(autouse=True)
def _on_the_main_thread():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals are handled on the main thread alone")


@contextlib.contextmanager
def alarm(handler):
    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def ctrl_c(number, frame):
    if frame.f_code is Call.__call__.__code__:  # and not while compiling
        raise KeyboardInterrupt


def all_pairs(x):
    return tw.tanh(x[:, None] - x).sum(1)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_an_endless_call_stops_and_the_next_one_works(threads):
    pairs = tw.jit(all_pairs, threads=threads, dynamic_axes={"x": {0: "n"}})
    with alarm(ctrl_c), pytest.raises(KeyboardInterrupt):
        pairs(np.ones(ENDLESS, np.float32))
    x = np.linspace(0, 1, 999, dtype=np.float32)
    np.testing.assert_allclose(pairs(x), np.tanh(x[:, None] - x).sum(1), atol=1e-3)


def test_a_handler_that_returns_lets_the_call_go_on_and_may_call_compiled_code():
    seen, double = [], tw.jit(lambda x: (x * 2).sum(), threads=2)
    ones = np.ones(1 << 20, np.float32)
    double(ones)

    def handler(number, frame):
        if frame.f_code is Call.__call__.__code__:
            seen.append(float(double(ones)))
            if len(seen) == 3:
                raise TimeoutError

    with alarm(handler), pytest.raises(TimeoutError):
        tw.jit(all_pairs, threads=2)(np.ones(ENDLESS, np.float32))
    assert seen[:3] == [2 << 20] * 3


def test_the_caller_listens_while_it_waits_for_a_worker(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))  # its key cannot know of the patch
    lopsided = Tiles(16, tasks=2, cuts=(0, 1))  # the caller's task has a thousandth of the rows
    monkeypatch.setitem(model._DECIDERS, Tiles, lambda *_: lopsided)
    heard = []

    def third_time(number, frame):
        heard.append(frame.f_code is Call.__call__.__code__)
        if sum(heard) == 3:  # those that were put off until the call's end would be just one
            raise KeyboardInterrupt

    with alarm(third_time), pytest.raises(KeyboardInterrupt):
        tw.jit(all_pairs, threads=2)(np.ones(ENDLESS // 10, np.float32))


def endless_trainer(sparse=False):
    b = tw.GraphBuilder()
    x = b.affine("table", 50_000, 1)(b.sparse_input("x", size=50_000, nnz=1))
    loss = tw.tanh(x - tw.arange(ENDLESS, dtype=tw.float32)).sum(1)
    return tw.Trainer(b.build(loss), tw.optim.AdamW(sparse=sparse))


def samples(count):
    return {"x": np.ones((count, 1), np.int32)}


@pytest.mark.parametrize("sparse", [False, True])
def test_an_interrupted_step_leaves_the_trainer_as_it_was(sparse):
    trainer = endless_trainer(sparse)
    trainer.step(samples(1))
    before = trainer.graph.get_weights(), trainer.get_state()
    with alarm(ctrl_c), pytest.raises(KeyboardInterrupt):
        trainer.step(samples(ENDLESS // 10))
    np.testing.assert_equal((trainer.graph.get_weights(), trainer.get_state()), before)
    assert trainer.steps == 1


def test_a_handler_cannot_step_the_trainer_that_it_interrupts():
    trainer = endless_trainer()
    trainer.step(samples(1))

    def handler(number, frame):
        if frame.f_code is Call.__call__.__code__:
            trainer.step(samples(1))

    with alarm(handler), pytest.raises(tw.GraphError, match="in the middle of its step"):
        trainer.step(samples(ENDLESS // 10))
    assert trainer.steps == 1


def test_running_statistics_do_not_make_a_step_unstoppable():
    def step(norm, x):
        return all_pairs(norm(x)[:, 0]).max(), norm

    norm = tw.nn.BatchNorm(2)
    with alarm(ctrl_c), pytest.raises(KeyboardInterrupt):
        tw.jit(step, donate_argnums=0)(norm, np.ones((ENDLESS, 2), np.float32))
    assert norm.running_mean.tolist() == [0, 0]


def test_donated_tensors_come_back_from_an_interrupted_call():
    step = tw.jit(lambda w, x: w - all_pairs(x).max(), donate_argnums=0)
    weights = tw.asarray(np.arange(3, dtype=np.float32))
    with alarm(ctrl_c), pytest.raises(KeyboardInterrupt):
        step(weights, np.ones(ENDLESS, np.float32))
    assert weights.tolist() == [0, 1, 2]


@pytest.fixture
def too_late(monkeypatch):
    """Ctrl-C arrives once a call has begun to overwrite, and so is raised when that is done."""
    call = Call.__call__

    def interrupted(self, arrays):
        call(self, arrays)
        raise KeyboardInterrupt

    def begin():
        monkeypatch.setattr(Call, "__call__", interrupted)

    return begin


def test_a_step_that_could_not_be_stopped_counts(too_late, monkeypatch):
    late, whole, batch = endless_trainer(), endless_trainer(), samples(1)
    whole.step(batch)
    late.graph.get_weights()
    too_late()
    with pytest.raises(KeyboardInterrupt):
        late.step(batch)
    assert late.steps == 1
    np.testing.assert_equal(late.graph.get_weights(), whole.graph.get_weights())


@pytest.mark.parametrize("swapped", [False, True])
def test_donated_tensors_then_hold_their_next_values_or_none(too_late, swapped):
    def step(weights, momentum):
        momentum = momentum / 2 + 1
        return (momentum, weights - momentum) if swapped else (weights - momentum, momentum)

    weights, momentum = (tw.asarray(np.float32([value])) for value in (10, 4))
    too_late()
    with pytest.raises(KeyboardInterrupt):
        tw.jit(step, donate_argnums=(0, 1))(weights, momentum)
    if swapped:
        with pytest.raises(tw.InputError, match="donated"):
            weights.tolist()
    else:
        assert (weights.tolist(), momentum.tolist()) == ([7], [3])


@pytest.mark.parametrize("optimiser", [tw.optim.SGD(0.1), tw.optim.AdamW()])
@pytest.mark.parametrize("bare", [False, True])
def test_a_scalar_weight_never_comes_back_as_the_loss(too_late, optimiser, bare):
    def fresh():
        weight = tw.asarray(np.array(0.5, np.float32))
        weights = weight if bare else {"scale": weight}
        return weights, tw.optim.init(optimiser, weights)

    def step(weights, state):
        return tw.optim.step(optimiser, lambda w: (tw.tree.leaves(w)[0] - 9) ** 2, weights, state)

    (expected,) = map(float, tw.tree.leaves(tw.jit(step)(*fresh())[1]))
    weights, state = fresh()
    tw.eval(weights, state)
    too_late()
    with pytest.raises(KeyboardInterrupt):
        tw.jit(step, donate_argnums=(0, 1))(weights, state)
    if bare:  # either scalar that is returned could be its next value
        with pytest.raises(tw.InputError, match="donated"):
            float(weights)
    else:
        assert float(weights["scale"]) == expected


@pytest.mark.parametrize("step", [lambda x: x * 1, tw.sin], ids=["no kernel", "a kernel"])
def test_an_endless_loop_stops(step):
    looped = tw.jit(lambda going, x: tw.while_loop(lambda _: going, step, x))
    x = np.ones(3, np.float32)
    with alarm(ctrl_c), pytest.raises(KeyboardInterrupt):
        looped(True, x)
    assert looped(False, x).tolist() == [1, 1, 1]
