"""Compiled code among threads, forks, interrupts and scarce memory.

Whatever could hang or kill the interpreter runs in a process of its own, under a time limit.
"""

import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.testing import assert_all_close

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX signals")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory accounting")
PATIENCE = 120


@pytest.fixture
def start(tmp_path):
    """Start a script with an empty cache of compiled code, which all of a test's scripts share."""
    started = []

    def launch(script):
        source = "import numpy as np, os, sys, tensorweld as tw\n" + textwrap.dedent(script)
        pipe, environment = subprocess.PIPE, {"TENSORWELD_CACHE_DIR": str(tmp_path / "cache")}
        process = subprocess.Popen(
            [sys.executable, "-u", "-c", source],
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            text=True,
            env=os.environ | environment,
        )
        started.append(process)
        return process

    yield launch
    for process in started:
        process.kill()
        process.wait()


def output_of(process):
    output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, errors
    return output.strip()


def normalised(x):
    """Needs scratch memory, and at these sizes several threads."""
    centred = x - x.sum(axis=0)
    return (centred.T @ centred).sum(axis=1) + centred.max()


def test_calls_from_several_threads():
    shared = tw.jit(normalised, threads=2, dynamic_axes={0: {0: "rows"}})
    bump = tw.jit(lambda x: x + 1, donate_argnums=0)
    barrier = threading.Barrier(4, timeout=PATIENCE)

    def work(seed):
        generator, count = np.random.default_rng(seed), tw.zeros(3)
        barrier.wait()  # so that the first calls, which compile, collide too
        for _ in range(25):
            x = generator.normal(size=(generator.choice([1, 50, 3000]), 33))
            assert_all_close(shared(x), normalised(x), rtol=1e-9, atol=1e-4)
            assert_all_close(tw.grad(lambda v: v * v)(float(seed)), 2.0 * seed)
            count = bump(count)
        return count.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[25] * 3] * 4


def test_a_trace_in_one_thread_does_not_capture_another():
    inner = tw.jit(lambda x: x * 2)

    def outer(x):
        with ThreadPoolExecutor(1) as pool:
            return x + pool.submit(lambda: float(inner(3.0))).result(PATIENCE)

    assert float(tw.jit(outer)(1.0)) == 7


def test_a_later_call_leaves_an_earlier_result_alone():
    f = tw.jit(normalised)
    inputs = [np.random.default_rng(seed).normal(size=(9, 5)) for seed in range(3)]
    tensors = [f(x) for x in inputs]
    views = [np.asarray(f(x), copy=False) for x in inputs]
    lazy = [f(x) * 1 for x in inputs]
    f(np.zeros((9, 5)))
    for results in (tensors, views, lazy):
        assert_all_close(results, [normalised(x) for x in inputs])


@posix
def test_use_after_fork(start):
    script = """
        import signal, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking beside threads
        f, x = tw.jit(lambda x: tw.sum(x * 2), threads=2), np.ones(1 << 20)
        assert float(f(x)) == 2 << 20
        done = threading.Event()

        def busy():  # the forks land in the middle of this thread's calls and compilations
            size = 1
            while not done.is_set():
                f(x), f(x[: (size := size + 1)])

        thread = threading.Thread(target=busy)
        thread.start()
        codes = []
        for scale in range(3, 7):
            if (child := os.fork()) == 0:
                signal.alarm(25)
                new = tw.jit(lambda x: tw.sum(x * scale), threads=2)
                os._exit(0 if (float(f(x)), float(new(x))) == (2 << 20, scale << 20) else 1)
            codes.append(os.waitpid(child, 0)[1])
        done.set()
        thread.join()
        print(codes, float(f(x)) == 2 << 20)
    """
    assert output_of(start(script)) == "[0, 0, 0, 0] True"


@posix
@pytest.mark.parametrize(
    ("module", "use"),
    [
        ("llvmlite.binding", "float(tw.jit(tw.sum)(np.ones(4)))"),
        ("ml_dtypes", "tw.bfloat16"),
        ("tensorweld.models._decoder", "tw.models"),
    ],
)
def test_a_fork_during_a_first_use(start, module, use):
    process = start(f"""
        import signal, threading, time, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking beside threads
        inside = threading.Event()

        def linger(event, arguments):
            if event == "exec" and {module!r} in sys.modules and not inside.is_set():
                inside.set()
                time.sleep(0.2)

        sys.addaudithook(linger)
        thread = threading.Thread(target=lambda: {use})
        thread.start()
        inside.wait()
        if (child := os.fork()) == 0:
            signal.alarm(25)
            os._exit(not {use})
        thread.join()
        print(os.waitpid(child, 0)[1])
    """)
    assert process.communicate(timeout=PATIENCE) == ("0\n", "")


