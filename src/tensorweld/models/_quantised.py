"""A checkpoint's matrices in a few bits. They are rounded once, and kept in the user's cache."""

from __future__ import annotations

import contextlib
import hashlib
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import tensorweld as tw
from tensorweld import nn
from tensorweld._files import cache_folder

KINDS = ("int8", "int4")
_FORMAT = 1


def quantised(
    matrices: Mapping[str, tuple[tw.Tensor, str]], sources: Sequence[Path], kind: str
) -> dict[str, nn.BlockMatrix]:
    """Each of `matrices` in the kind that stands beside it. They come from the `sources`."""
    path = _path(sources, kind)
    with contextlib.suppress(OSError, KeyError, tw.InputError):  # it is absent or damaged
        return _loaded(matrices, path)
    made = {name: _rounded(*pair) for name, pair in matrices.items()}
    try:
        for folder in (cache_folder(), path.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for outdated in path.parent.glob(f"{path.name.partition('-')[0]}-*.safetensors"):
            outdated.unlink(missing_ok=True)
        nn.save(made, path, {"format": str(_FORMAT)})
    except OSError as error:
        warnings.warn(f"the quantised weights cannot be kept for next time: {error}", stacklevel=2)
    return made


def _path(sources: Sequence[Path], kind: str) -> Path:
    """Named by where the weights lie, and then by the state that they are in."""
    place = [kind, *(source.resolve() for source in sources)]
    state = [_FORMAT, *((x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in map(Path.stat, sources))]
    digests = (hashlib.sha256(repr(key).encode()).hexdigest()[:32] for key in (place, state))
    return cache_folder() / "models" / f"{'-'.join(digests)}.safetensors"


def _rounded(matrix: tw.Tensor, kind: str) -> Any:
    layer = nn.Linear(1, 1, bias=False, init=tw.init.Zeros())
    layer.weight = matrix
    return nn.quantise(layer, kind).weight


def _loaded(matrices: Mapping[str, tuple[tw.Tensor, str]], path: Path) -> dict[str, Any]:
    stored, found = nn.load_tensors(path, mapped=True), {}
    for name, (matrix, kind) in matrices.items():
        names, structure = _layout(matrix.shape, kind)
        found[name] = tw.tree.unflatten(structure, [stored[f"{name}.{x}"] for x in names])
    return found


@cache
def _layout(shape: tuple[int, int], kind: str) -> tuple[list[str], Any]:
    """Tensors are lazy, so this one is never computed."""
    bits, scales = int(kind[-1]), tw.zeros((shape[0], -(-shape[1] // 32)))
    blank = nn.BlockMatrix(tw.zeros(shape, dtype=tw.uint8), scales, bits, 1 << bits - 1)
    return list(nn.named_tensors(blank)), tw.tree.structure(blank)
