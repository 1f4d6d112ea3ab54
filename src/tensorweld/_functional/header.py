"""The C header of an exported function, and which names C and C++ allow."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

from tensorweld._core import dtypes
from tensorweld._core.errors import InputError
from tensorweld._core.index import Symbol, substitute
from tensorweld._graph.node import Type

_WORDS = """alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char class
co_await co_return co_yield compl complex concept const const_cast consteval constexpr constinit
continue decltype default delete do double dynamic_cast else enum errno explicit export extern false
float for friend goto if inline int linux long main mutable namespace new noexcept not not_eq
nullptr offsetof operator or or_eq private protected public register reinterpret_cast requires
restrict return short signed sizeof static static_assert static_cast std stderr stdin stdout struct
switch template this thread_local throw true try typedef typeid typename typeof union unix unsigned
using virtual void volatile while xor xor_eq"""
_RESERVED = frozenset(_WORDS.split())
# What generated code may call. A function of such a name would be called in its place.
_LIBRARY = {*dir(math), "nearbyint", "rint", "fmax", "fmin", "memcpy", "memmove", "memset"}
_LIBRARY -= {"dist", "comb", "perm", "prod", "e", "pi", "tau", "inf"}
_C_TYPES = {"bool": "bool", "float32": "float", "float64": "double"}


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise InputError(
            f"export: the file's name is also the function's, and C does not allow {name!r}; "
            "use letters, digits and underscores, starting with a letter"
        )
    if name in _RESERVED or name.endswith("_t") or {name, name.removesuffix("f")} & _LIBRARY:
        raise InputError(f"export: {name!r} already has a meaning in C or C++; choose another name")


def _identifiers(titles: Iterable[str]) -> list[str]:
    """Distinct, and in lower case, since capitals may be macros."""
    taken: dict[str, None] = {}
    for title in titles:
        name = "_".join(re.findall(r"[a-z0-9]+", title.lower()))
        name = name if name[:1].isalpha() else f"x{name}"
        while name in taken or name in _RESERVED or name.endswith("_t"):
            name += "_" if not name.endswith("_") else "2"
        taken[name] = None
    return list(taken)


def _element(type: Type) -> str:
    if dtypes.is_half(type.dtype):
        return "uint16_t"
    return _C_TYPES.get(type.dtype.name, f"{type.dtype.name}_t")


def header(
    name: str,
    symbols: Sequence[Symbol],
    inputs: Sequence[tuple[str, Type]],
    outputs: Sequence[tuple[str, Type]],
    processor: str,
) -> str:
    titles = [*(x.name for x in symbols), *(title for title, _ in (*inputs, *outputs))]
    _, *names = _identifiers(["scratch", *titles])
    sizes, names = names[: len(symbols)], names[len(symbols) :]
    renamed = {x: Symbol(size).index for x, size in zip(symbols, sizes, strict=True)}
    arrays = [
        (f"{'const ' * (n < len(inputs))}{_element(type)} *{names[n]}", type)
        for n, (_, type) in enumerate((*inputs, *outputs))
    ]
    rows = [("void *scratch", ""), *((f"size_t {size}", "") for size in sizes)]
    for declaration, type in arrays:
        shape = ", ".join(str(substitute(size, renamed)) for size in type.shape)
        rows.append((declaration, f"  /* {type.dtype.name} [{shape}] */"))
    lines = [
        f"    {declaration}{',' * (n < len(rows) - 1)}{remark}"
        for n, (declaration, remark) in enumerate(rows)
    ]
    return _TEMPLATE.format(
        name=name,
        processor=processor,
        sizes=", ".join(f"size_t {size}" for size in sizes) or "void",
        parameters="\n".join(lines),
    )


_TEMPLATE = """\
/* Compiled by tensorweld for {processor}.
 * Link with {name}.o and the C maths library. */

#ifndef TENSORWELD_{name}_H
#define TENSORWELD_{name}_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* How much scratch memory a call needs. It may hold anything, and be aligned in any way. */
size_t {name}_scratch_bytes({sizes});

/* Arrays are in row-major order, and no output may overlap another array. Threads may call this at
 * the same time, each with its own scratch.
 *
 * Returns 0 when the outputs are ready, a positive number if an index was out of range, and -1 if
 * the function is not defined for these sizes. */
int {name}(
{parameters}
);

#ifdef __cplusplus
}}
#endif

#endif
"""
