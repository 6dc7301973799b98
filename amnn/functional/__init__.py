"""This package holds the maths of a layer as functions."""

from amnn.functional.lookup import lut_conv2d, table_gradient
from amnn.functional.scaled_dot_product import scaled_dot_product_attention

__all__ = ["lut_conv2d", "scaled_dot_product_attention", "table_gradient"]
