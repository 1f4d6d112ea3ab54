"""The kernel IR as WGSL. Narrow integers and half floats are held in 32-bit registers."""

from __future__ import annotations

import sys

from tensorweld._backends.gpu.render import SIGNS, Renderer
from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType
from tensorweld._loops.gpu.builder import Shader
from tensorweld._loops.ir import Register
from tensorweld._schedule.target import THREADS
from tensorweld._stages.expression import Buffer

# Zeros that a shader compiler cannot see. With one for all three, some pairs would cancel.
ZEROS = ("for_left", "for_right", "for_constants")

_ATOMICS = {"add": "atomicAdd", "maximum": "atomicMax", "minimum": "atomicMin", "xor": "atomicXor"}
_WRAPPING = ("add", "subtract", "multiply", "quotient", "shift_left")


def render(shader: Shader) -> str:
    """Buffer n is binding n. The last binding holds the zeros and then the arguments, as int32."""
    return _Wgsl(shader).text()


def _type(dtype: DType) -> str:
    if dtype == dtypes.bool_:
        return "bool"
    return "u32" if dtypes.is_half(dtype) else f"{dtypes.kind(dtype)}{max(8 * dtype.itemsize, 32)}"


def _narrowed(text: str, dtype: DType) -> str:
    spare = 32 - 8 * dtype.itemsize
    if spare <= 0:
        return text
    if dtypes.kind(dtype) == "i":
        return f"((({text}) << {spare}u) >> {spare}u)"
    return f"(({text}) & {256**dtype.itemsize - 1}u)"


def _sign_bit(dtype: DType) -> str:
    return "0x80000000u" if dtype == dtypes.float32 else "0x8000000000000000lu"


def _opaque(bits: str, dtype: DType, zero: str = "for_left") -> str:
    """Shader compilers reorder float arithmetic, but not through a zero that they cannot see."""
    return f"bitcast<{_type(dtype)}>({bits} ^ u{8 * dtype.itemsize}({zero}))"


