"""This package searches for the circuit that comes closest to a table within a budget."""
