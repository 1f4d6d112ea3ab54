"""Finding the kernels of a GPU program whose floats depend on the order of its threads."""

from tensorweld._core import dtypes


def unordered_kernels(runner, sizes):
    """The formulas of those that combine into floats by an atomic or by compare-and-swap."""
    found = []
    for stretch in getattr(getattr(runner, "_current", None), "stretches", ()):
        shaders = stretch.compilation.shaders(dtypes.int32)
        for shader, kernel in zip(shaders, stretch.report(sizes).kernels, strict=True):
            # Halves are combined as float32; their atomics only flip an element's own bits.
            if any(x.dtype in (dtypes.float32, dtypes.float64) for x in shader.atomic):
                found.append(kernel.formula)
    return found
