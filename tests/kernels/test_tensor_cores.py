"""The GPU's factored product, its gradient over planes and its kernels for dense activations."""

import copy
from unittest import mock

import pytest
import torch

import amnn
from amnn import AMConv2d, LearnedCircuit, LearnedMultiplier, QuantConfig
from amnn.functional import narrow_weights, table_gradient
from amnn.kernels.backends import forced_backend
from amnn.multipliers import exact, truncated
from tests.cases import EDGES, Shape, random_multiplier, relative_error

LAYERS = [
    Shape(5, 16, 24, (17, 16)),  # several tiles of pixels
    Shape(2, 64, 136, (5, 5), stride=(2, 1), dilation=(1, 2), padding=(1, 2)),  # a split depth, two tiles of outputs
    Shape(2, 48, 30, (6, 6), groups=3),
    Shape(3, 24, 48, (7, 7), (1, 1), padding=(0, 0)),  # windows that are copied out
    Shape(1, 928, 8, (3, 3)),  # zero-point terms of more than 32 bits
]

# Their batches let the gradient over planes take one position of 16 images at a time.
SIXTEENS = [
    Shape(16, 5, 9, (3, 4)),
    Shape(48, 12, 80, (21, 30), (2, 3), stride=(2, 1), dilation=(1, 2), padding=(1, 0)),  # several spans
    Shape(32, 12, 30, (6, 7), stride=(1, 2), groups=3),
]


def layer_of(shape, multiplier, device, **options):
    return AMConv2d(
        shape.channels, shape.outputs, shape.kernel, **shape.sliding, multiplier=multiplier, device=device, **options
    )


