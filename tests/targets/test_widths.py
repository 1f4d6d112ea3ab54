"""The schedule for each vector width, run here: LLVM splits or joins vectors to fit."""

from dataclasses import replace

import pytest
from targets.answers import check
from targets.programs import CASES

from tensorweld._backends.cpu import host
from tensorweld._backends.cpu.runner import CpuRunner


@pytest.mark.parametrize(("width", "registers"), [(16, 16), (32, 16), (64, 32)])
@pytest.mark.parametrize("make_case", CASES)
@pytest.mark.thorough(every=4, but="matrix_product-32|training_step-32")
def test_each_width_gives_the_answer(make_case, width, registers):
    case = make_case()
    target = replace(host.processor().target(2), vector_bytes=width, registers=registers)
    check(make_case, CpuRunner(case.normal(), target)(case.fresh_arrays(), case.sizes))
