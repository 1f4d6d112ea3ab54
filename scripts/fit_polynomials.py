"""Fit the polynomials of the maths functions, and print the module that holds them.

    python scripts/fit_polynomials.py > src/tensorweld/_loops/maths/coefficients.py

Needs mpmath. Each fit makes the largest relative error of the finished function as small as it can.
"""

import mpmath as mp
import numpy as np

mp.mp.dps = 50
ERF_IS_ONE = 4.0  # in float32, from 3.92 on


def minimax(basis, wanted):
    """Lawson's method: least squares, with the weight moved to where the error is largest."""
    weights, scales = np.ones(len(wanted)), np.abs(basis).max(axis=0)
    for _ in range(300):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(basis / scales * root[:, None], wanted * root)[0] / scales
        weights *= np.abs(basis @ solution - wanted) + 1e-40
        weights /= weights.max()
    return solution


def fit(function, weight, low, high, count, dtype):
    """`count` coefficients of `dtype` for `function`, and the largest error times `weight`.

    They are rounded one at a time, so that the later ones make up for the rounding.
    """
    nodes = [(1 - mp.cospi((n + 0.5) / 400)) / 2 * (high - low) + low for n in range(400)]
    values, weights = [function(x) for x in nodes], [weight(x) for x in nodes]
    basis = np.vander(np.array(nodes, float), count, True) * np.array(weights, float)[:, None]
    found = [mp.mpf(0)] * count

    def errors():
        rows = zip(nodes, values, weights, strict=True)
        return np.array([(y - mp.polyval(found[::-1], x)) * w for x, y, w in rows], float)

    for first in (0, *range(count)):
        for n, change in enumerate(minimax(basis[:, first:], errors()), first):
            found[n] += float(change)
        found[first] = mp.mpf(float(dtype(found[first])))
    return [float(x) for x in found], np.abs(errors()).max()


def fit_exp(count, dtype):
    reach = mp.log(2) / 2 * 1.001  # n comes from a rounded product
    return fit(
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: abs(r**2 / mp.expm1(r)),
        *(-reach, reach, count, dtype),
    )


def fit_log(count, dtype):
    return fit(
        lambda z: (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z,
        lambda z: z / 2,
        *(0, (3 - 2 * mp.sqrt(2)) ** 2, count, dtype),
    )


def fit_erf(count):
    return fit(
        lambda x: mp.log(mp.erfc(x)) / x + 1,
        lambda x: x * mp.erfc(x) / mp.erf(x),
        *(0, ERF_IS_ONE, count, np.float32),
    )


def fit_sin(count):
    return fit(
        lambda z: (mp.sinc(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.sinc(mp.sqrt(z)),
        *(0, (mp.pi / 2) ** 2, count, np.float64),
    )


def two_parts(value, places, dtype):
    """The first has only `places` binary places, so that small multiples of it are exact."""
    high = mp.floor(value * 2**places) / 2**places
    return float(high), float(dtype(value - high))


def listed(fitted, indent=""):
    coefficients, error = fitted
    rows = [f"    {x!r}," for x in coefficients]
    return f"\n{indent}".join([f"(  # relative error {error:.1e}", *rows, ")"])


def by_dtype(single, double):
    return f'{{\n    "float32": {single},\n    "float64": {double},\n}}'


def main():
    exp = listed(fit_exp(5, np.float32), "    "), listed(fit_exp(10, np.float64), "    ")
    log = listed(fit_log(3, np.float32), "    "), listed(fit_log(7, np.float64), "    ")
    log_of_two = two_parts(mp.log(2), 15, np.float32), two_parts(mp.log(2), 40, np.float64)
    print(f'''"""Written by scripts/fit_polynomials.py. Each polynomial P starts at its constant."""

# Each is the sum of two parts, of which the first is short.
LOG_OF_TWO = {by_dtype(*log_of_two)}
PI = {two_parts(mp.pi, 30, np.float64)}

# exp(r) = 1 + r + r² P(r)
EXP = {by_dtype(*exp)}

# 2 atanh(s) = 2s + s³ P(s²)
LOG = {by_dtype(*log)}

# log(1 - erf(x)) = x P(x) - x
ERF_IS_ONE = {ERF_IS_ONE}
ERF = {listed(fit_erf(8))}

# sin(r) = r + r³ P(r²)
SIN = {listed(fit_sin(5))}''')


if __name__ == "__main__":
    main()
