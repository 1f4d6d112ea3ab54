"""Checks that every rank runs. Starting ranks is slow, so one job runs them all.

The oracle is one process on the NumPy evaluator, with the whole batch.
"""

import json
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import chess, nn, optim
from tensorweld._backends.cpu.host import usable_cores

CHECKS = {}
ROWS = 40


def check(function):
    CHECKS[function.__name__] = function


def network(reduce="mean", seed=0, finish=None, dtype=tw.float32, hidden=8, **options):
    b = tw.GraphBuilder(seed)
    first = b.affine("l0", ROWS, hidden, dtype=dtype)
    x = tw.tanh(first(b.sparse_input("ids", size=ROWS, nnz=3)))
    x = x * b.weights("gain", hidden, tw.init.Normal(1, 0.1), trainable=False, dtype=dtype)
    x = b.affine("l1", hidden, 4, dtype=dtype)(x)
    x = nn.select(x, b.dense_input("bucket", (), tw.int32), buckets=2)
    loss = (x.astype(tw.float32) - b.dense_input("target", (2,))) ** 2
    return b.build(finish(loss, first.weights) if finish else loss, reduce=reduce, **options)


def batch(size, seed=0):
    random = np.random.default_rng([size, seed])
    return {
        "ids": random.integers(-1, ROWS, (size, 3), np.int32),
        "bucket": random.integers(0, 2, size, np.int32),
        "target": random.normal(size=(size, 2)).astype(np.float32),
    }


def pair(comm, optimiser=None, device=None, **design):
    """Each rank draws other weights, and must end up with those of rank 0.

    Every rank compiles for itself, so without a `device` it is the job's second argument.
    """
    device = device or sys.argv[2]
    # Unlike Adam, this shows a gradient that is wrong by a factor.
    optimiser = optimiser or optim.SGD(0.02, 0.9)
    shared = tw.Trainer(network(seed=comm.rank, device=device, **design), optimiser, comm=comm)
    return shared, tw.Trainer(network(device="reference", **design), optimiser)


def arrays(trainer):
    groups = {"weights": trainer.graph.get_weights(), **trainer.get_state()}
    return {(group, name): x for group, xs in groups.items() for name, x in xs.items()}


def bits(trainer):
    return trainer.steps, [x.tobytes() for x in arrays(trainer).values()]


def agree(comm, shared, alone, sizes=(11, 1, 2, 64), tolerance=2e-5):
    for size in sizes:
        assert shared.step(batch(size)) == pytest.approx(alone.step(batch(size)), rel=tolerance)
    assert shared.steps == alone.steps
    expected = arrays(alone)
    for key, found in arrays(shared).items():
        np.testing.assert_allclose(found, expected[key], tolerance, tolerance, err_msg=str(key))
    assert all(theirs == bits(shared) for theirs in comm.allgather(bits(shared)))


@check
def means_over_uneven_and_empty_shares(comm):
    agree(comm, *pair(comm, device="cpu"))


@check
def sums_over_uneven_and_empty_shares(comm):
    agree(comm, *pair(comm, reduce="sum"))


@check
def scalar_loss_with_a_mean_a_sum_and_a_penalty(comm):
    def finish(loss, table):
        return loss.mean() + loss[:, 0].sum() / 7 + (table * table).sum()

    agree(comm, *pair(comm, finish=finish))


@check
def a_loop_may_work_on_each_sample(comm):
    def finish(loss, table):
        return tw.fori_loop(0, 3, lambda i, x: tw.tanh(tw.sort(x) + table[i, 0]), loss)

    agree(comm, *pair(comm, finish=finish))


@check
def clipping_acts_on_the_whole_gradient(comm):
    agree(comm, *pair(comm, optim.SGD(0.5, clip_norm=0.1, clip_value=0.02)))


@check
def sparse_updates_leave_other_rows_alone(comm):
    shared, alone = pair(comm, optim.AdamW(0.01, weight_decay=1.0, eps=1e-3, sparse=True), "cpu")
    before = shared.graph.get_weights()["l0w"]
    agree(comm, shared, alone, sizes=(5, 1, 4))
    changed = (shared.graph.get_weights()["l0w"] != before).any(1)
    named = {n for size in (5, 1, 4) for n in batch(size)["ids"].flat} - {-1}
    assert set(np.flatnonzero(changed)) == named


@check
def other_precisions(comm):
    agree(comm, *pair(comm, dtype=tw.float64, device="reference"), tolerance=1e-6)
    agree(comm, *pair(comm, dtype=tw.float16, device="cpu"), tolerance=2e-2)


@check
def ranks_may_bring_their_own_shares(comm):
    shared, alone = pair(comm, device="cpu")
    cuts = [0, 0, 9] if comm.size == 2 else [0, 7, 7, 9]
    share = {name: x[cuts[comm.rank] : cuts[comm.rank + 1]] for name, x in batch(9).items()}
    for total in (None, 9):
        assert shared.step_share(share, total=total) == pytest.approx(alone.step(batch(9)), 1e-5)
    with pytest.raises(tw.InputError, match="total is 10, but the ranks' shares hold 9"):
        shared.step_share(share, total=10)
    with pytest.raises(tw.ShapeError, match="the batch is empty"):
        shared.step_share(batch(0))
    agree(comm, shared, alone)


