import pytest
import torch

import amnn
from amnn.functional import lut_conv2d, table_gradient
from tests.cases import EDGES, Shape, generated_shapes, index_taps, random_multiplier, relative_error

SHAPES = EDGES + generated_shapes(24)
BITS = [(8, 8), (4, 4), (8, 3), (2, 7), (8, 8)]


def expected_gradient(x, w, grad, table_shape, shape, pad_index, scale=1.0):
    a, b = index_taps(x, w, shape, pad_index)
    table = torch.zeros(table_shape, dtype=torch.float64, requires_grad=True)
    ((table[a, b] * scale).sum((2, 3)) * grad.double().flatten(2)).sum().backward()
    return table.grad


def test_sums_are_exact(backend_device):
    for number, shape in enumerate(SHAPES):
        table = random_multiplier(BITS[number % 5], (number % 2 == 0, False)).table
        x, w = shape.indices(*table.shape)
        layout = torch.channels_last if number % 3 else torch.contiguous_format
        operands = x.to(backend_device, memory_format=layout), w.to(backend_device), table.to(backend_device)
        found = lut_conv2d(*operands, **shape.sliding, pad_index=3)
        assert found.dtype == torch.int32
        assert torch.equal(found.cpu().flatten(2), table[tuple(index_taps(x, w, shape, 3))].sum((2, 3))), shape


@pytest.mark.parametrize(("entry", "depth"), [(65535, 32768), (-32768, 32768), (65535, 70001), (-32768, 70001)])
@pytest.mark.parametrize("outputs", [1, 8])
def test_wide_layers_do_not_overflow(backend_device, entry, depth, outputs):
    x, w = (torch.ones(n, depth, 1, 1, dtype=torch.uint8, device=backend_device) for n in (50, outputs))
    found = lut_conv2d(x, w, torch.full((4, 4), entry))
    assert found.dtype == (torch.int32 if depth <= 32768 else torch.int64)
    assert found.unique().tolist() == [entry * depth]


def test_strided_operands(backend_device):
    x, w = (t.to(backend_device) for t in Shape(2, 17, 9, (9, 9)).indices(256, 256))
    x, w, m = x[:, 1:, ::2].transpose(2, 3), w[1:, 1:], random_multiplier()
    assert torch.equal(lut_conv2d(x, w, m.table.T), lut_conv2d(x.contiguous(), w.contiguous(), m.table.T.contiguous()))
    assert torch.equal(lut_conv2d(x, w, m), lut_conv2d(x, w, m.table.numpy()))


def test_table_gradient(backend_device):
    for number, shape in enumerate(SHAPES):
        sides = tuple(1 << bits for bits in BITS[number % 5])
        x, w = shape.indices(*sides)
        grad = torch.randn(torch.conv2d(x.float(), w.float(), **shape.sliding).shape)
        scale = [torch.tensor(0.5), torch.randn(len(w)), torch.rand(w.shape[:2])][number % 3]
        operands = (t.to(backend_device) for t in (x, w, grad))
        found = table_gradient(*operands, sides, **shape.sliding, pad_index=number % 4, weight_scale=scale)
        per_tap = scale.double().view(*scale.shape, *[1] * (4 - scale.dim()))
        assert relative_error(found, expected_gradient(x, w, grad, sides, shape, number % 4, per_tap)) < 1e-5, shape


@pytest.mark.parametrize("kind", ["tiny", "huge", "constant", "heavy tail", "opposed scales"])
def test_table_gradient_is_accurate_at_any_magnitude(backend_device, kind):
    shape = Shape(5, 1, 8, (64, 64))
    x, w = shape.indices(256, 16)
    grad, scale = torch.randn(5, 8, 64, 64), torch.ones(8)
    if kind == "opposed scales":
        scale = 10.0 ** torch.linspace(-9, 9, 8)
    grad = {"tiny": grad * 1e-36, "huge": grad * 1e34, "constant": grad * 0 + 0.3, "heavy tail": grad**9}.get(
        kind, grad
    )
    grad = grad / scale[:, None, None]
    found = table_gradient(*(t.to(backend_device) for t in (x, w, grad)), (256, 16), padding=1, weight_scale=scale)
    assert relative_error(found, expected_gradient(x, w, grad, (256, 16), shape, 0, scale.view(8, 1, 1, 1))) < 1e-4


def test_table_gradient_repeats_bit_for_bit(device):
    x, w = (t.to(device) for t in Shape(8, 16, 40, (24, 24)).indices(256, 256))
    grad = torch.randn(8, 40, 24, 24, device=device)
    first, *others = (table_gradient(x, w, grad, (256, 256), padding=1) for _ in range(4))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("value", [0.0, torch.inf, torch.nan])
def test_table_gradient_of_zero_or_non_finite_gradient(backend_device, value):
    x, w = (t.to(backend_device) for t in Shape(2, 4, 4, (5, 5)).indices(16, 16))
    grad = torch.zeros(2, 4, 3, 3, device=backend_device)
    grad[1, 2, 0, 1] = value
    found = table_gradient(x, w, grad, (16, 16))
    assert (found == 0).all() if value == 0 else found.isnan().all()


def test_empty_batch(backend_device):
    x, w = (t.to(backend_device) for t in Shape(0, 4, 4, (5, 5)).indices(16, 16))
    out = lut_conv2d(x, w, amnn.multipliers.exact(4))
    assert out.shape == (0, 4, 3, 3)
    assert not table_gradient(x, w, out.float(), (16, 16)).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.full((1, 4, 5, 5), 16, dtype=torch.uint8)}, "index 16, which is outside the table's 16 rows"),
        ({"w": torch.full((2, 4, 3, 3), 99, dtype=torch.uint8)}, "outside the table's 16 columns"),
        ({"pad_index": 16}, "pad_index 16"),
        ({"x": torch.zeros(1, 4, 5, 5)}, "uint8"),
        ({"x": torch.zeros(1, 3, 5, 5, dtype=torch.uint8)}, "expected 4 input channels, got 3"),
        ({"x": torch.zeros(1, 4, 2, 2, dtype=torch.uint8)}, "too small"),
        ({"w": torch.zeros(2, 4, 3, 3, dtype=torch.uint8, device="meta")}, "device"),
        ({"table": torch.zeros(16, 15)}, "shape"),
        ({"table": torch.full((16, 16), 0.5)}, "not an integer"),
        ({"table": torch.tensor([-1, 40000] * 8).expand(16, 16)}, "16 bits"),
        ({"stride": 0}, "stride"),
        ({"groups": 4}, "groups"),
    ],
)
def test_bad_input(change, message):
    x, w = Shape(1, 4, 2, (5, 5)).indices(16, 16)
    with pytest.raises(ValueError, match=message):
        lut_conv2d(**{"x": x, "w": w, "table": torch.zeros(16, 16), **change})


def test_bad_gradient_input():
    x, w = Shape(1, 4, 2, (5, 5)).indices(16, 16)
    with pytest.raises(ValueError, match="output's shape"):
        table_gradient(x, w, torch.zeros(1, 2, 5, 5), (16, 16))
    with pytest.raises(ValueError, match="weight_scale"):
        table_gradient(x, w, torch.zeros(1, 2, 3, 3), (16, 16), weight_scale=torch.ones(3))
