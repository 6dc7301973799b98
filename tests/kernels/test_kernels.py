"""The choice among kernels, and that all of them give the same bits."""

import numpy as np
import pytest
import torch

import amnn
from amnn import AMConv2d, LearnedMultiplier, Multiplier, QuantConfig
from amnn.functional import lut_conv2d
from amnn.kernels.backends import backend_for
from amnn.kernels.choice import Machine, Work, choose_kernel
from amnn.kernels.factorization import factorize
from amnn.kernels.settings import NO_FACTORS
from amnn.multipliers import exact, truncated
from amnn.multipliers.tables import operand_codes
from tests.cases import EDGES, Shape, generated_shapes, random_multiplier

HOPPER = Machine("cuda", True, 132, 232448)


def low_rank(rank):
    u, v = torch.randint(-3, 4, (256, rank)), torch.randint(-900, 900, (rank, 256))
    return Multiplier(u @ v, signed=True)


def multipliers():
    masked = Multiplier.from_function(lambda x, w: (x & ~3) * w + 3 * (w & 7) + 1)
    narrow = [random_multiplier((4, 4), output_bits=8), random_multiplier((8, 2), (True, False))]
    mixed = [truncated(8, 3, (False, True)), truncated(8, 4, (True, False))]
    return [
        truncated(),
        exact(),
        truncated(8, 3, True),
        *mixed,
        masked,
        low_rank(3),
        Multiplier(np.zeros((256, 256))),
        *narrow,
    ]


def test_factors_reproduce_the_table():
    for m in [*multipliers(), truncated((6, 5), 4, (False, True))]:
        planes, (_, widths, (x_centre, w_centre)) = factorize(m.table, m.table_format.x_lowest, m.table_format.w_lowest)
        u, v = planes.long().transpose(1, 2).flatten(2)[..., : sum(widths)]
        levels = torch.tensor([24, 16, 8, 0]).repeat_interleave(torch.tensor(widths))
        assert planes.dtype == torch.int8
        x, w = operand_codes(m.bits, m.signed)
        left_out = x * w - (x - x_centre) * (w - w_centre)
        assert torch.equal(((u << levels) @ v.T)[: 1 << m.bits[0], : 1 << m.bits[1]] + left_out, m.table)


def test_widths():
    tables = truncated(), truncated(8, 4), exact(), exact(signed=True), exact(7), exact(8, (False, True))
    assert [m.factor_layout.planes for m in tables] == [7, 5, 1, 1, 1, 1]
    assert random_multiplier().factor_layout == NO_FACTORS


def test_choice():
    wide, layout = Work(128 * 18 * 18, 128 * 16 * 16, 1, 128, 128, 9), truncated().factor_layout
    depthwise = wide._replace(groups=128, channels=1, outputs=1)
    assert choose_kernel(wide, False, layout, HOPPER, "auto") == "factored"
    assert choose_kernel(wide, False, NO_FACTORS, HOPPER, "auto") == "slab"
    assert choose_kernel(wide, True, layout, HOPPER, "auto") == "slab"
    assert choose_kernel(wide._replace(groups=2, outputs=6), True, layout, HOPPER, "auto") == "direct"
    assert choose_kernel(depthwise, False, layout, HOPPER, "auto") == "direct"
    assert choose_kernel(wide._replace(channels=4096), False, layout, HOPPER, "auto") == "slab"
    with pytest.raises(ValueError, match="factored kernel cannot run this layer: .*low rank"):
        choose_kernel(wide, False, NO_FACTORS, HOPPER, "factored")


def test_a_user_sees_and_forces_the_kernel():
    conv, x = AMConv2d(8, 8, 3, multiplier=random_multiplier()), torch.randn(2, 8, 9, 9)
    assert conv.kernel_for(x) == "slab"
    conv.kernel = "direct"
    assert conv.kernel_for(x) == "direct"
    conv.kernel = "factored"
    with pytest.raises(ValueError, match="factored kernel cannot run"):
        conv(x)


@pytest.mark.parametrize("kernel", ["slab", "direct"])
def test_lookup_kernels_take_every_shape(device, kernel):
    m = random_multiplier(signed=(True, True))
    for shape in EDGES + generated_shapes(8, seed=1):
        x, w = shape.indices(256, 256)
        found = lut_conv2d(x.to(device), w.to(device), m, **shape.sliding, kernel=kernel)
        assert torch.equal(found.cpu(), lut_conv2d(x, w, m, **shape.sliding, kernel="reference")), shape


