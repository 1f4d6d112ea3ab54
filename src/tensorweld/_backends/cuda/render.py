"""The kernel IR as CUDA C++. NVRTC has no standard headers, so it uses none."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from tensorweld._backends.gpu.render import SIGNS, Renderer
from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType
from tensorweld._loops.gpu.builder import Shader
from tensorweld._loops.ir import Cell, For, Register
from tensorweld._schedule.target import THREADS, VECTOR_BYTES
from tensorweld._stages.expression import Buffer

_PRELUDE = r"""
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef unsigned long long u64; typedef float f32; typedef double f64;
#ifdef __CUDA_ARCH__
template <class T, int N> struct alignas(sizeof(T) * N) Vector { T e[N]; };
template <int N, class T> static __device__ __forceinline__ Vector<T, N> load_vector(const T* p) {
  return *(const Vector<T, N>*)p;
}
template <int N, class T>
static __device__ __forceinline__ void store_vector(T* p, Vector<T, N> x) {
  *(Vector<T, N>*)p = x;
}
static __device__ __forceinline__ void atomic_add4(f32* p, f32 a, f32 b, f32 c, f32 d) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               :: "l"(__cvta_generic_to_global(p)), "f"(a), "f"(b), "f"(c), "f"(d));
#else
  atomicAdd(p, a), atomicAdd(p + 1, b), atomicAdd(p + 2, c), atomicAdd(p + 3, d);
