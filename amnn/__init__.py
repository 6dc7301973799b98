"""Quantization-aware training with approximate multipliers, and of the multipliers themselves."""

from . import functional, gradients, multipliers, nn
from .adapt import adapt
from .assign import assign
from .bypassed import bypassed
from .calibrate import calibrate
from .convert import convert
from .export import export
from .fuse import fuse
from .graphed import graphed
from .integerize import integerize
from .multipliers import LearnedCircuit, LearnedMultiplier, Multiplier, TrainableMultiplier
from .nn import AMConv2d, AMLinear
from .param_groups import param_groups
from .quantization.config import QuantConfig
from .report import report
from .saving import load, save
from .screen import screen
from .trainables import freeze, penalty

__all__ = [
    "AMConv2d",
    "AMLinear",
    "LearnedCircuit",
    "LearnedMultiplier",
    "Multiplier",
    "QuantConfig",
    "TrainableMultiplier",
    "adapt",
    "assign",
    "bypassed",
    "calibrate",
    "convert",
    "export",
    "freeze",
    "functional",
    "fuse",
    "gradients",
    "graphed",
    "integerize",
    "load",
    "multipliers",
    "nn",
    "param_groups",
    "penalty",
    "report",
    "save",
    "screen",
]
