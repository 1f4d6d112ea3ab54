"""`tensorweld onnx`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from typer import Argument, Option

from tensorweld import InputError
from tensorweld._files import atomic_output

from .messages import plain_warnings

if TYPE_CHECKING:
    from tensorweld.onnx import Model

_NUMPY_NAMES = {"float": "float32", "double": "float64"}


def describe_model(
    model: Annotated[Path, Argument(help="An ONNX file.")],
    size: Annotated[
        list[str] | None, Option(metavar="NAME=N", help="A free size; by default, each is 1.")
    ] = None,
    given: Annotated[
        list[str] | None,
        Option("--input", metavar="NAME=FILE", help="A .npy file; by default, data is made up."),
    ] = None,
    draw: Annotated[
        Path | None,
        Option(metavar="FILE.dot", help="Write the graph before and after, for Graphviz."),
    ] = None,
    runs: Annotated[int, Option(min=1, help="Runs to profile.")] = 5,
    threads: Annotated[int | None, Option(min=1, help="Cores to use; by default, all.")] = None,
) -> None:
    """Compile an ONNX model, and print its kernels and their times."""
    from tensorweld.onnx import load

    if draw and draw.suffix not in (".dot", ".gv"):
        raise InputError(
            f"--draw writes Graphviz source, so its file ends in .dot, not {draw.name}"
        )
    with plain_warnings():
        loaded = load(model, threads=threads)
        feeds = {name: _read(file) for name, file in _pairs("--input", given, r".+").items()}
        sizes = {name: int(n) for name, n in _pairs("--size", size, r"[0-9]{1,12}").items()}
        feeds |= _made_up(loaded, feeds, sizes)
        for name, x in feeds.items():
            print(f"input {name!r}: {x.dtype} {[*x.shape]}")
        plan = loaded.plan(feeds)
        if draw:
            with atomic_output(draw) as file:
                file.write(plan.dot().encode())
        timings = plan.profile(runs=runs)
    print(f"in all: {sum(x.seconds for x in timings) * 1e3:.3f} ms, summed over threads")


def _pairs(flag: str, texts: Sequence[str] | None, pattern: str) -> dict[str, str]:
    found = {}
    for text in texts or ():
        if not (match := re.fullmatch(rf"\s*(.+?)\s*=\s*({pattern})\s*", text)):
            raise InputError(f"{flag} takes a name, '=' and a value, not {text!r}")
        found[match[1]] = match[2]
    return found


def _read(file: str) -> Any:
    with open(file, "rb") as opened:
        try:
            return np.lib.format.read_array(opened)
        except ValueError as error:
            raise InputError(f"{file} is no .npy file of numbers ({error})") from None


def _made_up(model: Model, given: Mapping[str, Any], sizes: dict[str, int]) -> dict[str, Any]:
    """Normal floats, and otherwise zeros, which are valid as ids."""
    shapes = {
        port.name: [f"{port.name}[{n}]" if x is None else x for n, x in enumerate(port.shape)]
        for port in model.get_inputs()
        if port.shape is not None
    }
    free = [*dict.fromkeys(x for shape in shapes.values() for x in shape if isinstance(x, str))]
    if stray := sizes.keys() - free:
        raise InputError(f"the model has no free size {min(stray)!r}, but {free}")
    for name in given.keys() & shapes:
        pairs = zip(shapes[name], given[name].shape, strict=False)
        sizes = {x: now for x, now in pairs if isinstance(x, str)} | sizes
    if unset := [x for x in free if x not in sizes]:
        print(f"taking {', '.join(map(repr, unset))} to be 1; --size sets them")
    random, made = np.random.default_rng(0), {}
    for port in (port for port in model.get_inputs() if port.name not in given):
        element = port.type.removeprefix("tensor(").removesuffix(")")
        if port.name not in shapes or element == "undefined":
            raise InputError(f"the model does not describe its input {port.name!r}; use --input")
        shape = [sizes.get(x, 1) if isinstance(x, str) else x for x in shapes[port.name]]
        dtype = np.dtype(_NUMPY_NAMES.get(element, element))
        numbers = np.zeros(shape, dtype) if dtype.kind in "biu" else random.standard_normal(shape)
        made[port.name] = numbers.astype(dtype)
    return made
