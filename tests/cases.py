"""Seeded shapes and tables, and oracles that share no code with the package."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import amnn
from amnn.quantization import column_use


@dataclass(frozen=True)
class Shape:
    batch: int
    channels: int
    outputs: int
    size: tuple
    kernel: tuple = (3, 3)
    stride: tuple = (1, 1)
    padding: tuple = (1, 1)
    dilation: tuple = (1, 1)
    groups: int = 1

    @property
    def sliding(self):
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation, "groups": self.groups}

    def indices(self, rows, columns):
        """Random activations, of which half are one index as after a ReLU, and random weights."""
        x = torch.randint(rows, (self.batch, self.channels, *self.size), dtype=torch.uint8)
        w = torch.randint(columns, (self.outputs, self.channels // self.groups, *self.kernel), dtype=torch.uint8)
        return x * (torch.rand(x.shape) < 0.5), w


EDGES = [
    Shape(2, 3, 16, (9, 9)),  # a stem
    Shape(1, 3, 8, (17, 17), (7, 7), (2, 2), (3, 3)),
    Shape(3, 16, 16, (30, 29)),  # several tiles of pixels, the last one partial
    Shape(2, 32, 40, (8, 8), (1, 1), (2, 2), (0, 0)),
    Shape(2, 64, 70, (5, 5)),
    Shape(2, 36, 36, (7, 6), groups=36),  # depthwise
    Shape(2, 5, 10, (7, 6), (5, 5), groups=5),
    Shape(2, 32, 24, (6, 6), groups=2),
    Shape(70, 130, 33, (1, 1), (1, 1), padding=(0, 0)),  # a linear layer
    Shape(1, 1, 1, (1, 1), (1, 1), padding=(0, 0)),
]


def generated_shapes(count, seed=0):
    rng, shapes = random.Random(seed), []
    while len(shapes) < count:
        groups = rng.choice([1, 1, 1, 2, 3, 8])
        kernel, stride, dilation = ((rng.randint(1, top), rng.randint(1, top)) for top in (4, 3, 2))
        padding, size = (rng.randint(0, 2), rng.randint(0, 2)), (rng.randint(1, 14), rng.randint(1, 14))
        if all(size[i] + 2 * padding[i] > dilation[i] * (kernel[i] - 1) for i in range(2)):
            widths = groups * rng.choice([1, 2, 5, 16]), groups * rng.choice([1, 3, 4, 17])
            shapes.append(Shape(rng.randint(1, 4), *widths, size, kernel, stride, padding, dilation, groups))
    return shapes


def random_multiplier(bits=(8, 8), signed=(False, False), output_bits=16):
    """Asymmetric, not zero at zero, and using the whole output range."""
    low = -(1 << (output_bits - 1)) if any(signed) else 0
    table = torch.randint(low, low + (1 << output_bits), (1 << bits[0], 1 << bits[1]))
    table[0, 0], table[-1, -1] = low + (1 << output_bits) - 1, low
    return amnn.Multiplier(table, signed=signed, output_bits=output_bits)


def taps(padded, w, shape):
    """Activations [N, O, C / groups, tap, H * W] and weights [1, O, C / groups, tap, 1] of all products."""
    columns = F.unfold(padded.double(), shape.kernel, shape.dilation, 0, shape.stride)
    columns = columns.view(len(padded), shape.groups, w.shape[1], -1, columns.shape[-1])
    return columns.repeat_interleave(shape.outputs // shape.groups, 1), w.flatten(2)[None, ..., None].double()


def index_taps(x, w, shape, pad_index):
    padded = F.pad(x, (shape.padding[1],) * 2 + (shape.padding[0],) * 2, value=pad_index)
    return (operand.long() for operand in taps(padded, w, shape))


def relative_error(found, expected):
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    return float((found - expected).norm() / expected.norm())


def column_noise(multiplier, shares):
    return column_use.column_noise(multiplier.table, multiplier.table_format, shares)


def small_model():
    nn = torch.nn
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Sequential(nn.Conv2d(8, 8, 3, stride=2, padding=1, groups=2, bias=False), nn.ReLU()),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 5),
    )
