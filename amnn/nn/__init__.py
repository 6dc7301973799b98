"""Modules: thin holders of state around `amnn.functional`."""

from .layers import AMConv2d, AMLinear
from .norms import BatchNorm2d, Conv2d, GroupNorm, ReflectionPad2d, RMSNorm

__all__ = ["AMConv2d", "AMLinear", "BatchNorm2d", "Conv2d", "GroupNorm", "RMSNorm", "ReflectionPad2d"]
