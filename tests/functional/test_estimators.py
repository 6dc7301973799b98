import copy

import numpy as np
import pytest
import torch

import amnn
from amnn import AMConv2d, LearnedMultiplier, QuantConfig
from amnn.gradients import Difference, Slope, load_tables
from amnn.multipliers import exact, truncated
from tests.cases import EDGES, generated_shapes, random_multiplier, small_model
from tests.nn.contract import check_against_contract


def fitted(table, occurring):
    counts = np.ones(len(table)) if occurring is None else np.bincount(occurring.flatten(), minlength=len(table))
    return torch.tensor(np.polyfit(np.arange(len(table)), table, 1, w=np.sqrt(counts))[0]).expand(table.shape)


def smoothed(table, half):
    result = ((table.amax(0) - table.amin(0)) / len(table)).repeat(len(table), 1)
    for x in range(half + 1, len(table) - 1 - half):
        result[x] = (table[x + 1 - half : x + 2 + half].mean(0) - table[x - 1 - half : x + half].mean(0)) / 2
    return result


@pytest.mark.parametrize("kind", ["slope", "weighted_slope", "difference", "tables"])
def test_estimators_follow_the_contract(backend_device, kind):
    for number, shape in enumerate([*EDGES[:2], *EDGES[3:8], *generated_shapes(5, seed=3)]):
        bits, signed = [(8, 8), (4, 4), (6, 3)][number % 3], (number % 4 == 1, number % 5 < 2)
        lut = LearnedMultiplier(truncated(bits, 2, signed))
        lut.entries.data = lut.table.add(torch.randint(3, lut.table.shape)).float()
        table = lut.table.double()
        lut.entries.data.copy_(table)
        own = [100 * torch.randn_like(table) for _ in range(2)]
        slopes = {
            "slope": lambda x, w, t=table: (fitted(t, None), fitted(t.T, None).T),
            "weighted_slope": lambda x, w, t=table: (fitted(t, x), fitted(t.T, w).T),
            "difference": lambda x, w, t=table: (smoothed(t, 3), smoothed(t.T, 3).T),
            "tables": lambda x, w, own=own: own,
        }[kind]
        granularity = ["channel", "kernel", "tensor", "channel"][number % 4]
        quant = QuantConfig(
            scheme="offset" if number % 6 == 3 else None, granularity=granularity, skip_zeros=number % 5 == 3
        )
        options = {
            "multiplier": lut,
            "quant": quant,
            "gradient": {"difference": Difference(3), "tables": own}.get(kind, kind),
        }
        mode = "reflect" if number == 1 else "zeros"
        conv = AMConv2d(shape.channels, shape.outputs, shape.kernel, **shape.sliding, padding_mode=mode, **options)
        check_against_contract(
            conv, torch.randn(shape.batch, shape.channels, *shape.size), backend_device, 2e-4, slopes
        )


@pytest.mark.parametrize("gradient", [Slope(weighted=True), "difference", (torch.ones(16, 16),) * 2])
def test_estimators_compile_and_take_constant_and_empty_input(gradient):
    torch._dynamo.reset()
    conv = AMConv2d(2, 3, 3, padding=1, multiplier=exact(4), gradient=gradient)
    x = torch.randn(2, 2, 5, 5, requires_grad=True)
    amnn.calibrate(conv.eval(), [x])
    compiled = torch.compile(conv, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(f(x).square().sum(), (x, conv.weight)) for f in (conv, compiled)))
    for other in (x * 0, x[:0]):
        assert all(g.isfinite().all() for g in torch.autograd.grad(conv(other).sum(), (x, conv.weight)))


def test_own_tables_survive_casts_and_stay_out_of_checkpoints():
    tables = torch.rand(16, 16), torch.rand(16, 16)
    model = amnn.convert(small_model(), exact(4), gradient=tables).half()
    assert torch.equal(model[0].gradient[1], tables[1])
    assert model.state_dict().keys() == amnn.convert(small_model(), exact(4)).state_dict().keys()
    model[0].gradient = "slope"
    assert model[0].gradient == "slope"
    with pytest.raises(ValueError, match="multiplier's shape"):
        amnn.convert(small_model(), random_multiplier(), gradient=tables)


def test_appmult_file(tmp_path):
    def section(heading, value):
        return f"LUT for {heading}:\n" + "".join(f"{a} {b} {value(a, b)}\n" for a in range(8) for b in range(8))

    heading = "the gradient of the approximate multiplier w.r.t. the {} operand".format
    text = section("approximate multiplier", lambda a, b: a * b) + section(heading("first"), lambda a, b: 16 * b + 4)
    (tmp_path / "m.txt").write_text(text + section(heading("second"), lambda a, b: 16 * a))
    by_x, by_w = load_tables(tmp_path / "m.txt")
    assert (by_x[2, 5], by_w[2, 5]) == (5.25, 2)
    (tmp_path / "m.txt").write_text(text)
    with pytest.raises(ValueError, match="second operand:' is missing"):
        load_tables(tmp_path / "m.txt")


@pytest.mark.parametrize("number", range(8))
def test_low_rank_gradients_equal_those_of_the_kernels_for_pairs(device, number):
    shape = [*EDGES[:2], *EDGES[3:9]][number]
    fixed = truncated([(8, 8), (6, 4)][number % 2], 4 + number % 5, signed=number % 3 == 1)
    options = [{}, {"granularity": "kernel"}, {"skip_zeros": True}, {"ranges": "token"}, {"scheme": "offset"}]
    quant = QuantConfig(**[*options, {"scheme": (None, "table")}, {"ranges": "learned"}, {}][number])
    arguments = {**shape.sliding, "padding_mode": "reflect" if number == 1 else "zeros", "gradient": "difference"}
    conv = AMConv2d(shape.channels, shape.outputs, shape.kernel, **arguments, multiplier=fixed, quant=quant).to(device)
    x = torch.randn(shape.batch, shape.channels, *shape.size, device=device).pow(3).relu().requires_grad_()
    grad = torch.randn_like(conv(x))
    conv.eval()
    assert conv._low_rank is not None
    factored = torch.autograd.grad(conv(x), [x, conv.weight], grad)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):  # on a GPU they then run in float16
        factored += tuple(each * 1e12 for each in torch.autograd.grad(conv(x), [x, conv.weight], grad / 1e12))
    conv.multiplier = LearnedMultiplier(fixed)
    assert conv._low_rank is None
    for found, wanted in zip(factored, 2 * torch.autograd.grad(conv(x), [x, conv.weight], grad), strict=True):
        assert (found - wanted).norm() <= 1e-3 * wanted.norm()


def test_low_rank_gradients_follow_a_loaded_table_and_leave_others_to_the_kernels():
    x = torch.rand(4, 8, requires_grad=True)
    layer = amnn.AMLinear(8, 3, multiplier=truncated(8, 2), gradient="difference")
    for multiplier, has_low_rank in ((truncated(8, 9), True), (random_multiplier((8, 8), (False, False)), False)):
        other = amnn.AMLinear(8, 3, multiplier=multiplier, gradient="difference")
        other(x)
        layer.load_state_dict(other.state_dict())
        assert (layer._low_rank is not None) == has_low_rank
        gradients = [torch.autograd.grad(each.eval()(x).sum(), x)[0] for each in (layer, other, copy.deepcopy(layer))]
        assert torch.equal(gradients[0], gradients[1]) and torch.equal(gradients[0], gradients[2])
