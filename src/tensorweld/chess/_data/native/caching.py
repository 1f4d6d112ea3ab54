"""numba's disk cache, made so that any trouble with it costs a recompile and nothing more."""

from __future__ import annotations

import pickle
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

# numba notices a change only in the file of the function that it cached, not in what that calls.
_DATA = Path(__file__).parent.parent
_SOURCES = [*sorted(_DATA.glob("*.py")), *sorted(_DATA.glob("native/*.py"))]
SOURCES_CHECKSUM = zlib.crc32(b"".join(map(Path.read_bytes, _SOURCES)))


class CheckedFiles:
    """A function's cache files, with a checksum: damaged machine code may load, and then crash."""

    def __init__(self, files: Any) -> None:
        self.files, self.flush = files, files.flush

    def save(self, key: Any, compiled: Any) -> None:
        data = dumps(compiled)
        self.files.save(key, (zlib.crc32(data), data))

    def load(self, key: Any) -> Any:
        if (entry := self.files.load(key)) is None:
            return None
        checksum, data = entry
        return pickle.loads(data) if zlib.crc32(data) == checksum else None


class ForgivingCache(FunctionCache):  # type: ignore[misc]
    _cache_file: Any

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = CheckedFiles(self._cache_file)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return super()._index_key(signature, codegen), SOURCES_CHECKSUM

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling damaged bytes can raise anything
            with suppress(OSError):
                self.flush()  # saving reads the index, so a damaged one would stay for ever
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, compiled)
