"""Each operation, on some of torch's own sample inputs."""

import subprocess
import sys
from pathlib import Path

import pytest
from torch_models.comparing import assert_alike, compiled, torch

functional = torch.nn.functional


def test_torchs_samples(request):
    """In a process of its own, since importing them changes torch's global settings."""
    pytest.importorskip("expecttest", reason="torch's samples import it")
    script = Path(__file__).with_name("samples.py")
    flags = ["--thorough"] * request.config.option.thorough
    done = subprocess.run([sys.executable, script, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_overloads_that_the_samples_miss():
    def function(x, ids, narrow):
        bits = ids << 2, ids >> ids % 3, ids & 6, 5 | ids, ids ^ 3, 7 % (ids + 1), ids // 2
        found = torch.bucketize(0.1, x[0].sort().values), torch.searchsorted(ids.sort().values, 3)
        scattered = x.scatter(1, ids[None] % 4, 2.0, reduce="add"), x.view(torch.int32)
        rest = x.copysign(-1), x.clone().fill_(x[0, 0]), torch.div(x, 0.3, rounding_mode="trunc")
        return *bits, *found, *scattered, *rest, torch._int_mm(narrow, narrow.t().contiguous())

    torch.manual_seed(0)
    given = torch.randn(3, 4), torch.randint(9, (5,)), torch.randint(-99, 99, (24, 8)).char()
    assert_alike(compiled(function)(*given), function(*given))


@pytest.mark.parametrize("scaled", [False, True])
def test_padding_has_no_gradient_and_passes_none_on(scaled):
    def function(table):
        return functional.embedding(torch.arange(8) % 5, table, 1, scale_grad_by_freq=scaled)

    table = torch.ones(6, 1, requires_grad=True)
    compiled(function)(table).sum().backward()
    assert table.grad[:, 0].tolist() == [2 - scaled, 0, 2 - scaled, 1, 1, 0]


def test_edges_of_values():
    def function(x, nothing):
        return 1 / x.relu(), x.sign(), x.masked_scatter(x > 9, nothing), x.clamp(0, 1), x.max(0)[1]

    given = torch.tensor([-0.0, 0.0, torch.nan, -torch.inf, 2]), torch.ones(0)
    found = compiled(function)(*given)
    torch.testing.assert_close(found, function(*given), equal_nan=True)


def test_integers_are_not_transposed_by_differentiation():
    x, weight = torch.randint(9, (1, 2, 4)), torch.randint(9, (2, 1, 3))
    with pytest.warns(UserWarning, match="aten.convolution"):
        found = compiled(lambda *given: functional.conv_transpose1d(*given), strict=False)(
            x, weight
        )
    assert torch.equal(found, functional.conv_transpose1d(x, weight))


def test_attention_of_a_row_that_sees_nothing():
    def function(x, mask):
        return functional.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], mask, enable_gqa=True)

    x, mask = torch.randn(2, 4, 5, 8, requires_grad=True), torch.ones(5, 5).tril(-1) > 0
    results = [each(x, mask) for each in (compiled(function), function)]
    assert_alike(*([y, *torch.autograd.grad(y.square().sum(), x)] for y in results))
