"""A model's parameters and auxiliary states on all its devices, read and written as one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import Tensor

from .._distributed import ProcessGroup
from ..engine.base import Engine
from ..engine.replica import FlatArrays, Replica, lay_out, layout_of, mean_of
from ..errors import ParameterError, ShapeError
from .communicator import Communicator
from .scatter_gather import Tensors


class ReplicatedWeights:
    """The replicas have the same parameters, and each its own BatchNorm statistics."""

    def __init__(
        self, engine: Engine, replicas: Sequence[Replica], communicator: Communicator
    ) -> None:
        self._engine, self._replicas, self._communicator = engine, replicas, communicator

    def read(self, names: Sequence[str], *, on_host: bool = True) -> tuple[Tensors, Tensors]:
        """These parameters themselves, of the first device, and the mean of the auxiliary states.

        They are `on_host`, or else where they lie and as a checkpoint stores them.
        """
        engine, first = self._engine, self._replicas[0]
        with engine.stepping():
            engine.wait()
            params = first.params.on_host() if on_host else first.params
            aux = mean_of(self._read_aux(), engine.aux_names)
        stored = (lambda _, shard: shard) if on_host else engine.as_stored
        return {name: stored(name, params[name]) for name in names}, aux

    def write(self, params: Tensors, aux: Tensors) -> None:
        """Copy these values to every device: all of them or, if one does not fit, none."""
        with self._engine.stepping():
            check_shapes(params, self._replicas[0].params)
            check_shapes(aux, self._replicas[0].aux)
            self._engine.wait()
            held = [kind for replica in self._replicas for kind in (replica.params, replica.aux)]
            live = {tensor.untyped_storage() for kind in held for tensor in kind.buffers}
            # A value may be a live array that an earlier copy would overwrite.
            given = [
                {name: v.clone() if v.untyped_storage() in live else v for name, v in kind.items()}
                for kind in (params, aux)
            ]
            for own, values in zip(held, given * len(self._replicas), strict=True):
                for name, value in values.items():
                    own[name].copy_(value)
            self._engine.show_weights()

    def broadcast(self) -> None:
        """The first device's have changed: give them to the others, and to the user's model."""
        self._engine.send_weights(self._communicator.broadcast)
        self._engine.show_weights()

    def broadcast_from_rank_0(self, process_group: ProcessGroup) -> None:
        """Give every process the parameters and auxiliary states of the first."""
        if process_group.size == 1:
            return
        with self._engine.stepping():
            first = self._replicas[0]
            kinds = [first.aux] if first.shards else [first.params, first.aux]
            models = process_group.all_gather_object(list(map(layout_of, kinds)))
            if odd := [rank for rank, model in enumerate(models) if model != models[0]]:
                raise ParameterError(f"worker {odd[0]} has another model, or engine, than worker 0")
            self._engine.wait()
            for buffer in (buffer for kind in kinds for buffer in kind.buffers):
                process_group.broadcast(values := buffer.contiguous())
                buffer.copy_(values)
            for replica in self._replicas[1:]:
                replica.load_states(first.aux)
                for own, buffer in zip(replica.params.buffers, first.params.buffers, strict=True):
                    own.copy_(buffer)
            self._engine.show_weights()

    def average_aux(self, process_group: ProcessGroup) -> None:
        """Give every device of every process the mean of their BatchNorm statistics."""
        if len(self._replicas) > 1 or process_group.size > 1:
            everyones = process_group.all_gather_object(self._read_aux())
            mean = mean_of([each for some in everyones for each in some])
            self._write_aux([mean] * len(self._replicas))

    @contextmanager
    def aux_averaged(self, process_group: ProcessGroup) -> Iterator[None]:
        """`average_aux`, and after `with`, each device has its own statistics again."""
        with self._engine.in_call():
            own = self._read_aux()
            self.average_aux(process_group)
        try:
            yield
        finally:
            with self._engine.in_call():
                self._write_aux(own)

    def load_aux(self, saved: Sequence[Mapping[str, Tensor] | Tensor]) -> None:
        """Give each device its auxiliary states from a checkpoint."""
        self._write_aux([self._by_name(own) if isinstance(own, Tensor) else own for own in saved])
        self._engine.note_loaded_states()

    def _read_aux(self) -> list[Tensors]:
        """Copies on the host, for each device."""
        with self._engine.stepping():
            self._engine.wait()
            held = [replica.aux.on_host() for replica in self._replicas]
        return [{name: state.clone() for name, state in own.items()} for own in held]

    def _write_aux(self, values: Sequence[Mapping[str, Tensor]]) -> None:
        with self._engine.stepping():
            self._engine.wait()
            for replica, own in zip(self._replicas, values, strict=True):
                replica.load_states(own)
            self._engine.show_weights()

    def _by_name(self, flat: Tensor) -> FlatArrays:
        """A device's states, from the flat buffer in which version 1 of the format has them."""
        held, engine = self._replicas[0].aux, self._engine
        shapes = {n: tuple(held[n].shape) for n in held if n not in engine.optional_states}
        return FlatArrays(lay_out(shapes, engine.strides, {}), flat.device, [flat])


def check_shapes(values: Mapping[str, Tensor], held: Mapping[str, Tensor]) -> None:
    for name, value in values.items():
        if value.shape != held[name].shape:
            raise ShapeError(
                f"'{name}' was given with shape {tuple(value.shape)}, but the model needs "
                f"{tuple(held[name].shape)}. To fine-tune with a new last layer, pass "
                "drop_last_layer=True. To start another layer afresh, leave it out and "
                "pass allow_missing=True."
            )
