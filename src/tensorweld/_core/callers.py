"""The line of a user's code that the library is working for."""

from __future__ import annotations

import linecache
import os
import sys
from types import FrameType

import numpy as np

_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), np.__file__)
)


def calling_line() -> str:
    """The place and the text of the innermost one, to go after a sentence. It may be unknown."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    if frame is None:
        return ""
    file, line = frame.f_code.co_filename, frame.f_lineno
    return f".\n  at {file}:{line}: {linecache.getline(file, line).strip()}"
