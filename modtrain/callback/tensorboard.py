"""A run's metrics as TensorBoard's event files."""

import logging
import os
import re
import secrets
import time
from pathlib import Path
from typing import Any, BinaryIO

from .._files import StrPath
from .._optional import import_extra
from .base import Record, Run
from .file_logger import FileLogger, unused_path

_NAME = re.compile(r"events\.out\.tfevents\.\d+\.modtrain-(?P<run>\w+)\.\d+")


class TensorBoard(FileLogger):
    """Writes what `CSVLogger` does as scalars, with tags such as `train/accuracy`.

    A resumed run removes the events that came after its checkpoint. Those of another run of
    modtrain move to a sub-folder, where TensorBoard shows them as a run of their own.
    """

    def __init__(self, directory: StrPath, *, every: int | None = None) -> None:
        super().__init__(every)
        self.directory = Path(directory)
        self._events = import_extra("tensorboard.compat.proto.event_pb2", "tensorboard")
        self._records = import_extra("tensorboard.summary.writer.record_writer", "tensorboard")
        self._file: BinaryIO
        self._run_id = ""
        self._sizes: dict[str, int] = {}
        self._step, self._tags = 0, list[str]()

    def _open(self, run: Run, position: Any) -> None:
        if self.directory.exists() and not self.directory.is_dir():
            raise NotADirectoryError(
                f"TensorBoard needs a folder, but '{self.directory}' is a file"
            )
        self.directory.mkdir(parents=True, exist_ok=True)
        self._run_id, sizes, self._step, tags = position or (secrets.token_hex(4), {}, 0, [])
        self._sizes, self._tags = dict(sizes), list(tags)
        self._roll_back()
        # A TensorBoard that is watching never rereads a file, and takes files in order of name.
        name = f"events.out.tfevents.{int(time.time())}.modtrain-{self._run_id}.{len(sizes):04d}"
        self._file = open(self.directory / name, "xb")  # noqa: SIM115
        self._append(self._events.Event(file_version="brain.Event:2"))

    def _position(self) -> Any:
        return [self._run_id, dict(self._sizes), self._step, list(self._tags)]

    def _write(self, row: Record) -> None:
        step = row.pop("step")
        if step != self._step:
            self._step, self._tags = step, []
        event = self._events.Event(step=step)
        for key, value in row.items():
            tag = re.sub(r"^(train|val)-", r"\1/", key)
            if tag not in self._tags and isinstance(value, int | float):
                event.summary.value.add(tag=tag, simple_value=value)
                self._tags.append(tag)
        if event.summary.value:
            self._append(event)

    def _close(self) -> None:
        self._file.close()

    def _append(self, event: Any) -> None:
        event.wall_time = time.time()
        self._records.RecordWriter(self._file).write(event.SerializeToString())
        self._file.flush()
        self._sizes[os.path.basename(self._file.name)] = self._file.tell()

    def _roll_back(self) -> None:
        """Leave this run's files as they were at its checkpoint, and no other run's beside them."""
        aside = unused_path(self.directory, "earlier-")
        for path in list(self.directory.iterdir()):
            if not (match := _NAME.fullmatch(path.name)):
                continue
            if match["run"] != self._run_id:
                aside.mkdir(exist_ok=True)
                path.rename(aside / path.name)
            elif path.name in self._sizes:
                os.truncate(path, min(self._sizes[path.name], path.stat().st_size))
            else:
                path.unlink()
        if aside.exists():
            logging.info('Moved the events of an earlier run to "%s"', aside)
