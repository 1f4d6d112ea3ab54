"""The linear algebra extension, against NumPy, torch and finite differences."""

import inspect
import os
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import array_api_strict as strict
import numpy as np
import pytest
from gpu.machines import opened

import tensorweld as tw
from tensorweld import linalg
from tensorweld.testing import check_grads

RANDOM = np.random.default_rng(0)
SQUARE, TALL, WIDE = (RANDOM.normal(size=(2, *shape)) for shape in ((3, 3), (4, 3), (2, 4)))
POSITIVE = SQUARE @ SQUARE.mT + np.eye(3)
SINGULAR = np.array([[1.0, 2, 3], [2, 4, 6], [0, 1, 5]])
ORDERS = [1, 2, np.inf, -1, -2, -np.inf]
OBLONG = [("qr", {}), ("svd", {"full_matrices": False}), ("svdvals", {}), ("pinv", {})]
TORCH_NAMES = {"axis": "dim", "keepdims": "keepdim"}

SMOOTH = [
    *((name, [POSITIVE], {}) for name in ("cholesky", "eigh", "eigvalsh")),
    *((name, [SQUARE], {}) for name in ("det", "slogdet", "inv", "svd")),
    *((name, [x], options) for name, options in OBLONG for x in (TALL, WIDE)),
    ("cholesky", [POSITIVE], {"upper": True}),
    ("solve", [SQUARE, TALL.mT], {}),
    ("solve", [SQUARE, SQUARE[0, 0]], {}),
    ("solve", [SQUARE[0], TALL.mT], {}),
    *(("matrix_norm", [TALL], {"ord": order}) for order in ["fro", "nuc", *ORDERS]),
    *(("vector_norm", [TALL], {"ord": order, "axis": (0, 2)}) for order in [3, 0.5, *ORDERS]),
    ("norm", [TALL], {"keepdims": True}),
    ("norm", [TALL], {"ord": 1, "axis": (2, 0), "keepdims": True}),
    ("norm", [TALL], {"ord": 1, "axis": 1}),
    ("cross", [TALL, SQUARE[0, 0]], {}),
    ("cross", [TALL.mT, SQUARE[0, :, :1]], {"axis": -2}),
    ("outer", [TALL[0, 0], WIDE[0, 0]], {}),
    *(("diagonal", [x], {"offset": offset}) for x in (TALL, WIDE) for offset in (-1, 0, 2)),
    ("trace", [TALL], {"offset": -1}),
    *(("matrix_power", [SQUARE, n], {}) for n in (-3, 1, 6)),
]
OTHERS = [
    *(("svd", [x], {}) for x in (TALL, WIDE)),
    ("qr", [TALL], {"mode": "complete"}),
    ("matrix_rank", [np.stack([SINGULAR, POSITIVE[0], 0 * SINGULAR])], {}),
    *((name, [TALL], {"rtol": np.array([0.6, 0.01])}) for name in ("matrix_rank", "pinv")),
    ("pinv", [SINGULAR], {}),
    ("vector_norm", [SINGULAR], {"ord": 0, "keepdims": True}),
    ("matrix_power", [SQUARE, 0], {}),
    ("matrix_power", [SINGULAR.astype(int), 3], {}),
    *((name, [np.array([[2, 1], [1, 3]], np.int8)], {}) for name in ("inv", "trace")),
    *(("diagonal", [TALL], {"offset": offset}) for offset in (-9, 9)),
    *((name, [np.ones((2, 0, 0))], {}) for name in ("det", "inv", "eigh", "svd", "pinv", "qr")),
    ("solve", [np.ones((0, 3, 3)), SQUARE[0]], {}),
]


def over(cases):
    return pytest.mark.parametrize(("name", "args", "options"), cases)


def on(device, args):
    return [tw.asarray(x, device=device) if isinstance(x, np.ndarray) else x for x in args]


def agree(found, wanted, tolerance=1e-10):
    assert getattr(found, "_fields", None) == getattr(wanted, "_fields", None)
    for y, value in zip(tw.tree.leaves(found), tw.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(np.asarray(y), value, tolerance, tolerance, strict=True)


def test_it_has_the_standards_functions_and_signatures():
    wanted = {x for x in strict.linalg.__all__ if x not in ("eig", "eigvals")}  # not in 2024.12
    assert set(linalg.__all__) == wanted | {"norm", "lstsq"}
    for name in wanted - {"matmul"}:
        ours, theirs = (inspect.signature(getattr(x, name)) for x in (linalg, strict.linalg))
        assert [
            (x.kind, x.kind == x.KEYWORD_ONLY and x.name) for x in ours.parameters.values()
        ] == [(x.kind, x.kind == x.KEYWORD_ONLY and x.name) for x in theirs.parameters.values()]
    assert tw.ones(1).__array_namespace__().linalg is linalg


@over(SMOOTH + OTHERS)
@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.thorough)])
def test_values_are_numpys(name, args, options, device):
    found = getattr(linalg, name)(*on(device, args), **options)
    agree(found, getattr(np.linalg, name)(*args, **options))


