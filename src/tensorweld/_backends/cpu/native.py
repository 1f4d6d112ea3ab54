"""LLVM assembly to machine code, and machine code into this process."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tensorweld._backends.cpu.host import Processor, processor
from tensorweld._core.forking import hold_during_forks

_lock = threading.RLock()
_serials = itertools.count()
# A child must not start with LLVM's state half changed. llvmlite's finalisers take its own lock
# without ours.
hold_during_forks(_lock, llvm.ffi.lib._lock)


def _links_whole(processor: Processor) -> bool:
    """Whether JITLink serves, which keeps an object's sections together.

    The older linker maps each wherever there is room, and aborts the process if code then lies
    over 2 GiB from its constants. Where that one must be used, code takes 64-bit addresses.
    """
    return "windows" not in processor.triple


def _new_machine(processor: Processor, relocatable: bool = False) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    is_whole = relocatable or _links_whole(processor)
    reloc, model = ("pic", "small") if is_whole else ("static", "large")
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        cpu=processor.name, features=processor.features, opt=2, reloc=reloc, codemodel=model
    )


_machine = cache(_new_machine)


@cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(
        _new_machine(processor()), use_jit_link=_links_whole(processor())
    )


def machine_code(
    text: str, processor: Processor, assembly: bool = False, relocatable: bool = False
) -> Any:
    """An object file's bytes, or its assembly listing. A `relocatable` one is for a real linker."""
    with _lock, llvm.create_context() as context:
        machine = _machine(processor, relocatable)
        with llvm.parse_assembly(text, context) as module:
            module.data_layout = str(machine.target_data)
            module.verify()
            # The loops are already vectorised and unrolled as they should be.
            tuning = llvm.create_pipeline_tuning_options(speed_level=2)
            tuning.loop_vectorization = tuning.slp_vectorization = False
            tuning.loop_unrolling = tuning.loop_interleaving = False
            passes = llvm.create_pass_builder(machine, tuning)
            passes.getModulePassManager().run(module, passes)
            return machine.emit_assembly(module) if assembly else machine.emit_object(module)


def load(code: bytes, names: Iterable[str]) -> Any:
    """A library whose items are the addresses of `names`. It is unloaded when dropped."""
    with _lock:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in names:
            builder.export_symbol(name)
        return builder.link(_linker(), f"tensorweld{next(_serials)}")
