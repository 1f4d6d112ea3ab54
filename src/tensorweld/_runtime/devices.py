"""Device names, and the back end behind each. A back end is imported when it is first used."""

from __future__ import annotations

import importlib
from collections.abc import Callable

from tensorweld._core.errors import DeviceError
from tensorweld._graph.program import Program, Runner

DEFAULT = "cpu"
_MODULES = {"cpu": "cpu.runner", "reference": "reference"}


def names() -> list[str]:
    return list(_MODULES)


def checked(device: object) -> str:
    if not isinstance(device, str) or device not in _MODULES:
        raise DeviceError(f"there is no device {device!r}; choose from {', '.join(names())}")
    return device


def compiler(device: str) -> Callable[[Program, int | None], Runner]:
    module = importlib.import_module(f"tensorweld._backends.{_MODULES[checked(device)]}")
    return module.compile_program  # type: ignore[no-any-return]
