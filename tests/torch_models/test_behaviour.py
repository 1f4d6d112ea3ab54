"""What the back end promises besides values."""

import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
from torch_models.comparing import assert_alike, assert_matches, compiled, torch

from tensorweld._frontends.torch import memory, segments

nn, functional = torch.nn, torch.nn.functional


@pytest.fixture
def compilations(monkeypatch):
    made, original = [], segments.Compiled
    monkeypatch.setattr(segments, "Compiled", lambda *given: made.append(0) or original(*given))
    return made


def test_it_needs_no_import_and_no_compiler():
    code = (
        "import torch; x = torch.ones(3, requires_grad=True);"
        "torch.compile(lambda x: (x * x).sum(), backend='tensorweld')(x).backward();"
        "import sys; print(x.grad.tolist(), 'llvmlite' in sys.modules)"
    )
    environment = os.environ | {"PATH": ""}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, env=environment)
    assert done.stdout.decode().strip() == "[2.0, 2.0, 2.0] True", done.stderr.decode()


class Lacking(nn.Linear):
    def forward(self, x):
        y = torch.lgamma(super().forward(x).exp().t()[1:] + 1)
        return torch.lgamma(y + 2).sum(0) * x.shape[0]


def test_a_lacking_operation_runs_in_torch_with_one_warning():
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_matches(Lacking(3, 4), [torch.randn(5, 3)], strict=False)
    assert [str(x.message) for x in caught if "tensorweld" in str(x.message)] == [
        f"tensorweld lacks aten.{name}, which runs in torch" for name in ("lgamma", "digamma")
    ]
    with pytest.raises(Exception, match=r"tensorweld lacks aten\.lgamma, and strict is set"):
        compiled(Lacking(3, 4))(torch.randn(5, 3))


def strided(x):
    y = (x + 1)[1:]
    y[:, ::2] = 0
    return y.as_strided((2, 2), (1, 3), 1) * 2


LEFT_TO_TORCH = {
    "complex": lambda x: torch.fft.rfft(x + 1).abs() * 2,
    "sized by data": lambda x: (x * 2)[x > 0].exp().sum() + x,
    "strided": strided,
    "strided at later sizes": lambda x: (x + 1)[:2].as_strided((x.shape[0] // 2, 4), (4, 1)).sin(),
    "squeezed by data": lambda x: (x[:, 0] == x[:, 0].max()).nonzero().squeeze() + 1,
    "sized by data and a symbol": lambda x: (x.t().repeat(1, 30)[None][:, x[0] > -9] * 2).view(-1),
    "empty": lambda x: torch.view_as_complex(x[:0, :2] * 2).abs(),
    "branch": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1,
}


@pytest.mark.filterwarnings("ignore:tensorweld lacks")
@pytest.mark.parametrize("name", LEFT_TO_TORCH)
def test_values_cross_to_torch_and_back(name):
    function = compiled(LEFT_TO_TORCH[name], strict=False)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for rows in (3, 5, 6):
            x = torch.randn(rows, 4)
            assert_alike([function(x)], [LEFT_TO_TORCH[name](x)])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"stricter": True}, "no option 'stricter'"), ({"strict": "no"}, "True or False")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(Exception, match=message):
        compiled(torch.sin, **options)(torch.ones(2))


def test_changing_sizes_and_numbers_share_one_program(compilations):
    def function(x, scale, shift):
        return (x.flatten(0, 1)[1:] * scale + shift).mean(0) / x.shape[0] ** 0.5

    ours = compiled(function, dynamic=True)
    for n in (4, 9, 30):
        given = torch.randn(n, n + 1, 2), n / 7, n + 3
        assert_alike([ours(*given)], [function(*given)])
    assert len(compilations) == 1
    assert_alike([ours(*given[:2], -5)], [function(*given[:2], -5)])


def test_sizes_that_are_worked_out_in_floats():
    class Shrinking(nn.Conv2d):
        def forward(self, x):
            y = functional.interpolate(super().forward(x), scale_factor=0.6, mode="bilinear")
            return functional.mse_loss(y, y.flip(-1).detach())

    calls = ([torch.randn(2, 1, n, n)] for n in (9, 14))
    assert_matches(Shrinking(1, 2, 1), *calls, dynamic=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool], ids=str)
