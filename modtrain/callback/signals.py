"""Holding SIGTERM and Ctrl-C back until the run has been saved, or a step is whole."""

import _signal  # `signal`, less the enumerations that make it ten times as slow.
import os
import signal
import threading
from types import FrameType
from typing import Any


class HeldSignals:
    """Within `with`, a signal is only noted in `caught`. A second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self.caught = 0
        self._handlers: dict[int, Any] = {}
        self._pid = os.getpid()

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # None stands for a handler that was set from C, and could not be put back.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._catch)

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self.caught and error is None:
            self.release(self.caught)

    def release(self, number: int) -> None:
        """Do what the signal would have done. That returns only if the script's handler does."""
        self.caught = 0
        if watcher := self._handlers.pop(getattr(signal, "SIGCHLD", 0), None):
            signal.signal(signal.SIGCHLD, watcher)
        if not callable(handler := self._handlers.get(number)):
            raise SystemExit(128 + number)
        handler(number, None)

    def _catch(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            # A data loader's forked worker has inherited this handler.
            signal.signal(number, self._handlers[number])
            signal.raise_signal(number)
        elif self.caught and number == signal.SIGINT:
            self.release(number)
        else:
            self.caught = number
            self._overlook_children()

    def _overlook_children(self) -> None:
        """A signal to the process group also ends a `DataLoader`'s workers.

        PyTorch's handler would then raise wherever the run stands, before it could be saved.
        """
        if hasattr(signal, "SIGCHLD") and callable(handler := signal.getsignal(signal.SIGCHLD)):
            self._handlers.setdefault(signal.SIGCHLD, handler)
            signal.signal(signal.SIGCHLD, lambda *_: None)


class Uninterrupted:
    """Ctrl-C takes effect only after `with`, unless it comes twice. Cheap enough for each step."""

    def __enter__(self) -> None:
        self._is_pending, self._handler = False, _signal.getsignal(signal.SIGINT)
        is_main = threading.current_thread() is threading.main_thread()
        self._holds = is_main and callable(self._handler)
        if self._holds:
            _signal.signal(signal.SIGINT, self._catch)

    def __exit__(self, *error: object) -> None:
        if self._holds:
            _signal.signal(signal.SIGINT, self._handler)
        if self._is_pending:
            signal.raise_signal(signal.SIGINT)

    def _catch(self, number: int, frame: FrameType | None) -> None:
        if self._is_pending:
            self._is_pending = False
            self._handler(number, frame)
        self._is_pending = True
