"""Running several pipelines in step, through DALI's scheduling API."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from .._optional import import_dali
from ..io.adapters import dali_internals

Outputs = Sequence[Any]
"""One run of one pipeline: a tensor list per output, or nothing if it gave no samples."""


class Pipelines:
    """Built pipelines of one batch size. None runs before the first call of `ended` or `run`."""

    def __init__(self, pipelines: Any) -> None:
        self.members = list(pipelines) if isinstance(pipelines, (list, tuple)) else [pipelines]
        _check(self.members)
        self.batch_size: int = self.members[0].max_batch_size
        for pipeline in self.members:
            pipeline.build()
        self._started = self._has_run = False
        self.restored = any(pipeline.is_restored_from_checkpoint for pipeline in self.members)
        self.first_epoch = dali_internals.epoch_of(self.members[0])
        self.have_checkpoints = all(map(dali_internals.can_restore, self.members))
        """Whether their checkpoints hold all of their state."""

    def have_run(self) -> bool:
        return self._has_run or not all(pipeline.empty() for pipeline in self.members)

    def checkpoints(self) -> list[bytes]:
        """Each pipeline's state after the last run that was taken from it."""
        return [pipeline.checkpoint() for pipeline in self.members]

    def restore(self, checkpoints: list[bytes]) -> None:
        """Do for pipelines that have not run what their `checkpoint` argument does."""
        for pipeline, checkpoint in zip(self.members, checkpoints, strict=True):
            dali_internals.restore(pipeline, checkpoint)
        self.restored = True

    def ended(self) -> bool:
        """Whether every pipeline's external source has raised StopIteration and been read out."""
        if not self._started:
            self._started = self._has_run = True
            for pipeline in self._idle():
                pipeline.schedule_run()
        # Each run that is taken schedules another, so only a source's end empties the queue.
        return all(pipeline.empty() for pipeline in self.members)

    @contextmanager
    def run(self) -> Iterator[list[Outputs]]:
        """Each pipeline's next outputs, valid inside the `with` block. Check `ended` first."""
        live = [pipeline for pipeline in self.members if not pipeline.empty()]
        outputs = [p.share_outputs() if p in live else () for p in self.members]
        try:
            yield [each if rows_of(each) else () for each in outputs]
        finally:
            for pipeline in live:
                pipeline.release_outputs()
                pipeline.schedule_run()

    def end_epoch(self) -> None:
        """Let the sources that have ended start over with the next run."""
        if not self._started:
            return
        for pipeline in self._idle():
            # DALI counts an epoch, for its checkpoints, when it reports the end.
            with suppress(StopIteration):
                pipeline.share_outputs()
            pipeline.reset()
        self._started = False

    def seek(self, epoch: int) -> bool:
        """Start the callbacks over with `epoch` as their `epoch_idx`; False if that is impossible.

        A callback is told its position with each call. Readers and iterables keep their own.
        """
        if not all(map(dali_internals.can_set_epoch, self.members)):
            return False
        for pipeline in self.members:
            if self._started:
                _end_early(pipeline)
        self.end_epoch()
        for pipeline in self.members:
            dali_internals.set_epoch(pipeline, epoch)
        return True

    def _idle(self) -> list[Any]:
        return [pipeline for pipeline in self.members if pipeline.empty()]


def rows_of(outputs: Outputs) -> int:
    return len(outputs[0]) if outputs else 0


def _end_early(pipeline: Any) -> None:
    """Drop the runs in hand, and leave `pipeline` as a source's StopIteration does."""
    while not pipeline.empty():
        pipeline.share_outputs()
        pipeline.release_outputs()
    dali_internals.stop_sources(pipeline)


def _check(pipelines: list[Any]) -> None:
    if not pipelines:
        raise ValueError("pipelines is empty: pass one DALI pipeline per device")
    for pipeline in pipelines:
        if not isinstance(pipeline, import_dali().Pipeline):
            hint = " (call a @pipeline_def function to get one)" if callable(pipeline) else ""
            raise TypeError(
                f"pipelines must be DALI pipelines, but got a {type(pipeline).__name__}{hint}"
            )
    if len(set(map(id, pipelines))) < len(pipelines):
        raise ValueError("pipelines names one pipeline twice: make a separate one for each device")
    batch_sizes = [pipeline.max_batch_size for pipeline in pipelines]
    if len(set(batch_sizes)) > 1:
        raise ValueError(f"all pipelines must have one batch_size, but they have {batch_sizes}")
