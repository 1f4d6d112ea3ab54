"""What WGSL and CUDA C have in common: braces, and operators between named values."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable

from tensorweld._loops.gpu.builder import Shader
from tensorweld._loops.ir import Cell, For, If, Instruction, Register, Statement

SIGNS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "quotient": "/"}
SIGNS |= {"modulo": "%", "and": "&", "or": "|", "xor": "^", "shift_left": "<<", "shift_right": ">>"}
SIGNS |= {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
MATHS = ("abs", "sqrt", "floor", "ceil", "trunc", "round", "fma")


class Renderer(ABC):
    """An opcode outside `SIGNS` and `MATHS` has a method `value_<opcode>` or `effect_<opcode>`."""

    def __init__(self, shader: Shader) -> None:
        self.shader = shader
        self.lines: list[str] = []
        self.names: dict[object, str] = {x: f"b{n}" for n, x in enumerate(shader.buffers)}
        self.names |= {x: f"{x.name}{n}" for n, x in enumerate(shader.shared)}
        self.names |= {x: f"size{n}" for n, x in enumerate(shader.arguments.values())}
        self.names |= {x: f"c{n}" for n, x in enumerate(shader.cells)}

    def statements(self, body: Iterable[Statement], indent: str = "  ") -> None:
        for statement in body:
            if isinstance(statement, Instruction):
                self.lines.append(f"{indent}{self._instruction(statement)};")
                continue
            if isinstance(statement, If):
                head = f"if ({self.names[statement.condition]})"
            else:
                head = self._loop(statement)
            self.lines.append(f"{indent}{head} {{")
            self.statements(statement.body, indent + "  ")
            self.lines.append(f"{indent}}}")

    def _name(self, register: Register) -> str:
        return self.names.setdefault(register, f"v{len(self.names)}")

    def _loop(self, loop: For) -> str:
        counter, start, stop = (
            self._name(loop.counter),
            self.names[loop.start],
            self.names[loop.stop],
        )
        first = self.declaration(loop.counter, start, changes=True)
        return f"for ({first}; {counter} < {stop}; {counter}++)"

    def _instruction(self, instruction: Instruction) -> str:
        result, opcode, operands, detail = instruction
        if result is None:
            return getattr(self, f"effect_{opcode}")(detail, *operands)  # type: ignore[no-any-return]
        if opcode in SIGNS:
            text = self.binary(opcode, *operands)
        elif opcode in MATHS:
            text = self.call(opcode, result, *operands)
        else:
            text = getattr(self, f"value_{opcode}")(result, detail, *operands)
        self._name(result)
        return self.declaration(result, text, changes=False)

    def listed(self, registers: Iterable[object]) -> str:
        return ", ".join(self.names[x] for x in registers)

    @abstractmethod
    def declaration(self, register: Register, value: str, changes: bool) -> str: ...

    @abstractmethod
    def binary(self, opcode: str, x: Register, y: Register) -> str: ...

    @abstractmethod
    def call(self, name: str, result: Register, *operands: Register) -> str: ...

    def value_get(self, result: Register, cell: Cell) -> str:
        return self.names[cell]

    def effect_set(self, cell: Cell, value: Register) -> str:
        return f"{self.names[cell]} = {self.names[value]}"

    def effect_leave(self, _: None) -> str:
        return "break"
