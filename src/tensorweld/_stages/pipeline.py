"""From a program to fused stages, in an order in which they can run one at a time."""

from __future__ import annotations

from dataclasses import replace

from tensorweld._stages.donate import donate
from tensorweld._stages.fuse import fuse
from tensorweld._stages.lower import Lowered, lower
from tensorweld._stages.normalise import NormalProgram
from tensorweld._stages.split import split


def build_stages(program: NormalProgram) -> Lowered:
    """A donated output has no buffer of its own: its entry in `outputs` is the input's."""
    lowered = lower(program)
    outputs = list(lowered.outputs)
    pairs = [(outputs[output], lowered.inputs[given]) for output, given in program.donations]
    stages = fuse([piece for stage in lowered.stages for piece in split(stage)], dict(pairs))
    if program.donations:
        checks = [] if program.expendable else [buffer for _, buffer in lowered.checks]
        stages = donate(stages, pairs, checks, program.expendable)
        for output, given in program.donations:
            outputs[output] = lowered.inputs[given]
    return replace(lowered, stages=stages, outputs=outputs)
