"""Small configurations of timm's, Hugging Face's and torchvision's models, as they come."""

import copy
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import pytest
import torch
from torch import nn

import modtrain as mx
from tests.networks import assert_same_model, classify, fit_on, own_loop
from tests.runs import Killed, dies_at

pytestmark = [
    pytest.mark.model_zoo,
    pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning"),
    pytest.mark.filterwarnings("ignore:.*cannot be put back"),
]

ROWS, STEPS, WORDS = 5, 4, 30


def images():
    return torch.randn(ROWS, 3, 32, 32), torch.randint(4, (ROWS,))


def resnet(dropout):
    options = {"layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16), "drop_rate": dropout}
    return import_module("timm").create_model("resnet18", num_classes=4, **options)


def vit(dropout):
    options = {"img_size": 32, "embed_dim": 12, "depth": 2, "drop_path_rate": dropout}
    return import_module("timm").create_model("vit_tiny_patch16_224", num_classes=4, **options)


def sentences(labels):
    """In the tokenizer's order, which is not `forward`'s. Each batch has another length."""
    length = int(torch.randint(6, 10, ()))
    ids, mask = (
        torch.randint(1, WORDS, (ROWS, length)),
        torch.arange(length) < torch.randint(2, length, (ROWS, 1)),
    )
    batch = {"input_ids": ids * mask, "token_type_ids": ids * 0, "attention_mask": mask.long()}
    return batch | {"labels": ids.where(mask, -100) if labels == "words" else ids[:, 0] % 2}


def bert(head, dropout):
    transformers = import_module("transformers")
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return getattr(transformers, head)(transformers.BertConfig(vocab_size=WORDS, **sizes, **rates))


def gpt2(dropout):
    transformers = import_module("transformers")
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(
        vocab_size=WORDS, bos_token_id=0, eos_token_id=0, **sizes, **rates
    )
    return transformers.GPT2LMHeadModel(config)


def lora(dtype, dropout):
    peft = import_module("peft")
    config = peft.LoraConfig(
        r=2,
        target_modules=["c_attn"],
        fan_in_fan_out=True,
        lora_dropout=dropout,
        task_type="CAUSAL_LM",
    )
    return peft.get_peft_model(gpt2(dropout).to(dtype), config)


def scenes():
    def target(count):
        corners = torch.rand(count, 2) * 12
        boxes = torch.cat([corners, corners + 10 + 8 * torch.rand(count, 2)], 1)
        return {"boxes": boxes, "labels": torch.randint(3, (count,))}

    return [torch.rand(3, 32, 32) for _ in range(ROWS)], [
        target(1 + row % 3) for row in range(ROWS)
    ]


def retinanet(dropout):
    detection = import_module("torchvision.models.detection")
    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.Tanh(), nn.Dropout(dropout))
    backbone.out_channels = 8
    anchors = detection.anchor_utils.AnchorGenerator(((12, 16),), ((1.0,),))
    return detection.RetinaNet(backbone, 3, min_size=32, max_size=32, anchor_generator=anchors)


def own_loss(model, batch):
    return model(**batch).loss if isinstance(batch, dict) else sum(model(*batch).values())


@dataclass
class Case:
    make: Any
    batch: Any
    loss: str = "model"
    splits: bool = True


CASES = {
    "resnet": Case(resnet, images, "cross_entropy", splits=False),
    "vit": Case(vit, images, "cross_entropy"),
    "bert": Case(partial(bert, "BertForSequenceClassification"), partial(sentences, "classes")),
    "masked bert": Case(partial(bert, "BertForMaskedLM"), partial(sentences, "words")),
    "gpt2": Case(gpt2, partial(sentences, "words")),
    "lora": Case(partial(lora, torch.float32), partial(sentences, "words")),
    "lora on bfloat16": Case(
        partial(lora, torch.bfloat16), partial(sentences, "words"), splits=False
    ),
    "retinanet": Case(retinanet, scenes),
}


