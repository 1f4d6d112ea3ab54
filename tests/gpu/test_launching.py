"""The CUDA launcher, seen from the driver's side."""

import ctypes
import gc
import threading

import numpy as np
import pytest
from gpu.machines import fresh_shim, mocked

import tensorweld as tw
from tensorweld._backends.gpu import device as gpu_device


def trainer(device):
    b = tw.GraphBuilder(seed=1)
    out = b.affine("l0", 12, 4)(b.sparse_input("ids", size=12, nnz=3))
    return tw.Trainer(b.build((out - b.dense_input("y", (4,))) ** 2, device=device))


def batches(count, size=16):
    random = np.random.default_rng(size)
    for _ in range(count):
        ids = random.integers(-1, 12, (size, 3), np.int32)
        yield {"ids": ids, "y": random.normal(size=(size, 4)).astype(np.float32)}


def test_a_steady_step_is_one_pinned_upload_and_two_graphs():
    device, driver = fresh_shim()
    training, feed = trainer(device), batches(9)
    for _ in range(4):
        training.step(next(feed))
    driver.calls.clear()
    for batch in feed:
        training.step(batch)
        assert driver.queued, "the loss came back only after the whole step had run"
    made = +driver.calls
    assert (made["cuGraphLaunch"], made["cuMemcpyHtoDAsync"], made["cuMemcpyDtoHAsync"]) == (
        10,
        5,
        5,
    )
    costly = ("Alloc", "Free", "Capture", "LaunchKernel", "StreamSynchronize", "pageable")
    assert not [name for name in made if any(word in name for word in costly)]
    assert driver.contexts == 0


@pytest.mark.parametrize("hasty", [False, True])
def test_uploads_and_kernels_never_overtake_each_other(hasty):
    device = fresh_shim(hasty=hasty)[0]
    ours, oracle = trainer(device), trainer("reference")
    for batch in [*batches(5), *batches(3, 900), *batches(3)]:
        assert ours.step(batch) == pytest.approx(oracle.step(batch), rel=1e-5)
    # These calls return nothing to the host, so it never waits for one.
    doubled = tw.jit(lambda x: x * 2, device=device)
    results = [doubled(np.full(5, n, np.float32)) for n in range(7)]
    assert [x.tolist() for x in results] == [[2 * n] * 5 for n in range(7)]


def test_running_out_of_memory_raises_and_leaves_the_device_usable():
    device, driver = fresh_shim(capacity=1 << 20)
    ours, oracle = trainer(device), trainer("reference")
    hoard = [tw.asarray(np.zeros(100_000, np.float32), device=device) for _ in range(2)]
    with pytest.raises(MemoryError, match=f"{device} has no room"):
        ours.step(*batches(1, 20_000))
    with pytest.raises(MemoryError, match="more than the 1 MiB"):
        tw.asarray(np.zeros(300_000, np.float32), device=device)
    del hoard
    gc.collect()
    for batch in batches(3, 9_000):
        assert ours.step(batch) == pytest.approx(oracle.step(batch), rel=1e-5)
    assert driver.calls["cuMemFree"] >= 2


def test_the_code_of_dead_functions_is_unloaded(monkeypatch):
    monkeypatch.setattr(gpu_device, "_MOST_RECORDINGS", 1)
    (device, driver), x, results = fresh_shim(), np.ones(5, np.float32), []
    kept = tw.jit(tw.negative, device=device)
    kept(x)
    for n in range(2, 6):  # nothing waits for these, so their kernels are queued when they die
        results.append(tw.jit(lambda x, n=n: x * n, device=device)(x))
        gc.collect()
    assert (driver.calls["cuModuleLoadData"], driver.calls["cuModuleUnload"]) == (5, 2)
    assert [y.tolist()[0] for y in (kept(x), *results)] == [-1, 2, 3, 4, 5]


def test_a_compiler_error_is_not_buried_under_warnings():
    nvrtc = mocked()[0]._compiler.nvrtc
    unused = "".join(f"int unused{n} = {n};\n" for n in range(60))
    source = f"__global__ void a() {{\n{unused}}}\n__global__ void b() {{ absent(); }}"
    with pytest.raises(tw.DeviceError, match='error: identifier "absent" is undefined') as caught:
        nvrtc.compile(source, 90)
    assert "unused" not in str(caught.value) and "\0" not in str(caught.value)


def test_every_failing_call_is_reported():
    device, driver = fresh_shim()
    training = trainer(device)
    for batch in batches(4):
        training.step(batch)
    for name in [name for name in driver.calls if name.startswith("cu")]:
        with pytest.raises(tw.DeviceError, match=f"{name} failed with CUDA_ERROR_UNKNOWN"):
            training = trainer(fresh_shim(failing=name)[0])
            for batch in batches(4):
                training.step(batch)


def test_the_shim_catches_a_barrier_that_some_threads_miss(tmp_path):
    mocked()
    from gpu.mock_driver import build

    kernel = 'extern "C" __global__ void __launch_bounds__(4) k(int limit) {\n%s\n}'
    build(kernel % "if (threadIdx.x < limit) __syncthreads();", tmp_path / "kernel")
    launch = ctypes.CDLL(str(tmp_path / "kernel")).launch_k
    limits = [ctypes.pointer(ctypes.pointer(ctypes.c_int(n))) for n in (4, 2)]
    assert [launch(limit, 1, 4) for limit in limits] == [0, 1]


def test_the_mock_holds_calls_to_the_bindings():
    mocked()
    from gpu.mock_driver import check_against_bindings, has_no_driver

    check_against_bindings("cuMemAlloc", [8], [1])
    for arguments, results in ([8, 0], [1]), ([8], []):
        with pytest.raises(AssertionError):
            check_against_bindings("cuMemAlloc", arguments, results)
    if has_no_driver():
        with pytest.raises((TypeError, ValueError)):
            check_against_bindings("cuStreamWaitEvent", ["stream", 1, 0], [])


def test_threads_take_turns():
    device, found = fresh_shim()[0], {}
    squares = tw.jit(lambda x: (x * x).sum(), device=device)

    def work(n):
        found[n] = {float(squares(np.full(300, n, np.float32))) for _ in range(20)}

    threads = [threading.Thread(target=work, args=(n,)) for n in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {n: {300 * n * n} for n in range(3)}


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("cuda", {"count": 0}, "needs an NVIDIA GPU and its driver; .*NO_DEVICE"),
        ("cuda:2", {"count": 2}, "no device 'cuda:2'; the NVIDIA GPUs number 2"),
        ("cuda", {"version": 11080}, "driver for CUDA 11; install a newer driver"),
        ("cuda", {"architecture": 35}, "Mock GPU is sm_35"),
    ],
)
def test_an_unusable_card_says_why(name, settings, message):
    with pytest.raises(tw.DeviceError, match=message):
        mocked(name, **settings)


def test_listing_a_card_takes_none_of_its_memory():
    gpu, driver = mocked("cuda:1", count=2)
    assert gpu.description == "Mock GPU, sm_90, 1 GiB"
    assert not driver.calls["cuDevicePrimaryCtxRetain"]