def test_dense_tensors_are_shared_and_others_copied(dtype):
    x = torch.arange(24).reshape(2, 3, 4).to(dtype).permute(2, 0, 1)
    for given, is_shared in [(x, True), (x[::2], False), (x[:1].expand(4, 2, 3), False)]:
        order = memory.order_of(given)
        array = memory.Reader(dtype, given.shape, order)(given)
        assert (array.ctypes.data == x.data_ptr()) == is_shared
        back = memory.tensor_of(array.transpose(memory.inverse(order)))
        assert back.data_ptr() == array.ctypes.data
        assert torch.equal(back, given)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_results_have_eager_strides_and_aliases(device):
    def function(x):
        y = x + 1
        return y, y[1], x + 1, x.clone(), x.t(), (x * 2).t().contiguous(), x[0].expand(2, 3) * 1

    x = torch.randn(3, 4).t()
    found, wanted = compiled(function, device=device)(x), function(x)
    assert_alike(found, wanted)
    assert [y.stride() for y in found] == [y.stride() for y in wanted]
    owners = [[y.untyped_storage().data_ptr() for y in (x, *each)] for each in (found, wanted)]
    assert [*map(owners[0].index, owners[0])] == [*map(owners[1].index, owners[1])]
    x.resize_(100)


def test_strides_with_gaps_or_on_axes_of_one_element_are_kept():
    def function(x, image):
        return torch.slice_scatter(x, x[:1] + 1, 0, 0, 1), image * 2

    given = torch.randn(4, 12)[:, ::2], torch.randn(2, 4, 4, 1).permute(0, 3, 1, 2)
    found, wanted = compiled(function)(*given), function(*given)
    assert_alike(found, wanted)
    assert [y.stride() for y in found] == [y.stride() for y in wanted]


def test_arguments_are_updated_in_place():
    def function(x, counts, ids):
        x[1:].mul_(2)
        counts.index_add_(0, ids, torch.ones(3))
        return x.sum()

    given = [[torch.ones(3, 2), torch.zeros(4), torch.tensor([1, 1, 3])] for _ in range(2)]
    assert compiled(function)(*given[0]) == function(*given[1]) == 10
    assert_alike(*given)


def test_dropout_follows_torchs_seed_and_its_own_mask():
    function = compiled(lambda x: (functional.dropout(x, 0.25), functional.dropout(x, 0.25)))
    x = torch.ones(40_000, requires_grad=True)
    torch.manual_seed(1)
    (first, second), (later, _) = function(x), function(x)
    torch.manual_seed(1)
    assert torch.equal(function(x)[0], first)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    kept = np.array([(y > 0).numpy() for y in (first, second, later)])
    np.testing.assert_allclose(kept.mean(1), 0.75, atol=0.01)
    np.testing.assert_allclose(np.corrcoef(kept), np.eye(3), atol=0.02)
    first.sum().backward()
    assert torch.equal(x.grad, first)


def test_random_tensors_have_their_distributions():
    def function(x):
        made = torch.rand(x.shape), torch.rand_like(x), torch.randn(x.shape), torch.randn_like(x)
        return *made, torch.bernoulli(x), functional.dropout1d(x[:, None], 0.5)

    found = [(y.mean(), y.std()) for y in compiled(function)(torch.full((40_000,), 0.2))]
    wanted = [*[(0.5, 12**-0.5)] * 2, *[(0, 1)] * 2, (0.2, 0.4), (0.2, 0.2)]
    np.testing.assert_allclose(found, wanted, atol=0.02)


LOOKUPS = {
    "embedding": lambda table, ids: functional.embedding(ids, table),
    "bag": lambda table, ids: functional.embedding_bag(ids[None], table),
    "offsets": lambda table, ids: functional.embedding_bag(torch.arange(3), table, ids),
    "gather": lambda table, ids: table.gather(0, ids[None]),
    "select": lambda table, ids: table.index_select(0, ids),
    "scatter": lambda table, ids: table.scatter(0, ids[None], 1.0),
    "labels": lambda table, ids: functional.cross_entropy(table.t(), ids),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_position_out_of_range_is_an_error(name):
    function, table, ids = compiled(LOOKUPS[name]), torch.randn(4, 2), torch.tensor([0, 2])
    assert_alike([function(table, ids)], [LOOKUPS[name](table, ids)])
    for bad in (4, -1):
        with pytest.raises(IndexError):
            function(table, torch.tensor([0, bad]))


def test_autocast_and_checkpointing():
    class Net(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return torch.utils.checkpoint.checkpoint(self[0], x, use_reentrant=False).tanh()

    assert_matches(Net(nn.Linear(8, 8)), [torch.randn(4, 8)], tolerance=0.02)