#endif
}
#if __CUDA_ARCH__ >= 800
static __device__ __forceinline__ void mma_bfloat16(
    f32& c0, f32& c1, f32& c2, f32& c3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
static __device__ __forceinline__ u32 tf32(f32 x) {
  u32 rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
  return rounded;
}
static __device__ __forceinline__ void mma(
    f32& c0, f32& c1, f32& c2, f32& c3, f32 a0, f32 a1, f32 a2, f32 a3, f32 b0, f32 b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
      : "r"(tf32(a0)), "r"(tf32(a1)), "r"(tf32(a2)), "r"(tf32(a3)), "r"(tf32(b0)), "r"(tf32(b1)));
}
#endif
#endif
"""
_ATOMICS = {"add": "atomicAdd", "maximum": "atomicMax", "minimum": "atomicMin"}
_WRAPPING = ("add", "subtract", "multiply", "shift_left")
_FROM_BITS = {"f32": "__uint_as_float({})", "f64": "__longlong_as_double({})"}
_TO_BITS = {"f32": "__float_as_uint({})", "f64": "__double_as_longlong({})"}


def render(shader: Shader, name: str = "kernel") -> str:
    """It takes a pointer for each buffer, and then an int64 for each argument."""
    return _Cuda(shader).text(name)


def module(shaders: Sequence[Shader]) -> tuple[str, list[str]]:
    """Source for all the shaders, and the name of each in it. Equal ones share a kernel."""
    texts = [render(shader, "@") for shader in shaders]
    names = {text: f"kernel{n}" for n, text in enumerate(dict.fromkeys(texts))}
    kernels = [text.replace("@", name, 1) for text, name in names.items()]
    return "\n".join([_PRELUDE, *kernels]), [names[text] for text in texts]


def _type(dtype: DType) -> str:
    return "u16" if dtypes.is_half(dtype) else dtypes.short_name(dtype)


def _function(name: str, dtype: DType) -> str:
    return name + "f" * (dtype == dtypes.float32)


class _Cuda(Renderer):
    def text(self, name: str) -> str:
        shader, names = self.shader, self.names
        parameters = [self._parameter(buffer) for buffer in shader.buffers]
        arguments = list(shader.arguments.values())
        parameters += [f"i64 given{n}" for n in range(len(arguments))]
        self.lines = [
            f'extern "C" __global__ void __launch_bounds__({THREADS}, {shader.resident}) {name}(',
            f"    {', '.join(parameters)}) {{",
            *(
                f"  __shared__ __align__({VECTOR_BYTES}) {_type(x.dtype)} {names[x]}[{x.size}];"
                for x in shader.shared
            ),
            *(f"  {self.declaration(x, f'given{n}', False)};" for n, x in enumerate(arguments)),
            *(f"  {_type(cell.dtype)} {names[cell]};" for cell in shader.cells),
        ]
        self.statements(shader.body)
        return "\n".join([*self.lines, "}"])

    def _parameter(self, buffer: Buffer) -> str:
        """An array may be given twice, but not if it is written."""
        pointer, name = f"{_type(buffer.dtype)}*", self.names[buffer]
        if buffer not in self.shader.written:
            return f"const {pointer} __restrict__ {name}"
        # That promise would let loads and stores move across a barrier.
        return f"{pointer} {'__restrict__ ' * (not self.shader.has_barriers)}{name}"

    def declaration(self, register: Register, value: str, changes: bool) -> str:
        kind = _type(register.dtype) if register.lanes == 1 else "auto"
        return f"{'const ' * (not changes)}{kind} {self.names[register]} = {value}"

    def _loop(self, loop: For) -> str:
        return f'_Pragma("unroll {loop.unrolled}") {super()._loop(loop)}'

    def binary(self, opcode: str, x: Register, y: Register) -> str:
        left, right = self.names[x], self.names[y]
        if opcode == "modulo" and dtypes.is_float(x.dtype):
            return f"{_function('fmod', x.dtype)}({left}, {right})"
        if opcode in _WRAPPING and dtypes.is_integer(x.dtype):  # signed overflow is undefined
            unsigned = "(u64)" if x.dtype.itemsize == 8 else "(u32)"
            left, right = unsigned + left, unsigned + right
        return f"{left} {SIGNS[opcode]} {right}"

    def call(self, name: str, result: Register, *operands: Register) -> str:
        name = {"abs": "fabs", "round": "rint"}.get(name, name)
        return f"{_function(name, result.dtype)}({self.listed(operands)})"

    def value_library(self, result: Register, name: str, *operands: Register) -> str:
        return self.call(name, result, *operands)

    def value_negative(self, result: Register, _: None, x: Register) -> str:
        return f"-{self.names[x]}"

    def value_constant(self, result: Register, bits: bytes) -> str:
        name, value = _type(result.dtype), int.from_bytes(bits, sys.byteorder)
        return _FROM_BITS.get(name, f"({name}){{}}").format(f"{value:#x}u")

    def value_thread(self, result: Register, _: None) -> str:
        return "threadIdx.x"

    def value_group(self, result: Register, _: None) -> str:
        return "blockIdx.x"

    def value_where(self, result: Register, _: None, *operands: Register) -> str:
        return "{} ? {} : {}".format(*(self.names[x] for x in operands))

    def value_count_bits(self, result: Register, _: None, x: Register) -> str:
        size = 8 * x.dtype.itemsize
        return f"{'__popcll' if size == 64 else '__popc'}((u{size}){self.names[x]})"

    def value_bitcast(self, result: Register, _: None, x: Register) -> str:
        bits = _TO_BITS.get(_type(x.dtype), "{}").format(self.names[x])
        return _FROM_BITS.get(_type(result.dtype), "{}").format(bits)

    def value_convert(self, result: Register, _: None, x: Register) -> str:
        return f"({_type(result.dtype)}){self.names[x]}"

    def _element(self, buffer: Buffer, offset: Register) -> str:
        return f"{self.names[buffer]}[{self.names[offset]}]"

    def _word(self, buffer: Buffer, offset: Register, qualifier: str = "") -> str:
        word = _type(self.shader.atomic[buffer])
        return f"({qualifier}{word}*){self.names[buffer]} + {self.names[offset]}"

    def _address(self, buffer: Buffer, offset: Register, dtype: DType) -> str:
        return f"({_type(dtype)}*){self.names[buffer]} + {self.names[offset]}"

    def value_load(self, result: Register, buffer: Buffer, offset: Register) -> str:
        if (result.dtype, result.lanes) == (buffer.dtype, 1):
            return self._element(buffer, offset)
        vector = f"load_vector<{result.lanes}>({self._address(buffer, offset, result.dtype)})"
        return vector + ".e[0]" * (result.lanes == 1)

    def value_extract(self, result: Register, lane: int, vector: Register) -> str:
        return f"{self.names[vector]}.e[{lane}]"

    def value_exchange(self, result: Register, bit: int, x: Register) -> str:
        return f"__shfl_xor_sync(0xffffffffu, {self.names[x]}, {bit})"

    def value_watch(self, result: Register, buffer: Buffer, offset: Register) -> str:
        return f"*({self._word(buffer, offset, 'volatile ')})"

    def value_swap(
        self, result: Register, buffer: Buffer, offset: Register, *pair: Register
    ) -> str:
        found = f"atomicCAS({self._word(buffer, offset)}, {self.listed(pair)})"
        return f"{found} == {self.names[pair[0]]}"

    def effect_store(self, buffer: Buffer, offset: Register, *values: Register) -> str:
        dtype, lanes = values[0].dtype, len(values)
        if (dtype, lanes) == (buffer.dtype, 1):
            return f"{self._element(buffer, offset)} = {self.listed(values)}"
        vector = f"Vector<{_type(dtype)}, {lanes}>{{{{{self.listed(values)}}}}}"
        return f"store_vector<{lanes}>({self._address(buffer, offset, dtype)}, {vector})"

    def effect_atomic(self, detail: tuple[Buffer, str], offset: Register, *values: Register) -> str:
        address, operand = f"&{self._element(detail[0], offset)}", self.listed(values)
        if len(values) > 1:
            return f"atomic_add4({address}, {operand})"
        if (values[0].dtype, detail[1]) == (dtypes.int64, "add"):  # it is only declared unsigned
            address, operand = f"(u64*){address}", f"(u64){operand}"
        return f"{_ATOMICS[detail[1]]}({address}, {operand})"

    def effect_barrier(self, of_device: bool) -> str:
        return "__syncthreads()"

    def effect_mma(self, cells: tuple[Cell, ...], *operands: Register) -> str:
        name = "mma" if dtypes.is_float(operands[0].dtype) else "mma_bfloat16"
        return f"{name}({self.listed([*cells, *operands])})"
