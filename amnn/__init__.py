"""Quantization-aware training with approximate multipliers, and of the multipliers themselves."""

from . import functional, gradients, multipliers, nn
from .calibrate import calibrate
from .convert import convert
from .export import export
from .fuse import fuse
from .multipliers import LearnedCircuit, LearnedMultiplier, Multiplier
from .nn import AMConv2d, AMLinear
from .param_groups import param_groups
from .quantization.config import QuantConfig
from .report import report

__all__ = [
    "AMConv2d",
    "AMLinear",
    "LearnedCircuit",
    "LearnedMultiplier",
    "Multiplier",
    "QuantConfig",
    "calibrate",
    "convert",
    "export",
    "functional",
    "fuse",
    "gradients",
    "multipliers",
    "nn",
    "param_groups",
    "report",
]
