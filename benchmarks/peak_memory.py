"""Peak memory in training, over a hand-written loop's, at 50 million parameters. Needs Linux.

    python benchmarks/peak_memory.py

Each run has a process to itself. Its figure is the peak of resident memory, less what the process
held before it made the model. Both sides have the same model, batches and optimizer.
"""

import argparse
import multiprocessing
import os
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import modtrain as mx

# Enough for every execution mode that `fit` moves through.
STEPS = 28


class Perceptron(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            *(f() for _ in range(12) for f in (partial(nn.Linear, 2048, 2048), nn.ReLU))
        )


def vectors() -> Any:
    return torch.randn(32, 2048), torch.randint(2048, (32,))


def resnet() -> nn.Module:
    import torchvision

    return torchvision.models.resnet101(num_classes=4096)


def images(rows: int = 8, side: int = 96) -> Any:
    return torch.randn(rows, 3, side, side), torch.randint(4096, (rows,))


def gpt2() -> nn.Module:
    import transformers

    sizes = {"vocab_size": 10_000, "n_positions": 64, "n_embd": 768, "n_layer": 6}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )


def lora() -> nn.Module:
    import peft

    torch.set_default_dtype(torch.bfloat16)
    model = gpt2()
    torch.set_default_dtype(torch.float32)
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    )


def tokens() -> Any:
    ids = torch.randint(10_000, (2, 32))
    return {"input_ids": ids, "labels": ids}


SGD = partial(torch.optim.SGD, lr=1e-3, momentum=0.9)
ADAMW = partial(torch.optim.AdamW, lr=1e-4)


@dataclass(frozen=True)
class Work:
    model: Callable[[], nn.Module]
    batch: Callable[[], Any]
    optimizer: Callable[..., torch.optim.Optimizer]
    named_optimizer: tuple[str, dict[str, float]] | None = None
    """The rule of ours that `fit` takes in the place of `optimizer`."""
    accumulate: int = 1
    clip_norm: float | None = None


WORKS = {
    "MLP, SGD": Work(Perceptron, vectors, partial(torch.optim.SGD, lr=1e-3)),
    "MLP, AdamW": Work(Perceptron, vectors, ADAMW),
    "MLP, our adam": Work(Perceptron, vectors, ADAMW, ("adam", {"learning_rate": 1e-4})),
    "MLP, momentum, accumulated and clipped": Work(Perceptron, vectors, SGD, None, 2, 1.0),
    "ResNet-101, momentum, 8 small images": Work(resnet, images, SGD),
    "ResNet-101, momentum, 12 large images": Work(resnet, partial(images, 12, 224), SGD),
    "GPT-2, AdamW, clipped": Work(gpt2, tokens, ADAMW, clip_norm=1.0),
    "GPT-2 in bfloat16, LoRA": Work(lora, tokens, ADAMW),
}


def by_hand(work: Work, model: nn.Module, batches: list[Any]) -> None:
    optimizer = work.optimizer(model.parameters())
    for number, batch in enumerate(batches, 1):
        if isinstance(batch, dict):
            loss = model(**batch).loss
        else:
            loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
        (loss / work.accumulate).backward()
        if number % work.accumulate == 0:
            if work.clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), work.clip_norm)
            optimizer.step()
            optimizer.zero_grad()


def fit(work: Work, model: nn.Module, batches: list[Any]) -> None:
    optimizer, settings = work.named_optimizer or (work.optimizer, {})
    loss = "model" if isinstance(batches[0], dict) else "cross_entropy"
    mx.mod.Module(model, loss=loss).fit(
        batches,
        eval_metric="loss",
        optimizer=optimizer,
        optimizer_params=settings,
        num_epoch=1,
        accumulate=work.accumulate,
        clip_norm=work.clip_norm,
    )


def megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024 / 1e6


def peak(train: Callable[[Work, nn.Module, list[Any]], None], name: str) -> float:
    work = WORKS[name]
    with torch.device("meta"):  # For the imports.
        work.optimizer(work.model().parameters())
    batches = [work.batch() for _ in range(STEPS)]
    before = megabytes("VmRSS")
    train(work, work.model(), batches)
    return megabytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS))
    args = parser.parse_args()
    # Freed tensors go back to the system at once. What malloc keeps varies from run to run.
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", "65536")
    print("| work | by hand, MB | `fit`, MB | ratio |\n| --- | --: | --: | --: |")
    for name in args.work:
        peaks = []
        for train in (by_hand, fit):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peaks.append(process.submit(peak, train, name).result())
        print(
            f"| {name} | {peaks[0]:,.0f} | {peaks[1]:,.0f} | {peaks[1] / peaks[0]:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
