"""Images at other sizes and places."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

import tensorweld as tw
from tensorweld import Tensor
from tensorweld._frontends import grids
from tensorweld._frontends.arrays import along, is_float, resampled, widened
from tensorweld._frontends.onnx.graphs import dimensions, value
from tensorweld._frontends.onnx.operators.shapes import axis_of
from tensorweld._frontends.onnx.operators.table import operator
from tensorweld._frontends.sizes import fixed, same

Placing = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _sources(placing: str, size: int, count: int, scale: np.float32, crop: Any) -> np.ndarray:
    """Where each new element lies among the old. In float32, as runtimes round ties by that."""
    new = np.arange(count, dtype=np.float32)
    if placing == "asymmetric":
        return new / scale
    if placing == "align_corners":
        return new * (size - 1) / max(count - 1, 1)
    if placing == "tf_crop_and_resize":
        start, end = crop
        if count == 1:
            return np.asarray(new + 0.5 * (start + end) * (size - 1))
        return np.asarray(start * (size - 1) + new * (end - start) * (size - 1) / (count - 1))
    if placing == "pytorch_half_pixel" and count == 1:
        return new
    centres = (new + 0.5) / scale - (0 if placing == "tf_half_pixel_for_nn" else 0.5)
    if placing == "half_pixel_symmetric":
        return np.asarray(centres + size / 2 * (1 - count / (scale * size)))
    return centres


def _taps(
    sources: np.ndarray, size: int, steepness: float | None, stretch: float, inside_only: bool
) -> tuple[np.ndarray, np.ndarray]:
    """A cubic kernel has a `steepness`. It is `stretch` times as wide against aliasing."""
    reach = math.ceil((1 if steepness is None else 2) * stretch)
    ids = np.floor(sources).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    distances = (ids - sources[:, None]) / stretch
    if steepness is None:
        weights = np.maximum(1 - abs(distances), 0)
    else:
        weights = grids.cubic(distances, steepness, np.where)
    weights = weights * ((ids >= 0) & (ids < size)) if inside_only else weights
    totals = weights.sum(1, keepdims=True)
    return ids.clip(0, size - 1), weights / np.where(totals == 0, 1, totals)


@operator("Resize", oldest=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: Literal["nearest", "linear", "cubic"],
    coordinate_transformation_mode: Placing,
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
    cubic_coeff_a: float,
    exclude_outside: int,
    extrapolation_value: float,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
) -> Tensor:
    named = [axis_of(axis, x.ndim) for axis in axes or range(x.ndim)]
    placing, is_cropped = coordinate_transformation_mode, "crop" in coordinate_transformation_mode
    crops: Any = (
        value(roi).reshape(2, -1).T if is_cropped and roi is not None else [(0, 1)] * len(named)
    )
    changes = _changes([x.shape[axis] for axis in named], scales, sizes, keep_aspect_ratio_policy)
    y = x if mode == "nearest" else widened(x) if is_float(x.dtype) else x.astype(tw.float64)
    outside = tw.asarray(False)
    for axis, change, crop in zip(named, changes, crops, strict=True):
        if change is None and tuple(crop) == (0, 1):
            continue
        size = fixed(x.shape[axis])
        count, scale = change or (size, np.float32(1))
        sources = _sources(placing, size, count, scale, crop)
        if mode == "nearest":
            ids = _ROUNDINGS[nearest_mode](sources).astype(np.int64).clip(0, size - 1)
            y = resampled(y, axis, ids, None)
        else:
            stretch = max(1 / float(scale), 1) if antialias else 1
            steepness = cubic_coeff_a if mode == "cubic" else None
            y = resampled(y, axis, *_taps(sources, size, steepness, stretch, bool(exclude_outside)))
        if is_cropped:
            outside = outside | along(
                tw.asarray((sources < 0) | (sources > size - 1)), axis, x.ndim
            )
    y = y if is_float(x.dtype) or mode == "nearest" else tw.round(y)
    return (tw.where(outside, extrapolation_value, y) if is_cropped else y).astype(x.dtype)


def _changes(
    shape: list[Any], scales: Tensor | None, sizes: Tensor | None, policy: str
) -> list[tuple[int, np.float32] | None]:
    """The new size and the scale of each axis. One that stays may be of run-time size."""
    given = [x for x in (scales, sizes) if x is not None and x.size != 0]
    if len(given) != 1 or given[0].shape != (len(shape),):
        raise tw.ShapeError(f"it needs either {len(shape)} scales or as many sizes")
    if given[0] is scales:
        pairs = zip(shape, value(scales), strict=True)
        return [None if by == 1 else (int(np.float32(fixed(size)) * by), by) for size, by in pairs]
    wanted = [*zip(shape, dimensions(given[0]), strict=True)]
    if policy == "stretch":
        return [None if same(old, new) else (fixed(new), _ratio(new, old)) for old, new in wanted]
    scale = (min if policy == "not_larger" else max)(_ratio(new, old) for old, new in wanted)
    return [(int(scale * fixed(size) + 0.5), scale) for size in shape]


def _ratio(new: Any, old: Any) -> np.float32:
    return np.float32(fixed(new)) / np.float32(max(fixed(old), 1))


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"],
    padding_mode: Literal["zeros", "border", "reflection"],
    align_corners: int,
) -> Tensor:
    return grids.sampled(x, grid, mode.removeprefix("bi"), padding_mode, bool(align_corners))
