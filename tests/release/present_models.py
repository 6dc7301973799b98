"""The model behind the fixtures of version 3. It has an equalizer, corrections, the table scheme and upsampling."""

import torch
from torch import nn

import amnn
from amnn.multipliers import exact, inverting


def float_model():
    layers = nn.Conv2d(4, 4, 1, groups=4), nn.ReLU(), nn.Upsample(scale_factor=2), nn.Conv2d(4, 3, 3, 2)
    return nn.Sequential(*layers, nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(27, 2)).eval()


def converted(model):
    return amnn.convert(model, inverting((4, 3)), overrides={"0": exact(5, signed=True)})


def converted_model():
    sizes = torch.logspace(0, -2, 4)
    x = torch.randn(16, 4, 4, 4) * sizes[:, None, None]
    model = float_model()
    model[0].weight.data /= sizes[:, None, None, None]
    amnn.calibrate(converted(model), [x])
    amnn.adapt(model, [x])
    return model, x
