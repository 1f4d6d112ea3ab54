"""The one writer of files and folders."""

import ctypes
import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tensorweld import _files


def write(path, data):
    with _files.atomic_output(path) as file:
        file.write(data)


def test_what_a_killed_process_left_goes_with_the_next_write(tmp_path):
    write(tmp_path / "x", b"old")
    code = "import os, sys\nfrom tensorweld._files import atomic_output\n"
    code += "with atomic_output(sys.argv[1]) as f: f.write(b'half'); f.flush(); os._exit(9)"
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "x"]).returncode == 9
    assert ((tmp_path / "x").read_bytes(), len(os.listdir(tmp_path))) == (b"old", 2)
    (tmp_path / ".x.0123abcd.partial").touch()
    (tmp_path / ".x.mine.partial").touch()
    write(tmp_path / "x", b"new")
    assert sorted(os.listdir(tmp_path)) == [".x.mine.partial", "x"]


def test_writers_of_one_name_leave_each_other_alone(tmp_path):
    with _files.atomic_output(tmp_path / "x") as slow, ThreadPoolExecutor(4) as pool:
        slow.write(b"slow")
        if os.name != "nt":  # where two renames onto one name may refuse each other
            list(pool.map(write, [tmp_path / "x"] * 200, [b"quick"] * 200))
        write(tmp_path / "x", b"quick")
    assert ((tmp_path / "x").read_bytes(), os.listdir(tmp_path)) == (b"slow", ["x"])


@pytest.mark.skipif(os.name == "nt", reason="there a lock goes only after it is closed")
def test_a_sweep_spares_a_workshop_that_is_claimed_while_it_is_at_work(tmp_path, monkeypatch):
    workshop, unlink = tmp_path / ".x.0123abcd.partial", os.unlink
    workshop.mkdir()

    def then_claimed(path, **options):
        unlink(path, **options)
        monkeypatch.undo()
        (workshop / "lock").touch()
        (workshop / "new").write_bytes(b"half")

    monkeypatch.setattr(os, "unlink", then_claimed)
    _files.sweep(tmp_path)
    assert (workshop / "new").read_bytes() == b"half"


@pytest.mark.parametrize("folder", [False, True])
def test_a_failure_names_the_output_and_leaves_nothing(tmp_path, folder):
    with pytest.raises(OSError) as caught, _files.atomic_path(tmp_path / "x", folder=folder) as x:
        (x / "part" if folder else x).touch()
        raise OSError(errno.ENOSPC, "full", str(x))
    assert (caught.value.filename, os.listdir(tmp_path)) == (str(tmp_path / "x"), [])


def test_a_file_system_without_locks_is_written_and_not_swept(tmp_path, monkeypatch):
    monkeypatch.setattr(_files, "_lock", Mock(side_effect=OSError(errno.ENOSYS, "no locks")))
    with _files.atomic_output(tmp_path / "x") as slow:
        write(tmp_path / "x", b"quick")
        slow.write(b"slow")
    assert (tmp_path / "x").read_bytes() == b"slow"


def test_a_large_folder_is_not_listed_at_every_write(tmp_path, monkeypatch):
    listing = Mock(return_value=["other"] * 256 * 9)
    monkeypatch.setattr(os, "listdir", listing)
    for _ in range(20):
        write(tmp_path / "x", b"")
    assert listing.call_count == 2


@pytest.fixture
def mapped(tmp_path, monkeypatch):
    """A file that, like a mapped one on Windows, can be renamed but not replaced."""
    path, replace = tmp_path / "x", os.replace
    path.write_bytes(b"old")

    def refusing(source, target):
        if Path(target).exists():
            raise PermissionError(errno.EACCES, "Access is denied", str(source))
        replace(source, target)

    monkeypatch.setattr(_files, "_WINDOWS", True)
    monkeypatch.setattr(os, "replace", refusing)
    return path


def test_windows_moves_a_mapped_file_aside(mapped):
    write(mapped, b"new")
    assert (mapped.read_bytes(), os.listdir(mapped.parent)) == (b"new", ["x"])


@pytest.mark.parametrize("refused", ["rename", "replace"])
def test_windows_keeps_a_file_that_it_cannot_replace(mapped, monkeypatch, refused):
    monkeypatch.setattr(os, refused, Mock(side_effect=PermissionError(errno.EACCES, "In use")))
    with pytest.raises(
        PermissionError, match="close what has it" if refused == "rename" else "use"
    ):
        write(mapped, b"new")
    assert (mapped.read_bytes(), os.listdir(mapped.parent)) == (b"old", ["x"])


@pytest.mark.skipif(os.name == "nt", reason="it stands in for Windows")
def test_windows_opens_a_file_so_that_it_can_be_renamed(mapped, monkeypatch):
    create = Mock(side_effect=lambda path, *_: os.open(path, os.O_RDONLY))
    monkeypatch.setattr(_files, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(ctypes, "WinDLL", lambda _: Mock(CreateFileW=create), raising=False)
    monkeypatch.setattr(os, "O_NOINHERIT", 0, raising=False)
    monkeypatch.setitem(sys.modules, "msvcrt", Mock(open_osfhandle=lambda handle, _: handle))
    with _files.open_replaceable(mapped) as file:
        assert file.read() == b"old"
    assert create.call_args.args[2] & 4  # FILE_SHARE_DELETE
