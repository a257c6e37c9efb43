"""`ema` covers BatchNorm's statistics, and validation leaves training alone."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import modtrain as mx
from modtrain.errors import ModtrainWarning
from tests.models import assert_same_weights, samples, weights
from tests.networks import assert_same_model, fit_on, mlp, vectors
from tests.runs import Killed, dies_at, long_run

pytestmark = pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning")

BATCHES = vectors(6)


def test_the_statistics_are_averaged_like_the_weights_in_the_module_and_in_its_checkpoint(tmp_path):
    class Notes(mx.callback.Callback):
        def on_step(self, run):
            seen.append(weights(run.module))

    seen = []
    module, _ = long_run(Notes(), mx.callback.Checkpoint(tmp_path), ema=0.8, num_epoch=1)
    shares = 0.8 ** np.arange(len(seen))[::-1]
    wanted = {name: np.average([each[name] for each in seen], 0, shares) for name in seen[0]}
    with module.averaged():
        assert_same_weights(module, wanted)
    module.load_params(tmp_path / "step-00000006.safetensors", averaged=True)
    assert_same_weights(module, wanted)


def test_validation_uses_them_and_a_mask_of_infinities_stays_one():
    model = mlp(nn.BatchNorm1d(8))
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    module = fit_on(2, model, BATCHES, eval_data=BATCHES[:1], ema=0.9)
    raw = model[2].running_var.clone()
    with module.averaged():
        loss = nn.functional.cross_entropy(model.eval()(BATCHES[0][0]), BATCHES[0][1]).item()
        assert (model[2].running_var > raw).all() and model.mask.tolist() == [0, -torch.inf]
    assert module.history[0]["val-loss"] == pytest.approx(loss, rel=1e-5)


def test_they_resume_bit_for_bit(tmp_path):
    def run(*callbacks):
        settings = {"ema": 0.8, "eval_data": [samples(8, (3, 8, 8))], "eval_metric": "ce"}
        return [record["val-cross-entropy"] for record in long_run(*callbacks, **settings)[1]]

    with pytest.raises(Killed):
        run(mx.callback.Checkpoint(tmp_path, every=1), dies_at(9))
    assert run(mx.callback.Checkpoint(tmp_path)) == run()


def test_raw_weights_of_a_checkpoint_that_was_chosen_on_its_average_come_with_a_warning(tmp_path):
    for folder, ema in (("plain", None), ("averaged", 0.9)):
        saving = mx.callback.Checkpoint(tmp_path / folder, best="loss")
        fit_on(1, mlp(), BATCHES, eval_data=BATCHES, ema=ema, callbacks=[saving])
    best = tmp_path / "averaged" / "best.safetensors"
    with pytest.warns(ModtrainWarning, match="best by the average.*averaged=True"):
        mx.mod.Module(mlp()).load_params(best)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        mx.mod.Module(mlp()).load_params(best, averaged=False)
        mx.mod.Module(mlp()).load_params(best, averaged=True)
        mx.mod.Module(mlp()).load_params(tmp_path / "plain" / "best.safetensors")


@pytest.mark.parametrize("every", [None, 2])
def test_validating_does_not_change_what_a_run_trains_to(every):
    rows = [row for x, y in BATCHES for row in zip(x, y, strict=True)]

    def noisy(samples):
        x, y = torch.utils.data.default_collate(samples)
        return x + np.float32(np.random.normal()), y

    def run(**settings):
        mx.random.seed(0), np.random.seed(0)
        loader = DataLoader(rows, 7, shuffle=True, collate_fn=noisy)
        fit_on(1, model := mlp(nn.Dropout()), loader, num_epoch=3, **settings)
        return model

    assert_same_model(
        run(eval_data=DataLoader(rows, 7, collate_fn=noisy), eval_every=every), run(), 0
    )
