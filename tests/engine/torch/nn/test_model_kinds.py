"""What real PyTorch models do, and what users do to them, against hand-written loops."""

import copy
import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import modtrain as mx
from modtrain.errors import ModtrainWarning, ParameterError, UnsupportedError
from tests.engine.torch.nn.test_models import BATCHES, fit, is_replayed
from tests.models import SGD
from tests.networks import Convnet, assert_same_model, by_hand, sgd

pytestmark = [
    pytest.mark.filterwarnings("error::modtrain.errors.ModtrainWarning"),
    pytest.mark.filterwarnings("ignore:.*(nested tensors|torch.jit)"),
]

PLAIN = {"learning_rate": 0.1}


def vectors():
    return torch.randn(6, 8), torch.randint(4, (6,))


def tokens():
    return torch.randint(1, 9, (6, 5)), torch.randint(4, (6,))


def sequences():
    return tokens()[0], torch.randint(1, 6, (6,)), torch.randint(4, (6,))


def masks():
    return torch.randn(6, 3, 8, 8), torch.randn(6, 2, 8, 8).gt(0).float()


class Two(nn.Module):
    batch, loss = staticmethod(vectors), staticmethod(F.cross_entropy)

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 4)

    def forward(self, x):
        return self.b(self.a(x))


class Encoder(Two):
    batch = staticmethod(sequences)

    def __init__(self):
        super().__init__()
        self.a = nn.Embedding(9, 8, max_norm=1.0)
        self.layers = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1
        )

    def forward(self, x, lengths):
        padding = torch.arange(5) >= lengths[:, None]
        return self.b(self.layers(self.a(x), src_key_padding_mask=padding)[:, 0])


class Causal(Two):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(8))

    def forward(self, x):
        return self.b((self.a(x)[:, None] + self.mask).softmax(2).mean(1))


class Packs(Two):
    batch = staticmethod(sequences)

    def __init__(self):
        super().__init__()
        self.a, self.lstm = nn.Embedding(9, 8, sparse=True), nn.LSTM(8, 8)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.a(x), lengths, True, False)
        return self.b(self.lstm(packed)[1][0][-1])


class Normalised(Two):
    def __init__(self):
        super().__init__()
        parametrizations.spectral_norm(self.a)
        parametrizations.weight_norm(self.b)


class Scripted(Two):
    def __init__(self):
        super().__init__()
        self.a = torch.jit.script(nn.Sequential(self.a, nn.Dropout(), nn.BatchNorm1d(8)))


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    hidden: torch.Tensor


class ReturnsADataclass(Two):
    loss = staticmethod(lambda out, y: F.cross_entropy(out.logits, y))

    def forward(self, x):
        return Result(super().forward(x), x)


class ViewsInTheLoss(Two):
    batch = staticmethod(masks)
    loss = staticmethod(lambda out, y: -(out.sigmoid().view(-1) * y.view(-1)).mean())

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(3, 2, 3, padding=1), nn.Identity()


class WritesToItsInput(Two):
    def forward(self, x):
        return super().forward(x.div_(2))


class AddsToAFreshTensor(Two):
    def forward(self, x):
        return super().forward(x) * torch.tensor(0.0).add_(x.mean())


class GathersValues(Two):
    def forward(self, x):
        return super().forward(x) * torch.tensor([x.mean(), x.std()]).sum()


class DrawsFromADefault(Two):
    def forward(self, x, draw=random.random):
        return super().forward(x) * draw()


def jittered(layer, x):
    return x * layer.chance.random()


class DrawsInAHelper(Two):
    chance = random

    def forward(self, x):
        return jittered(self, super().forward(x))


class DrawsInItsCall(Two):
    def __call__(self, x):
        return super().__call__(x * random.random())


class DrawsInAGivenActivation(Two):
    def __init__(self):
        super().__init__()
        self.a = nn.TransformerEncoderLayer(8, 2, 8, activation=lambda x: x * random.random())


class ReplacesAState(Two):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.eye(8))

    def forward(self, x):
        hidden = self.a(x) @ self.codes
        if self.training:
            self.codes = self.codes.lerp(hidden.detach().mean(0), 0.1)
        return self.b(hidden)