def input_of(shape, device):
    return torch.randn(shape.batch, shape.channels, *shape.size, device=device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("order", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("ranges", ["moving", "token"])
def test_the_last_step_gives_the_bits_of_the_reference(gpu, dtype, order, ranges):
    for shape, multiplier in zip(
        LAYERS, [truncated(), exact(), exact(4), truncated(8, 3, True), exact(7)], strict=True
    ):
        conv = layer_of(shape, multiplier, gpu, quant=QuantConfig(ranges=ranges), kernel="factored", dtype=dtype)
        x = input_of(shape, gpu).to(dtype, memory_format=order)
        residual = torch.randn_like(conv(x))
        found = conv.eval()(x), conv(x, residual=residual)
        with forced_backend("reference"):
            conv.kernel = "auto"
            assert torch.equal(found[0], conv(x)) and torch.equal(found[1], conv(x, residual=residual)), shape


@pytest.mark.parametrize("scheme", ["affine", "symmetric", "offset"])
@pytest.mark.parametrize("size", [1e-30, 3e-7, 0.37, 1.0, 1e20])
def test_dense_activations_round_like_a_division(gpu, scheme, size):
    """At and beside the halves of steps, where a reciprocal would round otherwise."""
    conv = AMConv2d(8, 1, 1, multiplier=exact(8, True), quant=QuantConfig(scheme=scheme), device=gpu)
    conv.activation_range.set((-0.71 * size, size))
    grid = conv.quantized(conv.describe(torch.zeros(1, 8, 1, 1, device=gpu), conv.weight, None)).x.grids[0, 0]
    halves = (torch.arange(-300, 300, device=gpu) + 0.5) * grid[0] + (grid[2] if scheme == "offset" else 0)
    near = halves.view(torch.int32)[:, None] + torch.arange(-4, 4, dtype=torch.int32, device=gpu)
    call = conv.describe(near.view(torch.float32)[:, :, None, None], conv.weight, None)
    found = conv.quantized(call).x
    with forced_backend("reference"):
        expected = conv.quantized(call).x
    assert torch.equal(found.indices, expected.indices) and torch.equal(found.clipped, expected.clipped)


@pytest.mark.parametrize("sides", [(4, 4), (16, 16), (8, 256), (32, 64), (256, 256)])
def test_the_gradient_of_a_table(gpu, sides):
    for shape in [*EDGES[:5], *LAYERS[:3], *SIXTEENS, Shape(3, 16, 64, (11, 9)), Shape(2, 16, 520, (3, 3))]:
        x, w = (indices.to(gpu) for indices in shape.indices(*sides))
        x *= torch.rand_like(x, dtype=torch.float32) < 0.6  # as after a ReLU
        out = torch.conv2d(x.float(), w.float(), **shape.sliding)
        grad = torch.randn_like(out) * (3 * torch.randn_like(out)).exp()
        found = table_gradient(x, w, grad, sides, **shape.sliding)
        assert torch.equal(found, table_gradient(x, w, grad, sides, **shape.sliding))
        with forced_backend("reference"):
            assert relative_error(found, table_gradient(x, w, grad, sides, **shape.sliding)) < 1e-4, shape


LARGE_LAYERS = [
    Shape(9, 20, 40, (12, 11)),  # three taps to a test, with a partial tile of outputs
    Shape(130, 4, 64, (4, 6), (2, 3), padding=(1, 0), dilation=(2, 1)),
    Shape(20, 8, 32, (15, 16), stride=(2, 2)),
    Shape(1100, 28, 24, (1, 1), (1, 1), padding=(0, 0)),  # a linear layer
    Shape(2, 4, 32, (190, 200)),  # several spans
    *(Shape(53, 4, 24, (7, width)) for width in (3, 4, 7, 8, 16)),  # short rows
    Shape(53, 4, 24, (7, 6), padding=(0, 0)),  # whose borders hold no padding
]


@pytest.mark.parametrize(("sides", "zero"), [((256, 256), 0), ((256, 256), 128), ((64, 4), 37)])
def test_the_gradient_of_a_large_layer_whichever_code_is_skipped(gpu, sides, zero):
    for number, shape in enumerate(LARGE_LAYERS):
        x, w = (indices.to(gpu) for indices in shape.indices(*sides))
        x ^= zero
        out = torch.conv2d(x.float(), w.float(), **shape.sliding)
        grad = torch.randn_like(out) * (number % 3 * torch.randn_like(out)).exp()
        options = {**shape.sliding, "pad_index": zero, "weight_scale": torch.rand(w.shape[: 1 + number % 2]) + 0.1}
        found = table_gradient(x, w, grad, sides, **options)
        assert torch.equal(found, table_gradient(x, w, grad, sides, **options))
        with forced_backend("reference"):
            wanted = table_gradient(x, w, grad, sides, **options)
        assert relative_error(found, wanted) < 1e-4 and relative_error(found[zero], wanted[zero]) < 2e-4, shape
        grad[1, 3] = torch.inf
        assert table_gradient(x, w, grad, sides, **options).isnan().all()


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize(("scheme", "ranges"), [(None, "moving"), ("table", "moving"), (None, "token")])
@pytest.mark.parametrize("kind", ["table", "circuit", "signed circuit"])
def test_a_layer_learns_its_table_over_planes(gpu, kind, scheme, ranges, tf32):
    for shape in [*LAYERS[:4], SIXTEENS[1]]:
        start = LearnedMultiplier(random_multiplier((4, 4), output_bits=8))
        multiplier = start if kind == "table" else LearnedCircuit(8, "signed" in kind, budget=1000)
        conv = layer_of(shape, multiplier, gpu, quant=QuantConfig(scheme=(None, scheme), ranges=ranges))
        x = input_of(shape, gpu)
        amnn.calibrate(conv.eval(), [x])
        plain, grad = copy.deepcopy(conv), torch.randn_like(conv(x))
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
            conv(x).backward(grad)
        with forced_backend("reference"):
            plain(x).backward(grad)
        found, expected = (torch.cat([p.grad.flatten() for p in own.multiplier.parameters()]) for own in (conv, plain))
        assert relative_error(found, expected) < (1e-3 if tf32 else 1e-4), shape


@pytest.mark.parametrize(
    ("bits", "quant"),
    [
        ((8, 2), QuantConfig(ranges="token")),
        ((8, 4), QuantConfig()),
        ((6, 3), QuantConfig(scheme=(None, "table"), granularity="tensor")),
    ],
)
def test_a_layer_with_narrow_weights_learns_its_table_through_a_convolution(gpu, monkeypatch, bits, quant):
    monkeypatch.setattr(narrow_weights, "_FEWEST_PRODUCTS", 1)
    shapes = [Shape(9, 60, 48, (12, 11)), Shape(5, 7, 80, (6, 9), (2, 3), padding=(1, 0), dilation=(2, 1))]
    pointwise = Shape(75, 40, 768, (2, 2), (1, 1), padding=(0, 0))
    for shape in [pointwise] if bits[1] == 4 else [*shapes, pointwise]:
        conv = layer_of(shape, LearnedMultiplier(truncated(bits, 2)), gpu, quant=quant)
        x = input_of(shape, gpu).relu()
        amnn.calibrate(conv.eval(), [x])
        grad = torch.randn_like(conv(x)) * (2 * torch.randn_like(conv(x))).exp() * 1e-9
        grad -= grad.mean((0, 2, 3), keepdim=True)  # as a BatchNorm leaves it, so that large terms cancel

        def gradient(grad, conv=conv, x=x):
            return torch.autograd.grad(conv(x), [*conv.multiplier.parameters()], grad)[0]

        by_column = mock.patch.object(narrow_weights, "_by_column", wraps=narrow_weights._by_column)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=True), by_column as convolution:
            found = gradient(grad)
            assert convolution.called and torch.equal(found, gradient(grad))
            assert gradient(grad.index_fill(1, torch.tensor(3, device=gpu), torch.inf)).isnan().all()
            assert not gradient(0 * grad).any()
        with forced_backend("reference"):
            assert relative_error(found, gradient(grad)) < 1e-3, shape


def test_a_gradient_that_is_not_finite_reaches_a_narrow_table(gpu):
    x, w = (indices.to(gpu) for indices in LAYERS[0].indices(16, 16))
    grad = torch.zeros(5, 24, 17, 16, device=gpu)
    assert not table_gradient(x, w, grad, (16, 16), padding=1).any()
    for value in (torch.nan, -torch.inf):
        grad[3, 7, 2, 1] = value
        assert table_gradient(x, w, grad, (16, 16), padding=1).isnan().all()
