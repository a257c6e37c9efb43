"""A training loop in outline, to break off and resume."""

import pickle
import random

import numpy as np
import torch

import modtrain as mx
from modtrain.io.adapters.epoch_iterator import EpochIterator

EPOCHS = 3


def seed_all(seed):
    mx.random.seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def content(batch):
    """A batch of any kind as plain lists, with its padding."""
    if isinstance(batch, dict):
        return content(list(batch.values()))
    if isinstance(batch, (list, tuple)):
        return list(map(content, batch))
    if hasattr(batch, "label"):
        return [content(batch.data), content(batch.label), batch.pad]
    return np.asarray(batch.asnumpy() if hasattr(batch, "asnumpy") else batch).tolist()


def draws():
    return [torch.rand(()).item(), np.random.rand(), random.random()]


def stored(tree):
    """`tree` as a checkpoint gives it back: tuples become lists, and other types are refused."""
    if isinstance(tree, dict):
        assert all(type(key) is str for key in tree)
        return {key: stored(value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return list(map(stored, tree))
    plain = bool, int, float, str, bytes, np.ndarray, torch.Tensor, mx.nd.NDArray
    assert tree is None or type(tree) in plain, type(tree)
    return pickle.loads(pickle.dumps(tree))


def train(epochs, begin_epoch=0, save=lambda epoch, log: None):
    """What each step saw and drew. `save` is called wherever a checkpoint could be taken."""
    log = []
    for epoch in range(begin_epoch, EPOCHS):
        for batch in epochs:
            log.append((epoch, content(batch), draws()))
            save(epoch, log)
        log.append(("validation", draws()))
        if epoch + 1 < EPOCHS:
            save(epoch + 1, log)
    return log


def unbroken_run(make):
    """Its log, and for each checkpoint the epoch, data state, random state and steps done."""
    seed_all(1)
    epochs, saves = EpochIterator(make()), []

    def save(epoch, log):
        saves.append((epoch, epochs.state_dict(), mx.random.get_state(), len(log)))

    save(0, [])
    epochs.peek()
    save(0, [])
    return train(epochs, 0, save), saves


def resumed_run(source, save):
    epoch, state, generators, _ = save
    epochs = EpochIterator(source, epoch, stored(state))
    assert epochs.resumed
    mx.random.set_state(stored(generators))
    assert content(epochs.peek())
    return train(epochs, epoch)


def check_every_checkpoint(make, seed=2, every=1):
    """Resume from each checkpoint, under another seed, and compare with the unbroken run."""
    log, saves = unbroken_run(make)
    for number, save in list(enumerate(saves))[::every]:
        seed_all(seed)
        assert resumed_run(make(), save) == log[save[-1] :], f"from checkpoint {number}"
    return len(saves[::every])