class _Wgsl(Renderer):
    def text(self) -> str:
        shader, names = self.shader, self.names
        for n, buffer in enumerate(shader.buffers):
            element = "u32" if buffer.dtype.itemsize < 4 else _type(buffer.dtype)
            if buffer in shader.atomic:
                element = f"atomic<{_type(shader.atomic[buffer])}>"
            elif (width := self._width(buffer)) > 1:
                element = f"vec{width}<{element}>"
            # Buffers may share a block, which one dispatch must bind in one way throughout.
            self._bind(n, f"var<storage, read_write> {names[buffer]}: array<{element}>")
        vectors = (len(ZEROS) + len(shader.arguments) + 3) // 4
        self._bind(len(shader.buffers), f"var<uniform> sizes: array<vec4<i32>, {vectors}>")
        self.lines += [
            *(
                f"var<workgroup> {names[x]}: array<{_type(x.dtype)}, {x.size}>;"
                for x in shader.shared
            ),
            f"@compute @workgroup_size({THREADS})",
            "fn main(@builtin(local_invocation_index) thread: u32,",
            "        @builtin(workgroup_id) group: vec3<u32>,",
            "        @builtin(num_workgroups) groups: vec3<u32>) {",
            *(f"  let {name} = u32(sizes[0][{n}]);" for n, name in enumerate(ZEROS)),
        ]
        for n, register in enumerate(shader.arguments.values(), len(ZEROS)):
            self.lines.append(f"  let {names[register]} = sizes[{n // 4}][{n % 4}];")
        self.lines += [f"  var {names[cell]}: {_type(cell.dtype)};" for cell in shader.cells]
        self.statements(shader.body)
        return "\n".join([*self.lines, "}"])

    def _bind(self, number: int, declaration: str) -> None:
        self.lines.append(f"@group(0) @binding({number}) {declaration};")

    def declaration(self, register: Register, value: str, changes: bool) -> str:
        return f"{'var' if changes else 'let'} {self.names[register]} = {value}"

    def _bits(self, x: Register) -> str:
        return f"bitcast<u{8 * x.dtype.itemsize}>({self.names[x]})"

    def binary(self, opcode: str, x: Register, y: Register) -> str:
        sign, left, right = SIGNS[opcode], self.names[x], self.names[y]
        if dtypes.is_float(x.dtype):
            return self._float_binary(sign, x, y)
        if x.dtype == dtypes.bool_:
            if opcode.startswith("less"):
                return f"u32({left}) {sign} u32({right})"
            return f"{left} {'!=' if opcode == 'xor' else sign} {right}"
        if opcode == "subtract" and x.dtype.itemsize == 8:
            # llvmpipe gets `x - y <= 0` wrong in 64 bits, once unrolling has made `y` a constant.
            right = _opaque(self._bits(y), y.dtype)
        text = f"{left} {sign} {f'u32({right})' if opcode.startswith('shift') else right}"
        return _narrowed(text, x.dtype) if opcode in _WRAPPING else text

    def _float_binary(self, sign: str, x: Register, y: Register) -> str:
        left, right = _opaque(self._bits(x), x.dtype), _opaque(self._bits(y), y.dtype, "for_right")
        text = f"({left} {sign} {right})"
        if sign in "+-*/":
            return text
        # A compiler may assume that there are no NaNs, so they are found by their bits.
        top = "0xff000000u" if x.dtype == dtypes.float32 else "0xffe0000000000000lu"
        nan = " | ".join(f"(({self._bits(z)} << 1u) > {top})" for z in dict.fromkeys((x, y)))
        return f"({text} | {nan})" if sign == "!=" else f"({text} & !({nan}))"

    def call(self, name: str, result: Register, *operands: Register) -> str:
        if name == "abs":
            return f"bitcast<{_type(result.dtype)}>(({self._bits(operands[0])} << 1u) >> 1u)"
        text = f"{name}({self.listed(operands)})"
        if name in ("fma", "sqrt"):
            return text
        # Some drivers' rounding loses the sign of a zero.
        sign = f"({self._bits(operands[0])} & {_sign_bit(result.dtype)})"
        bits = f"bitcast<u{8 * result.dtype.itemsize}>({text})"
        return f"bitcast<{_type(result.dtype)}>({bits} | {sign})"

    def value_negative(self, result: Register, _: None, x: Register) -> str:
        return f"bitcast<{_type(x.dtype)}>({self._bits(x)} ^ {_sign_bit(x.dtype)})"

    def value_constant(self, result: Register, bits: bytes) -> str:
        dtype, name = result.dtype, _type(result.dtype)
        value = int.from_bytes(bits, sys.byteorder, signed=dtypes.kind(dtype) == "i")
        if dtype == dtypes.bool_:
            return "true" if value else "false"
        if name[0] == "i":
            return f"{name}({value + 1} - 1)" if value == -(2**63) else f"{name}({value})"
        text = f"{value:#x}{'l' * (dtype.itemsize == 8)}u"
        return _opaque(text, dtype, "for_constants") if name[0] == "f" else text

    def value_thread(self, result: Register, _: None) -> str:
        return "i32(thread)"

    def value_group(self, result: Register, _: None) -> str:
        return "i32(group.y * groups.x + group.x)"

    def value_where(self, result: Register, _: None, test: Register, *pair: Register) -> str:
        return f"select({self.listed([*reversed(pair), test])})"

    def value_count_bits(self, result: Register, _: None, x: Register) -> str:
        name = self.names[x]
        if x.dtype.itemsize == 8:
            text = f"countOneBits(u32({self._bits(x)})) + countOneBits(u32({self._bits(x)} >> 32u))"
        else:
            text = (
                f"countOneBits({_narrowed(f'bitcast<u32>({name})', dtypes.unsigned_like(x.dtype))})"
            )
        return f"{_type(result.dtype)}({text})"

    def value_bitcast(self, result: Register, _: None, x: Register) -> str:
        if dtypes.bool_ in (result.dtype, x.dtype):
            return self.value_convert(result, None, x)
        return _narrowed(f"bitcast<{_type(result.dtype)}>({self.names[x]})", result.dtype)

    def value_convert(self, result: Register, _: None, x: Register) -> str:
        source, target, name = _type(x.dtype), _type(result.dtype), self.names[x]
        if source == "bool":
            return f"{target}(u32({name}))"
        if source[0] in "iu" and target[0] in "iu":  # the source's sign decides how it is widened
            return _narrowed(f"bitcast<{target}>({source[0]}{target[1:]}({name}))", result.dtype)
        if source[0] == "f":
            name = _opaque(self._bits(x), x.dtype)
        return _narrowed(f"{target}({name})", result.dtype) if target != "bool" else f"bool({name})"

    def _width(self, buffer: Buffer) -> int:
        """The lanes of its array's elements. A store to a part of one may write all of it."""
        stored = self.shader.stored[buffer]
        if buffer.per_thread or buffer in self.shader.atomic or len(stored) > 1:
            return 1
        return max(stored or self.shader.loaded[buffer])

    def _element(self, buffer: Buffer, offset: Register, further: int = 0) -> str:
        place = self.names[offset] + f" + {further}" * (further > 0)
        if (width := self._width(buffer)) == 1:
            return f"{self.names[buffer]}[{place}]"
        return f"{self.names[buffer]}[u32({place}) / {width}u][u32({place}) % {width}u]"

    def _vector(self, buffer: Buffer, offset: Register) -> str:
        return f"{self.names[buffer]}[u32({self.names[offset]}) / {self._width(buffer)}u]"

    def value_load(self, result: Register, buffer: Buffer, offset: Register) -> str:
        if result.lanes == self._width(buffer) > 1:
            return self._vector(buffer, offset)
        parts = [self._element(buffer, offset, n) for n in range(result.lanes)]
        if buffer in self.shader.atomic:
            parts = [f"bitcast<{_type(result.dtype)}>(atomicLoad(&{part}))" for part in parts]
        return parts[0] if result.lanes == 1 else f"vec{result.lanes}({', '.join(parts)})"

    def value_extract(self, result: Register, lane: int, vector: Register) -> str:
        return f"{self.names[vector]}[{lane}]"

    value_watch = value_load

    def value_swap(
        self, result: Register, buffer: Buffer, offset: Register, *pair: Register
    ) -> str:
        element = self._element(buffer, offset)
        return f"atomicCompareExchangeWeak(&{element}, {self.listed(pair)}).exchanged"

    def effect_store(self, buffer: Buffer, offset: Register, *values: Register) -> str:
        if self._width(buffer) > 1:
            return f"{self._vector(buffer, offset)} = vec{len(values)}({self.listed(values)})"
        pairs = [(self._element(buffer, offset, n), self.names[x]) for n, x in enumerate(values)]
        if buffer not in self.shader.atomic:
            return "; ".join(f"{element} = {value}" for element, value in pairs)
        word = _type(self.shader.atomic[buffer])
        return "; ".join(f"atomicStore(&{x}, bitcast<{word}>({value}))" for x, value in pairs)

    def effect_atomic(self, detail: tuple[Buffer, str], offset: Register, value: Register) -> str:
        return f"{_ATOMICS[detail[1]]}(&{self._element(detail[0], offset)}, {self.names[value]})"

    def effect_barrier(self, of_device: bool) -> str:
        return "storageBarrier(); " * of_device + "workgroupBarrier()"
