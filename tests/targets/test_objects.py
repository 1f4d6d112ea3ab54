"""Everything compiles for each supported processor, and needs nothing but the C library."""

import re

import pytest
from targets.objects import object_code, source
from targets.programs import (
    CASES,
    PROCESSORS,
    exact_operations,
    functions,
    matrix_product,
    narrow_products,
    training_step,
)

from tensorweld._backends.cpu import native
from tensorweld._backends.cpu.host import Processor

# What the C libraries of Linux, macOS and Windows all export. Windows lacks hypotf.
MATHS = "sin cos tan asin acos atan atan2 asinh acosh atanh fmod floor ceil trunc nearbyint"
C_LIBRARY = {name + suffix for name in MATHS.split() for suffix in ("", "f")}
C_LIBRARY |= {"erf", "hypot", "log2", "log10", "pow", "memset", "memcpy", "memmove"}

MULTIPLY_ADD = {
    "avx512": r"vfmadd\d+ps\s.*%zmm",
    "sse2": r"\smulps\s.*%xmm",
    "windows": r"vfmadd\d+ps\s.*%ymm",
    "neon": r"fmla\s+v\d+\.4s",
    "macos": r"fmla(\.4s\s+v\d+|\s+v\d+\.4s)",
}


def symbols(code, path):
    """The names that an object file defines, and those that it needs."""
    lief = pytest.importorskip("lief")
    path.write_bytes(code)
    if code.startswith(b"\x7fELF"):
        binary = lief.ELF.parse(path)  # its symbols die with it
        found = {x.name: x.shndx != 0 for x in binary.symbols if x.name}
    elif code.startswith(b"\xcf\xfa\xed\xfe"):
        binary = lief.MachO.parse(path)
        found = {x.name.removeprefix("_"): x.numberof_sections != 0 for x in binary[0].symbols}
    else:
        binary = lief.COFF.parse(path)
        found = {x.name: x.section_idx != 0 for x in binary.symbols}
    return {x for x in found if found[x]}, {x for x in found if not found[x]}


@pytest.mark.parametrize("name", PROCESSORS)
@pytest.mark.parametrize("make_case", CASES)
@pytest.mark.thorough(but="functions|narrow|training|windows|neon")
def test_a_program_needs_only_the_c_library(make_case, name, tmp_path):
    defined, needed = symbols(object_code(make_case, name), tmp_path / "program.o")
    assert {"run", "measure"} <= defined
    assert needed <= C_LIBRARY
    assert bool(needed) == (make_case in (functions, exact_operations))


LARGE_FRAME = """
define void @large(ptr %address) #0 {
  %bytes = alloca [9000 x i8]
  store volatile ptr %bytes, ptr %address
  ret void
}
"""


@pytest.mark.parametrize(("name", "probes"), [("sse2", set()), ("windows", {"__chkstk"})])
def test_a_large_stack_frame_needs_only_what_the_system_has(name, probes, tmp_path):
    code = native.machine_code(source(matrix_product, name) + LARGE_FRAME, PROCESSORS[name])
    assert symbols(bytes(code), tmp_path / "program.o")[1] == probes


@pytest.mark.parametrize("name", PROCESSORS)
def test_the_pool_needs_nothing(name, tmp_path):
    defined, needed = symbols(object_code(None, name), tmp_path / "pool.o")
    assert {"serve", "launch"} <= defined
    assert not needed


@pytest.mark.parametrize("make_case", [*CASES, None])
def test_windows_code_has_no_unwind_tables(make_case, tmp_path):
    """Their 32-bit offsets abort the process when LLVM maps sections 4 GiB apart."""
    lief, path = pytest.importorskip("lief"), tmp_path / "code.o"
    path.write_bytes(object_code(make_case, "windows"))
    binary = lief.COFF.parse(path)
    sections = {x.name.partition("$")[0] for x in binary.sections}
    assert ".text" in sections and not sections & {".pdata", ".xdata"}


@pytest.mark.parametrize("name", PROCESSORS)
@pytest.mark.parametrize("make_case", [training_step, matrix_product])
def test_products_use_the_widest_registers(make_case, name):
    listing = native.machine_code(source(make_case, name), PROCESSORS[name], assembly=True)
    assert len(re.findall(MULTIPLY_ADD[name], listing)) >= 8


@pytest.mark.parametrize("name", PROCESSORS)
def test_the_profiler_reads_a_clock_that_needs_no_privilege(name):
    processor = PROCESSORS[name]
    text = matrix_product().assembly(processor, timed=True)
    listing = native.machine_code(text, processor, assembly=True).lower()
    assert ("cntvct_el0" if processor.is_arm else "rdtsc") in listing


AVX512 = "+avx,+avx2,+avx512f,+avx512bw,+avx512vl"
DOT_PRODUCTS = {
    "x86-64": ("", {"pmaddwd xmm"}),
    "haswell": ("+avx,+avx2", {"vpmaddwd ymm"}),
    "alderlake": ("+avx,+avx2,+avxvnni", {"vpdpbusd ymm", "vpmaddwd ymm"}),
    "skylake-avx512": (AVX512, {"vpmaddwd zmm"}),
    "znver4": (f"{AVX512},+avx512vnni,+avx512bf16", {"vpdpbusd zmm", "vdpbf16ps zmm"}),
    "sapphirerapids": (f"{AVX512},+avx512vnni,+avx512bf16,+amx-bf16", {"vpdpbusd zmm"}),
}


@pytest.mark.parametrize("name", DOT_PRODUCTS)
def test_narrow_products_use_the_dot_instructions_that_a_processor_has(name):
    features, wanted = DOT_PRODUCTS[name]
    processor = Processor("x86_64-unknown-linux-gnu", name, features)
    listing = native.machine_code(narrow_products().assembly(processor), processor, assembly=True)
    found = {" ".join(x) for x in re.findall(r"\s(v?pmaddwd|vp?dp\w+)\s.*%(.mm)\d+\n", listing)}
    assert wanted <= found
    assert any("bf16" in x for x in found) == (name == "znver4")


def test_narrow_products_use_neons_dot_instruction():
    listing = native.machine_code(source(narrow_products, "neon"), PROCESSORS["neon"], True)
    assert re.search(r"sdot\s+v\d+\.4s", listing)
