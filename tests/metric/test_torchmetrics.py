"""torchmetrics objects as `eval_metric`, against scikit-learn."""

import importlib

import pytest
import torch
from sklearn import metrics as oracle

import modtrain as mx
from tests.networks import fit_on, mlp, vectors
from tests.runs import Killed, dies_at

pytestmark = pytest.mark.model_zoo

X, Y = vectors(1, rows=45)[0]


@pytest.fixture
def torchmetrics():
    return importlib.import_module("torchmetrics")


def test_padding_is_left_out_and_float_labels_are_classes(torchmetrics):
    module = fit_on(2, model := mlp(), source := mx.io.NDArrayIter(X, Y.float(), 8))
    task = {"task": "multiclass", "num_classes": 4}
    collection = {
        "auc": torchmetrics.AUROC(**task),
        "recall": torchmetrics.Recall(**task, average=None),
    }
    given = [
        torchmetrics.F1Score(**task, average="macro"),
        torchmetrics.MetricCollection(collection),
    ]
    scores = model(X).detach().softmax(1)
    wanted = {
        "multiclass_f1_score": oracle.f1_score(Y, scores.argmax(1), average="macro"),
        "auc": oracle.roc_auc_score(Y, scores, multi_class="ovr"),
    }
    recalls = oracle.recall_score(Y, scores.argmax(1), average=None)
    wanted |= {f"recall_{number}": recall for number, recall in enumerate(recalls)}
    assert dict(module.score(source, given)) == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("speedometer", [[], [mx.callback.Speedometer(8, 2)]])
def test_it_goes_on_counting_after_a_validation_and_after_a_kill(
    torchmetrics, speedometer, tmp_path
):
    def run(*callbacks):
        torch.manual_seed(0)
        task = {"task": "multiclass", "num_classes": 4, "average": "macro"}
        given = [
            torchmetrics.F1Score(**task),
            torchmetrics.Recall(**task),
            torchmetrics.AUROC(**task),
        ]
        settings = {"eval_data": [(X[:9], Y[:9])], "eval_every": 2, "optimizer": "sgd"}
        settings |= {
            "optimizer_params": {"learning_rate": 0},
            "callbacks": [*speedometer, *callbacks],
        }
        source = mx.io.NDArrayIter(X, Y, 8)
        module = fit_on(
            2, model := mlp(), source, eval_metric=torchmetrics.MetricCollection(given), **settings
        )
        return module.history[-1], model(X).detach().softmax(1)

    with pytest.raises(Killed):
        run(
            mx.callback.Checkpoint(tmp_path, every=1, best="MulticlassAUROC", mode="max"),
            dies_at(4),
        )
    record, scores = run(mx.callback.Checkpoint(tmp_path))
    assert record["train-MulticlassAUROC"] == pytest.approx(
        oracle.roc_auc_score(Y, scores, multi_class="ovr")
    )
    assert record["train-MulticlassRecall"] == pytest.approx(
        oracle.recall_score(Y, scores.argmax(1), average="macro")
    )
    assert record["train-MulticlassF1Score"] == pytest.approx(
        oracle.f1_score(Y, scores.argmax(1), average="macro")
    )


def test_a_column_of_outputs_goes_with_a_row_of_labels(torchmetrics):
    values = X.sum(1)
    module = fit_on(2, model := mlp(outputs=1), [(X, values)], "mse")
    ((name, found),) = module.score([(X, values)], torchmetrics.R2Score())
    assert (name, found) == (
        "r2_score",
        pytest.approx(oracle.r2_score(values, model(X).detach()), abs=1e-5),
    )


def test_the_classes_of_tokens_lie_last_even_in_a_batch_as_long_as_they_are_many(torchmetrics):
    model = torch.nn.Linear(6, 4)
    batches = [(x, model(x).argmax(-1)) for x in (torch.randn(5, n, 6) for n in (7, 4))]
    metrics = ["acc", torchmetrics.Accuracy("multiclass", num_classes=4)]
    scores = mx.mod.Module(model).score(batches, metrics)
    assert dict(scores) == {"accuracy": 1, "multiclass_accuracy": 1}
