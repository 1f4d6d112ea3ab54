"""The kernel IR as LLVM assembly."""

from __future__ import annotations

import struct
import sys
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tensorweld._backends.cpu.host import Processor
from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType
from tensorweld._loops.ir import Cell, For, Function, If, Instruction, Register, Statement
from tensorweld._schedule.target import DOTS
from tensorweld._stages.expression import Buffer

# Each gives the instruction for floats, for signed integers and for the rest.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "", ""),
    "quotient": ("", "sdiv", "udiv"),
    "modulo": ("frem", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {name: name for name in ("sqrt", "floor", "ceil", "trunc")}
_INTRINSICS |= {"abs": "fabs", "fma": "fmuladd", "count_bits": "ctpop"}
_INTRINSICS["round"] = "nearbyint"  # before SSE4 it is a call, and few C libraries have roundeven


# For each dot product, the elements of its operands and its intrinsics for 4, 8 and 16 lanes.
_WIDTHS = (128, 256, 512)
_DOTS = {
    "dot_int16": ("i16", ["x86.sse2.pmadd.wd", "x86.avx2.pmadd.wd", "x86.avx512.pmaddw.d.512"]),
    "dot_int8": ("i8", ["aarch64.neon.sdot.v4i32.v16i8"]),
    "dot_uint8_int8": ("i8", [f"x86.avx512.vpdpbusd.{bits}" for bits in _WIDTHS]),
    "dot_bfloat16": ("bfloat", [f"x86.avx512bf16.dpbf16ps.{bits}" for bits in _WIDTHS]),
}
_PAIRS = ["ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"]


def _element(dtype: DType) -> str:
    if dtype == dtypes.bool_:
        return "i1"
    if dtypes.is_float(dtype) and dtype.itemsize > 2:
        return "float" if dtype.itemsize == 4 else "double"
    return f"i{8 * dtype.itemsize}"


def _type(dtype: DType, lanes: int) -> str:
    return _element(dtype) if lanes == 1 else f"<{lanes} x {_element(dtype)}>"


def _intrinsic(name: str, result: Register) -> str:
    vector = f"v{result.lanes}" if result.lanes > 1 else ""
    kind = "f" if dtypes.is_float(result.dtype) else "i"
    return f"llvm.{name}.{vector}{kind}{8 * result.dtype.itemsize}"


def _in_memory(dtype: DType) -> DType:
    return dtypes.uint8 if dtype == dtypes.bool_ else dtype


def _literal(dtype: DType, bits: bytes) -> str:
    if dtype == dtypes.bool_:
        return "true" if any(bits) else "false"
    if _element(dtype).startswith("i"):
        return str(int.from_bytes(bits, sys.byteorder, signed=True))
    return "0x" + struct.pack(">d", np.frombuffer(bits, dtype)[0]).hex()


Word = int | str  # of a table: a number, or the name of a function


class Assembly(NamedTuple):
    """A function, from its parameters on, and what its module must declare."""

    text: str
    declarations: tuple[str, ...]


def render(function: Function) -> Assembly:
    renderer = _Renderer(function)
    return Assembly(renderer.text(), tuple(renderer.declarations))


class Module:
    """Collects functions. Those with the same code share one definition."""

    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self.declarations: dict[str, None] = {}
        self._names: dict[str, str] = {}
        self.sources: dict[str, str] = {}

    def add(self, assembly: Assembly, name: str, exported: bool = False) -> str:
        """Define a function, and give the name under which it can be called."""
        text = assembly.text
        if exported or text not in self._names:
            self._names[text] = name
            self.sources[name] = f"define {'' if exported else 'internal '}i64 @{name}{text}"
            self.declarations |= dict.fromkeys(assembly.declarations)
        return self._names[text]

    def add_table(self, name: str, words: Sequence[Word]) -> None:
        listed = (
            f"i64 ptrtoint (ptr @{x} to i64)" if isinstance(x, str) else f"i64 {x}" for x in words
        )
        self.sources[name] = (
            f"@{name} = internal constant [{len(words)} x i64] [{', '.join(listed)}]"
        )

    def text(self) -> str:
        width = 8 * self.processor.target(1).vector_bytes
        attributes = f'noinline nounwind "prefer-vector-width"="{width}" "no-builtins"'
        if self.processor.is_x86:
            attributes += f' "min-legal-vector-width"="{width}"'
            # Windows probes with its own __chkstk; LLVM would call a function of this name.
            if "windows" not in self.processor.triple:
                attributes += ' "probe-stack"="inline-asm"'
        parts = [*self.sources.values(), *self.declarations, f"attributes #0 = {{ {attributes} }}"]
        if "windows" in self.processor.triple:  # code with floats names it, and no DLL exports it
            parts.append("@_fltused = global i32 0")
        return "\n".join([f'target triple = "{self.processor.triple}"', *parts])


class _Renderer:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.declarations: dict[str, None] = {}
        self.names: dict[object, str] = {}
        self.lines: list[str] = []
        self.ends: list[str] = []  # of the loops that are open
        self.count = 0

    def text(self) -> str:
        function, parameters = self.function, []
        for n, buffer in enumerate(function.buffers):
            self.names[buffer] = f"%buffer{n}"
            parameters.append(f"ptr noalias %buffer{n}")
        for n, register in enumerate(function.arguments.values()):
            self.names[register] = f"%argument{n}"
            parameters.append(f"i64 %argument{n}")
        for cell in function.cells:
            self.names[cell] = self.assign(f"alloca {_type(cell.dtype, cell.lanes)}")
        self.statements(function.body)
        return "\n".join([f"({', '.join(parameters)}) #0 {{", *self.lines, "  ret i64 0", "}"])

    def fresh(self, prefix: str) -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def assign(self, expression: str) -> str:
        name = self.fresh("%v")
        self.lines.append(f"  {name} = {expression}")
        return name

    def typed(self, *registers: Register) -> str:
        return ", ".join(f"{_type(x.dtype, x.lanes)} {self.names[x]}" for x in registers)

    def statements(self, body: Iterable[Statement]) -> None:
        for statement in body:
            if isinstance(statement, For):
                self.loop(statement)
            elif isinstance(statement, If):
                then, end = self.fresh("then"), self.fresh("end")
                test = self.typed(statement.condition)
                self.lines += [f"  br {test}, label %{then}, label %{end}", f"{then}:"]
                self.statements(statement.body)
                self.lines += [f"  br label %{end}", f"{end}:"]
            else:
                self.names[statement.result] = self.instruction(statement)

    def loop(self, loop: For) -> None:
        before, head, body, latch, end = map(self.fresh, ("before", "head", "body", "latch", "end"))
        self.lines += [f"  br label %{before}", f"{before}:", f"  br label %{head}", f"{head}:"]
        counter = self.assign(
            f"phi i64 [{self.names[loop.start]}, %{before}], [%{head}.next, %{latch}]"
        )
        self.names[loop.counter] = counter
        going = self.assign(f"icmp slt i64 {counter}, {self.names[loop.stop]}")
        self.lines += [f"  br i1 {going}, label %{body}, label %{end}", f"{body}:"]
        self.ends.append(end)
        self.statements(loop.body)
        self.ends.pop()
        self.lines += [
            f"  br label %{latch}",
            f"{latch}:",
            f"  %{head}.next = add nsw i64 {counter}, 1",
        ]
        hint = f", !llvm.loop !{self.unrolling(loop.unrolled)}" if loop.unrolled > 1 else ""
        self.lines += [f"  br label %{head}{hint}", f"{end}:"]

    def unrolling(self, count: int) -> int:
        """The number of the metadata that asks for a loop to be unrolled `count` times."""
        request = f'!{{!"llvm.loop.unroll.count", i32 {count}}}'
        self.declarations[f"!{count} = distinct !{{!{count}, {request}}}"] = None
        return count

    def instruction(self, instruction: Instruction) -> str:
        result, opcode, operands, detail = instruction
        if result is None:
            self.lines.append("  " + getattr(self, f"effect_{opcode}")(detail, *operands))
            return ""
        if opcode in _BINARY:
            x, y = operands
            name = _BINARY[opcode][{"f": 0, "i": 1}.get(dtypes.kind(x.dtype), 2)]
            return self.assign(f"{name} {self.typed(x)}, {self.names[y]}")
        if opcode in _INTRINSICS:
            return self.external(_intrinsic(_INTRINSICS[opcode], result), result, operands)
        return getattr(self, f"value_{opcode}")(result, detail, *operands)  # type: ignore[no-any-return]

    def external(self, name: str, result: Register, operands: Iterable[Register]) -> str:
        returned = _type(result.dtype, result.lanes)
        types = ", ".join(_type(x.dtype, x.lanes) for x in operands)
        self.declarations[f"declare {returned} @{name}({types}) nounwind"] = None
        return self.assign(f"call {returned} @{name}({self.typed(*operands)})")

    def address(self, buffer: Buffer, offset: Register) -> str:
        element = _element(_in_memory(buffer.dtype))
        return self.assign(
            f"getelementptr {element}, ptr {self.names[buffer]}, {self.typed(offset)}"
        )

    def value_constant(self, result: Register, bits: bytes) -> str:
        return _literal(result.dtype, bits)

    def value_negative(self, result: Register, _: None, x: Register) -> str:
        return self.assign(f"fneg {self.typed(x)}")

    def value_where(self, result: Register, _: None, *operands: Register) -> str:
        return self.fenced(result, self.assign(f"select {self.typed(*operands)}"))

    def fenced(self, result: Register, name: str) -> str:
        """Hide from LLVM where a float came from, which costs no instruction.

        It takes a choice of a choice for a maximum of a maximum, and drops one although they
        differ for NaN. Half floats are chosen as integers, and so are hidden after their bitcast.
        """
        if _element(result.dtype).startswith("i"):
            return name
        fence = _intrinsic("arithmetic.fence", result)
        kind = _type(result.dtype, result.lanes)
        self.declarations[f"declare {kind} @{fence}({kind})"] = None
        return self.assign(f"call {kind} @{fence}({kind} {name})")

    def value_dot(self, result: Register, kind: str, total: Register, *words: Register) -> str:
        (element, names), whole = _DOTS[kind], _type(result.dtype, result.lanes)
        narrow = f"<{result.lanes * DOTS[kind].terms} x {element}>"
        operands = [(narrow, self.assign(f"bitcast {self.typed(x)} to {narrow}")) for x in words]
        adds = kind != "dot_int16"  # LLVM joins that one with its addition, where a processor can
        operands = [(whole, self.names[total])] * adds + operands
        callee = f"{whole} @llvm.{names[_WIDTHS.index(32 * result.lanes)]}"
        self.declarations[f"declare {callee}({', '.join(x for x, _ in operands)})"] = None
        found = self.assign(f"call {callee}({', '.join(map(' '.join, operands))})")
        return found if adds else self.assign(f"add {self.typed(total)}, {found}")

    def value_dot_pairs(self, result: Register, _: None, *words: Register) -> str:
        narrow, whole = f"<{2 * result.lanes} x i8>", _type(result.dtype, result.lanes)
        x, y = (self.assign(f"bitcast {self.typed(x)} to {narrow}") for x in words)
        callee = f"{whole} @llvm.x86.{_PAIRS[_WIDTHS.index(16 * result.lanes)]}"
        self.declarations[f"declare {callee}({narrow}, {narrow})"] = None
        return self.assign(f"call {callee}({narrow} {x}, {narrow} {y})")

    def value_widen(self, result: Register, _: None, x: Register) -> str:
        halves = "half" if x.lanes == 1 else f"<{x.lanes} x half>"
        name = self.assign(f"bitcast {self.typed(x)} to {halves}")
        return self.assign(f"fpext {halves} {name} to {_type(result.dtype, result.lanes)}")

    def value_library(self, result: Register, name: str, *operands: Register) -> str:
        return self.external(name + "f" * (result.dtype == dtypes.float32), result, operands)

    def value_bitcast(self, result: Register, _: None, x: Register) -> str:
        name = self.assign(f"bitcast {self.typed(x)} to {_type(result.dtype, result.lanes)}")
        return self.fenced(result, name)

    def value_convert(self, result: Register, _: None, x: Register) -> str:
        source, target = dtypes.kind(x.dtype), dtypes.kind(result.dtype)
        growth = result.dtype.itemsize - x.dtype.itemsize + (source == "b")
        if source == "f":
            name = {"i": "fptosi", "u": "fptoui"}.get(target, "fpext" if growth > 0 else "fptrunc")
        elif target == "f":
            name = "sitofp" if source == "i" else "uitofp"
        elif growth > 0:
            name = "sext" if source == "i" else "zext"
        else:
            name = "trunc" if growth else "bitcast"
        return self.assign(f"{name} {self.typed(x)} to {_type(result.dtype, result.lanes)}")

    def value_splat(self, result: Register, _: None, x: Register) -> str:
        vector = _type(result.dtype, result.lanes)
        if not self.names[x].startswith("%"):
            return f"splat ({self.typed(x)})"
        first = self.assign(f"insertelement {vector} poison, {self.typed(x)}, i32 0")
        mask = f"<{result.lanes} x i32> zeroinitializer"
        return self.assign(f"shufflevector {vector} {first}, {vector} poison, {mask}")

    def value_assemble(self, result: Register, _: None, *scalars: Register) -> str:
        vector, name = _type(result.dtype, result.lanes), "poison"
        for n, scalar in enumerate(scalars):
            name = self.assign(f"insertelement {vector} {name}, {self.typed(scalar)}, i32 {n}")
        return name

    def value_extract(self, result: Register, position: int, x: Register) -> str:
        return self.assign(f"extractelement {self.typed(x)}, i32 {position}")

    def value_shuffle(self, result: Register, positions: tuple[int, ...], *pair: Register) -> str:
        mask = f"<{result.lanes} x i32> <{', '.join(f'i32 {n}' for n in positions)}>"
        return self.assign(f"shufflevector {self.typed(*pair)}, {mask}")

    def value_permute(self, result: Register, is_native: bool, x: Register, order: Register) -> str:
        if is_native:
            return self.external("llvm.x86.avx2.permd", result, (x, order))
        vector, name = _type(result.dtype, result.lanes), "poison"
        for n in range(result.lanes):
            position = self.assign(f"extractelement {self.typed(order)}, i32 {n}")
            element = self.assign(f"extractelement {self.typed(x)}, i32 {position}")
            name = self.assign(
                f"insertelement {vector} {name}, {_element(x.dtype)} {element}, i32 {n}"
            )
        return name

    def value_row(self, result: Register, table: bytes, number: Register) -> str:
        name, vector = f"@table{zlib.crc32(table)}", _type(result.dtype, result.lanes)
        text = "\\" + table.hex("\\")
        self.declarations[f'{name} = internal constant [{len(table)} x i8] c"{text}", align 64'] = (
            None
        )
        address = self.assign(f"getelementptr {vector}, ptr {name}, {self.typed(number)}")
        return self.assign(f"load {vector}, ptr {address}")

    def effect_leave(self, _: None) -> str:
        return f"br label %{self.ends[-1]}\n{self.fresh('unreached')}:"

    def value_mask(self, result: Register, _: None, x: Register) -> str:
        bits = self.assign(f"bitcast {self.typed(x)} to i{x.lanes}")
        return self.assign(f"zext i{x.lanes} {bits} to i64")

    def value_load(self, result: Register, buffer: Buffer, offset: Register) -> str:
        stored = _type(_in_memory(buffer.dtype), result.lanes)
        address = self.address(buffer, offset)
        name = self.assign(f"load {stored}, ptr {address}, align {buffer.dtype.itemsize}")
        if buffer.dtype == dtypes.bool_:
            return self.assign(f"icmp ne {stored} {name}, zeroinitializer")
        return name

    def effect_store(self, buffer: Buffer, offset: Register, value: Register) -> str:
        stored, name = _type(_in_memory(buffer.dtype), value.lanes), self.names[value]
        if buffer.dtype == dtypes.bool_:
            name = self.assign(f"zext {self.typed(value)} to {stored}")
        address = self.address(buffer, offset)
        return f"store {stored} {name}, ptr {address}, align {buffer.dtype.itemsize}"

    def effect_prefetch(self, buffer: Buffer, offset: Register) -> str:
        self.declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
        return (
            f"call void @llvm.prefetch.p0(ptr {self.address(buffer, offset)}, i32 0, i32 3, i32 1)"
        )

    def value_get(self, result: Register, cell: Cell) -> str:
        kind = "load volatile" if cell.in_memory else "load"
        return self.assign(f"{kind} {_type(result.dtype, result.lanes)}, ptr {self.names[cell]}")

    def effect_set(self, cell: Cell, value: Register) -> str:
        kind = "store volatile" if cell.in_memory else "store"
        return f"{kind} {self.typed(value)}, ptr {self.names[cell]}"

    # The rest serve the driver, which handles addresses as integers.

    def pointer(self, address: Register) -> str:
        return self.assign(f"inttoptr {self.typed(address)} to ptr")

    def value_peek(self, result: Register, _: None, address: Register) -> str:
        return self.assign(f"load {_element(result.dtype)}, ptr {self.pointer(address)}")

    def value_locate(self, result: Register, buffer: Buffer) -> str:
        return self.assign(f"ptrtoint ptr {self.names[buffer]} to i64")

    def value_global(self, result: Register, name: str) -> str:
        return self.assign(f"ptrtoint ptr @{name} to i64")

    def passed(self, pointers: int, operands: Sequence[Register]) -> str:
        """So many of the first are `pointers`."""
        return ", ".join(
            f"ptr {self.pointer(x)}" if n < pointers else self.typed(x)
            for n, x in enumerate(operands)
        )

    def effect_call(self, pointers: int, *operands: Register) -> str:
        """The last operand is what to call."""
        return f"call i64 {self.pointer(operands[-1])}({self.passed(pointers, operands[:-1])})"

    def value_inline(self, result: Register, callee: tuple[str, int], *operands: Register) -> str:
        name, pointers = callee
        return self.assign(f"call i64 @{name}({self.passed(pointers, operands)}) alwaysinline")

    def value_call(self, result: Register, pointers: int, *operands: Register) -> str:
        return self.assign(self.effect_call(pointers, *operands))

    def effect_return(self, _: None, value: Register) -> str:
        return f"ret {self.typed(value)}\n{self.fresh('unreached')}:"

    def value_clock(self, result: Register, _: None) -> str:
        return self.external("llvm.readcyclecounter", result, [])

    def effect_tally(self, buffer: Buffer, offset: Register, value: Register) -> str:
        return f"atomicrmw add ptr {self.address(buffer, offset)}, {self.typed(value)} monotonic"
