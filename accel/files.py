"""Writing files so that a crash leaves the old contents or the new, never a mixture."""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from accel.errors import ArgumentError, WriteError

_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def user_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def require_replaceable(path: Path) -> None:
    if path.exists() and not path.is_file():
        kind = "a folder" if path.is_dir() else "a pipe, a socket or a device"
        raise ArgumentError(f"{path} is {kind}, which saving would destroy. Pass the name of an ordinary file.")


@contextlib.contextmanager
def replacing(path: Path, mode: int) -> Iterator[Path]:
    """Yield a temporary path to write, which takes the place of ``path`` if the block ends normally.

    A symbolic link is itself replaced. The file that it points to may belong to another run, as after ``cp -rs``.
    """
    require_replaceable(path)
    temporary = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.tmp")
    with explaining_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch(0o600, exist_ok=False)
        try:
            yield temporary
            temporary.chmod(mode)
            sync(temporary)
            temporary.replace(path)
            sync(path.parent)
        finally:
            temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def explaining_full_disk(path: Path) -> Iterator[None]:
    """Turn a failure for lack of space into a ``WriteError`` that names ``path``."""
    try:
        yield
    except WriteError:
        raise
    except Exception as error:
        # torch.save hides the OSError behind "unexpected pos", and safetensors has only its text.
        text = f"{error} {error.__context__}"
        number = next((number for number in _OUT_OF_SPACE if os.strerror(number) in text), None)
        if number is None:
            raise
        failure = WriteError(
            f"Could not write {path}: {os.strerror(number)}. What was there before is unchanged. "
            "Free some space, or save to another disk."
        )
        failure.errno = number
        raise failure from error
