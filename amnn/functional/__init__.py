"""The maths of a layer, as functions."""

from .lookup import lut_conv2d, table_gradient

__all__ = ["lut_conv2d", "table_gradient"]
