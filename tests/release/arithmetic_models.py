"""The models behind the fixtures in `arithmetic_v1`, which have number formats, netlists and adders."""

from torch import nn

import amnn
from amnn.circuits.logic import Logic
from amnn.multipliers import exact, l_mul, truncated


def mac():
    """A unit of 2 x 2 bits that ORs the operands' four bits into a sum of four."""
    logic = Logic(8)
    logic.outputs = [logic.either(logic.inputs[bit], logic.inputs[4 + bit]) for bit in range(4)]
    return amnn.Mac(logic, (2, 2))


def levels(learned):
    return exact(numbers=[amnn.Levels(start, learned, thresholds=True) for start in ([0, 1, 2, 5], [-3, -1, 1, 3])])


def float_model(layers=5):
    return nn.Sequential(*(nn.Linear(6, 6) for _ in range(layers))).eval()


def converted(model):
    amnn.convert(model[0], l_mul("float6_e2m3fn"), quant=amnn.QuantConfig(block=4))
    amnn.convert(model[1], levels(learned=True))
    amnn.convert(model[2], truncated((9, 3), 2, signed=True), adder=amnn.adders.lower_part_or(20, 2))
    amnn.convert(model[3], exact(numbers="posit4_es0"))
    amnn.convert(model[4], mac())
    return model


def for_integers(model):
    amnn.convert(model[0], truncated((9, 3), 2, signed=True), adder=amnn.adders.lower_part_or(20, 2))
    amnn.convert(model[1], levels(learned=False))
    return model