def of_arrays(name, args, options):
    """The function of its arrays alone, and those arrays."""
    count = sum(isinstance(x, np.ndarray) for x in args)
    return lambda *xs: getattr(linalg, name)(*xs, *args[count:], **options), args[:count]


@over(SMOOTH)
@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_derivatives(name, args, options, order):
    f, arrays = of_arrays(name, args, options)
    check_grads(f, on("reference", arrays), order=order)


@over(SMOOTH)
def test_gradients_are_torchs(name, args, options):
    torch = pytest.importorskip("torch")
    f, arrays = of_arrays(name, args, options)
    renamed = {TORCH_NAMES.get(key, key): value for key, value in options.items()}

    def theirs(*xs):
        if name == "trace":  # which torch has only for one matrix
            return torch.linalg.diagonal(*xs, **options).sum(-1)
        xs = torch.broadcast_tensors(*xs) if name == "cross" else xs
        return getattr(torch.linalg, name, torch.outer)(*xs, *args[len(xs) :], **renamed)

    def loss(results, convert):
        """Of squares, since the signs of eigenvectors and singular vectors are free."""
        parts = results if isinstance(results, tuple) else [results]
        random = np.random.default_rng(1)
        return sum((y**2 * convert(np.asarray(random.normal(size=y.shape)))).sum() for y in parts)

    given = [torch.tensor(x, requires_grad=True) for x in arrays]
    wanted = torch.autograd.grad(loss(theirs(*given), torch.tensor), given)
    found = tw.grad(lambda xs: loss(f(*xs), np.asarray))(on("reference", arrays))
    agree(found, [x.numpy() for x in wanted], 1e-8)


@over(SMOOTH[:19])
def test_vmap_of_each_argument(name, args, options):
    f, arrays = of_arrays(name, args, options)
    for n, x in enumerate(arrays):
        axes = [0 if other == n else None for other in range(len(arrays))]
        given = on("reference", [*arrays[:n], np.stack([x, 2 * x, 3 * x]), *arrays[n + 1 :]])
        last = tw.tree.map(lambda y: y[2], tw.vmap(f, tuple(axes))(*given))
        agree(last, getattr(np.linalg, name)(*arrays[:n], 3 * x, *arrays[n + 1 :], **options))


@pytest.mark.parametrize("f", [linalg.svd, partial(linalg.qr, mode="complete")])
def test_derivatives_of_a_completed_basis(f):
    def projections(x):
        basis = f(x)[0]
        return basis[:, :2], basis[:, 2:] @ basis[:, 2:].mT

    check_grads(projections, on("reference", [WIDE[0].T]), order=2)


def test_derivatives_at_special_points():
    singular, zeros, identity = on("reference", [SINGULAR, np.zeros(3), np.eye(3)])
    check_grads(linalg.det, [singular], order=1)
    agree(tw.grad(linalg.vector_norm)(zeros), np.zeros(3))
    agree(tw.grad(lambda x: linalg.eigh(x).eigenvalues.sum())(identity), np.eye(3))
    agree(tw.grad(lambda x: linalg.svd(x).S.sum())(identity), np.eye(3))
    check_grads(lambda x: linalg.pinv(x @ WIDE[0], rtol=1e-9), on("reference", [TALL[0, :, :2]]))


def test_lstsq():
    for b in (TALL[1], TALL[1, :, 0]):
        found = linalg.lstsq(*on("reference", [TALL[0], b]))
        for y, value in zip(found, np.linalg.lstsq(TALL[0], b), strict=True):
            np.testing.assert_allclose(y, value, atol=1e-12)
            assert y.shape == np.shape(value)


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("inv", SINGULAR),
        ("cholesky", -np.eye(3)),
        *((name, np.diag([1, np.inf, 1])) for name in ("svd", "pinv", "qr")),
        *((name, np.diag([1, np.nan, 1])) for name in ("eigh", "det", "slogdet")),
    ],
)
def test_a_bad_matrix_spoils_only_itself(name, bad):
    found = getattr(linalg, name)(*on("reference", [np.stack([bad, POSITIVE[0]])]))
    assert all(tw.isnan(y[0]).all() for y in tw.tree.leaves(found))
    agree(tw.tree.map(lambda y: y[1], found), getattr(np.linalg, name)(POSITIVE[0]))


