"""A small run with everything that a checkpoint has to hold."""

import modtrain as mx
from tests.models import batch, convnet, cpus, mlp, ready, samples

BATCHES = [batch(*samples(8, seed=seed)) for seed in range(6)]


def untuned(rows, devices=2, **options):
    return ready(mlp(), (rows, 6), devices, optimizer=None, **options)


class Killed(Exception):
    pass


def dies_at(step):
    """A callback that ends the run, with no chance to save, once `step` is done."""

    class Dies(mx.callback.Callback):
        def on_step(self, run):
            if run.step == step:
                raise Killed

    return Dies()


def shuffled(rows=43, batch_size=8, seed=0):
    """Six batches, the last one short."""
    return mx.io.NDArrayIter(*samples(rows, (3, 8, 8), seed), batch_size, shuffle=True)


def long_run(*callbacks, seed=0, source=shuffled, devices=2, module=None, dropout=0.3, **fit):
    """Shuffling, dropout, BatchNorm, momentum and a schedule. Returns the module and history."""
    mx.random.seed(seed)
    trained = mx.mod.Module(
        convnet(batch_norm=True, dropout=dropout), context=cpus(devices), **(module or {})
    )
    schedule = mx.lr_scheduler.FactorScheduler(step=5, factor=0.7)
    defaults = {
        "num_epoch": 3,
        "initializer": mx.init.Xavier(),
        "optimizer_params": {"learning_rate": 0.1, "momentum": 0.9, "lr_scheduler": schedule},
    }
    return trained, trained.fit(source(), callbacks=callbacks, **(defaults | fit))
