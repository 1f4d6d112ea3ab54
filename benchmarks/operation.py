"""How a chess training step behaves in use: with more threads, a busy core, age, and at start-up.

python benchmarks/operation.py [threads busy age interrupt start] [--net small]
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import nnue_networks as networks
import numpy as np
from timing import interleaved, machine, ratio

ROUNDS, SECONDS = 21, 0.4


def _rate(trainer: Any, batch: Any) -> float:
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < SECONDS:
        trainer.step(batch)
        steps += 1
    return steps / elapsed


def _asked(pipe: Any) -> bool:
    try:
        return pipe.recv()
    except EOFError:
        return False


def _serve(net: str | None, pipe: Any) -> None:
    """On each request, train with one thread for a while; or without a net, just spin."""
    if net:
        trainer, batch = networks.trainer(net, threads=1), networks.batch(net)
        trainer.step(batch)
    pipe.send(0)
    while _asked(pipe):
        start = time.perf_counter()
        while not net and time.perf_counter() - start < SECONDS + 0.05:
            pass
        pipe.send(_rate(trainer, batch) if net else 0)


def _helpers(net: str | None, count: int) -> list[Any]:
    context, pipes = multiprocessing.get_context("spawn"), []
    for _ in range(count):
        ours, theirs = context.Pipe()
        context.Process(target=_serve, args=(net, theirs), daemon=True).start()
        pipes.append(ours)
    for pipe in pipes:
        pipe.recv()
    return pipes


def threads(net: str) -> None:
    batch, cores = networks.batch(net), len(os.sched_getaffinity(0))
    one = networks.trainer(net, threads=1)
    one.step(batch)
    pipes = _helpers(net, cores)
    for count in sorted({n for n in (2, 4, 8, 16, 32) if n < cores} | {cores}):
        many, together, apart = networks.trainer(net, threads=count), [], []
        many.step(batch)
        for _ in range(ROUNDS):
            single = _rate(one, batch)
            together.append(_rate(many, batch) / single)
            for pipe in pipes[:count]:
                pipe.send(True)
            apart.append(sum(pipe.recv() for pipe in pipes[:count]) / single)
        print(
            f"{net}: {count} threads give {statistics.median(together):.2f}× one; "
            f"{count} one-thread runs together give {statistics.median(apart):.2f}×"
        )


def busy(net: str) -> None:
    trainer, batch, shares = networks.trainer(net), networks.batch(net), []
    trainer.step(batch)
    (pipe,) = _helpers(None, 1)
    for _ in range(ROUNDS):
        quiet = _rate(trainer, batch)
        pipe.send(True)
        shares.append(_rate(trainer, batch) / quiet)
        pipe.recv()
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(1)
    print(
        f"{net}: {statistics.median(shares):.0%} of its speed beside a busy process; "
        f"{(time.process_time() - before) * 1e3:.2f} ms of CPU in an idle second"
    )


def age(net: str) -> None:
    """Most features appear in the first step alone, so their moments decay from then on."""
    first, later = networks.batch(net), networks.batch(net, size=64)
    for side in ("stm", "ntm"):
        later[side] = later[side].clip(None, 63)
    young, old = networks.trainer(net), networks.trainer(net)
    for trainer, steps in ((young, 50), (old, 5000)):
        trainer.step(first)
        for _ in range(steps - 1):
            trainer.step(later)
    steps = {"young": lambda: young.step(later), "old": lambda: old.step(later)}
    samples = interleaved(steps, seconds=0.002)
    print(
        f"{net}: step 5,000 takes {ratio(samples['old'], samples['young']):.2f} of step 50's time"
    )


def interrupt(net: str) -> None:
    """The delay of Ctrl-C at several moments of a step of forty batches."""
    trainer, delays = networks.trainer(net), []
    batch = {name: np.concatenate([x] * 40) for name, x in networks.batch(net).items()}
    trainer.step(networks.batch(net))
    for moment in np.linspace(0.01, 0.11, 11):
        due, sender = (
            time.perf_counter() + moment,
            threading.Timer(moment, signal.raise_signal, [signal.SIGINT]),
        )
        try:
            sender.start()
            trainer.step(batch)
            sender.join()
        except KeyboardInterrupt:
            delays.append(time.perf_counter() - due)
    print(f"{net}: Ctrl-C takes at most {max(delays):.2f} s; {trainer.steps - 1} of 11 steps ended")


def start(net: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "cached"):
            command = [sys.executable, __file__, "first_step", "--net", net]
            environment = os.environ | {"TENSORWELD_CACHE_DIR": cache}
            output = subprocess.check_output(command, env=environment, text=True)
            seconds, peak = json.loads(output.splitlines()[-1])
            print(f"{net}, {state}: compiles in {seconds:.2f} s; peak memory {peak:.0f} MB")
    trainer = networks.trainer(net)
    for size in (networks.BATCH, 10 * networks.BATCH):
        plan = trainer.plan(size)
        print(f"{net}, batch {size:,}: {plan.scratch_bytes + plan.workspace_bytes:,} scratch bytes")


def first_step(net: str) -> None:
    """Prints what making a trainer and its first step take beyond a later step."""
    batch, graph = networks.batch(net), networks.graph(net)
    graph.get_weights()  # draws them, which is no part of compiling
    times = [time.perf_counter()]
    trainer = networks.tw.Trainer(graph)
    for _ in range(3):
        trainer.step(batch)
        times.append(time.perf_counter())
    # Not getrusage, whose figure starts from that of the parent process.
    status = Path("/proc/self/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    print(json.dumps([times[1] - times[0] - (times[3] - times[2]), peak]))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (threads, busy, age, interrupt, start, first_step)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=["threads", "busy", "age", "interrupt", "start"]
    )
    parser.add_argument("--net", choices=networks.LAYERS, default="small")
    options = parser.parse_args()
    print(machine())
    for name in options.parts:
        parts[name](options.net)
