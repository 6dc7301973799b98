"""This package maps a circuit to cells, and estimates its area, delay and energy."""
