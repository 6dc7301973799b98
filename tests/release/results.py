"""Layers whose results are stored. Their inputs are scaled integers, which every machine draws alike."""

import hashlib
import itertools

import torch

import amnn
from amnn.multipliers import truncated
from tests.cases import EDGES, random_multiplier


def draw(*shape):
    return (torch.randint(-700, 1000, shape) / 256).requires_grad_()


def _summary(out, leaves):
    """A digest of the output's bits, and each gradient's length and a random projection of it."""
    grads = [grad.cpu().double() for grad in torch.autograd.grad(out, leaves, draw(*out.shape).to(out.device))]
    digest = hashlib.sha256((out.detach().cpu() + 0).contiguous().numpy().tobytes()).hexdigest()[:16]
    return [digest, [[grad.norm().item(), (grad * draw(*grad.shape)).sum().item()] for grad in grads]]


def results(device):
    torch.manual_seed(0)
    found = {}
    options = itertools.product(["affine", "symmetric", "offset"], ["tensor", "channel", "kernel"], [False, True])
    gradients, modes = ["ste", "slope", "ste", "weighted_slope", "difference"], ["zeros", "reflect", "zeros"]
    for number, (scheme, granularity, skip_zeros) in enumerate(options):
        if scheme == "offset" and skip_zeros:
            continue  # its correction is a float convolution, whose rounding depends on the machine
        shape, signed = EDGES[number % 8], (number % 3 == 0, scheme == "symmetric")
        start = random_multiplier((5, 4), signed, 9) if number % 2 else truncated(8, 6, signed)
        conv = amnn.AMConv2d(
            *(shape.channels, shape.outputs, shape.kernel),
            **shape.sliding,
            padding_mode=modes[number % 3],
            multiplier=amnn.LearnedMultiplier(start) if number % 4 else start,
            quant=amnn.QuantConfig(scheme=scheme, granularity=granularity, skip_zeros=skip_zeros, momentum=0.25),
            gradient=gradients[number % 5],
        )
        torch.manual_seed(number)
        conv.weight.data, conv.bias.data = draw(*conv.weight.shape).data, draw(shape.outputs).data
        x = draw(shape.batch, shape.channels, *shape.size)
        conv.to(device)(x.to(device) / 2)
        found[f"{scheme}, {granularity}, {skip_zeros}"] = _summary(conv(x.to(device)), [x, *conv.parameters()])
    return found
