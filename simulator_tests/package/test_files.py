"""A write that fails leaves the old file whole, and one that succeeds changes only its content."""

import os
import re
import resource
import stat
from contextlib import contextmanager
from pathlib import Path

import pytest

from nkilib._host.files import require_writable, write_file

ROOT = Path(__file__).parents[2]


@contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_failed_write_keeps_the_old_file_and_names_it(tmp_path):
    path = tmp_path / "scales.json"
    path.write_text("old")
    with pytest.raises(OSError, match=r"too large.*scales\.json"), file_size_limit(4096):
        write_file(path, "x" * 5000)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_link_is_followed_and_the_mode_is_kept(tmp_path):
    path, link = tmp_path / ("n" * 255), tmp_path / "link"
    path.write_text("old")
    path.chmod(0o640)
    link.symlink_to(path.name)
    write_file(link, "µs")
    assert link.is_symlink() and path.read_bytes() == "µs".encode()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_a_new_file_gets_the_usual_mode(tmp_path):
    write_file(tmp_path / "ours", b"")
    (tmp_path / "usual").write_bytes(b"")
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_pipe_and_an_open_descriptor_are_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_file(tmp_path / "pipe", "through")
        assert reader.read() == "through"
    with (tmp_path / "log").open("w") as log:
        print("first", file=log, flush=True)
        write_file(f"/dev/fd/{log.fileno()}", "second")
    assert (tmp_path / "log").read_text() == "first\nsecond"


def test_the_early_check_names_the_path_and_leaves_nothing(tmp_path):
    require_writable(tmp_path / "new")
    assert not list(tmp_path.iterdir())
    with pytest.raises(FileNotFoundError, match="missing/new"):
        require_writable(tmp_path / "missing" / "new")
    with pytest.raises(IsADirectoryError):
        require_writable(tmp_path)


def test_the_package_writes_through_write_file():
    direct = re.compile(r"\.write_(text|bytes)\(")
    sources = [*(ROOT / "nkilib").rglob("*.py"), *(ROOT / "hw_tests").glob("*.py")]
    assert sources and not [path for path in sources if direct.search(path.read_text())]