@check
def a_refusal_on_one_rank_changes_nothing_on_any(comm):
    shared, alone = pair(comm, device="cpu")
    agree(comm, shared, alone)
    before, stray, last = bits(shared), batch(12), comm.rank == comm.size - 1
    stray["ids"][-1, 0] = ROWS
    for error, message, step in [
        (IndexError, f"index {ROWS} is out of range", lambda: shared.step(stray)),
        (tw.InputError, "lacks input", lambda: shared.step_share({} if last else batch(3))),
        (tw.InputError, "learning rate must", lambda: shared.step(batch(3), -1 if last else 1)),
        (tw.InputError, "different batches", lambda: shared.step(batch(9, seed=last))),
        (tw.InputError, "different batches", lambda: shared.step(batch(9 + last))),
        (tw.InputError, "learning rates", lambda: shared.step(batch(9), 0.1 + last)),
        (tw.ShapeError, "the batch is empty", lambda: shared.step(batch(0))),
    ]:
        with pytest.raises(error, match=message):
            step()
        assert bits(shared) == before
    agree(comm, shared, alone)


@check
def what_rank_0_is_given_reaches_all(comm):
    shared, alone = pair(comm, optim.AdamW(eps=1e-3))
    alone.step(batch(5))
    if comm.rank == 0:
        shared.graph.set_weights(alone.graph.get_weights())
        shared.set_state(alone.get_state(), alone.steps)
    agree(comm, shared, alone)
    if comm.rank == 1:
        shared.graph.set_weights({"gain": np.zeros(8)})
    agree(comm, shared, alone)


@check
def ranks_that_differ_are_refused(comm):
    with pytest.raises(tw.InputError, match=r"'l0w'.* rank 0 has f32\[40, 8\] and rank 1 has"):
        tw.Trainer(network(hidden=8 + comm.rank), comm=comm)
    with pytest.raises(tw.InputError, match="agree on the optimiser"):
        tw.Trainer(network(), optim.AdamW(weight_decay=comm.rank), comm=comm)


