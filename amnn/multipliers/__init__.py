"""Multipliers: tables, families, learned tables and circuits, error metrics, cost and files."""

from .circuit import LearnedCircuit
from .costing import Cost, cost
from .families import broken_array, drum, exact, inverting, kulkarni, mitchell, perforated, sign_magnitude, truncated
from .learned import LearnedMultiplier
from .metrics import Metrics
from .multiplier import Multiplier
from .realizing import realize
from .trainable import TrainableMultiplier

__all__ = [
    "Cost",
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
    "mitchell",
    "perforated",
    "realize",
    "sign_magnitude",
    "truncated",
]
