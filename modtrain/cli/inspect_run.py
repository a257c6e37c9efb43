"""`modtrain inspect` for a `Checkpoint`'s file, or for what `modtrain export` made of one."""

from pathlib import Path
from typing import Any

from ..checkpoint import archive
from ..checkpoint.folder import RunFolder
from ..checkpoint.saved_model import SavedModel, read_model
from ..symbol.layers import summarise
from ..training.classes import listed


def is_at(given: str) -> bool:
    path = Path(given)
    if path.is_file():
        return path.suffix == ".safetensors" or archive.is_archive(path)
    return bool(RunFolder(path, None).numbered()) and not Path(f"{given}-symbol.json").exists()


def report(given: str) -> int:
    model = read_model(given)
    shapes = {name: tuple(shape) for name, shape in model.description.get("shapes", {}).items()}
    arrays = {name: tuple(each.shape) for name, each in (model.arg | model.aux).items()}
    if (symbol := model.symbol) is not None:
        print(summarise(symbol, arrays | shapes, list(arrays)), end="\n\n")
    preparation = (model.description.get("preparation") or {}).items()
    facts = {
        **_progress(model),
        "weights": _sizes(model.arg),
        "auxiliary states": model.aux and _sizes(model.aux),
        "inputs": ", ".join(f"{name} {shape}" for name, shape in shapes.items()),
        "classes": model.classes and f"{len(model.classes)}: {listed(model.classes)}",
        "images": ", ".join(f"{name}={_figure(value)}" for name, value in preparation),
    }
    print(model.path, *(f"  {name}: {text}" for name, text in facts.items() if text), sep="\n")
    return 0


def _progress(model: SavedModel) -> dict[str, Any]:
    if (run := model.run) is None:
        return {}
    last = run["history"][-1] if run["history"] else {}
    within = f", and {run['nbatch']:,} batch(es) of the next" if run["nbatch"] else ""
    rules = ", ".join(str(optimizer["rule"]) for optimizer in run["optimizers"])
    scores = [f"{key}={_figure(value)}" for key, value in last.items() if "-" in key]
    return {
        "trained": f"{run['step']:,} step(s): {run['epoch']:,} epoch(s){within}",
        "optimizer": rules + ", with an average of the weights" * model.is_averaged,
        "workers": len(run["workers"]) > 1 and len(run["workers"]),
        f"at step {last.get('step', 0):,}": ", ".join(scores),
    }


def _sizes(tensors: dict[str, Any]) -> str:
    return f"{sum(each.numel() for each in tensors.values()):,} values in {len(tensors):,} array(s)"


def _figure(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
