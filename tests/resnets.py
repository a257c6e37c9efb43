"""ResNet-20, as a symbol and in PyTorch, trained for a few steps on small images."""

import torch

import modtrain as mx
from benchmarks.fit_benchmark import symbols, torch_networks
from tests.models import as_list, samples

# The rows of three devices in each step.
STEPS = [(6, 3, 1), (0, 7, 3), (9, 0, 0)]


def lists(devices):
    """The steps in which these of the three have rows. With None, each step as one batch."""
    steps = [(samples(sum(rows), (3, 12, 12), seed), rows) for seed, rows in enumerate(STEPS)]
    if devices is None:
        return [arrays for arrays, _ in steps]
    return [as_list(*arrays, rows)[devices] for arrays, rows in steps if sum(rows[devices])]


def trained(kind, batches, context, kvstore="local", **options):
    """All start from blocks near the identity, which do not amplify a ReLU that rounding flips."""
    torch.manual_seed(0)
    model, sgd = torch_networks.resnet20(), {"learning_rate": 0.01, "momentum": 0.9}
    settings = {"optimizer_params": sgd}
    if kind == "symbol":
        with mx.name.NameManager():
            module = mx.mod.Module(symbol := symbols.resnet20(mx), context=context, **options)
        values = (mx.nd.array(param.detach()) for param in model.parameters())
        settings["arg_params"] = dict(zip(symbol.list_arguments()[1:-1], values, strict=True))
        sgd["rescale_grad"] = 0.1
    else:
        if kind == "converted":
            model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
        module = mx.mod.Module(model, loss="cross_entropy", context=context, **options)
    module.fit(batches, kvstore=kvstore, num_epoch=1, **settings)
    return module
