"""A GPU evaluates an exported network with exactly the CPU's integers."""

import numpy as np
import pytest
from engines.networks import exported
from gpu.machines import opened, restricted

import tensorweld as tw
from tensorweld import chess
from tensorweld._cli.main import main


@pytest.fixture(scope="module")
def records():
    return chess.load_sample().training[::83][:300]


def saved(net, folder):
    network = exported(chess.standard_network(net, 32), folder)
    network.save(folder / "described.bin")
    return network, folder / "described.bin"


@pytest.mark.thorough(but="webgpu-small|cuda")
@pytest.mark.parametrize("net", ["small", "kings", "deep", "threats"])
def test_every_step_has_the_cpus_numbers(device, net, records, tmp_path):
    host, path = saved(net, tmp_path)
    ours = chess.load_network(path, host.network, device=device)
    assert {x.device for x in ours._tensors.values()} == {device}
    found, expected = ours.trace(records), host.trace(records)
    assert list(found) == list(expected)
    for name, array in expected.items():
        if array.dtype.kind == "f":
            np.testing.assert_allclose(found[name], array, 1e-9, 1e-12, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], array, name, strict=True)


@pytest.mark.thorough
def test_an_adapter_without_int64_serves_steps_that_need_none(records, tmp_path):
    def forward(b, board):
        layer = b.affine("l0", 768, 16)
        sides = [tw.nn.crelu(layer(side)) for side in chess.chess768()(board)]
        return b.affine("l1", 32, 1)(tw.concat(sides, axis=-1))

    scales = {"l0w": 255, "l0b": 255, "l1w": 64, "l1b": 255 * 64}
    network = chess.Network(
        "own", forward, [chess.SaveEntry(n, "i16", x) for n, x in scales.items()]
    )
    host = exported(network, tmp_path)
    ours = chess.load_network(tmp_path / "net.bin", network, device=restricted([]))
    np.testing.assert_array_equal(ours.evaluate(records), host.evaluate(records))


def test_an_adapter_that_lacks_a_steps_dtype_says_so(tmp_path):
    with pytest.raises(tw.DeviceError, match=r"step \w+ of deep computes in float64, which least"):
        chess.load_network(saved("deep", tmp_path)[1], device=opened("least"))


@pytest.mark.thorough
def test_the_commands_take_a_device(records, tmp_path, monkeypatch, capsys):
    def run(text, device):
        with pytest.raises(SystemExit) as exit:
            main([*text.split(), "--device", device])
        return exit.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    saved("small", tmp_path)
    records.tofile("games.bf")
    for text, written in {
        "eval described.bin startpos --trace": None,
        "check described.bin --positions 100": "described.bin.check.svg",
        "export described.bin --out o.bin --sort-neurons --data games.bf --overwrite": "o.bin",
        "data rescore games.bf o.bf --net described.bin --overwrite": "o.bf",
    }.items():
        found = [
            (run(text, device)[:2], written and (tmp_path / written).read_bytes())
            for device in (opened("webgpu"), "cpu")
        ]
        assert found[0] == found[1] and found[0][0][0] == 0, text
        assert "there is no device 'abacus'" in run(text, "abacus")[2]
    assert "give its definition" in run("eval net.bin startpos", opened("webgpu"))[2]