@check
def cores_are_divided_unless_threads_are_given(comm):
    for asked, expected in [(None, max(1, usable_cores() // comm.size)), (5, 5)]:
        assert tw.Trainer(network(threads=asked), comm=comm).graph._options.threads == expected


@check
def a_step_is_one_all_reduce_of_the_gradients_themselves(comm):
    calls = []

    class Counting(type(comm)):
        def Allreduce(self, sent, received):
            calls.append(received)
            super().Allreduce(sent, received)

    shared, alone = pair(Counting(comm), device="cpu")
    expected = alone.graph.gradients(batch(7))
    shared.step(batch(7))
    (flat,) = calls
    held = shared._exchange._held.values()
    for array, gradient in zip(held, expected.values(), strict=True):
        assert np.shares_memory(array, flat)
        np.testing.assert_allclose(array, gradient, atol=1e-6)
    assert not [kernel for kernel in shared.plan().kernels if kernel.name == "copy"]


@check
def the_backward_pass_stays_in_the_tile_of_the_forward_pass(comm):
    """Else the activations of the whole share would be stored."""
    shared = tw.Trainer(network(hidden=128, threads=1), comm=comm)
    small, large = (shared.plan(size).scratch_bytes for size in (10_000, 20_000))
    assert large - small < 10_000 * 128


@check
def a_chess_batch_may_be_smaller_than_the_job(comm):
    design, records = chess.standard_network("small", hidden=8), chess.load_sample().training[:1]
    shared, alone = (chess.Model(design, device="reference", comm=x) for x in (comm, None))
    share = shared.batch(records[shared.trainer.ranks.share(1)])
    assert shared.trainer.step_share(share) == pytest.approx(alone.graph.loss(alone.batch(records)))


@check
def gradients_travel_to_and_from_a_gpu(comm):
    try:
        network(device="webgpu")
    except tw.DeviceError as error:
        pytest.skip(str(error))
    agree(comm, *pair(comm, device="webgpu"), tolerance=1e-4)


class Tagger(nn.Module):
    def __init__(self, seed, dtype=tw.float32):
        self.table = nn.Embedding(ROWS, 4, seed=seed, dtype=dtype)
        self.hidden = nn.Linear(4, 4, seed=seed, dtype=dtype).freeze()
        self.head = nn.Linear(4, 2, seed=seed, dtype=dtype)

    def loss(self, ids, target):
        y = self.head(tw.tanh(self.hidden(self.table(ids).sum(1))))
        return nn.squared_error(y.astype(tw.float32), target).mean()


def tagged(size):
    return batch(size)["ids"] % ROWS, batch(size)["target"]


def module_bits(tree):
    return [np.asarray(x).tobytes() for x in tw.tree.leaves(tree)]


def modules_agree(comm, optimiser, dtype=tw.float32, tolerance=2e-5, **options):
    step = tw.SharedStep(optimiser, Tagger.loss, comm, **options)
    alone = tw.jit(lambda *xs: optim.step(optimiser, Tagger.loss, *xs), device="reference")
    ours, expected = (
        [m, optim.init(optimiser, m)] for m in (Tagger(n, dtype) for n in (comm.rank, 0))
    )
    for size in (7, 1, 7):
        ids, target = (x[step.ranks.share(size)] for x in tagged(size))
        value, *ours = step(*ours, ids, target, samples=len(ids))
        loss, *expected = alone(*expected, *tagged(size))
        tw.testing.assert_all_close((value, ours), (loss, expected), rtol=tolerance, atol=tolerance)
    assert all(theirs == module_bits(ours) for theirs in comm.allgather(module_bits(ours)))
    return ours[0]


@check
def modules_train_as_in_one_process(comm):
    modules_agree(comm, optim.SGD(0.1, 0.9, clip_norm=1.5), donate=True)
    modules_agree(comm, optim.SGD(0.1), tw.bfloat16, tolerance=3e-2, device="reference")


@check
def sparse_updates_of_a_module_reach_the_rows_of_all_ranks(comm):
    model = modules_agree(comm, optim.AdamW(0.01, weight_decay=1.0, eps=1e-3, sparse=True))
    changed = (np.asarray(model.table.weight) != np.asarray(Tagger(0).table.weight)).any(1)
    assert set(np.flatnonzero(changed)) == {*tagged(7)[0].flat, *tagged(1)[0].flat}


@check
def buffers_come_from_the_first_rank_with_samples_and_aux_stays_at_home(comm):
    def loss(layer, x):
        return (layer(x) ** 3).mean(), x.sum()

    optimiser, layer = optim.SGD(), nn.BatchNorm(1, momentum=1)
    step = tw.SharedStep(optimiser, loss, comm, has_aux=True, device="reference")
    x = np.float32([[1], [3]]) * comm.rank
    (_, aux), layer, _ = step(layer, optim.init(optimiser, layer), x, samples=2 * bool(comm.rank))
    assert aux == 4 * comm.rank if comm.rank else aux is None
    assert layer.running_mean.tolist() == [2]


@check
def a_module_is_sent_again_only_if_a_rank_has_changed_it(comm):
    sent = []

    class Counting(type(comm)):
        def Bcast(self, array):
            sent.append(array)
            super().Bcast(array)

    optimiser, model = optim.SGD(0.0), Tagger(0)
    step = tw.SharedStep(optimiser, Tagger.loss, Counting(comm), device="reference")
    _, model, state = step(model, optim.init(optimiser, model), *tagged(3), samples=3)
    sent.clear()
    _, model, state = step(model, state, *tagged(3), samples=3)
    assert not sent
    for rank, expected in [(1, Tagger(0).head.bias.tolist()), (0, [5, 5])]:
        if comm.rank == rank:
            model.head.bias[:] = 5
        _, model, state = step(model, state, *tagged(3), samples=3)
        assert model.head.bias.tolist() == expected


@check
def a_refusal_of_a_modules_step_is_raised_on_all_ranks(comm):
    optimiser, last = optim.SGD(), comm.rank == comm.size - 1
    step = tw.SharedStep(optimiser, Tagger.loss, comm, donate=True, device="reference")
    model, (ids, target) = Tagger(0), tagged(3)
    _, model, state = step(model, optim.init(optimiser, model), ids, target, samples=3)
    before, other = module_bits((model, state)), Tagger(0, tw.float64 if last else tw.float32)
    for error, message, weights, stray, settings in [
        (IndexError, "out of range", model, ROWS * last, {}),
        (tw.InputError, "samples must be", model, 0, {"samples": -last}),
        (tw.InputError, "learning rate must", model, 0, {"lr": -last}),
        (tw.InputError, "different learning rates", model, 0, {"lr": 0.1 + last}),
        (tw.InputError, "must agree on .*table.*f64", other, 0, {}),
        (tw.ShapeError, "the batch is empty", model, 0, {"samples": 0}),
    ]:
        with pytest.raises(error, match=message):
            step(weights, state, ids + stray, target, **{"samples": 3} | settings)
        assert module_bits((model, state)) == before


if __name__ == "__main__":
    from mpi4py import MPI

    for name, function in CHECKS.items():
        try:
            function(MPI.COMM_WORLD)
            outcome = "passed"
        except pytest.skip.Exception as reason:
            outcome = f"skipped: {reason}"
        except (Exception, pytest.fail.Exception):
            traceback.print_exc()
            outcome = "failed"  # Abort may return before the launcher ends the job
            MPI.COMM_WORLD.Abort(1)
        outcomes = MPI.COMM_WORLD.gather(outcome)
        if outcomes:
            Path(sys.argv[1], name).write_text(json.dumps(outcomes))
