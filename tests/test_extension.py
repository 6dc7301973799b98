"""A user's own trainable multiplier, estimator and hook."""

import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import amnn
from amnn.multipliers import exact, truncated
from tests.cases import relative_error, small_model


class RankOne(amnn.TrainableMultiplier):
    def __init__(self, bits=4):
        super().__init__(bits=bits)
        self.x, self.w = (torch.nn.Parameter(torch.arange(2.0**bits)) for _ in range(2))
        self.builds = 0

    def forward(self):
        self.builds += 1
        return self.x[:, None] @ self.w[None]

    def penalty(self):
        return self.x.sum()


class Scaled(amnn.gradients.Estimator):
    def __init__(self, shape=None):
        self.shape = shape

    def estimate(self, table, activation, weight):
        by_x, by_w = 2.0 * weight.codes, 3.0 * activation.codes[:, None]
        return (by_x, by_w) if self.shape is None else (by_x.expand(self.shape), by_w.expand(self.shape))


def test_a_trainable_multiplier_is_one_class(device):
    own, x = RankOne(), torch.randn(4, 3, 8, 8, device=device)
    circuit = type("Mine", (amnn.LearnedCircuit,), {})(4, budget=100)
    model = amnn.convert(small_model().to(device), own, overrides={"6": circuit})
    assert amnn.penalty(model) == own.penalty() + circuit.penalty() and circuit.penalty() > 0
    with torch.autocast(device, torch.bfloat16):
        model(x).square().sum().backward()
    assert own.x.grad.any() and own.w.grad.any() and len(amnn.param_groups(model, 0.1)) == 2
    before = model.eval()[:4](x)
    assert amnn.freeze(model) is model and torch.equal(model[:4](x), before) and amnn.penalty(model) == 0
    assert model[0].multiplier is model[3][0].multiplier and type(model[6].multiplier) is amnn.Multiplier


def test_a_shared_table_is_built_once_a_call_and_is_never_stale(device):
    own, x = RankOne(), torch.randn(4, 3, 8, 8, device=device)
    model = amnn.convert(small_model().to(device), own)
    own.builds = 0
    model(x).sum().backward()
    assert own.builds == 1
    first, apart = model.eval()(x), copy.deepcopy(model)
    for changed in (own, apart[0].multiplier):
        changed.x.data[3:] += 2  # autograd does not see this
    out, expected = model(x), apart.forward(x)
    assert (own.builds, apart[0].multiplier.builds) == (3, 5)
    assert torch.equal(out, expected) and not torch.equal(out, first)
    grads = (torch.autograd.grad(y.sum(), m[0].multiplier.x)[0] for y, m in ((out, model), (expected, apart)))
    assert relative_error(*grads) < 1e-5


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_shared_table_under_activation_checkpointing(reentrant):
    class Repeating(torch.nn.Sequential):
        repeats = False

        def forward(self, x):
            for layer in self:
                x = checkpoint(layer, x, use_reentrant=reentrant) if self.repeats else layer(x)
            return x

    model, grads = amnn.convert(Repeating(*(torch.nn.Linear(4, 4) for _ in range(3))), own := RankOne()), []
    amnn.calibrate(model.eval(), [x := torch.randn(5, 4, requires_grad=True)])
    for model.repeats in (False, True):
        own.zero_grad()
        model(x).square().sum().backward()
        grads.append(own.x.grad)
    torch.testing.assert_close(*grads)


def test_a_table_of_the_wrong_shape_or_type_is_refused_or_cast(backend_device):
    linear, x = amnn.AMLinear(4, 4, multiplier=RankOne(), device=backend_device), torch.randn(2, 4).to(backend_device)
    expected, wide = linear(x), amnn.LearnedMultiplier(exact())
    for parameter in (*linear.multiplier.parameters(), wide.entries):
        parameter.data = parameter.data.bfloat16()  # as FSDP's mixed precision does
    assert torch.equal(linear.eval()(x), expected)
    linear.multiplier.x.data = linear.multiplier.x.data[:8]
    with pytest.raises(ValueError, match=r"must return a table \(16, 16\), not \(8, 16\)"):
        linear(x)
    linear.multiplier = wide
    with pytest.raises(ValueError, match="bfloat16 cannot hold a table of 16 bits"):
        linear(x)


@pytest.mark.parametrize("shape", [None, (16, 16)])
def test_an_estimator_is_one_class(device, shape):
    quant = amnn.QuantConfig(scheme="symmetric")
    conv = amnn.AMConv2d(4, 6, 3, padding=1, multiplier=exact(4, signed=True), quant=quant, device=device)
    conv(x := torch.randn(2, 4, 6, 6, device=device, requires_grad=True))
    plain = torch.autograd.grad(conv.eval()(x).square().sum(), (x, conv.weight))
    conv.gradient = Scaled(shape)
    own = torch.autograd.grad(pickle.loads(pickle.dumps(conv))(x).square().sum(), x) + torch.autograd.grad(
        conv(x).square().sum(), conv.weight
    )
    assert relative_error(own[0], 2 * plain[0]) < 1e-4 and relative_error(own[1], 3 * plain[1]) < 1e-4


def test_estimators_that_do_not_fit_are_refused():
    with pytest.raises(TypeError, match="must define estimate"):
        amnn.AMLinear(4, 4, multiplier=exact(4), gradient=amnn.gradients.Estimator())
    with pytest.raises(ValueError, match="Scaled gave the shapes .* do not broadcast"):
        amnn.AMLinear(4, 4, multiplier=exact(4), gradient=Scaled((2, 16, 16)))(torch.ones(4)).sum().backward()


def test_assigned_options_are_checked_like_the_constructors():
    quant, tables = amnn.QuantConfig(scheme="symmetric", ranges="moving"), (torch.ones(16, 16),) * 2
    linear = amnn.AMLinear(4, 4, multiplier=(own := exact(4, signed=True)), quant=quant, gradient=tables)
    for name, value, error, message in [
        ("multiplier", own.table, TypeError, "amnn.Multiplier"),
        ("multiplier", exact(4), ValueError, "unsigned"),
        ("multiplier", exact(5, signed=True), ValueError, "multiplier's shape"),
        ("quant", "affine", TypeError, "QuantConfig"),
        ("kernel", "fast", ValueError, "unknown kernel"),
    ]:
        with pytest.raises(error, match=message):
            setattr(linear, name, value)
    assert (linear.multiplier, linear.quant, linear.kernel) == (own, quant, "auto")


def test_a_product_hook_sees_and_replaces_until_it_is_removed():
    linear, x, seen = amnn.AMLinear(4, 3, multiplier=exact()), torch.randn(2, 4), []
    with linear.register_product_hook(lambda layer, call, out: seen.append((layer, call.x.shape)) or out * 0):
        assert not linear(x).any() and copy.deepcopy(linear)(x).any()
    assert linear(x).any() and seen == [(linear, (2, 4, 1, 1))]


def test_bypassed_gives_the_float_model_and_leaves_the_ranges(device):
    plain, x = small_model().to(device), torch.randn(4, 3, 8, 8, device=device)
    model = amnn.convert(copy.deepcopy(plain), truncated(4, 3))
    with pytest.raises(KeyError), amnn.bypassed(model):
        with amnn.bypassed(model):
            torch.testing.assert_close(model(x), plain(x))
        torch.testing.assert_close(model(x), plain(x))
        raise KeyError
    assert not model[0].activation_range.is_set() and relative_error(model(x), plain(x)) > 0.01
