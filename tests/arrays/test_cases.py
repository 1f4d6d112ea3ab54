"""The hard cases give their reference values on every device."""

import os

import numpy as np
import pytest
from arrays.cases import CASES
from arrays.checks import assert_same

import tensorweld as tw

nan = float("nan")
GRADIENTS = {
    "grad_singular_points": [[nan, nan], [nan, 0.25], [0, 0.25]],
    "grad_products_with_zero": [[0, 6, 0], [0, 0, 0], [], 12],
    "grad_ties_and_kinks": [[0, 0.5, 0.5], [1, 1, 1], [0.5, 1, 1], [0.5, 0.5, 0.5]],
    "grad_with_value_read_inside": [[12, 18]],
    "grad_sparse_affine_partly_frozen": [[[0, 0], [2, 0], [1, 0]], [1, 0]],
    "grad_nested_and_captured": [3, 1, 0],
    "grad_logaddexp_extremes": [[0, 0.5, 1], [0, 1, 0]],
}


class Namespace:
    """tensorweld, with arrays made on one device."""

    def __init__(self, device):
        self.device = device

    def asarray(self, values):
        return tw.asarray(values, device=self.device)

    def __getattr__(self, name):
        return getattr(tw, name)


def free_memory():
    try:
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):
        return 0


@pytest.mark.parametrize(
    ("device", "way"),
    [("reference", "usual"), ("cpu", "compiled"), ("cpu", "usual")],
    indirect=["way"],
)
@pytest.mark.parametrize("name", CASES)
def test_case(name, device):
    case, xp = CASES[name], Namespace(device)
    if case.heavy and (device == "reference" or free_memory() < 3 * 2**30):
        pytest.skip("checks the addresses of generated code, and needs 3 GB of free memory")
    if case.raises:
        with pytest.raises(case.raises):
            tw.eval(case(xp))
    elif case.grad:
        want = [np.array(values, np.float32) for values in GRADIENTS[name]]
        assert_same(tw.eval(case(xp, tw.grad)), want, case.rtol, signed_zeros=False)
    else:
        with np.errstate(all="ignore"):
            want = case(np)
        assert_same(tw.eval(case(xp)), want, case.rtol)
