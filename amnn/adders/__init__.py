"""This package holds the adders that can take a layer's products into its sums, in place of exact arithmetic."""

from amnn.adders.adder import Adder
from amnn.adders.families import lower_part_or, saturating, truncated, wrapping

__all__ = ["Adder", "lower_part_or", "saturating", "truncated", "wrapping"]
