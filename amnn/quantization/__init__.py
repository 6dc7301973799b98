"""This package decides how real values become codes: it holds the number formats and the ranges."""

from amnn.quantization.number_formats import NumberFormat, Symmetric, grid_through_zero

__all__ = ["NumberFormat", "Symmetric", "grid_through_zero"]
