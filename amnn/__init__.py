"""Quantization-aware training with approximate multipliers, and of the multipliers themselves."""

from . import functional, multipliers, nn
from .calibrate import calibrate
from .convert import convert
from .export import export
from .multipliers import LearnedMultiplier, Multiplier
from .nn import AMConv2d, AMLinear
from .param_groups import param_groups
from .quantization.config import QuantConfig

__all__ = [
    "AMConv2d",
    "AMLinear",
    "LearnedMultiplier",
    "Multiplier",
    "QuantConfig",
    "calibrate",
    "convert",
    "export",
    "functional",
    "multipliers",
    "nn",
    "param_groups",
]
