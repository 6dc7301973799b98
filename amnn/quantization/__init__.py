"""This package decides how real values become codes: it holds the schemes, the number formats and the ranges."""

from amnn.quantization.schemes import Scheme, Symmetric, grid_through_zero

__all__ = ["Scheme", "Symmetric", "grid_through_zero"]