def test_half_floats_are_computed_in_float32():
    x = POSITIVE.astype(np.float16)
    wanted = np.linalg.inv(x.astype(np.float32)).astype(np.float16)
    agree(linalg.inv(*on("reference", [x])), wanted)


def test_a_factorisation_outside_transforms_runs_once(monkeypatch):
    u, s, _ = linalg.svd(TALL)
    monkeypatch.setattr(np, "isfinite", None)  # which each run begins with
    assert np.asarray(u).shape == (2, 4, 4) and np.asarray(s).shape == (2, 3)


@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.thorough)])
def test_run_time_sizes(device):
    def total(x):
        u, s, vh = linalg.svd(x)
        parts = linalg.qr(x).R, linalg.pinv(x), linalg.trace(x, offset=1), s, u[:, 0], vh[0]
        return sum((y**4).sum() for y in (*parts, linalg.matrix_norm(x, ord=1)))

    f = tw.jit(tw.value_and_grad(total), dynamic_axes={"x": {0: "m", 1: "n"}}, device=device)
    for x in (TALL[0], WIDE[0]):
        agree(f(x), tw.tree.map(np.asarray, tw.value_and_grad(total)(*on("reference", [x]))), 1e-8)


@pytest.mark.parametrize(
    "kind", ["cpu", "webgpu", pytest.param("shim", marks=pytest.mark.thorough)]
)
def test_a_compiled_gradient(kind):
    def f(x, y):
        return y @ linalg.solve(x, y) + tw.log(linalg.diagonal(linalg.cholesky(x))).sum()

    x, y = POSITIVE[0].astype(np.float32), SQUARE[0, 0].astype(np.float32)
    solved = np.linalg.solve(x, y)
    found = tw.jit(tw.grad(f), device=kind if kind == "cpu" else opened(kind))(x, y)
    agree(found, np.linalg.inv(x) / 2 - np.outer(solved, solved), 1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: linalg.inv(TALL), tw.ShapeError, r"inv takes square matrices, not f64\[2, 4, 3\]"),
        (lambda: linalg.svd(np.ones(3)), tw.ShapeError, "svd takes a matrix"),
        (lambda: linalg.solve(SQUARE, TALL), tw.ShapeError, "needs a vector of 3"),
        (lambda: linalg.solve(SQUARE, 1.0), tw.ShapeError, "needs a vector of 3"),
        (lambda: linalg.qr(TALL, mode="r"), tw.InputError, "mode must be"),
        (lambda: linalg.matrix_norm(TALL, ord=3), tw.InputError, "ord must be"),
        (lambda: linalg.vector_norm(TALL, ord="fro"), tw.InputError, "ord must be a number"),
        (lambda: linalg.norm(TALL, 2), tw.ShapeError, "one axis or two"),
        (lambda: linalg.pinv(TALL[0], rtol=np.ones(2)), tw.ShapeError, "rtol"),
        (lambda: linalg.cross(WIDE, WIDE), tw.ShapeError, "not 3"),
        (lambda: linalg.outer(TALL, TALL), tw.ShapeError, "two vectors"),
        (lambda: linalg.matrix_power(SQUARE, 0.5), tw.DTypeError, "must be an integer"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


SCIKIT_LEARN = """
import sys

import numpy as np
import sklearn
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

import tensorweld as tw

random = np.random.default_rng(0)
x, y = random.normal(size=(40, 6)) * np.arange(1, 7), random.normal(size=40)
randomized = {"svd_solver": "randomized", "power_iteration_normalizer": "QR", "random_state": 0}
for model, method, learnt in [
    (PCA(3, svd_solver="full"), "transform", "components_"),
    (PCA(3, **randomized), "transform", "explained_variance_"),
    (Ridge(solver="svd"), "predict", "coef_"),
]:
    theirs = sklearn.clone(model).fit(x, y)
    wanted = [getattr(theirs, method)(x), getattr(theirs, learnt), theirs.score(x, y)]
    with sklearn.config_context(array_api_dispatch=True):
        ours = [tw.asarray(z, device=sys.argv[1]) for z in (x, y)]
        model.fit(*ours)
        found = [getattr(model, method)(ours[0]), getattr(model, learnt), model.score(*ours)]
    assert isinstance(found[0], tw.Tensor) and isinstance(found[1], tw.Tensor)
    for first, second in zip(found, wanted):
        np.testing.assert_allclose(np.asarray(first), second, atol=1e-9)
"""


@pytest.mark.skipif(not find_spec("sklearn"), reason="scikit-learn is not installed")
@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.thorough)])
def test_scikit_learn_runs_on_tensors(device):
    """In a process of its own, since SciPy reads the variable when it is imported."""
    command = [sys.executable, "-c", SCIKIT_LEARN, device]
    environment = os.environ | {"SCIPY_ARRAY_API": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
