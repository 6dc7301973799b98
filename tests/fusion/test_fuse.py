import copy
import pickle
from unittest import mock

import pytest
import torch
import torchvision
from torch import nn

import amnn
from amnn.fusion import operators
from amnn.methods.retraining.descent import Descent
from amnn.training import models
from amnn.training.losses import classification_loss
from tests.cases import relative_error


def kernel_calls(model, x):
    with mock.patch.object(operators, "channel_norm", side_effect=operators.channel_norm) as spy:
        model(x)
    return spy.call_count


@pytest.mark.parametrize(
    "make", [torchvision.models.resnet18, torchvision.models.efficientnet_b0, lambda: models.resnet20(3, 10)]
)
def test_fused_model_matches(make):
    plain, x = make(), torch.randn(4, 3, 32, 32)
    fused = amnn.fuse(copy.deepcopy(plain))
    assert list(fused.state_dict()) == list(plain.state_dict()) and isinstance(fused, type(plain))
    assert all(type(m) is amnn.nn.BatchNorm2d for m in fused.modules() if isinstance(m, nn.BatchNorm2d))
    for model in (plain, fused):
        torch.manual_seed(1)
        model(x).square().sum().backward()
    torch.testing.assert_close(fused.state_dict(), plain.state_dict())
    assert relative_error(next(fused.parameters()).grad, next(plain.parameters()).grad) < 1e-3
    for model in (fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)), amnn.fuse(fused)):
        torch.testing.assert_close(model.eval()(x), plain.eval()(x))


def test_a_resnet_merges_every_addition_and_activation(monkeypatch):
    model, merged, original = amnn.fuse(torchvision.models.resnet18()), [], amnn.nn.BatchNorm2d._normalize
    monkeypatch.setattr(
        amnn.nn.BatchNorm2d, "_normalize", lambda m, x, r, a: merged.append((r is not None, a)) or original(m, x, r, a)
    )
    model.fc = nn.Linear(512, 3)
    assert model(torch.randn(2, 3, 32, 32)).shape == (2, 3)
    assert [merged.count(kind) for kind in ((True, "relu"), (False, "relu"), (False, None))] == [8, 9, 3]


class Tricky(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.norm, self.relu, self.body = nn.GroupNorm(2, 4), nn.ReLU(inplace=True), body

    def forward(self, x):
        return self.body(self, x)


def overwriting(m, x):
    alias = x = x.clone()
    x += m.norm(x)
    return m.relu(x) + alias


def remembering(m, x):
    m.last = m.relu(m.norm(x))
    return x


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: (y := m.norm(x)) * torch.relu(y),
        lambda m, x: torch.relu(m.norm(x) + x.mean()),
        lambda m, x: torch.relu(m.norm(x) + 1),
        lambda m, x: m.relu(m.norm(x)) * m.training,
        lambda m, x: m.relu(m.norm(x)) - m.norm(x),
        lambda m, x: m.norm(y := x.clone()) + m.relu(y),
        lambda m, x: m.relu(m.norm(x)) if x.sum() > 0 else x,
        overwriting,
        remembering,
    ],
)
def test_data_flow_that_must_not_change(body):
    plain, x = Tricky(body), torch.randn(2, 4, 3, 3)
    fused = amnn.fuse(copy.deepcopy(plain))
    for training in (True, False):
        torch.testing.assert_close(fused.train(training)(x), plain.train(training)(x))
    assert hasattr(fused, "last") == hasattr(plain, "last")


def test_a_hook_still_sees_the_norm_alone():
    model, seen = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.RMSNorm(3), nn.SiLU(), nn.ReflectionPad2d(1)), []
    model[0].register_forward_hook(lambda _, __, out: seen.append(out.min()))
    amnn.fuse(model)(torch.randn(2, 4, 3, 3))
    assert seen[0] < 0 and model[2].activation == "silu" and type(model[4]) is amnn.nn.ReflectionPad2d


def test_kernels_run_in_a_graph_and_not_where_the_host_would_lose(gpu):
    plain, x = models.resnet20(3, 10).to(gpu, memory_format=torch.channels_last), torch.randn(16, 3, 32, 32, device=gpu)
    fused = amnn.fuse(copy.deepcopy(plain))
    assert kernel_calls(copy.deepcopy(fused), x) == 0
    for model, expected in ((plain, 0), (fused, 19)):
        loss = classification_loss(model, lambda x: x, False)
        step = Descent(loss, [torch.optim.SGD(model.parameters(), 1e-3)], execution="graph").step
        counts = [kernel_calls(lambda x, step=step: step(x, torch.arange(16, device=gpu) % 10), x) for _ in range(4)]
        assert counts == [0, 0, expected, 0]
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-3)