def test_too_many_threads_are_refused():
    assert float(tw.jit(tw.sum, threads=1024)(np.ones(4))) == 4
    with pytest.raises(tw.GraphError, match=r"threads must be .* up to 1,024, not 1025"):
        tw.jit(tw.sum, threads=1025)


@linux
def test_threads_that_the_system_will_not_start(start):
    script = """
        import resource, threading
        x = np.ones(1 << 22)
        tw.jit(tw.sum, threads=1)(x)
        with open("/proc/self/statm") as file:
            mapped = int(file.read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        threading.stack_size(64 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (2 << 30),) * 2)
        for threads in (1000, 1000, 4):
            try:
                print(float(tw.jit(tw.sum, threads=threads)(x)) == x.size)
            except tw.DeviceError as error:
                print(str(error).partition(",")[0])
    """
    assert output_of(start(script)).splitlines() == ["threads is 1000", "threads is 1000", "True"]


def test_two_processes_fill_one_cache(start, tmp_path):
    script = """
        print("ready")
        sys.stdin.readline()
        print([float(tw.jit(lambda x: tw.sum(x * x))(np.arange(float(n)))) for n in range(2, 8)])
    """
    pair = [start(script), start(script)]
    assert [process.stdout.readline() for process in pair] == ["ready\n"] * 2
    for process in pair:
        print(file=process.stdin, flush=True)
    expected = "[1.0, 5.0, 14.0, 30.0, 55.0, 91.0]"
    assert [output_of(process) for process in pair] == [expected] * 2

    def entries():
        return {(p, p.stat().st_ino) for p in (tmp_path / "cache").rglob("*") if p.is_file()}

    filled = entries()
    assert len(filled) >= 6
    assert output_of(start(script)) == f"ready\n{expected}"
    assert entries() == filled


@posix
@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_in_a_long_run(start, threads):
    process = start(f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        f = tw.jit(lambda x: tw.sum(tw.tanh(x[:, None] * x)), threads={threads})
        x = np.linspace(0, 1, 2000)
        first = float(f(x))
        try:
            print("running")
            while True:
                f(x)
        except KeyboardInterrupt:
            print("interrupted", float(f(x)) == first)
    """)
    assert process.stdout.readline() == "running\n"
    threading.Event().wait(0.2)
    process.send_signal(signal.SIGINT)
    assert output_of(process) == "interrupted True"


def test_an_allocation_too_large_raises_memory_error(start):
    script = """
        def outer(x):
            return x[:, None, None] * x[:, None] * x

        def scratch(x):  # the result is small, but the scattered tensor has to be stored
            ids = tw.astype(x, tw.int64)
            return tw.take(tw.scatter_add(tw.zeros(1 << 50), ids, x), ids)

        x = tw.ones(1 << 17)
        huge = tw.ones(1 << 22)  # the count of its cube's elements overflows 64 bits
        calls = [tw.jit(outer), tw.jit(scratch), lambda x: tw.eval(outer(x))]
        dynamic = tw.jit(outer, dynamic_axes={0: {0: "n"}})
        calls += [dynamic, lambda _: dynamic(huge), lambda _: tw.jit(outer)(huge)]
        for call in calls:
            try:
                call(x)
            except MemoryError:
                print("refused")
        print(dynamic(tw.ones(1)).tolist())
    """
    assert output_of(start(script)).split() == ["refused"] * 6 + ["[[[1.0]]]"]


def training_step():
    def loss(w, x):
        return tw.mean(tw.tanh(x @ w) ** 2)

    @tw.jit(donate_argnums=0)
    def step(w, x, rate):
        value, gradient = tw.value_and_grad(loss)(w, x)
        return w - rate * gradient, value

    return step


def test_python_memory_is_flat_over_10_000_steps():
    step, w, x = training_step(), tw.ones((8, 4)), np.ones((16, 8))
    w, _ = step(w, x, 0.1)
    tracemalloc.start()
    try:
        used = []
        for steps in (100, 10_000):
            for count in range(steps):
                w, _ = step(w, x, 1 / (count + 10))
            gc.collect()
            used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert used[1] - used[0] < 40_000  # less than one pointer a step


@linux
def test_the_process_stays_flat_compiled_or_lazy(start):
    script = """
        def resident():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        step = tw.jit(lambda w, x: w * 0.5 + tw.mean(tw.tanh(x @ w), axis=0))
        w, x, marks = tw.ones((32, 32)), np.ones((64, 32)), []
        for count in range(10_501):
            w = step(w, x)
            if count % 10 == 0:
                w = tw.eval(w - 0.1 * tw.grad(lambda w: tw.sum(w * w))(w))
            if count in (500, 10_500):
                marks.append(resident())
        print(marks[1] - marks[0])
    """
    assert int(output_of(start(script))) < 2 << 20  # one leaked result a step would be 80 MB
