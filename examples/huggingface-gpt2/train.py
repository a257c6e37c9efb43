"""Fine-tune a pretrained language model on a text, and save it as Hugging Face does."""

import argparse
import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerBase,
    get_linear_schedule_with_warmup,
)

import modtrain as mx

IGNORED = -100
VALIDATION_EVERY = 10


def read_passages(path: Path, tokenizer: PreTrainedTokenizerBase, most: int) -> list[torch.Tensor]:
    """The tokens of each distinct paragraph, in pieces of at most `most`."""
    paragraphs = re.split(r"\n\s*\n", path.read_text("utf-8-sig"))
    # A paragraph that came twice could be in both training and validation.
    distinct = dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs)
    encoded = (tokenizer.encode(text, verbose=False) for text in distinct if text)
    pieces = (piece for tokens in encoded for piece in torch.tensor(tokens).split(most))
    return [piece for piece in pieces if len(piece) > 1]  # The first token is not predicted.


def collate(passages: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    """The model's keywords. Padding is masked, and left out of the loss."""
    labels = pad_sequence(passages, batch_first=True, padding_value=IGNORED)
    mask = labels != IGNORED
    return {"input_ids": labels * mask, "attention_mask": mask.long(), "labels": labels}


def train(args: argparse.Namespace) -> None:
    mx.random.seed(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    passages = read_passages(args.text, tokenizer, args.length)
    if len(passages) < VALIDATION_EVERY:
        raise ValueError(f"'{args.text}' has {len(passages)} passages, too few to hold some out")
    kept = [passage for number, passage in enumerate(passages) if number % VALIDATION_EVERY]
    train_data = DataLoader(kept, args.batch_size, shuffle=True, collate_fn=collate)
    val_data = DataLoader(passages[::VALIDATION_EVERY], args.batch_size, collate_fn=collate)

    model = AutoModelForCausalLM.from_pretrained(args.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    steps = args.num_epochs * math.ceil(len(train_data) / args.accumulate)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

    module = mx.mod.Module(model, loss="model", context=args.devices or "auto")

    def log_perplexity(name: str) -> None:
        loss = dict(module.score(val_data, "loss"))["loss"]
        logging.info("%s-perplexity=%f", name, math.exp(loss))

    log_perplexity("Pretrained")
    module.fit(
        train_data,
        val_data,
        optimizer=optimizer,
        optimizer_params={"lr_scheduler": schedule},
        num_epoch=args.num_epochs,
        accumulate=args.accumulate,
        clip_norm=1.0,
        callbacks=[
            mx.callback.ProgressBar(),
            mx.callback.Checkpoint(args.output / "run", keep=1, best="loss"),
        ],
    )
    module.load_params(args.output / "run/best.safetensors")
    log_perplexity("Fine-tuned")
    model.save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 text file, with an empty line between paragraphs")
    add("output", type=Path, help="the folder for the model, and for the run's checkpoints")
    add("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    add("--length", type=int, default=128, help="the most tokens in a passage")
    add("--batch-size", type=int, default=8, help="passages, over all devices")
    add("--accumulate", type=int, default=1, help="batches for each step")
    add("--lr", type=float, default=2e-4, help="AdamW's highest learning rate")
    add("--num-epochs", type=int, default=1, help="the epoch to stop after")
    add("--devices", nargs="+", help="such as cuda:0 cuda:1; without any, all GPUs or the CPU")
    add("--seed", type=int, default=0, help="of the batches and dropout")
    args = parser.parse_args(argv)

    logging.basicConfig(level=logging.INFO, format="%(message)s")
    logging.getLogger("httpx").setLevel(logging.WARNING)
    try:
        train(args)
    except UnicodeDecodeError:
        parser.exit(2, f"{parser.prog}: error: '{args.text}' is not UTF-8 text\n")
    except (OSError, ValueError, mx.MXNetError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    main()
