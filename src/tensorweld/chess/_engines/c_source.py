"""The reference C for a description: a loop for each step, with the names that `--trace` prints."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from .._integers.description import Description, Input, Step, Stored, unpacked
from .._integers.layout import itemsize
from .._integers.programs import feature_set
from .c_programs import Translation
from .c_text import TYPES, Names, comment, indented, piece, table

_MOST_BUILT_IN = 512  # active inputs of one built-in set, on any board of 32 pieces
_HEAD = """\
/* The integers that an engine must compute with this network, as plain C99.
 *
 *     cc -O2 -o evaluate evaluate.c
 *     ./evaluate NET "4k3/8/8/8/8/8/4P3/4K2R b K - 3 40"
 *
 * It prints the same numbers as `tensorweld eval`, for the side to move. To call `load_network` and
 * `evaluate` from a program of your own, define NO_MAIN and include this file.
 */"""


def program(description: Description) -> str:
    return "\n\n".join(_Writer(description).parts()) + "\n"


def _sets(kind: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [x for part in kind["parts"] for x in _sets(part)] if "parts" in kind else [kind]


class _Writer:
    def __init__(self, description: Description) -> None:
        self.description, self.name = description, Names()
        self.translation, self.tables = Translation(description.program), dict[str, str]()

    def parts(self) -> Iterator[str]:
        description = self.description
        sets = [_sets(x.features) for x in description.inputs if x.features]
        most = max([_MOST_BUILT_IN * len(x) for x in sets] + [x.slots for x in description.inputs])
        finding, loading = self._finding(), self._loading()
        yield f"{comment(description.name)}\n{_HEAD}"
        yield f"enum {{ OUTPUTS = {description.steps[-1].width}, MOST_ACTIVE = {most} }};"
        yield from map(piece, ("board", "arithmetic", "reading"))
        yield from map(piece, dict.fromkeys(x["kind"] for kinds in sets for x in kinds))
        yield from [piece("fields")] * bool(description.program)
        yield from (*self.tables.values(), *self.translation.tables)
        yield _struct("net", "The weights. Matrices are [inputs][outputs].", self._tensors())
        yield loading
        yield _struct("at", "The last position's inputs and steps.", self._values())
        yield finding
        steps = (line for step in description.steps for line in ("", *self._step(step)))
        result = f"return {self._at(description.steps[-1].name)};"
        body = indented(["find_inputs(view);", *steps, result])
        yield f"static const int32_t *evaluate(const View *view) {{\n{body}\n}}"
        yield piece("main")

    def _at(self, name: str) -> str:
        return f"at.{self.name(name)}"

    def _net(self, name: str) -> str:
        return f"net.{self.name(name)}"

    def _rows(self, tensor: Stored) -> tuple[int, ...]:
        """A table or a matrix has two axes, and anything else one."""
        size, steps = math.prod(tensor.shape), self.description.steps
        has_rows = any(tensor.name in x.tensors[: len(x.inputs)] for x in steps)
        return (tensor.shape[0], size // tensor.shape[0]) if has_rows else (size,)

    def _tensors(self) -> Iterator[str]:
        for tensor in self.description.tensors:
            shape = "".join(f"[{size}]" for size in self._rows(tensor))
            yield self._member(tensor, shape)

    def _values(self) -> Iterator[str]:
        for given in self.description.inputs:
            yield f"{'Active' if given.slots else 'int'} {self.name(given.name)};"
        for step in self.description.steps:
            yield self._member(step, f"[{step.width}]")

    def _member(self, part: Stored | Step, shape: str) -> str:
        return f"{TYPES[part.type]} {self.name(part.name)}{shape}; /* 1 is {part.scale:.9g} */"

    def _loading(self) -> str:
        description, done, reads = self.description, 0, []
        for run in description.compressed:
            reads.append(f"read_bytes(file, bytes + {done}, {run.offset - done})")
            size = itemsize(run.type)
            reads.append(f"read_compressed(file, bytes + {run.offset}, {run.count}, {size})")
            done = run.offset + run.count * size
        reads.append(f"read_bytes(file, bytes + {done}, {description.size - done})")
        for offset, text in description.fixed:  # later bytes of a header may hold a name
            start = "".join(f"\\x{byte:02x}" for byte in bytes.fromhex(text)[:8])
            reads.append(f'!memcmp(bytes + {offset}, "{start}", {len(start) // 4})')
        copies = (line for tensor in description.tensors for line in self._copy(tensor))
        lines = [
            "unsigned char padding[64];",
            f"unsigned char *bytes = (unsigned char *)malloc({description.size});",
            'FILE *file = fopen(path, "rb");',
            "int whole = bytes && file;",
            *(f"whole = whole && {read};" for read in reads),
            "whole = whole && !read_bytes(file, padding, sizeof padding);",
            "if (file) fclose(file);",
            f"if (whole) {{\n{indented(copies)}\n}}",
            "free(bytes);",
            "return whole;",
        ]
        return f"static int load_network(const char *path) {{\n{indented(lines)}\n}}"

    def _copy(self, tensor: Stored) -> Iterator[str]:
        to, size = f"(char *){self._net(tensor.name)}", itemsize(tensor.type)
        if tensor.places:
            places = f"places_of_{self.name(tensor.name)}"
            self.tables[places] = table(f"long {places}", unpacked(tensor.places, "int64"))
            yield f"for (long n = 0; n < {math.prod(tensor.shape)}; n++)"
            yield f"    memcpy({to} + {size} * n, bytes + {tensor.offset} + {places}[n], {size});"
            return
        dims, strides = (", ".join(map(str, x or (0,))) for x in (tensor.dims, tensor.strides))
        yield f"copy_tensor({to}, bytes + {tensor.offset}, {size}, {len(tensor.dims)},"
        yield f"            (const long[]){{{dims}}}, (const long[]){{{strides}}});"

    def _finding(self) -> str:
        description = self.description
        lines = ["View other = opponents(view);"] * any(
            x.features and x.side == "ntm" for x in description.inputs
        )
        lines += ["Board board = board_of(view);"] * bool(description.program)
        lines += self.translation.lines
        lines += [line for given in description.inputs for line in self._input(given)]
        return f"static void find_inputs(const View *view) {{\n{indented(lines)}\n}}"

    def _input(self, given: Input) -> Iterator[str]:
        own, first = self._at(given.name), 0
        if given.value is not None and not given.slots:
            yield f"{own} = {self.translation.element(given.value, '0')};"
            return
        yield f"{own}.count = 0;"
        if given.value is not None:
            index = self.translation.element(given.value, "n")
            yield f"for (int n = 0; n < {given.slots}; n++)"
            yield f"    if ({index} >= 0) activate(&{own}, {index});"
        for kind in _sets(given.features) if given.features else ():
            arguments = ["&other" if given.side == "ntm" else "view"]
            if kind["kind"] == "king_buckets":
                entries = [*map(int, kind["table"])]
                name = next(
                    (x for x, y in self.tables.items() if y == table(f"int {x}", entries)), ""
                )
                name = name or f"bucket_of_king{len(self.tables) or ''}"
                self.tables[name] = table(f"int {name}", entries)
                arguments += [name, *(str(int(kind[x])) for x in ("mirrored", "merged_kings"))]
            yield f"{kind['kind']}({', '.join(arguments)}, {first}, &{own});"
            first += feature_set(kind).size

    def _step(self, step: Step) -> Iterator[str]:
        own, each = f"{self._at(step.name)}[j]", f"for (int j = 0; j < {step.width}; j++)"
        wrap = {"i16": "wrap16({})", "i32": "wrap32({})"}.get(step.type, "{}").format
        wide = "(double)" if step.type == "f64" else "(int64_t)"
        inputs = [*map(self._at, step.inputs)]
        column = f"{step.width} * {self._at(step.bucket)} + j" if step.bucket else "j"
        if step.op == "accumulate":
            biases = [f"{wide}{self._net(x)}[j]" for x in step.tensors[len(inputs) :]]
            yield f"{each} {own} = {wrap(' + '.join(biases)) if biases else 0};"
            for active, name in zip(inputs, step.tensors, strict=False):
                row = f"{self._net(name)}[{active}.index[n]][j]"
                yield f"for (int n = 0; n < {active}.count; n++)"
                yield f"    {each}\n        {own} = {wrap(f'{wide}{own} + {row}')};"
        elif step.op in ("product", "sum"):
            weight = f" * {self._net(step.tensors[0])}[i][{column}]" if step.tensors else ""
            yield f"{each} {own} = 0;"
            yield f"for (int i = 0; i < {self.description.step(step.inputs[0]).width}; i++)"
            yield f"    {each}\n        {own} = {wrap(f'{own} + {wide}{inputs[0]}[i]{weight}')};"
        elif step.op == "concat":
            start = 0
            for name, part in zip(inputs, map(self.description.step, step.inputs), strict=True):
                place = f"{self._at(step.name)}[{f'{start} + ' * bool(start)}j]"
                yield f"for (int j = 0; j < {part.width}; j++) {place} = {name}[j];"
                start += part.width
        else:
            source = self._net(step.tensors[0]) if step.op == "load" else inputs[0]
            place = f"{step.start} + j" if step.start else column
            value = _formula(step, f"{source}[{place}]", f"{inputs[-1]}[j]" if inputs else "", wide)
            may_wrap = step.op in ("add", "subtract", "multiply", "offset", "abs", "rescale")
            yield f"{each}\n    {own} = {wrap(value) if may_wrap else value};"


def _formula(step: Step, x: str, y: str, wide: str) -> str:
    signs = {"add": "+", "subtract": "-", "multiply": "*"}
    match step.op:
        case "add" | "subtract" | "multiply":
            return f"{wide}{x} {signs[step.op]} {y}"
        case "maximum" | "minimum":
            return f"{step.op[:3].upper()}({x}, {y})"
        case "abs":
            return f"MAX({x}, -{wide}{x})"
        case "clamp":
            x = x if step.low is None else f"MAX({x}, {step.low!r})"
            return x if step.high is None else f"MIN({x}, {step.high!r})"
        case "offset":
            return f"{wide}{x} + {step.by!r}"
        case "real":
            return f"{x} / {float(step.by)!r}"
        case "cut":
            return f"cut({x} * {float(step.by)!r})"
        case "rescale":
            return _rescaled(step, x)
    return x


def _rescaled(step: Step, x: str) -> str:
    if step.type == "f64":
        return f"{x} * {step.times}"
    exact = "(int64_t)((uint64_t){})" if step.bits == 64 else "wrap32((int64_t){})"
    x = exact.format(f"{x} * {step.times}") if step.times != 1 else x
    x = exact.format(f"{x} + {step.over // 2}") if step.rounding == "nearest" else x
    if step.over == 1 or step.rounding == "zero":
        return x if step.over == 1 else f"{x} / {step.over}"
    is_shift = step.over.bit_count() == 1
    return f"{x} >> {step.over.bit_length() - 1}" if is_shift else f"divide_down({x}, {step.over})"


def _struct(name: str, title: str, members: Iterator[str]) -> str:
    return f"/* {title} */\nstatic struct {{\n{indented(members)}\n}} {name};"
