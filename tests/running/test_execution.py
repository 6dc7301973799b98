"""Compiled, captured and mixed-precision steps agree with eager ones."""

import copy

import pytest
import torch

import amnn
from amnn.methods.retraining.descent import Descent
from amnn.multipliers import truncated
from amnn.training.losses import classification_loss
from tests.cases import relative_error, small_model


def mixed_model(device, quant=None):
    model = small_model().to(device, memory_format=torch.channels_last)
    return amnn.convert(model, truncated(8, 4), overrides={"3.*": amnn.LearnedMultiplier(truncated(4, 1))}, quant=quant)


QUANTS = pytest.mark.parametrize("quant", [None, amnn.QuantConfig(scheme=(None, "table"), ranges="learned")])


@QUANTS
def test_functional_gradients_and_an_exported_program(device, quant):
    model, x = mixed_model(device, quant), torch.randn(4, 3, 8, 8, device=device)
    amnn.calibrate(model, [x])
    model[1].eval()
    for training in (True, False):
        model[0].train(training), model[3].train(training), model[6].train(training)
        twin, parameters = copy.deepcopy(model), dict(model.named_parameters())
        expected = torch.autograd.grad(twin(x.requires_grad_()).square().sum(), [x, *twin.parameters()])
        by_x, found = torch.func.grad(lambda x, own: torch.func.functional_call(model, own, x).square().sum(), (0, 1))(
            x, parameters
        )
        torch.testing.assert_close([by_x, *found.values()], list(expected))
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
    program = torch.export.export(model.eval(), (x.detach(),)).module()
    torch.testing.assert_close(torch.autograd.grad(program(x).square().sum(), x)[0], expected[0])
    model[0].gradient = "slope"
    with pytest.raises(RuntimeError, match="exported program has only gradient='ste'"):
        torch.export.export(model, (x.detach(),)).module()(x).sum().backward()


def test_a_second_derivative_fails_aloud():
    x = torch.randn(2, 4, requires_grad=True)
    (grad,) = torch.autograd.grad(amnn.AMLinear(4, 4, multiplier=truncated())(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


@QUANTS
def test_compiles_without_a_graph_break(device, quant):
    torch._dynamo.reset()
    eager = mixed_model(device, quant)
    model = copy.deepcopy(eager)
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for scale in (1, 2):
        x = scale * torch.randn(4, 3, 8, 8, device=device)
        for candidate in (eager, compiled):
            candidate(x).square().sum().backward()
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    for (name, found), expected in zip(model.named_parameters(), eager.parameters(), strict=True):
        assert name == "0.bias" or relative_error(found.grad, expected.grad) < 1e-2, name  # BatchNorm cancels 0.bias
    assert relative_error(compiled.eval()(x), eager.eval()(x)) < 1e-2


@pytest.mark.parametrize("captured", ["graph", "compile"])
def test_graph_steps_match_eager_steps_and_never_wait(gpu, captured):
    start, batches = (
        mixed_model(gpu),
        [(torch.randn(8, 3, 8, 8, device=gpu), torch.arange(8, device=gpu) % 5) for _ in range(6)],
    )
    states = []
    for execution in ("eager", captured):
        model = copy.deepcopy(start)
        optimizer = torch.optim.SGD(amnn.param_groups(model, 0.01, table_lr=100))
        step = Descent(classification_loss(model, lambda x: x, False), [optimizer], execution=execution).step
        try:
            for number, batch in enumerate(batches):
                torch.cuda.set_sync_debug_mode("error" if number > 2 else "default")
                step(*batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        states.append(model.state_dict())
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-3)
    assert not torch.equal(states[1]["3.0.multiplier.entries"], start[3][0].multiplier.entries)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_gradient_scaler(device, dtype):
    conv = amnn.AMConv2d(8, 8, 3, multiplier=amnn.LearnedMultiplier(truncated()), device=device)
    x, scaler = torch.randn(4, 8, 8, 8, device=device), torch.amp.GradScaler(device, init_scale=256)
    expected = conv(x)
    wanted = torch.autograd.grad(expected.square().mean(), list(conv.parameters()))
    optimizer = torch.optim.SGD(conv.parameters(), 0.1)
    with torch.autocast(device, dtype):
        out = conv.eval()(x)
    assert torch.equal(out, expected.to(dtype))
    scaler.scale(out.float().square().mean()).backward()
    scaler.unscale_(optimizer)
    for parameter, gradient in zip(conv.parameters(), wanted, strict=True):
        assert parameter.grad.dtype == torch.float32 and relative_error(parameter.grad, gradient) < 0.02


@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: amnn.AMLinear(8, 24, multiplier=truncated(6, 3)),
        lambda: amnn.AMLinear(8, 24, multiplier=truncated(6, 3), quant=amnn.QuantConfig(ranges="learned")),
        lambda: amnn.AMLinear(8, 24, multiplier=amnn.LearnedMultiplier(truncated(4, 1))),
        lambda: amnn.AMConv2d(8, 8, 3, multiplier=truncated(6, 3), gradient="difference"),
    ],
    ids=["fixed", "learned ranges", "learned table", "difference"],
)
def test_autocast_around_the_backward_pass_alone_changes_no_gradient(device, make_layer):
    layer = make_layer().to(device)
    x = torch.randn(4, 8, 8, 8, device=device, requires_grad=True)
    amnn.calibrate(layer, [x.detach() / 2], method="minmax")  # so that some values are clipped
    loss = layer(x).square().sum()
    trained = [x, *layer.parameters()]
    wanted = torch.autograd.grad(loss, trained, retain_graph=True)
    with torch.autocast(device, torch.bfloat16):
        found = torch.autograd.grad(loss, trained)
    for own, other in zip(found, wanted, strict=True):
        assert relative_error(own, other) < 1e-5  # one rounding to bfloat16 gives about 2e-3


@QUANTS
def test_a_compiled_model_under_autocast_has_the_eager_gradients(quant):
    torch._dynamo.reset()
    eager = mixed_model("cpu", quant)
    model = copy.deepcopy(eager)
    x = torch.randn(4, 3, 8, 8)
    for candidate in (eager, torch.compile(model, fullgraph=True, backend="aot_eager")):
        with torch.autocast("cpu", torch.bfloat16):
            out = candidate(x)
        out.float().square().sum().backward()
    for (name, found), expected in zip(model.named_parameters(), eager.parameters(), strict=True):
        assert name == "0.bias" or relative_error(found.grad, expected.grad) < 1e-2, name  # BatchNorm cancels 0.bias


def test_inference_mode_and_gradient_accumulation(device):
    model, x = mixed_model(device), torch.randn(4, 3, 8, 8, device=device)
    with torch.inference_mode():
        amnn.calibrate(model, [x])
        model(x)
        expected = model.eval()(x)
    out = model(x)
    assert torch.equal(out, expected)
    whole = torch.autograd.grad(out.square().sum(), list(model.parameters()))
    for half in x.split(2):
        model(half).square().sum().backward()
    for parameter, gradient in zip(model.parameters(), whole, strict=True):
        assert relative_error(parameter.grad, gradient) < 1e-4
