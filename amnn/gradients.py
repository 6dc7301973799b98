"""Choices for a layer's `gradient`: how the slope of a table along each operand is estimated."""

from amnn.functional.estimators import Codes, Difference, Estimator, Slope, load_tables

__all__ = ["Codes", "Difference", "Estimator", "Slope", "load_tables"]
