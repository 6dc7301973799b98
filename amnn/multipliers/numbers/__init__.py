"""This package builds the tables and circuits of multipliers whose operands have a number format."""
