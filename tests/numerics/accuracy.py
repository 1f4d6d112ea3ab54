"""Arguments, exact values and errors in ulp for the maths functions."""

import math
import zlib

import ml_dtypes
import mpmath
import numpy as np

from tensorweld import _ops as ops

# The range in which each function does most of its changing.
RANGES = {
    **dict.fromkeys(["exp", "expm1", "sigmoid", "sinh", "cosh", "tanh"], (-20, 20)),
    **dict.fromkeys(["log", "log2", "log10"], (0, 4)),
    **dict.fromkeys(["sin", "cos", "tan", "atan", "asinh", "atan2", "hypot"], (-10, 10)),
    **dict.fromkeys(["asin", "acos", "atanh"], (-1, 1)),
    "log1p": (-1, 3),
    "erf": (-4.5, 4.5),
    "acosh": (1, 4),
    "power": (0, 10),
}
BINARY = ("power", "atan2", "hypot")

# In ulp, for float32 and float64. None marks a call to the C library.
BOUNDS = {
    "exp": (1.5, 1.5),
    "expm1": (2, 2.5),
    "sigmoid": (3, 3),
    "sinh": (3, 3),
    "cosh": (2, 2),
    "tanh": (3, 3),
    "log": (1.5, 1.5),
    "log1p": (2, 2),
    "erf": (3, None),
    "log2": (0.501, None),
    "log10": (0.501, None),
    "power": (0.501, None),
    "hypot": (0.501, None),
    "sin": (1, None),
    "cos": (1, None),
}
LIBRARY_BOUND, HALF_BOUND = 4, 0.501


def bound_of(name, dtype):
    if dtype.itemsize == 2:
        return HALF_BOUND
    return BOUNDS.get(name, (None, None))[dtype == np.float64] or LIBRARY_BOUND


def op_of(name):
    return getattr(ops, name.capitalize())()


def special_values(dtype):
    info = ml_dtypes.finfo(dtype)
    sizes = [
        0,
        0.5,
        1,
        2,
        2.5,
        3,
        4,
        5,
        np.inf,
        np.nan,
        2.0**info.nmant + 1,
        2.0 ** (info.nmant + 1),
    ]
    sizes += [info.smallest_subnormal, info.smallest_normal, info.eps, info.max]
    sizes = np.array([float(x) for x in sizes])
    return np.concatenate([sizes, -sizes]).astype(dtype)


def thresholds(dtype):
    """The floats on both sides of where results overflow, go subnormal, vanish or change sign."""
    info, unsigned = np.finfo(dtype), f"u{np.dtype(dtype).itemsize}"
    logs = [
        math.log(x) for x in (info.max, info.smallest_normal, info.smallest_subnormal, info.eps)
    ]
    points = [abs(x) + n * math.log(2) for x in logs for n in range(4)]
    points += [1, math.sqrt(0.5), math.sqrt(2), math.log(2) / 2, 2.0**21, info.smallest_normal]
    points += [n * math.pi / 2 for n in (1, 2, 3, 4, 161, 322, 33_343, 1_000_000)]
    bits = np.array(points, dtype).view(unsigned)[:, None] - 8 + np.arange(17, dtype=unsigned)
    sizes = bits.ravel().view(dtype)
    return np.concatenate([sizes, -sizes])


def random_bits(generator, dtype, count):
    return generator.integers(0, 256, count * np.dtype(dtype).itemsize, np.uint8).view(dtype)


def arguments(name, dtype, count):
    """The special values, then `count` from each of several seeded distributions."""
    generator, special = np.random.default_rng(zlib.crc32(name.encode())), special_values(dtype)
    if np.dtype(dtype).itemsize == 2 and name not in BINARY:
        return [np.arange(2**16, dtype=np.uint16).view(dtype)]
    reach = 1.2 * math.log(ml_dtypes.finfo(dtype).max)

    def draws():
        signs = generator.choice([-1, 1], count)
        return [
            random_bits(generator, dtype, count),
            generator.uniform(*RANGES[name], count).astype(dtype),
            generator.uniform(-1, 1, count).astype(dtype),
            generator.uniform(-reach, reach, count).astype(dtype),
            (signs * 2 ** generator.uniform(-30, 24, count)).astype(dtype),
        ]

    with np.errstate(all="ignore"):
        if name not in BINARY:
            return [np.concatenate([special, thresholds(dtype), *draws()])]
        first, second = [np.repeat(special, len(special))], [np.tile(special, len(special))]
        if name == "power":  # results over the whole range, from bases near 1 too; whole exponents
            bases = np.exp(generator.normal(size=count) * 2 ** generator.uniform(-24, 4, count))
            first += [bases.astype(dtype), generator.uniform(-9, 9, count).astype(dtype)]
            second += [(generator.uniform(-reach, reach, count) / np.log(bases)).astype(dtype)]
            second += [generator.integers(-12, 13, count).astype(dtype)]
        return [np.concatenate([*x, *draws()]) for x in (first, second)]


def has_oracle(dtype):
    return dtype != np.float64 or np.finfo(np.longdouble).nmant > 60


def exact(name, *operands):
    """The function in a type that has at least 11 more bits."""
    wide = np.longdouble if operands[0].dtype == np.float64 else np.float64
    with np.errstate(all="ignore"):
        x, *rest = (operand.astype(wide) for operand in operands)
        if name == "sigmoid":
            return 1 / (1 + np.exp(-x))
        if name == "erf" and wide is np.longdouble:
            return np.array([_long_erf(value) for value in operands[0].tolist()])
        return type(op_of(name)).function(x, *rest)


def _long_erf(x):
    if not 1e-20 < abs(x) < 7:
        return np.sign(np.longdouble(x)) if abs(x) > 1 else x / np.sqrt(np.arctan(np.longdouble(1)))
    with mpmath.workdps(25):
        return np.longdouble(str(mpmath.erf(x)))


def errors(found, wanted):
    """In units in the last place. A wrong NaN, infinity or sign of zero is infinitely wrong."""
    info = ml_dtypes.finfo(found.dtype)
    with np.errstate(all="ignore"):
        beyond = np.ldexp(wanted.dtype.type(1), info.maxexp)  # infinity counts as the next float
        wide = found.astype(wanted.dtype)
        ours, theirs = np.clip(wide, -beyond, beyond), np.clip(wanted, -beyond, beyond)
        exponent = np.frexp(np.maximum(np.abs(theirs), float(info.smallest_normal)))[1]
        distance = np.ldexp(np.abs(ours - theirs), info.nmant + 1 - exponent).astype(float)
    wrong = (np.signbit(wide) != np.signbit(wanted)) | np.isnan(distance)
    wrong |= (np.abs(theirs) == beyond) & np.isfinite(wide)
    wrong |= (wanted == 0) & (wide != 0)
    return np.where(np.isnan(wanted) & np.isnan(wide), 0, np.where(wrong, np.inf, distance))
