"""Choices for a layer's `gradient`: how the slope of a table along each operand is estimated."""

from .functional.estimators import Difference, Slope, load_tables

__all__ = ["Difference", "Slope", "load_tables"]