class Hashes(Two):
    batch = staticmethod(tokens)

    def __init__(self):
        super().__init__()
        self.a = nn.EmbeddingBag(7, 8)
        self.register_buffer("prime", torch.tensor(2654435761))

    def forward(self, x):
        return super().forward(x * self.prime % 7)


class CountsInPlace(Two):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.ones(()), persistent=False)

    def forward(self, x):
        return super().forward(x) / self.count.add_(1)


class CountsInANewBuffer(CountsInPlace):
    def forward(self, x):
        self.count = self.count + 1
        return Two.forward(self, x) / self.count


class CountsInPython(Two):
    count = 1

    def forward(self, x):
        self.count += 1
        return super().forward(x) / self.count


def seeded():
    torch.manual_seed(0)
    random.seed(0)


@pytest.mark.parametrize("kind", [*Two.__subclasses__(), CountsInANewBuffer])
def test_it_trains_as_in_a_hand_written_loop(kind):
    batches = [kind.batch() for _ in range(7)]
    seeded()
    expected = kind()
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    for *data, label in copy.deepcopy(batches):
        optimizer.zero_grad()
        kind.loss(expected(*data), label).backward()
        optimizer.step()

    seeded()
    options = {"data_names": ["x", "lengths"][: len(data)]}
    settings = {"eval_metric": "loss", "callbacks": [mx.callback.GradientGuard()]}
    trained = fit(
        model := kind(), batches, 1, kind.loss, options, optimizer_params=PLAIN, **settings
    )
    assert_same_model(model, expected)
    trained.score(batches, "loss")


def test_a_half_model_computes_in_float32():
    class Rotates(Two):
        def forward(self, x):
            return super().forward(x @ self.turn)

    model = Rotates()
    model.register_buffer("turn", torch.eye(8), persistent=False)
    batches = [vectors() for _ in range(4)]
    expected = by_hand(copy.deepcopy(model.bfloat16()).float(), batches)
    args, _ = fit(model, batches).get_params()
    torch.testing.assert_close(torch.from_numpy(args["b.bias"].asnumpy()), expected.b.bias)
    assert model.b.bias.dtype is torch.bfloat16


@pytest.mark.parametrize("optimizer", [{"optimizer": sgd}, {"optimizer_params": SGD}])
def test_a_double_model_computes_in_float64(optimizer):
    model, batches = Two().double(), [(x.double(), y) for x, y in (vectors() for _ in range(4))]
    expected = by_hand(model, batches)
    fit(model, batches, **optimizer)
    assert_same_model(model, expected, tolerance=1e-14)


def test_an_output_that_only_training_has_does_not_take_anothers_place():
    class Auxiliary(Two):
        def forward(self, x):
            return ({"aux": x} if self.training else {}) | {"logits": super().forward(x)}

    trained = fit(Auxiliary(), [vectors()], loss=lambda out, y: F.cross_entropy(out["logits"], y))
    assert trained.get_outputs()[0].shape == (6, 4)


@pytest.mark.parametrize("wrap", [torch.jit.script, lambda model: model])
def test_the_last_layer_is_found_through_torchscript_and_parametrizations(wrap):
    def network(classes):
        head = nn.Linear(8, classes)
        is_scripted = wrap is torch.jit.script
        head = head if is_scripted else parametrizations.weight_norm(head)
        return wrap(nn.Sequential(nn.Linear(8, 8), head))

    given = network(9).state_dict()
    fit(model := network(4), [vectors()], max_steps=0, arg_params=given, drop_last_layer=True)
    assert torch.equal(model.state_dict()["0.weight"], given["0.weight"])


def test_what_would_go_untrained_is_named():
    model, batches = Two(), [vectors()]

    class Head(nn.Linear):
        def forward(self, out, y):
            return F.cross_entropy(super().forward(out), y)

    with pytest.warns(ModtrainWarning, match="'<loss>.weight' .* will not be trained"):
        fit(model, batches, loss=Head(4, 4))


def test_parameters_given_in_place_of_the_statistics_are_an_error():
    trained = fit(Convnet(batch_norm=True), BATCHES[:1])
    params, _ = trained.get_params()
    with pytest.raises(ParameterError, match="no value was given for .*running_mean"):
        trained.set_params(params, params)


