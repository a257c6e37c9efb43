"""The folder in which a run keeps its checkpoints."""

import logging
import re
import secrets
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from .._files import StrPath
from ..errors import FormatError, ModtrainWarning
from . import archive, shards
from .lock import locked
from .tree import Frozen

_NUMBERED = re.compile(r"step-(\d+)\.safetensors")
_SHARDS = "shards-????????-????????"


class RunFolder:
    """Holds `step-NNNNNNNN.safetensors` for the latest `keep` steps, and `best.safetensors`.

    A sharded model's have their shards in folders, which count only once such a file names them.
    """

    def __init__(self, path: StrPath, keep: int | None) -> None:
        self.path = Path(path)
        self.best = self.path / "best.safetensors"
        self._keep = keep

    def numbered(self) -> list[Path]:
        """The checkpoints, oldest first."""
        found = ((_NUMBERED.fullmatch(path.name), path) for path in self.path.glob("step-*"))
        return [path for _, path in sorted((int(m[1]), path) for m, path in found if m)]

    @contextmanager
    def held_by(self, run: object) -> Iterator[None]:
        """Make the folder, lock it, and clear away what a killed save left in it."""
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path, run):
            for partial in self.path.glob(".*.safetensors.*.partial"):
                partial.unlink()
            self._remove_unused_shards()
            yield

    def newest_whole(self) -> tuple[Path, Any] | None:
        """The newest checkpoint that reads, and its tree, in which shards are meta tensors.

        Damaged ones on the way are renamed.
        """
        for path in reversed(self.numbered()):
            try:
                return path, archive.read(path, archive.RUN, shards.nowhere)
            except FormatError as error:
                self._mark_as_damaged(path, error)
        return None

    def new_shards(self, step: int) -> Path:
        """A step may be saved twice, and the first save has to stay whole meanwhile."""
        return self.path / f"shards-{step:08d}-{secrets.token_hex(4)}"

    def set_aside(self) -> None:
        """Move an earlier run's checkpoints into a folder of their own."""
        if paths := self.numbered() + ([self.best] if self.best.exists() else []):
            folders = (self.path / f"earlier-{number}" for number in count(1))
            folder = next(folder for folder in folders if not folder.exists())
            folder.mkdir()
            for path in [*paths, *self.path.glob(_SHARDS)]:
                path.rename(folder / path.name)
            logging.info('Moved the checkpoints of an earlier run to "%s"', folder)

    def save(self, step: int, frozen: Frozen, *, is_best: bool) -> None:
        """Write one checkpoint, and only then delete the oldest."""
        numbered = self.path / f"step-{step:08d}.safetensors"
        # The best goes first: a run that resumes from this step takes it as written.
        for path in [self.best, numbered] if is_best else [numbered]:
            try:
                archive.write(path, archive.RUN, frozen)
            except OSError as error:
                raise OSError(
                    error.errno,
                    f"cannot write the checkpoint '{path}': {error.strerror or error}. "
                    "Earlier checkpoints are whole.",
                ) from error
        for old in self.numbered()[: -self._keep] if self._keep else ():
            old.unlink()
        self._remove_unused_shards()
        logging.info('Saved checkpoint to "%s"', numbered)

    def _mark_as_damaged(self, path: Path, error: FormatError) -> None:
        # Under its old name it would push whole checkpoints out of the latest `keep`.
        aside = path.replace(path.with_name(f"{path.name}.damaged"))
        outcome = "the one before is used" if self.numbered() else "the run starts fresh"
        message = f"{error}. It is now '{aside.name}', and {outcome}."
        warnings.warn(message, ModtrainWarning, stacklevel=3)

    def _remove_unused_shards(self) -> None:
        """Any file here may name some, such as a copy that the user has made of a checkpoint."""
        unused = {folder.name for folder in self.path.glob(_SHARDS)}
        for path in self.path.glob("*.safetensors*") if unused else ():
            with suppress(ValueError):
                unused -= {index["folder"]} if (index := archive.shards_of(path)) else set()
        for name in unused:
            shutil.rmtree(self.path / name)
