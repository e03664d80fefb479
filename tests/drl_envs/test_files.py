"""Atomic saves: permissions, killed processes and concurrent writers."""

import errno
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from drl_envs import files
from drl_envs.files import open_atomically

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions and locks")
root_only = pytest.mark.skipif(sys.platform == "win32" or os.geteuid() != 0, reason="needs chown")

PAUSED_SAVE_SCRIPT = """
import sys
from drl_envs.files import open_atomically

with open_atomically(sys.argv[1]) as file:
    file.write(b"child")
    file.flush()
    print("paused", flush=True)
    sys.stdin.readline()
"""
REPEATED_SAVE_SCRIPT = """
import sys
from drl_envs.files import open_atomically

print("paused", flush=True)
sys.stdin.readline()
for _ in range(50):
    with open_atomically(sys.argv[1]) as file:
        file.write(sys.argv[2].encode() * 20_000)
"""


def save_bytes(path, content=b"new"):
    with open_atomically(path) as file:
        file.write(content)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@contextmanager
def start_paused_process(script, *arguments):
    """Run `script` until it pauses. It resumes when its standard input is closed."""
    with subprocess.Popen(
        [sys.executable, "-c", script, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=Path(files.__file__).parents[1],
    ) as process:
        assert process.stdout.readline() == "paused\n"
        yield process


@pytest.fixture
def target(tmp_path):
    path = tmp_path / "target"
    path.write_bytes(b"old")
    return path


@pytest.fixture(params=[0o022, 0o077, 0o002], ids=oct)
def umask(request):
    previous_umask = os.umask(request.param)
    yield request.param
    os.umask(previous_umask)


@posix_only
def test_new_file_follows_umask(tmp_path, umask):
    save_bytes(path := tmp_path / "missing" / "target")
    assert (get_mode(path), path.read_bytes()) == (0o666 & ~umask, b"new")


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o666, 0o755], ids=oct)
def test_replacement_is_private_while_written_and_keeps_mode(target, umask, mode):
    target.chmod(mode)
    with open_atomically(target) as file:
        file.write(b"new")
        assert {get_mode(path) for path in target.parent.iterdir() if path != target} == {0o600}
    assert (get_mode(target), target.read_bytes()) == (mode, b"new")


@root_only
def test_replacement_keeps_owner_and_group(target):
    os.chown(target, 1234, 5678)
    target.chmod(0o640)
    save_bytes(target)
    assert (target.stat().st_uid, target.stat().st_gid, get_mode(target)) == (1234, 5678, 0o640)


@root_only
@pytest.mark.parametrize(("mode", "expected"), [(0o640, 0o600), (0o664, 0o644)], ids=oct)
def test_different_group_gains_no_access(target, monkeypatch, mode, expected):
    def deny_permission(*arguments):
        raise PermissionError

    os.chown(target, -1, 5678)
    target.chmod(mode)
    monkeypatch.setattr(os, "fchown", deny_permission)
    save_bytes(target)
    assert (get_mode(target), target.read_bytes()) == (expected, b"new")


@posix_only
def test_symbolic_link_is_followed(target):
    (link := target.with_name("link")).symlink_to(target)
    save_bytes(link)
    assert (link.is_symlink(), target.read_bytes()) == (True, b"new")


def test_failed_save_keeps_old_file_and_names_path(target):
    with pytest.raises(OSError, match="No space") as caught, open_atomically(target):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(target))
    assert (list_names(target.parent), target.read_bytes()) == (["target"], b"old")


@pytest.mark.parametrize("next_name", ["target", "other"])
def test_next_save_removes_files_of_killed_saves(target, next_name):
    with (
        start_paused_process(PAUSED_SAVE_SCRIPT, target) as first,
        start_paused_process(PAUSED_SAVE_SCRIPT, target) as second,
    ):
        first.kill()
        second.kill()
    assert len(list(target.parent.glob("*.partial"))) == 2
    assert target.read_bytes() == b"old"
    save_bytes(target.with_name(next_name))
    assert list_names(target.parent) == sorted({"target", next_name})


def test_cleanup_removes_unpaired_temporary_files_and_no_other_file(tmp_path):
    unrelated_names = [".notes.partial", "download.partial", f".{'c' * 32}.partial.txt"]
    for name in [f".{'a' * 32}.partial", f".{'b' * 32}.partial.lock", *unrelated_names]:
        (tmp_path / name).touch()
    save_bytes(tmp_path / "target")
    assert list_names(tmp_path) == sorted(["target", *unrelated_names])


def test_save_in_progress_in_another_process_is_not_removed(target):
    with start_paused_process(PAUSED_SAVE_SCRIPT, target) as process:
        save_bytes(target)
        assert target.read_bytes() == b"new"
    assert process.returncode == 0
    assert (list_names(target.parent), target.read_bytes()) == (["target"], b"child")


def test_save_just_before_another_rename_does_not_remove_its_file(target, monkeypatch):
    def save_then_replace(source, destination):
        monkeypatch.undo()
        save_bytes(target, b"inner")
        source.replace(destination)

    monkeypatch.setattr(Path, "replace", save_then_replace)
    save_bytes(target, b"outer")
    assert (list_names(target.parent), target.read_bytes()) == (["target"], b"outer")


@posix_only
def test_lock_file_removed_before_locking_is_recreated(target, monkeypatch):
    def save_then_lock(*arguments):
        monkeypatch.undo()
        save_bytes(target)
        files.fcntl.flock(*arguments)

    monkeypatch.setattr(files.fcntl, "flock", save_then_lock)
    with open_atomically(target) as file:
        file.write(b"outer")
        save_bytes(target)
    assert (list_names(target.parent), target.read_bytes()) == (["target"], b"outer")


@posix_only
def test_overlapping_saves_succeed_on_file_system_without_locks(target, monkeypatch):
    def refuse_lock(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(files.fcntl, "flock", refuse_lock)
    with open_atomically(target) as file:
        file.write(b"outer")
        save_bytes(target)
    assert (list_names(target.parent), target.read_bytes()) == (["target"], b"outer")


@posix_only
def test_concurrent_threads_and_processes_write_only_complete_files(target):
    complete_contents = {letter.encode() * 20_000 for letter in "abcde"}

    def save_repeatedly(name, letter):
        for _ in range(50):
            save_bytes(path := target.with_name(name), letter * 20_000)
            assert path.read_bytes() in complete_contents

    target.chmod(0o640)
    with (
        start_paused_process(REPEATED_SAVE_SCRIPT, target, "a") as first,
        start_paused_process(REPEATED_SAVE_SCRIPT, target, "b") as second,
        ThreadPoolExecutor(3) as pool,
    ):
        first.stdin.close()
        second.stdin.close()
        list(pool.map(save_repeatedly, ["target", "target", "other"], [b"c", b"d", b"e"]))
    assert (first.returncode, second.returncode) == (0, 0)
    assert (list_names(target.parent), get_mode(target)) == (["other", "target"], 0o640)
    assert target.read_bytes() in complete_contents
