"""Which of torch's own decompositions lead to the operations that we translate."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from tensorweld._frontends.torch import operators

# torch's core set keeps these whole, or does not know them.
_FURTHER = """_addmm_activation _batch_norm_no_update _batch_norm_with_update
_batch_norm_with_update_functional _native_batch_norm_legit _native_batch_norm_legit_functional
_native_batch_norm_legit_no_training addmv batch_norm_backward dist hardtanh leaky_relu
linalg_vector_norm narrow_copy native_batch_norm native_layer_norm permute_copy unbind_copy
upsample_bicubic2d upsample_bilinear2d upsample_nearest1d upsample_nearest2d upsample_nearest3d
upsample_trilinear3d _upsample_nearest_exact1d _upsample_nearest_exact2d
_upsample_nearest_exact3d"""


@cache
def decompositions() -> dict[Any, Any]:
    aten = torch.ops.aten
    further = [getattr(aten, name) for name in _FURTHER.split() if hasattr(aten, name)]
    table = {**dict(core_aten_decompositions().items()), **get_decompositions(further)}
    return {key: x for key, x in table.items() if not operators.find(str(key))}