def optimizer(parameters):
    return torch.optim.SGD(parameters, lr=0.02, momentum=0.9)


@pytest.mark.parametrize(
    ("name", "devices"),
    [(name, n) for name, case in CASES.items() for n in (1, 2)[: 1 + case.splits]],
)
def test_it_ends_where_its_own_loop_does(name, devices):
    case = CASES[name]
    batches, model = [case.batch() for _ in range(STEPS)], case.make(0.1 * (devices == 1))
    expected, by_hand = copy.deepcopy(model), own_loss if case.loss == "model" else classify
    torch.manual_seed(1)
    own_loop(expected, batches, by_hand, [optimizer(expected.parameters())])
    torch.manual_seed(1)
    module = fit_on(devices, model, batches, case.loss, optimizer=optimizer, eval_data=batches[:1])
    assert_same_model(model, expected)
    assert module._exec_group.split.rows == ([5] if devices == 1 else [3, 2])


# Hugging Face's eager steps read their masks back.
ON_A_GPU = pytest.param(mx.gpu(), marks=pytest.mark.gpu(waits=True))


@pytest.mark.parametrize("context", [mx.cpu(), ON_A_GPU], ids=str)
@pytest.mark.parametrize("name", ["resnet", "vit", "bert", "gpt2"])
def test_its_step_becomes_a_graph_that_gives_the_same(name, context, traced_early):
    def run(model, compile):
        mx.random.seed(1)
        module = mx.mod.Module(model, loss=case.loss, context=context, compile=compile)
        module.fit(batches, num_epoch=1, eval_metric="loss", optimizer=optimizer)
        return module.execution_mode

    case = CASES[name]
    batches, model = [case.batch()] * 7, case.make(0.1 * (context == mx.cpu()))
    run(expected := copy.deepcopy(model), False)
    assert (mode := run(model, "auto")).name.endswith("_graph"), mode.reason
    assert_same_model(model, expected)


@pytest.mark.parametrize("name", CASES)
def test_it_resumes_bit_for_bit(name, tmp_path):
    def run(*callbacks):
        torch.manual_seed(1)
        model = case.make(0.1)
        fit_on(2, model, batches, case.loss, optimizer=torch.optim.AdamW, callbacks=callbacks)
        return model

    case = CASES[name]
    batches = [case.batch() for _ in range(STEPS)]
    with pytest.raises(Killed):
        run(mx.callback.Checkpoint(tmp_path, every=1), dies_at(3))
    assert_same_model(run(mx.callback.Checkpoint(tmp_path)), run(), 0)


def test_a_language_models_loss_is_exact_over_accumulated_batches():
    batches, model = [sentences("words") for _ in range(STEPS)], gpt2(0)
    own_loop(
        expected := copy.deepcopy(model), batches, own_loss, [optimizer(expected.parameters())]
    )
    pieces = [
        {k: v[rows] for k, v in batch.items()}
        for batch in batches
        for rows in (slice(1), slice(1, None))
    ]
    fit_on(2, model, pieces, "model", optimizer=optimizer, accumulate=2)
    assert_same_model(model, expected)


def test_bert_takes_declared_inputs_by_name_and_ships_what_was_loaded(tmp_path):
    batches = [sentences("classes") for _ in range(STEPS)]
    model = bert("BertForSequenceClassification", 0)
    own_loop(
        expected := copy.deepcopy(model), batches, own_loss, [optimizer(expected.parameters())]
    )
    names = {"data_names": list(batches[0])[:3], "label_names": ["labels"]}
    fit_on(2, model, batches, options=names, optimizer=optimizer).save_params(
        tmp_path / "bert.params"
    )
    mx.mod.Module(fresh := bert("BertForSequenceClassification", 0)).load_params(
        tmp_path / "bert.params"
    )
    fresh.save_pretrained(tmp_path / "shipped")
    assert_same_model(type(model).from_pretrained(tmp_path / "shipped"), expected)
