"""Naming devices, and tensors that live on them."""

import gc
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import tensorweld as tw
from tensorweld._backends.gpu.array import DeviceArray
from tensorweld._cli.main import main
from tensorweld._runtime import devices
from tensorweld._tensor import dlpack

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def test_the_command_lists_every_device(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["devices"])
    rows = [line.split(maxsplit=2) for line in capsys.readouterr().out.splitlines()]
    assert {"cpu", "reference", "cuda", "webgpu", "metal"} <= {name for name, _, _ in rows}
    assert [name for name, state, _ in rows if state == "usable"] == tw.devices()
    assert sys.platform == "darwin" or "needs" in rows[-1][2]


def test_a_missing_package_is_named():
    script = "import sys; sys.modules.update(wgpu=None, cuda=None); import tensorweld as tw\n"
    script += "assert tw.devices() == ['cpu', 'reference']\n"
    script += "for name in 'cuda:0', 'webgpu', 'metal':\n"
    script += "    try: tw.ones(2, device=name)\n    except tw.DeviceError as error: print(error)"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    extras = [line.partition("pip install ")[2] for line in run.stdout.splitlines()]
    assert extras == [f"'tensorweld[{name}]'" for name in ("cuda", "webgpu", "webgpu")]


@pytest.mark.parametrize("name", ["gpu", "CUDA", "cuda:", "cuda:-1", "cuda:01", "webgpu:1", 0])
def test_an_unknown_name_lists_the_choices(name):
    with pytest.raises(tw.DeviceError, match="choose from cpu, reference, cuda"):
        tw.ones(2, device=name)


def test_tensors_move_between_devices_but_do_not_mix(device):
    x, here = tw.asarray(X, device=device), tw.asarray(X, device="cpu")
    with pytest.raises(tw.DeviceError, match=device):
        x + here
    with pytest.raises(tw.DeviceError, match="move them with to_device"):
        tw.jit(tw.add)(x, here)
    moved = [
        ((x + x).to_device("cpu") - here, "cpu"),
        (tw.jit(tw.positive, device="cpu")(x), "cpu"),
        (tw.jit(lambda y: (x + x).to_device("cpu") - y)(here), "cpu"),
        (tw.jit(lambda y: y + y - x, device=device)(here), device),
        (pickle.loads(pickle.dumps(x)), device),
    ]
    for tensor, place in moved:
        assert (tensor.device, tensor.tolist()) == (place, X.tolist())


def test_dlpack_reaches_a_gpu_tensor_only_by_a_copy(device):
    x = tw.asarray(X, device=device)
    assert x.__dlpack_device__()[0] != 1
    for options in {}, {"device": "cpu"}, {"copy": True}:
        assert np.from_dlpack(x, **options).tolist() == X.tolist()
    with pytest.raises(BufferError, match="without a copy"):
        np.from_dlpack(x, device="cpu", copy=False)
    assert tw.from_dlpack(x, copy=False).device == device


def test_dlpack_numbers_the_devices_as_torch_does():
    kinds = pytest.importorskip("torch.utils.dlpack").DLDeviceType
    places = [dlpack.place(name) for name in ("reference", "cuda", "cuda:3", "webgpu")]
    assert places == [
        (kinds.kDLCPU, 0),
        (kinds.kDLCUDA, 0),
        (kinds.kDLCUDA, 3),
        (kinds.kDLWebGPU, 0),
    ]


def test_donated_state_stays_where_it_is(device, monkeypatch):
    step = tw.jit(lambda x, y: (x + y, (x * y).sum()), donate_argnums=0, device=device)
    y = tw.asarray(X, device=device)
    x = step(tw.asarray(X), y)[0]
    block, kept = x._node.op.held.block, x * 1
    x = step(x, y)[0]  # `kept` shares the memory, so this call has to copy it
    assert x._node.op.held.block is not block
    block = x._node.op.held.block
    with monkeypatch.context() as patch:
        for transfer in ("copy", "__setitem__"):
            patch.setattr(DeviceArray, transfer, None)
        x, total = step(x, y)
    assert x._node.op.held.block is block
    assert (x.tolist(), kept.tolist()) == ((4 * X).tolist(), (2 * X).tolist())
    assert float(total) == (3 * X * X).sum()


def test_memory_from_a_dead_cycle_can_be_used_again(device):
    cycle = [tw.asarray(np.zeros(777, np.float32), device=device)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert tw.asarray(np.ones(777, np.float32), device=device).tolist() == [1] * 777


def test_an_index_out_of_range_raises_and_overwrites_nothing(any_device):
    step = tw.jit(lambda x, ids: x + x[ids].sum(), donate_argnums=0)
    x = tw.asarray(X, device=any_device)
    for bad in (3, -4, 2**40):
        with pytest.raises(IndexError, match=str(bad)):
            step(x, np.array([0, bad]))
    assert step(x, np.array([0, -1])).tolist() == (X + X[[0, -1]].sum()).tolist()


def test_a_tensor_too_large_to_bind_says_so(device):
    count = devices.gpu(device).largest_buffer + 1
    with pytest.raises(MemoryError, match=f"that {device} allows"):
        np.asarray(tw.ones(count, dtype=tw.int8, device=device) + 1)


def test_a_plan_is_profiled_without_harm(device, capsys):
    x = tw.asarray(X, device=device)
    (timing,) = tw.jit(lambda x: x + 1, donate_argnums=0).plan(x).profile(runs=2)
    assert timing.seconds > 0 and timing.kernel.traffic == 2 * X.nbytes
    assert device in capsys.readouterr().out and x.tolist() == X.tolist()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error_and_not_a_hang(device):
    x = tw.asarray(X, device=device)
    if not (child := os.fork()):
        try:
            x.tolist()
        except tw.DeviceError as error:
            os._exit("spawn" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
