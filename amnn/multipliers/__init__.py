"""This package holds the multipliers: tables, families, learned tables and circuits, their metrics and their files."""

from amnn.hardware.cost.models import Cost, CostModel, cost
from amnn.hardware.search.realizing import realize
from amnn.multipliers.circuit import LearnedCircuit
from amnn.multipliers.families import (
    broken_array,
    drum,
    exact,
    inverting,
    kulkarni,
    mitchell,
    perforated,
    shifter,
    sign_magnitude,
    truncated,
)
from amnn.multipliers.learned import LearnedMultiplier
from amnn.multipliers.metrics import Metrics
from amnn.multipliers.multiplier import Multiplier
from amnn.multipliers.numbers.float_families import l_mul, logarithmic, truncated_mantissa
from amnn.multipliers.trainable import TrainableMultiplier

__all__ = [
    "Cost",
    "CostModel",
    "LearnedCircuit",
    "LearnedMultiplier",
    "Metrics",
    "Multiplier",
    "TrainableMultiplier",
    "broken_array",
    "cost",
    "drum",
    "exact",
    "inverting",
    "kulkarni",
    "l_mul",
    "logarithmic",
    "mitchell",
    "perforated",
    "realize",
    "shifter",
    "sign_magnitude",
    "truncated",
    "truncated_mantissa",
]
