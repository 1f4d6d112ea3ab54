"""`tensorweld devices`."""

from __future__ import annotations

from tensorweld._runtime.devices import survey


def devices() -> None:
    """List the devices that can be used, and say why the others cannot."""
    for name, usable, detail in survey():
        print(f"{name:<11}{'usable' if usable else 'absent':<8}{detail}")
