"""Random arrays, seeding, and the state of the generators."""

import json
import operator
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from . import _cuda
from ._distributed import launch_rank
from ._optional import import_mxnet, is_mxnet_loaded
from .context import as_context, torch_device
from .ndarray import random as _sampling

__all__ = ["seed"]
__all__ += _sampling.__all__
globals().update(_sampling.FUNCTIONS)

# Far from the small numbers that scripts add to a seed themselves.
_RANK_STRIDE = 1_000_003

_shuffler: np.random.RandomState | None = None
_seed_owed_to_mxnet: int | None = None


def seed(seed_state: int, ctx: Any = "all") -> None:
    """Seed initializers, random operators and shuffles, on every engine.

    Each GPU of each worker draws numbers of its own. With a context as `ctx`, only that device's
    generator is seeded, and gives the same numbers whichever device it is. As in MXNet, NumPy's
    own generator is left alone.
    """
    global _shuffler, _seed_owed_to_mxnet
    try:
        value = operator.index(seed_state) % 2**32
    except TypeError:
        raise ValueError(f"seed_state must be an integer, but is {seed_state!r}") from None

    rank = 0
    if isinstance(ctx, str) and ctx == "all":
        torch.manual_seed(value)
        # The first GPU of a lone process keeps PyTorch's seed, and so a hand-written loop's draws.
        rank = launch_rank()
        _cuda.seed(lambda gpu: value | gpu << 32 | rank << 40)
        _shuffler = np.random.RandomState(value)
    elif (device := torch_device(as_context(ctx))).type == "cuda":
        _cuda.seed_one(device, value)
    else:
        torch.default_generator.manual_seed(value)

    _seed_owed_to_mxnet = value + rank * _RANK_STRIDE  # It mixes the device in by itself.
    if is_mxnet_loaded():
        pass_seed_to_mxnet()


@contextmanager
def apart(rank: int) -> Iterator[None]:
    """Within `with`, the CPU's generator gives numbers that are this worker's own.

    Afterwards it is as on every other worker that was seeded alike, as they may rely on one order
    of the data to share it out.
    """
    shared = torch.get_rng_state()
    own = torch.default_generator.manual_seed(zlib.crc32(shared.numpy().data, rank)).get_state()
    try:
        yield
    finally:
        has_drawn = not torch.equal(own, torch.get_rng_state())
        torch.set_rng_state(shared)
        if has_drawn:
            torch.rand((), device="cpu")


def pass_seed_to_mxnet() -> None:
    """Hand real MXNet the last seed, if that was set before MXNet was imported."""
    global _seed_owed_to_mxnet
    if _seed_owed_to_mxnet is not None:
        import_mxnet().random.seed(_seed_owed_to_mxnet % 2**31)
        _seed_owed_to_mxnet = None


def shuffle(data: Any, **kwargs: Any) -> Any:
    """An NDArray's rows in a random order.

    NumPy's array is shuffled in place instead: by `np.random.seed` if that was called, as MXNet's
    iterators do, else by `seed`.
    """
    if hasattr(data, "asnumpy"):
        return _sampling.FUNCTIONS["shuffle"](data, **kwargs)
    (np.random if _numpy_was_seeded() or _shuffler is None else _shuffler).shuffle(data)
    return None


def get_state() -> dict[str, Any]:
    """The state of each generator that training may draw from, in plain values."""
    return {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "cuda": [state.numpy().tobytes() for state in _cuda.generator_states()],
        "numpy": {"state": _as_text(np.random), "was_seeded": _numpy_was_seeded()},
        "python": json.dumps(random.getstate()),
        "shuffler": None if _shuffler is None else _as_text(_shuffler),
    }


def set_state(state: dict[str, Any]) -> None:
    """Put the generators back as `get_state` found them. GPUs that are absent are passed over."""
    global _shuffler
    torch.set_rng_state(as_torch_state(state["torch"]))
    _cuda.set_generator_states([as_torch_state(each) for each in state["cuda"]])

    of_numpy = json.loads(state["numpy"]["state"])
    np.random.mtrand.set_bit_generator(getattr(np.random, of_numpy["bit_generator"])())
    if state["numpy"]["was_seeded"]:
        np.random.seed(0)
    np.random.set_state(of_numpy)

    version, words, gauss = json.loads(state["python"])
    random.setstate((version, tuple(words), gauss))

    _shuffler = None
    if state["shuffler"] is not None:
        _shuffler = np.random.RandomState(0)
        _shuffler.set_state(json.loads(state["shuffler"]))


def as_torch_state(state: bytes) -> torch.Tensor:
    """The bytes of a torch generator's state, as that takes them."""
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _as_text(generator: Any) -> str:
    return json.dumps(generator.get_state(legacy=False), default=np.ndarray.tolist)


def _numpy_was_seeded() -> bool:
    # np.random.seed() drops the entropy that the global generator was born with.
    return np.random.mtrand.get_bit_generator().seed_seq is None
