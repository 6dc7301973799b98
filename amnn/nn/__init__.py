"""Modules: thin holders of state around `amnn.functional`."""

from amnn.fusion.modules import BatchNorm2d, Conv2d, GroupNorm, ReflectionPad2d, RMSNorm
from amnn.nn.layers import AMConv2d, AMLinear

__all__ = ["AMConv2d", "AMLinear", "BatchNorm2d", "Conv2d", "GroupNorm", "RMSNorm", "ReflectionPad2d"]
