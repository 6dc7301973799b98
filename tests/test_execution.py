"""Compiled, captured and mixed-precision steps agree with eager ones."""

import copy

import pytest
import torch

import amnn
from amnn.multipliers import truncated
from amnn.training.step import Step, classification_loss
from tests.cases import relative_error, small_model


def mixed_model(device):
    model = small_model().to(device, memory_format=torch.channels_last)
    return amnn.convert(model, truncated(8, 4), overrides={"3.*": amnn.LearnedMultiplier(truncated(4, 1))})


def test_compiles_without_a_graph_break(device):
    torch._dynamo.reset()
    eager = mixed_model(device)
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


def test_graph_steps_match_eager_steps_and_never_wait(gpu):
    start, batches = (
        mixed_model(gpu),
        [(torch.randn(8, 3, 8, 8, device=gpu), torch.arange(8, device=gpu) % 5) for _ in range(6)],
    )
    states = []
    for execution in ("eager", "graph"):
        model = copy.deepcopy(start)
        optimizer = torch.optim.SGD(amnn.param_groups(model, 0.01, table_lr=100))
        step = Step(classification_loss(model, lambda x: x, False), [optimizer], execution, torch.device(gpu))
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
