"""Judge the results of the programs in this folder."""

import numpy as np
from numerics.accuracy import bound_of, errors, exact, has_oracle
from numerics.running import assert_same_bits
from targets.programs import FUNCTION_CASES, exact_operations, functions, narrow_products


def check(make_case, results):
    case = make_case()
    if make_case is functions:
        given = dict(zip(case.parameters, case.arrays, strict=True))
        for (name, dtype), node, found in zip(FUNCTION_CASES, case.outputs, results, strict=True):
            if has_oracle(dtype):
                wanted = exact(name, *(given[x] for x in node.inputs))
                assert errors(found, wanted).max() <= bound_of(name, dtype), (name, dtype)
        return
    expected = case.executable("reference")(case.fresh_arrays(), case.sizes)
    for found, wanted in zip(results, expected, strict=True):
        if make_case in (exact_operations, narrow_products):
            assert_same_bits(found, wanted)
        else:
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4, strict=True)
