"""A cached property that is safe among threads and across `fork`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, TypeVar

_T = TypeVar("_T")


class cached_property(functools.cached_property[_T]):
    """Threads that race may each compute the value, but they all get the first one stored.

    Python 3.11's holds one lock for all instances, which stays taken for ever in a child that was
    forked while another thread compiled. Later Pythons let the loser replace the winner's value.
    """

    if not TYPE_CHECKING:

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return instance.__dict__.setdefault(self.attrname, self.func(instance))
