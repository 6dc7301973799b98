import copy

import pytest
import torch

import amnn
from amnn.multipliers import exact, truncated
from tests.cases import small_model


def converted(device):
    quant = amnn.QuantConfig(scheme=(None, "table"), ranges="learned")
    model = amnn.convert(small_model().to(device), amnn.LearnedMultiplier(truncated(5, 1)), quant=quant)
    model[6].multiplier, model[6].quant, model[6].kernel = truncated(), amnn.QuantConfig(), "auto"
    return model


def counting(function):
    """The graphed function, and the list of the calls that Python ran."""
    calls = []
    return amnn.graphed(lambda *arguments: calls.append(1) or function(*arguments)), calls


def test_without_a_gpu_it_just_calls():
    x = torch.ones(2, requires_grad=True)
    assert amnn.graphed(lambda x, scale: x * scale)(x, scale=3).grad_fn is not None


@pytest.mark.parametrize("zeroing", ["inside", "outside", "in place", "every other step"])
def test_a_loop_with_smaller_batches_and_both_modes_matches_eager(gpu, zeroing):
    start, ends = converted(gpu), []
    batches = [torch.randn(3 if n % 6 == 5 else 8, 3, 8, 8, device=gpu) for n in range(36)]
    for graphs in (False, True):
        model, gain = copy.deepcopy(start), torch.ones((), device=gpu, requires_grad=True)
        optimizer, losses = torch.optim.SGD([*model.parameters(), gain], 1e-3), []

        def gradients(x, model=model, gain=gain, optimizer=optimizer):
            if zeroing == "inside":
                optimizer.zero_grad()
            (loss := (gain * model(x) - 1).square().mean()).backward()
            return loss.detach()

        step, calls = counting(gradients) if graphs else (gradients, [])
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            for number, x in enumerate(batches):
                model.train(number < 18 or number >= 30)
                if zeroing != "inside" and (zeroing != "every other step" or number % 2 == 0):
                    optimizer.zero_grad(set_to_none=zeroing != "in place")
                losses.append(step(x))
                optimizer.step()
        ends.append([torch.stack(losses), gain, model.state_dict()])
    torch.testing.assert_close(*ends)
    assert len(calls) <= (26 if zeroing == "every other step" else 15)


def test_a_reloaded_table_and_new_options_get_new_graphs(gpu):
    conv = amnn.AMConv2d(32, 64, 3, multiplier=truncated(), kernel="factored", device=gpu).eval()
    amnn.calibrate(conv, [x := torch.randn(4, 32, 9, 9, device=gpu)])
    step, calls = counting(conv)
    for change in (
        lambda: None,
        lambda: conv.multiplier.load_state_dict(exact().state_dict()),
        lambda: setattr(conv, "multiplier", truncated(6, 3)),
        lambda: setattr(conv, "quant", amnn.QuantConfig(granularity="tensor")),
    ):
        change()
        calls.clear()
        assert all(torch.equal(step(x), conv(x)) for _ in range(6)) and len(calls) == 3
    with amnn.bypassed(conv):
        assert all(torch.equal(step(x), conv(x)) for _ in range(4))


def test_it_says_what_cannot_be_captured(gpu):
    def waits(x):
        return x * x.sum().item()

    step, x = amnn.graphed(waits), torch.ones(2, device=gpu)
    with pytest.raises(RuntimeError, match=r"cannot capture .*test_graphed.py, line \d+ .*item"):
        for _ in range(3):
            step(x)
    assert torch.rand(2, device=gpu).sum() > 0 and waits(x).tolist() == [2, 2]
    with pytest.raises(ValueError, match="is on the device cpu"):
        amnn.graphed(torch.add)(x, torch.ones(()))


def test_a_rate_inside_the_function_is_never_stale(gpu):
    weight, x = torch.zeros((), device=gpu, requires_grad=True), torch.ones((), device=gpu)
    optimizer = torch.optim.SGD([weight], 1.0)
    step = amnn.graphed(lambda x: (optimizer.zero_grad(), (weight * x).backward(), optimizer.step()))
    with pytest.warns(UserWarning, match="captures nothing"):
        for rate in (rates := [1.0] * 6 + [float(n) for n in range(2, 30)]):
            optimizer.param_groups[0]["lr"] = rate
            step(x)
    assert weight == -sum(rates)
