"""This package holds the layers. It also gives the norms of amnn.fusion their documented names."""

from amnn.fusion.modules import BatchNorm2d, Conv2d, GroupNorm, ReflectionPad2d, RMSNorm
from amnn.nn.layers import AMConv2d, AMLinear

__all__ = ["AMConv2d", "AMLinear", "BatchNorm2d", "Conv2d", "GroupNorm", "RMSNorm", "ReflectionPad2d"]
