"""Saving a run as it goes, and finding where to resume it."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .._files import StrPath
from .._validation import whole_number
from ..checkpoint import archive, shards
from ..checkpoint.folder import RunFolder
from ..checkpoint.tree import freeze
from .base import Callback, Record, Run
from .best import Best, Mode


class Checkpoint(Callback):
    """Saves all that a run needs to go on as if nothing had happened, and resumes from that.

    Args:
        directory: where the files go. It is made if need be, and refused to a second live run.
        every: the number of updates between saves; by default, it saves after each epoch. It also
            saves when `fit` ends, and on SIGTERM or Ctrl-C.
        keep: how many of the latest checkpoints stay, or None for all.
        best: a metric's name. The checkpoint where it was best stays as `best.safetensors`.
        resume: go on from the newest whole checkpoint, if there is one. Otherwise the run starts
            fresh, and earlier checkpoints are moved into a sub-folder.
        mode: "min" or "max", where the name in `best` does not tell.

    Example:
        >>> batches = mx.io.NDArrayIter(np.zeros((8, 2)), np.zeros(8), batch_size=4)
        >>> for epochs in (1, 3):  # The second run trains for two more.
        ...     module = mx.mod.Module(torch.nn.Linear(2, 2), loss="cross_entropy")
        ...     saving = mx.callback.Checkpoint("run")
        ...     history = module.fit(batches, num_epoch=epochs, callbacks=[saving])
        >>> [record["step"] for record in history]
        [2, 4, 6]
    """

    def __init__(
        self,
        directory: StrPath,
        *,
        every: int | None = None,
        keep: int | None = 10,
        best: str | None = None,
        resume: bool = True,
        mode: Mode = None,
    ) -> None:
        self.directory = Path(directory)
        self.every = None if every is None else whole_number("every", every, 1)
        self.resume = resume
        self._folder = RunFolder(directory, None if keep is None else whole_number("keep", keep, 1))
        self._best = None if best is None else Best(best, mode)
        self._is_best = False
        self._writing: Future[None] | None = None

    def reset(self, run: Run) -> None:
        self._is_best = False
        if self._best:
            self._best.choose(run.metric_keys, are_all=run._has_all_keys)

    def on_step(self, run: Run) -> None:
        if self._writing and self._writing.done():
            self._finish_writing()

    def on_record(self, run: Run, record: Record) -> None:
        self._is_best |= bool(self._best and self._best.offer(record))

    def on_end(self, run: Run) -> None:
        self._finish_writing()

    def state_dict(self) -> dict[str, Any]:
        return self._best.state_dict() if self._best else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._best and state:
            self._best.load_state_dict(state)

    def _open(self, run: Run, until: ExitStack) -> tuple[Path, Any] | None:
        """Take the folder, and return the checkpoint to resume from. For rank 0 alone."""
        until.enter_context(self._folder.held_by(run))
        if not self.resume:
            self._folder.set_aside()
        return self._folder.newest_whole()

    def _holds(self, path: Path | None) -> bool:
        return path is not None and path.parent == self.directory

    def _is_due(self, run: Run, *, epoch_ended: bool) -> bool:
        if self._is_best or self.every is None:
            return self._is_best or epoch_ended
        return not epoch_ended and run.step % self.every == 0

    def _save(self, run: Run, state: Callable[[], Any]) -> None:
        """Copy the state here, and write it on another thread. Only one copy exists at a time.

        Shards are not copied: all workers write theirs first.
        """
        self._finish_writing()
        tree, workers, sharded = state(), run.module._shard_workers, dict[str, Any]()
        is_best, self._is_best = self._is_best, False
        if run.rank != 0 and workers is None:
            return
        frozen = freeze(tree, sharded)
        if workers is not None:
            folder = workers.broadcast_object(self._folder.new_shards(run.step))
            frozen = archive.with_shards(frozen, shards.write(folder, sharded, workers))
        if run.rank == 0:
            writer = ThreadPoolExecutor(1, "modtrain-checkpoint")
            self._writing = writer.submit(self._folder.save, run.step, frozen, is_best=is_best)
            writer.shutdown(wait=False)

    def _finish_writing(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
