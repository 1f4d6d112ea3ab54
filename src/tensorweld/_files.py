"""Files and folders that appear whole or not at all.

Each is written inside a hidden, locked folder beside its place, and then renamed. The system lets
go of the lock when a process is killed, which is how its leavings are told from work in progress.
"""

from __future__ import annotations

import errno
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

from tensorweld._errors import OutputExistsError

PathLike = str | os.PathLike[str]

_WINDOWS = sys.platform == "win32"
_NAME_BYTES = 200  # of a name that go into its hidden folder's, which may have 255
_ENTRIES_PER_WRITE = 256  # so that filling a large folder does not list it at every write
_writes_until_sweep: dict[Path, int] = {}


@contextmanager
def atomic_path(path: PathLike, *, folder: bool = False, durable: bool = True) -> Iterator[Path]:
    """Where to write what takes the name `path` if the block ends without an error.

    A file replaces any other. A `folder` is made empty, and replaces only an empty one. What is
    `durable` reaches the disk before it gets its name.
    """
    target = Path(os.path.realpath(path))
    if not folder and target.exists() and not target.is_file():
        raise OutputExistsError(f"{path} is a folder or a device; name a file to write")
    try:
        with _workshop(target) as workshop:
            draft = workshop / "new"
            if folder:
                draft.mkdir()
            yield draft
            for entry in [*draft.rglob("*"), draft] if durable else []:
                _flush(entry)
            if folder and target.exists():
                target.rmdir()  # Windows renames nothing onto a folder
            _replace(draft, target)
    except OSError as error:
        hidden = str(target.parent / f".{_short_name(target)}.")
        if error.errno and (error.filename is None or str(error.filename).startswith(hidden)):
            error.filename = os.fspath(path)
            del error.filename2
        raise
    if durable:
        flush_names(target.parent)


@contextmanager
def atomic_output(path: PathLike) -> Iterator[BinaryIO]:
    """`atomic_path` as an open file, in a folder that is made if need be."""
    Path(os.path.realpath(path)).parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as draft, open(draft, "xb") as file:
        yield file


def cache_folder() -> Path:
    """For what can be made again. It may not exist yet."""
    return Path(os.environ.get("TENSORWELD_CACHE_DIR") or platformdirs.user_cache_dir("tensorweld"))


def make_cache_folder(folder: Path) -> None:
    """The cache's own folder or one inside it, which only their user may enter."""
    for each in (cache_folder(), folder):
        each.mkdir(mode=0o700, parents=True, exist_ok=True)


def discard(path: Path) -> None:
    """Delete a file or a folder so that nobody finds half of it."""
    with _workshop(path) as workshop:
        path.rename(workshop / "old")


def sweep(folder: Path, names: str = ".*") -> int:
    """Delete what killed processes left of the names that match. Returns the folder's length."""
    pattern, entries = re.compile(rf"\.(?:{names})\.[0-9a-f]{{8}}\.partial"), []
    with suppress(OSError):
        entries = os.listdir(folder)
    for path in (folder / entry for entry in entries if pattern.fullmatch(entry)):
        with suppress(OSError):
            if path.is_symlink() or not path.is_dir():  # as version 0.1.0 leaves them
                path.unlink()
                continue
            _remove_if_abandoned(path)
    return len(entries)


def _remove_if_abandoned(workshop: Path) -> None:
    """A writer may claim it afresh once its lock is gone, so from then on only `rmdir` is safe."""
    with open(workshop / "lock", "ab") as lock:
        _lock(lock)
        if not os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name)):
            return
        for entry in (x for x in workshop.iterdir() if x.name != "lock"):
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        if not _WINDOWS:
            os.unlink(lock.name)
    if _WINDOWS:  # it deletes no file that anybody has open
        os.unlink(lock.name)
    workshop.rmdir()


def flush_names(folder: Path) -> None:
    """Make a folder's entries outlast a power cut, where the system has a way to ask for that."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def open_replaceable(path: PathLike) -> BinaryIO:
    """A file to read or map, which `atomic_path` can replace meanwhile."""
    return open(path, "rb", opener=_open_sharing_deletion if _WINDOWS else None)


def _short_name(target: Path) -> str:
    return os.fsencode(target.name)[:_NAME_BYTES].decode(errors="ignore")


@contextmanager
def _workshop(target: Path) -> Iterator[Path]:
    """A locked folder that lasts for the block. Renaming is atomic only within a file system."""
    if wait := _writes_until_sweep.pop(target.parent, 0):
        _writes_until_sweep[target.parent] = wait - 1
    elif wait := sweep(target.parent, re.escape(_short_name(target))) // _ENTRIES_PER_WRITE:
        _writes_until_sweep[target.parent] = wait
    while True:
        workshop = target.with_name(f".{_short_name(target)}.{os.urandom(4).hex()}.partial")
        workshop.mkdir()
        try:
            if lock := _claim(workshop):
                with lock:
                    yield workshop
                return
        finally:
            shutil.rmtree(workshop, ignore_errors=True)


def _claim(workshop: Path) -> BinaryIO | None:
    """The lock of a new workshop, or None if a sweep found it before it was locked."""
    try:
        lock = (workshop / "lock").open("xb")
    except (FileNotFoundError, FileExistsError):
        return None
    try:
        _lock(lock)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):  # any other means there are no locks here
            lock.close()
            return None
    if os.path.exists(lock.name):
        return lock
    lock.close()
    return None


def _lock(file: BinaryIO) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _flush(path: Path) -> None:
    if path.is_dir():
        flush_names(path)
    else:
        with open(path, "r+b") as file:
            os.fsync(file.fileno())


def _replace(draft: Path, target: Path) -> None:
    try:
        os.replace(draft, target)
    except PermissionError:
        if not (_WINDOWS and target.is_file()):
            raise
        _replace_mapped(draft, target)


def _replace_mapped(draft: Path, target: Path) -> None:
    """Windows deletes no mapped file, but renames one that was opened by `open_replaceable`."""
    # In plain sight, and safe from sweeps, for as long as a kill would leave it the only copy.
    aside = target.with_name(f"{_short_name(target)}.{os.urandom(4).hex()}.old")
    try:
        os.rename(target, aside)
    except PermissionError as error:
        error.strerror = f"{error.strerror}; close what has it open, or choose another name"
        raise
    try:
        os.replace(draft, target)
    except BaseException:
        os.rename(aside, target)
        raise
    with suppress(OSError):
        os.rename(aside, draft.with_name("old"))  # a sweep takes it once it is unmapped


def _open_sharing_deletion(path: str, flags: int) -> int:
    """`os.open` for reading, but with FILE_SHARE_DELETE, which also allows renaming."""
    if sys.platform == "win32":
        import ctypes
        import msvcrt
        from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID

        create = ctypes.WinDLL("kernel32").CreateFileW
        create.argtypes = [LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE]
        create.restype = HANDLE
        generic_read, share_everything, open_existing = 0x80000000, 1 | 2 | 4, 3
        handle = create(
            os.fspath(path), generic_read, share_everything, None, open_existing, 0, None
        )
        if handle != HANDLE(-1).value:
            return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)
    return os.open(path, flags)  # which says what is wrong with a file that did not open
