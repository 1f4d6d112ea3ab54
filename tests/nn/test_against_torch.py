"""Values and gradients of compiled layers, against torch's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorweld as tw
from tensorweld import nn

torch = pytest.importorskip("torch", reason="torch is the oracle")
F = torch.nn.functional


def compare(ours, theirs, *shapes, scale=1.0, dtype=np.float32):
    """Both on random inputs: the value, and the gradients under a random cotangent."""
    random = np.random.default_rng(0)
    arrays = [(scale * random.standard_normal(shape)).astype(dtype) for shape in shapes]
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    expected = theirs(*leaves)
    cotangent = random.standard_normal(expected.shape).astype(dtype)
    gradients = torch.autograd.grad(expected, leaves, torch.tensor(cotangent).double())

    @tw.jit
    def both(arrays, cotangent):
        value, backward = tw.vjp(ours, *arrays)
        return value, *backward(cotangent)

    for found, wanted in zip(both(arrays, cotangent), [expected, *gradients], strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, dtype)
        assert_allclose(np.asarray(found), wanted.detach(), rtol=2e-4, atol=2e-5)


CONVOLUTIONS = [
    ("conv1d", (2, 3, 11), (4, 3, 3), {}),
    ("conv1d", (4, 11), (6, 2, 2), {"stride": 3, "padding": 2, "groups": 2}),
    ("conv2d", (2, 3, 7, 9), (5, 3, 3, 3), {"padding": 1}),
    ("conv2d", (2, 2, 8, 9), (3, 2, 2, 3), {"stride": (2, 1), "dilation": (1, 2)}),
    ("conv2d", (1, 4, 6, 5), (4, 1, 2, 4), {"padding": "same", "groups": 4}),
    ("conv2d", (2, 3, 9, 8), (17, 3, 4, 4), {"stride": 4, "padding": "valid"}),
    ("conv_transpose1d", (2, 3, 5), (3, 4, 3), {"stride": 2, "output_padding": 1}),
    ("conv_transpose1d", (4, 5), (4, 3, 2), {"stride": 3, "groups": 2, "dilation": 2}),
    ("conv_transpose2d", (2, 3, 4, 5), (3, 2, 3, 3), {"stride": 2, "padding": (1, 2)}),
    (
        "conv_transpose2d",
        (1, 4, 3, 3),
        (4, 1, 3, 2),
        {"stride": 3, "padding": 1, "output_padding": (2, 1), "groups": 2},
    ),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("name", "x", "weight", "options"), CONVOLUTIONS)
def test_convolution(name, x, weight, options):
    outputs = weight[1] * options.get("groups", 1) if "transpose" in name else weight[0]
    ours, theirs = getattr(nn, name), getattr(F, name)
    compare(
        lambda *xs: ours(*xs, **options), lambda *xs: theirs(*xs, **options), x, weight, outputs
    )


@pytest.mark.parametrize(
    ("name", "shape", "settings"),
    [
        ("max_pool1d", (2, 3, 11), (3, 2, 1)),
        ("max_pool2d", (2, 3, 7, 8), (2,)),
        ("max_pool2d", (3, 7, 8), ((3, 2), (2, 1), 1)),
        ("avg_pool1d", (2, 3, 11), (4,)),
        ("avg_pool2d", (2, 3, 7, 8), (3, 2, 1)),
    ],
)
def test_pooling(name, shape, settings):
    ours, theirs = getattr(nn, name), getattr(F, name)
    compare(lambda x: ours(x, *settings), lambda x: theirs(x, *settings), shape)


@pytest.mark.parametrize(
    ("mode", "scale"),
    [("nearest", (3,)), ("nearest", (2, 3)), ("linear", (4,)), ("linear", (1, 3))],
)
def test_upsampling(mode, scale):
    ours = nn.Upsample1d if len(scale) == 1 else nn.Upsample2d
    name = "bilinear" if (mode, len(scale)) == ("linear", 2) else mode
    shape = (2, 3, 4, 5)[: 2 + len(scale)]
    compare(ours(scale, mode), lambda x: F.interpolate(x, scale_factor=scale, mode=name), shape)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (nn.gelu, F.gelu),
        (lambda x: nn.gelu(x, approximate=True), lambda x: F.gelu(x, approximate="tanh")),
        (nn.silu, F.silu),
        (nn.leaky_relu, F.leaky_relu),
        (lambda x: nn.elu(x, 0.5), lambda x: F.elu(x, 0.5)),
        (nn.softplus, F.softplus),
        (nn.log_sigmoid, F.logsigmoid),
    ],
)
def test_activation_near_zero_at_zero_and_far_out(ours, theirs):
    scales = np.float32([[0], [1], [4], [200]])
    compare(lambda x: ours(x * scales), lambda x: theirs(x * torch.tensor(scales)), (4, 9))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (nn.squared_error, F.mse_loss),
        (nn.absolute_error, F.l1_loss),
        (nn.huber_loss, F.huber_loss),
        (nn.sigmoid_cross_entropy, F.binary_cross_entropy_with_logits),
    ],
)
def test_loss(ours, theirs):
    compare(ours, lambda x, y: theirs(x, y, reduction="none"), (5, 7), (5, 7), scale=2)


def test_linear():
    compare(nn.linear, F.linear, (2, 3, 7), (5, 7), 5)


def test_embedding():
    ids = np.array([[3, 0, 3], [6, 3, 1]])
    compare(lambda w: nn.embedding(ids, w), lambda w: F.embedding(torch.tensor(ids), w), (7, 5))


@pytest.mark.parametrize("last", [(9,), (4, 9)])
def test_norms(last):
    compare(nn.layer_norm, lambda x, w, b: F.layer_norm(x, last, w, b), (3, 4, 9), last, last)
    compare(nn.rms_norm, lambda x, w: F.rms_norm(x, last, w, 1e-6), (3, 4, 9), last)


def test_batch_norm_trains_tracks_and_evaluates():
    theirs = torch.nn.BatchNorm2d(3).double()
    compare(lambda x: nn.BatchNorm(3)(x), torch.nn.BatchNorm2d(3).double(), (4, 3, 5, 2))
    ours, forward = nn.BatchNorm(3), tw.jit(lambda model, x: (model(x), model))
    for x in np.random.default_rng(1).normal(2, 3, (3, 4, 3, 5, 2)).astype(np.float32):
        _, ours = forward(ours, x)
        theirs(torch.tensor(x).double())
    assert_allclose(np.asarray(ours.running_var), theirs.running_var, rtol=1e-5)
    expected = theirs.eval()(torch.tensor(x).double()).detach()
    assert_allclose(np.asarray(forward(ours.eval(), x)[0]), expected, atol=1e-5)


@pytest.mark.parametrize("kv_heads", [4, 2, 1])
def test_causal_grouped_attention(kv_heads):
    def theirs(*xs):
        return F.scaled_dot_product_attention(*xs, is_causal=True, enable_gqa=True)

    shapes = (2, 4, 7, 8), (2, kv_heads, 7, 8), (2, kv_heads, 7, 5)
    compare(lambda *xs: nn.attention(*xs, causal=True), theirs, *shapes)


def test_masked_attention():
    mask = np.random.default_rng(0).random((4, 3, 6)) < 0.6
    mask[1, 2] = False  # a query that sees nothing
    shapes = (2, 4, 3, 8), (2, 2, 6, 8), (2, 2, 6, 8)

    def theirs(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.7, enable_gqa=True)

    def ours(q, k, v, mask):
        return nn.attention(q, k, v, mask, scale=0.7)

    compare(lambda *xs: ours(*xs, mask), lambda *xs: theirs(*xs, torch.tensor(mask)), *shapes)
    compare(ours, theirs, *shapes, (2, 1, 3, 6))


def test_multi_head_attention():
    ours, theirs = (
        nn.MultiHeadAttention(12, 3),
        torch.nn.MultiheadAttention(12, 3, batch_first=True),
    )
    state = {}
    for kind in ("weight", "bias"):
        parts = [np.asarray(getattr(x, kind)) for x in (ours.q_proj, ours.k_proj, ours.v_proj)]
        state[f"in_proj_{kind}"] = torch.tensor(np.concatenate(parts))
        state[f"out_proj.{kind}"] = torch.tensor(np.asarray(getattr(ours.o_proj, kind)))
    theirs.load_state_dict(state)
    compare(ours, lambda x, y: theirs.double()(x, y, y)[0], (2, 5, 12), (2, 7, 12))


@pytest.mark.parametrize(
    ("name", "settings", "shape"),
    [
        ("Conv1d", (4, 6, 3, 2, 1, 2, 2), (2, 4, 9)),
        ("Conv2d", (4, 6, (3, 2), 2, 1, 1, 2, False), (2, 4, 5, 6)),
        ("ConvTranspose1d", (4, 6, 3, 2, 1, 1, 2, True, 2), (2, 4, 5)),
        ("ConvTranspose2d", (4, 6, 2, 2), (2, 4, 3, 3)),
        ("LayerNorm", ((4, 5), 0.1), (2, 4, 5)),
        ("RMSNorm", (5, 0.1), (2, 4, 5)),
        ("MaxPool1d", (3, 2, 1), (2, 4, 9)),
        ("AvgPool2d", (3, 2, 1), (2, 4, 5, 6)),
    ],
)
def test_modules_take_torchs_arguments_and_weights(name, settings, shape):
    theirs = getattr(torch.nn, name)(*settings)
    ours = nn.with_tensors(getattr(nn, name)(*settings), theirs.state_dict())
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    assert_allclose(np.asarray(ours(x.numpy())), theirs(x).detach(), atol=1e-5)
