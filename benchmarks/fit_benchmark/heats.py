"""Who races whom, and what `fit` has to reach."""

from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

from .workloads import Workload


@dataclass(frozen=True)
class Contender:
    name: str
    trainer: str
    """Its `Trainer`, as "module.Class", so that only its own process imports that."""
    options: dict[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    reads_records: bool = False
    has_all_cores: bool = True
    """Whether it is told to use them, or else left to its own choice."""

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
    predicts: bool = False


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
MXNET_AS_IT_COMES = replace(MXNET, name="MXNet's fit, its own threads", has_all_cores=False)
MXNET_ENGINE = replace(
    SYMBOL, name="fit, mxnet engine", options={"engine": "mxnet", "cpus": 2}, needs=("mxnet",)
)
PYTORCH = Contender("PyTorch loop", "torch_loop.TorchLoop")
COMPILED = Contender("PyTorch loop, compiled", "torch_loop.TorchLoop", {"compile": "default"})
GRAPHED = Contender(
    "PyTorch loop, reduce-overhead", "torch_loop.TorchLoop", {"compile": "reduce-overhead"}
)
CAPTURED = Contender("PyTorch loop, compiled, in one graph", "torch_loop.CapturedLoop")
PREDICT = Contender("predict, nn.Module", "modtrain_fit.NetworkPredict")
INFERENCE = Contender("PyTorch loop, inference_mode", "torch_loop.InferenceLoop")
FLAX = Contender("Flax loop", "flax_loop.FlaxLoop", needs=_JAX)
GLUON = Contender("Gluon loop", "gluon_loop.GluonLoop", {"library": "modtrain"})
MXNET_GLUON = Contender("MXNet's Gluon loop", GLUON.trainer, {"library": "mxnet"}, needs=("mxnet",))
LIGHTNING = Contender("Lightning", "lightning_fit.LightningFit", needs=("lightning",))

_LISTS = Heat(LISTS, [Peer(SLICED, 1.0)], "lists")


def on_cpu(workload: Workload, with_compiled: bool) -> list[Heat]:
    """A target against the fastest of several peers is one against each of them."""
    if workload.package:
        return of_torch_models(workload, with_compiled)
    peers = [MXNET, MXNET_AS_IT_COMES, PYTORCH, *[COMPILED] * with_compiled]
    return [Heat(SYMBOL, [Peer(peer, _target(workload)) for peer in peers]), _LISTS]


def on_gpu(workload: Workload) -> list[Heat]:
    if workload.package:
        return [Heat(NETWORK, [Peer(CAPTURED, 1.15, memory_target=1.1)])]
    if workload.network == "resnet50":
        peers = [Peer(CAPTURED, 1.15, memory_target=1.1), Peer(FLAX)]
        return [Heat(SYMBOL, peers), Heat(RECORDS, [Peer(SYMBOL, 0.9)], "records"), _LISTS]
    peers = [Peer(CAPTURED, 1.0), Peer(GRAPHED, 1.0), Peer(LIGHTNING, 3.0), Peer(NETWORK)]
    return [Heat(SYMBOL, peers), _LISTS]


def of_torch_models(workload: Workload, with_compiled: bool) -> list[Heat]:
    peers = [PYTORCH, *[COMPILED] * with_compiled]
    return [Heat(NETWORK, [Peer(peer, _target(workload)) for peer in peers])]


def of_flax_models() -> list[Heat]:
    return [Heat(ours, [Peer(FLAX, 0.95)]) for ours in (LINEN, OPTAX)]


def of_predictions() -> list[Heat]:
    return [Heat(PREDICT, [Peer(INFERENCE, 1.3)], predicts=True)]


def of_the_mxnet_engine() -> list[Heat]:
    peers = [replace(peer, options={"cpus": 2}) for peer in (MXNET, MXNET_AS_IT_COMES)]
    # That setting is MXNet's, whoever calls it.
    return [
        Heat(replace(MXNET_ENGINE, has_all_cores=peer.has_all_cores), [Peer(peer, 0.95)])
        for peer in peers
    ]


def of_gluon() -> list[Heat]:
    as_it_comes = replace(
        MXNET_GLUON, name=f"{MXNET_GLUON.name}, its own threads", has_all_cores=False
    )
    return [Heat(GLUON, [Peer(MXNET_GLUON, 1.3), Peer(as_it_comes, 1.3)])]


def of_callbacks() -> list[Heat]:
    return [Heat(SYMBOL, [Peer(WATCHED)])]


def _target(workload: Workload) -> float:
    return 1.3 if workload.package or workload.network == "resnet50" else 1.5
