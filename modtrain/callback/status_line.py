"""A terminal's last line, drawn over and over while other output scrolls past above it."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

_USUAL_COLUMNS = 80


def is_terminal(stream: Any) -> bool:
    try:
        return bool(stream.isatty())
    except (AttributeError, ValueError):
        return False


def write(stream: TextIO, text: str) -> None:
    # A terminal or a pipe that has gone away is no reason to stop training.
    with suppress(OSError, ValueError):
        stream.write(text)
        stream.flush()


class StatusLine:
    """Until `close`, whatever `print` or `logging` sends to a terminal wipes this line first.

    A `tqdm` object would be torn by `print`, and its lock fixes `multiprocessing`'s start method,
    after which a script's `set_start_method` raises. So tqdm only formats the bar.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream.stream if isinstance(stream, _StreamProxy) else stream
        self._text = ""
        self._drawn = 0
        self._is_mid_line = False
        self._lock = threading.RLock()
        self._pid = os.getpid()
        # `print` on another thread holds no reference to its stream, so these must outlive it.
        self._wrappers: list[_StreamProxy] = []
        for owner, name in _stream_holders():
            if is_terminal(held := getattr(owner, name, None)):
                self._wrappers.append(_StreamProxy(held, self))
                # Logging's handler of last resort follows `sys.stderr`, and cannot be set.
                with suppress(AttributeError):
                    setattr(owner, name, self._wrappers[-1])
        atexit.register(self.close)

    @property
    def columns(self) -> int:
        """How much fits. The last column stays free, as some terminals wrap once it is written."""
        with suppress(OSError, ValueError, AttributeError):
            return (os.get_terminal_size(self._stream.fileno()).columns or _USUAL_COLUMNS) - 1
        return _USUAL_COLUMNS - 1

    def show(self, text: str) -> None:
        with self._lock:
            self._text = text[: self.columns]
            if not self._is_mid_line:
                write(self._stream, f"\r{self._text:{self._drawn}}")
                self._drawn = len(self._text)

    def restore(self) -> None:
        """Draw the line again if other output has wiped it."""
        if self._text and not self._drawn:
            self.show(self._text)

    def leave(self, text: str) -> None:
        """Put a line that stays in this one's place."""
        self._text, line = "", "\n" * self._is_mid_line + f"{text}\n"
        with self.cleared(line):
            write(self._stream, line)

    def close(self) -> None:
        atexit.unregister(self.close)
        with self.cleared(""):
            self._text = ""
        # Handlers that were made in the meantime have taken a wrapper from `sys`.
        for owner, name in _stream_holders():
            if isinstance(held := getattr(owner, name, None), _StreamProxy) and held.line is self:
                with suppress(AttributeError):
                    setattr(owner, name, held.stream)

    @contextmanager
    def cleared(self, text: str) -> Iterator[None]:
        """Keep the line off the screen while `text` is written."""
        if os.getpid() != self._pid:
            # A forked data loader may have inherited the lock while it was held.
            yield
            return
        with self._lock:
            if self._drawn:
                write(self._stream, f"\r{'':{self._drawn}}\r")
                self._drawn = 0
            if text:
                self._is_mid_line = not text.endswith("\n")
            yield


class _StreamProxy:
    """A stream that clears the status line before each write."""

    def __init__(self, stream: Any, line: StatusLine) -> None:
        self.stream, self.line = stream, line

    def write(self, text: str) -> int:
        with self.line.cleared(text):
            return self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def _stream_holders() -> list[tuple[Any, str]]:
    """Each object and attribute under which a stream for messages is kept."""
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = {each for logger in loggers for each in getattr(logger, "handlers", ())}
    return [(sys, "stdout"), (sys, "stderr"), *((handler, "stream") for handler in handlers)]
