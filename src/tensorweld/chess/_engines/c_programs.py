"""C for the inputs and buckets that are stored as operations, for one position at a time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from .._integers.description import Instruction, unpacked
from .c_text import table

# {u} marks arithmetic that is done without a sign, where overflow wraps.
_FORMS = {
    "add": "{u}{0} + {1}", "subtract": "{u}{0} - {1}", "multiply": "{u}{0} * {1}",
    "negative": "0 - {u}{0}", "abs": "{0} < 0 ? 0 - {u}{0} : {u}{0}", "not": "~{0}",
    "and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}",
    "less": "{0} < {1}", "less_equal": "{0} <= {1}", "equal": "{0} == {1}",
    "not_equal": "{0} != {1}", "where": "{0} ? {1} : {2}", "cast": "{0}", "bitcast": "{0}",
    "maximum": "MAX({0}, {1})", "minimum": "MIN({0}, {1})", "shift_left": "shift_left({0}, {1})",
    "shift_right": "shift_signed({0}, {1})", "floor_divide": "divide_down({0}, {1})",
    "remainder": "{1} ? {0} - {u}divide_down({0}, {1}) * {1} : 0",
}  # fmt: skip
_UNSIGNED = {
    "shift_right": "shift_right({0}, {1})", "abs": "{0}",
    "floor_divide": "{1} ? {0} / {1} : 0", "remainder": "{1} ? {0} % {1} : 0",
}  # fmt: skip
_BOOLEAN = {"not": "!{0}", "cast": "{0} != 0"}
_TOTALS = {"sum": "add", "max": "maximum", "min": "minimum"}
_FREE = ("board", "number", "table", "iota", "reshape", "broadcast", "transpose", "slice")
_LONGEST = 60  # characters of an expression that is written inside another


def _type(each: Instruction) -> str:
    return "int" if each.type == "bool" else f"{np.dtype(each.type).name}_t"


def _shape(each: Instruction) -> list[int]:
    return [abs(size) for size in each.shape]  # the batch has one position


def _flat(index: Sequence[str], shape: Sequence[int]) -> str:
    strides = [math.prod(shape[n + 1 :]) for n in range(len(shape))]
    pairs = ((i, stride) for i, stride in zip(index, strides, strict=True) if i != "0")
    return " + ".join(i if stride == 1 else f"{stride} * {i}" for i, stride in pairs) or "0"


def _index(flat: str, shape: Sequence[int]) -> list[str]:
    if sum(size > 1 for size in shape) <= 1:
        return ["0" if size == 1 else flat if flat.isalnum() else f"({flat})" for size in shape]
    return [
        "0" if size == 1 else f"(({flat}) / {math.prod(shape[n + 1 :])} % {size})"
        for n, size in enumerate(shape)
    ]


class Translation:
    """`tables` go before the function, and `lines` inside it."""

    def __init__(self, program: Sequence[Instruction]) -> None:
        self.program, self.tables, self.lines = program, list[str](), list[str]()
        self._arrays: dict[int, str] = {}
        uses = Counter(n for each in program for n in each.inputs)
        for number, each in enumerate(program):
            if each.op == "board":
                self._arrays[number] = f"board.{each.settings['field']}"
            elif each.op == "table":
                self._arrays[number] = f"table{number}"
                values = (_literal(x, each) for x in unpacked(each.data, each.type).tolist())
                self.tables.append(table(f"{_type(each)} table{number}", values))
            elif each.op in _TOTALS or each.op == "check_index":
                self._store(number)
            elif each.op not in _FREE:
                is_long = len(self.at(number, self._loops(each)[1])) > _LONGEST
                if uses[number] > 1 or is_long:
                    self._store(number)

    def element(self, number: int, flat: str) -> str:
        return self.at(number, _index(flat, _shape(self.program[number])))

    def _loops(self, each: Instruction) -> tuple[str, list[str]]:
        sizes = list(enumerate(_shape(each)))
        loops = (f"for (int i{n} = 0; i{n} < {size}; i{n}++) " for n, size in sizes if size != 1)
        return "".join(loops), [f"i{n}" if size != 1 else "0" for n, size in sizes]

    def _store(self, number: int) -> None:
        each, name = self.program[number], f"v{number}"
        shape = _shape(each)
        self.lines.append(f"{_type(each)} {name}[{max(math.prod(shape), 1)}] = {{0}};")
        if each.op in _TOTALS:
            (source,), axes = each.inputs, each.settings["axes"]
            loops, index = self._loops(self.program[source])
            place = f"{name}[{_flat([i for n, i in enumerate(index) if n not in axes], shape)}]"
            term, first = self.at(source, index), " && ".join(f"{index[n]} == 0" for n in axes)
            later = self._applied(_TOTALS[each.op], each, [place, term])
            value = later if each.op == "sum" else f"{first or 1} ? {term} : {later}"
        else:
            loops, index = self._loops(each)
            place, value = f"{name}[{_flat(index, shape)}]", self.at(number, index)
        self.lines += (
            [loops.rstrip(), f"    {place} = {value};"] if loops else [f"{place} = {value};"]
        )
        self._arrays[number] = name

    def at(self, number: int, index: list[str]) -> str:
        each = self.program[number]
        if number in self._arrays:
            return f"{self._arrays[number]}[{_flat(index, _shape(each))}]"
        own, first = each.settings, each.inputs[0] if each.inputs else 0
        source = _shape(self.program[first])
        match each.op:
            case "number":
                return _literal(own["value"], each)
            case "iota":
                return f"({_type(each)}){index[0]}"
            case "reshape":
                return self.element(first, _flat(index, _shape(each)))
            case "broadcast":
                return self.at(first, [i for n, i in enumerate(index) if n not in own["axes"]])
            case "transpose":
                return self.at(first, [index[own["order"].index(n)] for n in range(len(index))])
            case "slice":
                place = f"({own['start']} + {own['step']} * {index[own['axis']]})"
                return self.at(first, _with(index, own["axis"], place))
            case "pad":
                step, moved = own["step"], f"({index[own['axis']]} - {own['start']})"
                place = f"({moved} / {step})"
                inside = f"{moved} % {step} == 0 && {place} >= 0 && {place} < {source[own['axis']]}"
                return f"({inside} ? {self.at(first, _with(index, own['axis'], place))} : 0)"
            case "concat":
                return self._joined(each, index)
            case "gather":
                return self._gathered(each, index)
        operands = [self.at(n, index) for n in each.inputs]
        if each.op == "check_index":
            return f"({_type(each)})checked({operands[0]}, {own['low']}, {own['size']})"
        if each.op == "count_bits":
            return f"({_type(each)})count_bits((u{_type(each).removeprefix('u')}){operands[0]})"
        return self._applied(each.op, each, operands)

    def _applied(self, op: str, each: Instruction, operands: Sequence[str]) -> str:
        special = {"b": _BOOLEAN, "u": _UNSIGNED}.get(np.dtype(each.type).kind, {})
        text = special.get(op, _FORMS[op]).format(*operands, u="(uint64_t)")
        return f"({text})" if each.type == "bool" else f"({_type(each)})({text})"

    def _joined(self, each: Instruction, index: list[str]) -> str:
        axis, start, text = each.settings["axis"], 0, ""
        for part in each.inputs:
            value = self.at(part, _with(index, axis, f"({index[axis]} - {start})"))
            start += _shape(self.program[part])[axis]
            text += f"{index[axis]} < {start} ? {value} : "
        return f"({text}0)"

    def _gathered(self, each: Instruction, index: list[str]) -> str:
        (rows, ids), shared = each.inputs, each.settings["shared"]
        rank, last = len(self.program[ids].shape), _shape(self.program[rows])[shared] - 1
        picked = self.at(ids, index[:rank])
        value = self.at(rows, [*index[:shared], f"MIN((uint64_t){picked}, {last}u)", *index[rank:]])
        return f"({picked} < 0 ? 0 : {value})" if each.settings["masked"] else value


def _with(index: list[str], axis: int, place: str) -> list[str]:
    return [*index[:axis], place, *index[axis + 1 :]]


def _literal(value: int, each: Instruction) -> str:
    if each.type in ("uint32", "uint64"):
        return f"{int(value)}u"
    return "INT64_MIN" if value == -(2**63) else f"({int(value)})" if value < 0 else str(int(value))
