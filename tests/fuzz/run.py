"""Running one case on a device, judging the result, and shrinking a case that fails."""

import contextlib
from dataclasses import replace
from functools import partial

import numpy as np

from fuzz.atomics import unordered_kernels
from fuzz.choices import drawn_choices
from fuzz.guards import guarded, guarded_buffers
from fuzz.moves import generate
from fuzz.slack import expectations, mismatches
from tensorweld import _ops as ops
from tensorweld._backends.reference import evaluate
from tensorweld._core.errors import IndexRangeError, ShapeError
from tensorweld._graph import walk
from tensorweld._graph.body import Call
from tensorweld._graph.text import to_text
from tensorweld._graph.verify import fault_in_graph
from tensorweld._runtime.executable import Executable, Options

REFUSALS = (IndexRangeError, ShapeError)
MODEL_SEEDS = 3  # in seven get the cost model's schedule, and the rest a random one


def fault_in_seed(seed, device, passes=(), large=None, deterministic=False):
    """What went wrong, in words and with the smallest graph that shows it; or None."""
    case = generate(seed, large)
    fault = partial(
        fault_in_case, device=device, seed=seed, passes=passes, deterministic=deterministic
    )
    if fault(case) is None:
        return None
    case = shrunk(case, fault)
    graph = to_text({str(position): x for position, x in enumerate(case.outputs)})
    settings = f"sizes {case.sizes}, {case.threads} threads, donations {case.donations}"
    return f"seed {seed}: {fault(case)}\n{settings}\n{graph}"


def fault_in_case(case, device, seed=0, passes=(), deterministic=False):
    """The seed decides which end of each buffer touches its guard page, and the schedule."""
    try:
        written = Executable(list(case.inputs), case.outputs, Options("reference"))
        written.require(case.sizes)
        expected = expectations(case.outputs, case.inputs, case.sizes)
    except REFUSALS as error:
        expected = error
    at_end = seed % 4 != 0
    arrays = [guarded(array, at_end) for array in case.inputs.values()]
    try:
        options = Options(device, case.threads, tuple(passes), deterministic=deterministic)
        executable = Executable(list(case.inputs), case.outputs, options, case.donations)
        if fault := fault_in_graph(executable.program.outputs):
            return fault
        keeps = device == "cpu" and seed % 3 == 0 and not case.donations
        if keeps:  # the first call then packs for the second
            executable.program = replace(executable.program, steady=len(executable.program.inputs))
        with guarded_buffers(device, at_end, separate=seed % 5 != 0):
            if device != "reference" and seed % 7 >= MODEL_SEEDS:
                choices = drawn_choices(executable, seed)
                if choices and not executable.runner.adopt(choices.to_json()):
                    return "its choices did not give the same schedule again"
            if keeps:
                executable(arrays, case.sizes)
            found = [np.asarray(x) for x in executable(arrays, case.sizes)]
        if deterministic and (unordered := unordered_kernels(executable.runner, case.sizes)):
            return f"floats are combined in any order by {unordered[0]}"
    except Exception as error:
        if type(error) is not type(expected):
            return f"raised {type(error).__name__}: {error}"
        return _changed_input(case, arrays, may_change=())
    if isinstance(expected, Exception):
        return f"did not raise {expected!r}"
    for position, (array, (value, slack)) in enumerate(zip(found, expected, strict=True)):
        if fault := _difference(array, value, slack):
            return f"output {position} {fault}"
    for output, given in case.donations.items():
        if arrays[given].tobytes() != found[output].tobytes():
            return f"output {output} was not written over input {given}"
    return _changed_input(case, arrays, may_change=case.donations.values())


def _changed_input(case, arrays, may_change):
    for position, (before, after) in enumerate(zip(case.inputs.values(), arrays, strict=True)):
        if position not in may_change and before.tobytes() != after.tobytes():
            return f"input {position} was changed"
    return None


def _difference(found, expected, slack):
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return f"is {found.dtype}{found.shape}, not {expected.dtype}{expected.shape}"
    if found.dtype == bool and (found.view(np.uint8) > 1).any():
        return "holds a bool that is neither 0 nor 1"
    wrong = mismatches(found, expected, slack)
    if not wrong.any():
        return None
    first = tuple(map(int, np.argwhere(wrong)[0]))
    return (
        f"differs in {wrong.sum()} of {wrong.size} elements; at {first} it is {found[first]!r}, "
        f"not {expected[first]!r} ± {slack[first]:.3g}"
    )


def shrunk(case, fails, tries=60):
    """A smaller case that still fails: fewer outputs, and inputs in place of inner nodes."""
    while tries > 0:
        for smaller in _smaller_cases(case):
            tries -= 1
            if tries < 0 or fails(smaller):
                break
        else:
            break
        case = smaller if tries >= 0 else case
    return case


def _smaller_cases(case):
    if case.donations:
        yield replace(case, donations={})
        return
    if case.threads > 1:
        yield replace(case, threads=1)
    inner = [x for x in walk.ordered(case.outputs) if x.inputs and ops.uniform_value(x) is None]
    inner = [x for x in inner if not isinstance(x.op, Call)]
    if len(case.outputs) > 1:
        yield from (_with_outputs(case, [x], {}) for x in case.outputs)
    else:
        yield from (_with_outputs(case, [x], {}) for x in case.outputs[0].inputs if x in inner)
    for node in reversed([x for x in inner if x not in case.outputs]):
        with contextlib.suppress(*REFUSALS):
            stand_in = ops.parameter("part", node.type)
            (value,) = evaluate([node], case.inputs, case.sizes)
            outputs = walk.replace(case.outputs, {node: stand_in})
            yield _with_outputs(case, outputs, {stand_in: value})


def _with_outputs(case, outputs, more):
    used = set(walk.ordered(outputs))
    inputs = {x: array for x, array in (case.inputs | more).items() if x in used}
    return replace(case, outputs=outputs, inputs=inputs)
