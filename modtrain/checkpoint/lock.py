"""Keeping a second live run out of a folder."""

import errno
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import ModtrainWarning

_NAME = ".lock"

# The system's locks are between processes. These are the runs of this one, by folder.
_holders: dict[tuple[int, Path], object] = {}


@contextmanager
def locked(folder: Path, run: object) -> Iterator[None]:
    """Within `with`, `folder` is this `run`'s. If it is another's, that is a BlockingIOError.

    It is a POSIX record lock, which ends with its process. Unlike `flock`, it does not pass to a
    loader's forked workers, which may outlive a kill.
    """
    key = os.getpid(), folder.resolve()
    if _holders.get(key) is run:
        yield
        return
    if _holders.setdefault(key, run) is not run:
        raise _in_use(folder)
    descriptor = None
    try:
        descriptor = _acquire(key[1] / _NAME) if os.name == "posix" else None
        yield
    finally:
        if descriptor is not None:
            with suppress(OSError):
                os.unlink(key[1] / _NAME)
            os.close(descriptor)
        del _holders[key]


def _acquire(path: Path) -> int | None:
    import fcntl

    while True:
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError:
            return None  # A run that cannot write here harms no other.
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                os.close(descriptor)
                raise _in_use(path.parent) from None
            message = f"'{path.parent}' cannot be locked ({error.strerror}): start no second run"
            warnings.warn(message, ModtrainWarning, stacklevel=2)
        # A run that has just ended may have removed the file that was opened.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)


def _in_use(folder: Path) -> BlockingIOError:
    return BlockingIOError(
        f"another run is saving its checkpoints in '{folder}'. Stop that one, or give this run a "
        "directory of its own. Workers that share one need kvstore='dist_sync'."
    )
