"""Embedding bags as lookups and sums, before torch differentiates them.

torch's own operation flattens rows of ids into one list with offsets, and so hides that all bags
have one length.
"""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch
from torch import fx
from torch.nn import functional


def spell_out(module: fx.GraphModule) -> None:
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            for node in each.graph.find_nodes(op="call_function", target=functional.embedding_bag):
                node.target = embedding_bag
                each.recompile()


def embedding_bag(*args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(functional.embedding_bag).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    ids, table, mode = given["input"], given["weight"], given["mode"]
    unusual = given["max_norm"] is not None or given["scale_grad_by_freq"] or given["sparse"]
    if unusual or ids.is_nested or not table.is_floating_point() or 0 in ids.shape:
        return functional.embedding_bag(*args, **kwargs)
    with torch.no_grad():
        functional.embedding_bag(*args, **kwargs)  # for its checks of the arguments
    padding, weights = given["padding_idx"], given["per_sample_weights"]
    rows = functional.embedding(ids, table, padding)
    rows = rows.to(torch.promote_types(table.dtype, torch.float32))
    rows = rows if weights is None else rows * weights.unsqueeze(-1)
    used = None if padding is None else (ids != padding % table.shape[0]).unsqueeze(-1)
    if ids.dim() == 2:
        return _of_rows(rows, used, mode).to(table.dtype)
    starts = given["offsets"]
    count = starts.shape[0] - given["include_last_offset"]
    return _of_runs(rows, used, mode, starts, count).to(table.dtype)


def _of_rows(rows: Any, used: Any, mode: str) -> Any:
    if used is None:
        return rows.max(1).values if mode == "max" else getattr(rows, mode)(1)
    if mode == "max":
        return torch.where(used.any(1), torch.where(used, rows, -math.inf).max(1).values, 0)
    total = torch.where(used, rows, 0).sum(1)
    return total if mode == "sum" else total / used.sum(1).clamp(min=1)


def _of_runs(rows: Any, used: Any, mode: str, starts: Any, count: int) -> Any:
    """Ids that belong to no bag go to a spare one."""
    length, width = rows.shape
    places = torch.arange(length, device=rows.device)
    # Offsets that do not start at 0, that fall, or that pass the end become an index error.
    gaps = torch.cat([starts[1:], starts.new_full((1,), length)]) - starts
    sound = (gaps >= 0).all() & (starts[:1] == 0).all()
    marks = places.new_zeros(length + 1).index_add(0, starts, places.new_ones(starts.shape))
    bags = marks[:length].cumsum(0) - 1
    bags = torch.where(sound, bags if used is None else torch.where(used[:, 0], bags, count), -1)
    totals = rows.new_zeros(count + 1, width)
    if mode == "max":
        spread = bags.unsqueeze(-1).expand(length, width)
        top = totals.scatter_reduce(0, spread, rows.detach(), "amax", include_self=False)
        ties = torch.where(rows == top.index_select(0, bags), places.unsqueeze(-1), length)
        first = ties.new_full(top.shape, length).scatter_reduce(0, spread, ties, "amin")[:count]
        return torch.where(first < length, rows.gather(0, first.clamp(max=length - 1)), top[:count])
    totals = totals.index_add(0, bags, rows)[:count]
    if mode == "sum":
        return totals
    sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))
    return totals / sizes[:count].clamp(min=1).unsqueeze(-1)
