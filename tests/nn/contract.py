"""docs/numerics.md written out tap by tap, in float64 and with autograd."""

import torch
import torch.nn.functional as F

from tests.cases import Shape, relative_error, taps


def quantize(values, low, high, scheme, bits, signed):
    """Codes that pass a gradient of 1 / scale unless clipped, the scale, the offset and the code of 0.0."""
    lowest = -(1 << (bits - 1)) if signed else 0
    highest = lowest + (1 << bits) - 1
    flat = (low == high) | (scheme != "offset")
    low, high = torch.where(flat, low.clamp(max=0), low), torch.where(flat, high.clamp(min=0), high)
    scale = torch.maximum(-low, high) / highest if scheme == "symmetric" else (high - low) / (highest - lowest)
    scale = torch.where(scale == 0, 1, scale)
    zero_point = lowest - (low / scale).round() if scheme == "affine" else torch.zeros_like(scale)
    offset = low - scale * lowest if scheme == "offset" else -scale.double() * zero_point

    def unclamped(v):
        return ((v - offset) / scale).round() if scheme == "offset" else (v / scale).round() + zero_point

    raw = unclamped(values.detach().float())
    codes = raw.clamp(lowest, highest)
    passing = (values - values.detach()) * (raw == codes) / scale
    return codes.double() + passing, scale.double(), offset.double(), unclamped(torch.zeros(())).clamp(lowest, highest)


def convolve(conv, x, weight, bias, table, slopes=None):
    """The output of `conv`, with its current range, for float64 leaves on the CPU.

    `slopes` makes dT/dx and dT/dw from the indices of the padded input and of the weight.
    """
    m, quant = conv.multiplier, conv.quant
    schemes = quant.scheme if isinstance(quant.scheme, tuple) else (quant.scheme,) * 2
    schemes = [s or ("symmetric" if signed else "affine") for s, signed in zip(schemes, m.signed, strict=True)]
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    padded = F.pad(x, conv._reversed_padding_repeated_twice, mode)
    qx, sx, ox, zero = quantize(padded, *conv.activation_range.bounds.cpu(), schemes[0], m.bits[0], m.signed[0])
    per_kernel = quant.granularity == "kernel" and weight[0, 0].numel() > 1
    dims = (2, 3) if per_kernel else (0, 1, 2, 3) if quant.granularity == "tensor" else (1, 2, 3)
    extremes = weight.detach().float().amin(dims, True), weight.detach().float().amax(dims, True)
    qw, sw, ow, _ = quantize(weight, *extremes, schemes[1], m.bits[1], m.signed[1])
    shape = Shape(0, 0, len(weight), (), conv.kernel_size, conv.stride, (), conv.dilation, conv.groups)
    a, b = taps(qx, qw, shape)
    row, column = (v.detach().long() + (s << (n - 1)) for v, n, s in zip((a, b), m.bits, m.signed, strict=True))
    product = table[row, column] + a * b - (a * b).detach()
    if slopes is not None:
        indices = (q.detach().long() + (s << (n - 1)) for q, n, s in zip((qx, qw), m.bits, m.signed, strict=True))
        by_x, by_w = (values[row, column] for values in slopes(*indices))
        product = table[row, column] + by_x * (a - a.detach()) + by_w * (b - b.detach())
    value = sx * sw * product + sx * ow * a + sw * ox * b + ox * ow
    if quant.skip_zeros:  # a skipped tap still passes a gradient to its activation
        value = torch.where(
            a.detach() == zero, sx * (a - a.detach()) * (sw * (b if slopes is None else by_x) + ow).detach(), value
        )
    size = torch.conv2d(padded.detach(), weight.detach(), None, conv.stride, 0, conv.dilation, conv.groups).shape
    return value.sum((2, 3)).view(size) + (0 if bias is None else bias[:, None, None])


def check_against_contract(conv, x, device, tolerance=2e-5, slopes=None):
    conv.to(device)(x.to(device) * 0.7)  # a range that clips
    conv.eval()
    x = x.to(device).requires_grad_()
    own = [x, conv.weight, conv.bias, conv.multiplier.entries]
    leaves = [t.detach().cpu().double().requires_grad_() for t in own]
    out, expected = conv(x), convolve(conv, *leaves, slopes)
    assert relative_error(out, expected) < tolerance, conv
    grad = torch.randn(out.shape)
    pairs = torch.autograd.grad(out, own, grad.to(device)), torch.autograd.grad(expected, leaves, grad.double())
    for name, found, wanted in zip(("input", "weight", "bias", "table"), *pairs, strict=True):
        assert (found.cpu() - wanted).norm() <= tolerance * wanted.norm() + 1e-9, (name, conv)
