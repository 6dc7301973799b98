"""Modules: thin holders of state around `amnn.functional`."""

from .layers import AMConv2d, AMLinear

__all__ = ["AMConv2d", "AMLinear"]
