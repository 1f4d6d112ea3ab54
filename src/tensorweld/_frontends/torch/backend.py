"""What `torch.compile(model, backend="tensorweld")` finds, through an entry point."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import fx
from torch._dynamo.backends.common import aot_autograd

import tensorweld as tw
from tensorweld._flags import check_flags
from tensorweld._frontends.compiling import Options
from tensorweld._frontends.torch import bags
from tensorweld._frontends.torch.decompositions import decompositions
from tensorweld._frontends.torch.splitting import split

_OPTIONS = ("strict", "threads", "device", "fast_math", "tune", "precision", "deterministic")
_MODES = {"max-autotune": True, "max-autotune-no-cudagraphs": True, "reduce-overhead": False}


class Compiler:
    """Of a function's forward and backward graphs."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        if stray := [name for name in options if name not in _OPTIONS]:
            raise tw.InputError(f"tensorweld has no option {stray[0]!r}, but {', '.join(_OPTIONS)}")
        given = {"threads": torch.get_num_threads(), **options}
        self._strict = given.pop("strict", False)
        flags = {name: given.get(name) for name in ("fast_math", "deterministic")}
        check_flags("options", strict=self._strict, **flags)
        self._options = Options(**given)
        self._named: set[str] = set()

    def __call__(self, module: fx.GraphModule, examples: Sequence[Any]) -> Any:
        return make_boxed_func(split(module, self._options, self._lacks).forward)

    def _lacks(self, lacking: Sequence[str]) -> None:
        if lacking and self._strict:
            raise tw.GraphError(f"tensorweld lacks {', '.join(lacking)}, and strict is set")
        for name in lacking:
            if name not in self._named:
                self._named.add(name)
                warnings.warn(f"tensorweld lacks {name}, which runs in torch", stacklevel=1)


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if mode is not None and mode not in _MODES:
        raise tw.InputError(f"there is no mode {mode!r}; choose from default, {', '.join(_MODES)}")
    compiler = Compiler({"tune": _MODES.get(mode or "", False), **(options or {})})
    bags.spell_out(module)
    compiled: Callable[..., Any] = aot_autograd(
        fw_compiler=compiler,
        bw_compiler=compiler,
        decompositions=decompositions(),
        partition_fn=min_cut_rematerialization_partition,
    )(module, examples)
    return compiled
