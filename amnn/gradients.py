"""This module has the choices for a layer's `gradient`, which estimate the slope of a table along each operand."""

from amnn.functional.estimators import Codes, Difference, Estimator, Slope, load_tables

__all__ = ["Codes", "Difference", "Estimator", "Slope", "load_tables"]