def test_a_layer_with_weights_that_is_replaced_after_bind_is_an_error():
    trained = fit(model := Convnet(), BATCHES[:1])
    model.fc = nn.Linear(54, 4)
    with pytest.raises(ParameterError, match="'fc.bias' has been .* replaced.* new Module"):
        trained.fit(BATCHES[:1], num_epoch=1)


CHANGES = {
    "a write through .data": lambda model: model.fc.weight.data.neg_(),
    "a new parameter": lambda model: setattr(model.fc, "bias", nn.Parameter(torch.ones(4))),
    "another layer": lambda model: setattr(model, "drop", nn.Tanh()),
    "another forward": lambda model: setattr(model.drop, "forward", torch.sin),
    "a layer in eval mode": lambda model: model.norm.eval().requires_grad_(False),
    "tuples": lambda model: vars(model.conv).update(dilation=(2, 2), padding=(1, 1)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.model_graphs
def test_a_replayed_run_follows(change):
    trained = fit(model := Convnet(batch_norm=True), BATCHES[:4], 1, optimizer_params=PLAIN)
    assert is_replayed(trained)
    CHANGES[change](model)
    expected = copy.deepcopy(model)
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    for x, y in BATCHES[:2] * 2:
        optimizer.zero_grad()
        F.cross_entropy(expected(torch.from_numpy(x)), torch.from_numpy(y)).backward()
        optimizer.step()
    trained.fit(BATCHES[:2], BATCHES[:1], num_epoch=2)
    assert_same_model(model, expected)


def test_new_weights_in_the_loss_apply():
    def run(compile):
        seeded()
        model, loss = Convnet(), nn.CrossEntropyLoss(torch.ones(4))
        trained = fit(model, BATCHES[:4], loss=loss, module={"compile": compile})
        loss.weight = torch.tensor([1.0, 0, 0, 0]) + 1e-3
        trained.fit(BATCHES[:1], num_epoch=1)
        return model, trained.score(BATCHES[:1], "loss")[0][1], loss

    model, found, loss = run("auto")
    assert_same_model(model, run(False)[0], tolerance=0)
    x, y = map(torch.from_numpy, BATCHES[0])
    assert found == pytest.approx(loss(model(x), y).item(), rel=1e-5)


def test_the_model_keeps_the_mode_that_the_user_gave_it():
    trained = fit(model := Convnet(batch_norm=True), BATCHES[:1])
    trained.score(BATCHES[:1], "acc")
    assert model.training and model.norm.training
    model.eval()
    trained.fit(BATCHES[:1], num_epoch=1)
    assert not model.training and model.norm.num_batches_tracked == 2


def test_an_edit_between_steps_applies_to_the_next():
    def clip(model):
        with torch.no_grad():
            model.fc.weight.clamp_(-0.05, 0.05)

    def clipping(parameters):
        optimizer = torch.optim.SGD(parameters, lr=0.1)
        optimizer.register_step_post_hook(lambda *_: parameters[2].data.clamp_(-0.05, 0.05))
        return optimizer

    expected = by_hand(model := Convnet(), BATCHES[:5], lambda p: clipping(list(p)))
    fit(model, BATCHES[:5], optimizer_params=PLAIN, batch_end_callback=lambda _: clip(model))
    assert_same_model(model, expected)


def test_a_second_module_of_the_model_does_not_take_training_back():
    expected = by_hand(model := Convnet(), BATCHES[:4])
    other = mx.mod.Module(model, label_names=None)
    other.bind([("data", (8, 3, 8, 8))], for_training=False)
    fit(model, BATCHES[:4], batch_end_callback=lambda _: other.get_params())
    assert_same_model(model, expected)


def test_a_state_that_an_optimizer_makes_at_once_follows_its_parameter():
    class Scaled(Convnet):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.tensor(1.0))

        def forward(self, x):
            return super().forward(x) * self.scale

    expected = by_hand(model := Scaled(), BATCHES[:3], torch.optim.Adagrad)
    fit(model, BATCHES[:3], optimizer=lambda p: torch.optim.Adagrad(p, fused=True))
    assert_same_model(model, expected)
    with pytest.raises(UnsupportedError, match="LBFGS needs a closure"):
        fit(model, optimizer=torch.optim.LBFGS)
