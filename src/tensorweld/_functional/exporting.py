"""`export`: a function as an object file and a C header."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorweld._control.callbacks import callbacks_in
from tensorweld._core.errors import InputError
from tensorweld._files import atomic_output
from tensorweld._functional.header import check_name, header
from tensorweld._functional.jit import Jitted, jit

# Code reaches its constants by offsets of 32 bits, and compiling takes ten times their bytes.
_MOST_STORED = 1 << 30
_OPTIONS = ("static_argnums", "static_argnames", "dynamic_axes", "passes", "fast_math", "precision")


def export(
    fun: Callable[..., Any],
    /,
    *examples: Any,
    path: str | os.PathLike[str],
    target: str | None = None,
    **options: Any,
) -> tuple[Path, Path]:
    """Compile `fun` into `path.o` and `path.h`, for a C, C++ or Rust program. Returns both paths.

    The function takes its name from `path`, runs on its caller's thread, and gives the same bits
    as `jit(fun, threads=1)`. Tensors that `fun` closes over are built in.

    Args:
        examples: arguments of the right shapes and dtypes, or `ShapeDtypeStruct`s.
        target: another processor than this one, such as "x86-64-v3" or "aarch64-linux".
        options: `jit`'s `static_argnums`, `static_argnames`, `dynamic_axes`, `passes`, `fast_math`
            and `precision`. A function that `jit` has wrapped brings its own.
    """
    from tensorweld._backends.cpu import processors
    from tensorweld._backends.cpu.export import Interface, object_code

    stem = Path(path)
    stem = stem.with_suffix("") if stem.suffix in (".o", ".h") else stem
    check_name(stem.name)
    processor = processors.named(target)
    staged, arguments, sizes = _on_one_thread(fun, options)._described(examples, {}, [])
    executable = staged.executable
    if callbacks := callbacks_in(executable.program.nodes):
        raise InputError(
            f"export: the function calls {callbacks[0].title} through pure_callback, and exported "
            "code runs without Python"
        )
    if (total := sum(x.nbytes for x in executable.stored)) > _MOST_STORED:
        raise InputError(
            f"export: the function closes over {total / 2**30:.1f} GiB, and at most "
            f"{_MOST_STORED >> 30} GiB can be built in; pass the weights as arguments"
        )
    executable.require(sizes)
    margins = [x.margin for x in executable.requirements]
    interface = Interface(stem.name, sizes, executable.stored, margins)
    code = object_code(executable.program, interface, processor)
    inputs = [(x.title, x.type) for x in arguments]
    outputs = list(zip(staged.titles, (y.type for y in executable.written), strict=True))
    text = header(stem.name, [*sizes], inputs, outputs, f"{processor.name} ({processor.triple})")
    paths = stem.with_suffix(".o"), stem.with_suffix(".h")
    with atomic_output(paths[0]) as first, atomic_output(paths[1]) as second:
        first.write(code)
        second.write(text.encode())
    return paths


def _on_one_thread(fun: Callable[..., Any], options: dict[str, Any]) -> Jitted:
    if stray := [name for name in options if name not in _OPTIONS]:
        raise InputError(f"export has no option {stray[0]!r}; it takes {', '.join(_OPTIONS)}")
    if isinstance(fun, Jitted) and options:
        raise InputError("export: give the options either to jit or to export, not to both")
    given = fun if isinstance(fun, Jitted) else jit(fun, **options)
    settings = replace(given._options, device="cpu", threads=1, tune=False)
    return Jitted(given._fun, given._convention.without_donations(), settings, "cpu")
