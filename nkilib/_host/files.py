"""Writing a file so that a failure or an interruption leaves the old one whole."""

import errno
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# These name an open descriptor. Replacing the file behind one would cut its owner off.
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


def write_file(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Write beside `path`, then rename. Text is written as UTF-8.

    A symbolic link is followed, and an existing file keeps its mode. A pipe or a device is written
    to directly. An OSError names `path`.
    """
    # A file name that is not UTF-8 reaches a title or a message as lone surrogates.
    data = content.encode(errors="replace") if isinstance(content, str) else content
    with _naming(path):
        if _is_stream(path):
            with open(path, "ab") as stream:
                stream.write(data)
            return
        with _draft(path) as (draft, target):
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # a full disk may show only now
            draft.replace(target)


def require_writable(path: str | os.PathLike[str]) -> None:
    """Raise now, before a long run, if `write_file` could not create or replace `path`."""
    with _naming(path):
        if not _is_stream(path):
            with _draft(path):
                pass


def _is_stream(path: str | os.PathLike[str]) -> bool:
    if os.path.abspath(path).startswith(_DESCRIPTORS):
        return True
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


@contextmanager
def _draft(path: str | os.PathLike[str]) -> Iterator[tuple[Path, Path]]:
    """An empty file with the target's mode and owner, and the target that it lies beside."""
    target = Path(os.path.realpath(path))
    old = target.stat() if target.exists() else None
    if target.is_dir():
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if old and not os.access(target, os.W_OK):  # a rename would ignore the file's own mode
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    draft = target.with_name(f".nkilib-{uuid.uuid4().hex}.tmp")
    try:
        draft.touch(0o600 if old else 0o666, exist_ok=False)
        if old:
            with suppress(OSError):  # only root may give a file away
                os.chown(draft, old.st_uid, old.st_gid)
            draft.chmod(stat.S_IMODE(old.st_mode))
        yield draft, target
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