@pytest.mark.parametrize("quant", [{}, {"scheme": "offset"}, {"scheme": (None, "table")}, {"ranges": "token"}])
def test_per_kernel_scales_give_the_same_bits_on_both_lookup_kernels(device, quant):
    shapes = Shape(3, 20, 22, (9, 8)), Shape(2, 6, 24, (9, 9), (2, 2), groups=2), Shape(1, 3, 8, (9, 9), (5, 5))
    many_tiles = [Shape(9, 5, 130, (33, 32), dilation=(1, 2))] * (device == "cuda")
    for shape, signed in zip([*shapes, *many_tiles], [False, True, False, True], strict=False):
        options = {"multiplier": truncated(8, 6, signed), "quant": QuantConfig(granularity="kernel", **quant)}
        conv = AMConv2d(shape.channels, shape.outputs, shape.kernel, **shape.sliding, **options, device=device)
        x = torch.randn(shape.batch, shape.channels, *shape.size, device=device)
        amnn.calibrate(conv.eval(), [x])
        conv.kernel = "slab"
        found = conv(x)
        conv.kernel = "direct"
        assert torch.equal(found, conv(x)), shape


@pytest.mark.parametrize("number", range(8))
def test_factored_sums(device, number):
    if not backend_for(torch.device(device)).machine.int8_products:
        pytest.skip("needs tensor cores or VNNI")
    m = multipliers()[number]
    for shape in [*EDGES[number::4], *generated_shapes(2, seed=number), Shape(2, 128, 144, (6, 6))]:
        x, w = shape.indices(*m.table.shape)
        found = lut_conv2d(x.to(device), w.to(device), m, **shape.sliding, pad_index=1, kernel="factored")
        assert torch.equal(found.cpu(), lut_conv2d(x, w, m, **shape.sliding, pad_index=1, kernel="slab")), shape


@pytest.mark.parametrize("skip_zeros", [False, True])
@pytest.mark.parametrize(("bits", "output_bits"), [((4, 4), 8), ((4, 4), 5), ((3, 8), 11), ((8, 2), 16)])
def test_a_narrow_learned_table_is_factored_afresh(gpu, bits, output_bits, skip_zeros):
    lut = LearnedMultiplier(random_multiplier(bits, (False, bits[0] == 3), output_bits))
    conv = AMConv2d(32, 40, 3, padding=1, multiplier=lut, quant=QuantConfig(skip_zeros=skip_zeros), device=gpu)
    x = torch.randn(4, 32, 9, 9, device=gpu)
    amnn.calibrate(conv.eval(), [x])
    for _ in range(2):
        lut.entries.data += 20 * torch.randn_like(lut.entries)
        conv.kernel = "factored"
        found = conv(x)
        conv.kernel = "slab"
        assert torch.equal(found, conv(x))


def test_a_reloaded_table_never_meets_a_stale_plan(device):
    conv, x = AMConv2d(64, 64, 3, multiplier=truncated(), device=device), torch.randn(32, 64, 34, 34, device=device)
    conv(x)
    for m in (truncated(8, 5), random_multiplier(), exact()):
        other = AMConv2d(64, 64, 3, multiplier=m, kernel="slab", device=device)
        other(x)
        conv.load_state_dict(other.state_dict())
        assert conv.multiplier.factor_layout == m.factor_layout
        assert torch.equal(conv.eval()(x), other.eval()(x))


def test_a_captured_graph_never_uses_stale_factors(gpu):
    conv = AMConv2d(32, 64, 3, multiplier=truncated(), kernel="factored", device=gpu)
    x, graph = torch.randn(4, 32, 9, 9, device=gpu), torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = conv(x)
        conv.eval()
        with torch.cuda.graph(graph):
            out = conv(x)
    conv.multiplier.load_state_dict(truncated().state_dict())
    graph.replay()
    assert torch.equal(out, expected)
    conv.multiplier.load_state_dict(exact().state_dict())
    graph.replay()
    assert out.isnan().all() and conv(x).isfinite().all()
