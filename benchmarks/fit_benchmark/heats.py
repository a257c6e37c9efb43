"""Who races whom, and what `fit` has to reach."""

from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any


@dataclass(frozen=True)
class Contender:
    name: str
    trainer: str
    """Its `Trainer`, as "module.Class", so that only its own process imports that."""
    options: dict[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    reads_records: bool = False

    def missing(self) -> list[str]:
        return [package for package in self.needs if find_spec(package) is None]


@dataclass(frozen=True)
class Peer:
    contender: Contender
    speed_target: float | None = None
    """The least that our speed may be, over its speed."""
    memory_target: float | None = None
    """The most that our peak memory may be, over its peak."""


@dataclass(frozen=True)
class Heat:
    """Contenders that take turns, and so are in memory together."""

    ours: Contender
    peers: list[Peer]
    subject: str = "peers"
    """One of `SUBJECTS`."""


SUBJECTS = ("peers", "lists", "records")

_JAX = ("jax", "flax", "optax")

SYMBOL = Contender("fit", "modtrain_fit.SymbolFit")
UNCOMPILED = Contender("fit, compile=False", "modtrain_fit.SymbolFit", {"compile": False})
NETWORK = Contender("fit, nn.Module", "modtrain_fit.NetworkFit")
LINEN = Contender("fit, Linen", "linen_fit.LinenFit", needs=_JAX)
OPTAX = Contender("fit, Linen and Optax", "linen_fit.OptaxFit", needs=_JAX)
LISTS = Contender("fit, lists of batches", "modtrain_fit.TwoDeviceFit", {"as_lists": True})
SLICED = Contender("fit, one sliced batch", "modtrain_fit.TwoDeviceFit", {"as_lists": False})
RECORDS = Contender("fit, JPEG records", "modtrain_fit.RecordFit", reads_records=True)
WATCHED = Contender("fit, with callbacks", "modtrain_fit.WatchedFit", needs=("tensorboard",))
MXNET = Contender("MXNet's fit", "module_fit.MXNetFit", needs=("mxnet",))
PYTORCH = Contender("PyTorch loop", "torch_loop.TorchLoop")
COMPILED = Contender("PyTorch loop, compiled", "torch_loop.TorchLoop", {"compile": True})
FLAX = Contender("Flax loop", "flax_loop.FlaxLoop", needs=_JAX)
LIGHTNING = Contender("Lightning", "lightning_fit.LightningFit", needs=("lightning",))

_LISTS = Heat(LISTS, [Peer(SLICED, 1.0)], "lists")


def on_cpu(network: str, with_compiled: bool) -> list[Heat]:
    has_targets = network != "resnet50"
    peers = [
        Peer(MXNET, 1.5 if has_targets else None),
        Peer(PYTORCH, 1.25 if has_targets else None),
    ]
    return [Heat(SYMBOL, [*peers, Peer(COMPILED)] if with_compiled else peers), _LISTS]


def on_gpu(network: str) -> list[Heat]:
    """A target against the faster of PyTorch and Flax is one against each of them."""
    if network == "resnet50":
        peers = [Peer(COMPILED, 1.15, memory_target=1.1), Peer(FLAX, 1.15)]
        return [Heat(SYMBOL, peers), Heat(RECORDS, [Peer(SYMBOL, 0.9)], "records"), _LISTS]
    if network == "lenet":
        return [Heat(SYMBOL, [Peer(COMPILED), Peer(FLAX), Peer(LIGHTNING)]), _LISTS]
    return [Heat(SYMBOL, [Peer(COMPILED, 1.0), Peer(FLAX, 1.0), Peer(LIGHTNING, 3.0)]), _LISTS]


def of_torch_models(network: str, with_compiled: bool) -> list[Heat]:
    peers = [Peer(PYTORCH, _of_own_loop(network))]
    return [Heat(NETWORK, [*peers, Peer(COMPILED)] if with_compiled else peers)]


def of_flax_models(network: str) -> list[Heat]:
    return [Heat(ours, [Peer(FLAX, _of_own_loop(network))]) for ours in (LINEN, OPTAX)]


def of_callbacks() -> list[Heat]:
    return [Heat(SYMBOL, [Peer(WATCHED)])]


def _of_own_loop(network: str) -> float | None:
    return 0.95 if network == "lenet" else None
