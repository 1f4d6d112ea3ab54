"""The check of arguments that are either on or off."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from tensorweld._core.errors import InputError


def check_flags(subject: str, /, **flags: object) -> None:
    """Refuse text, since Python takes "no" and "False" as true. Numbers and None pass."""
    for name, value in flags.items():
        if isinstance(value, str | bytes):
            raise InputError(f"{subject}: {name} must be True or False, not the text {value!r}")


def check_flag_fields(settings: Any) -> None:
    """`check_flags` for the fields of a dataclass that are declared as `bool`."""
    names = [field.name for field in fields(settings) if field.type in (bool, "bool")]
    check_flags(type(settings).__name__, **{name: getattr(settings, name) for name in names})
