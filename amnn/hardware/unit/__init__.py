"""This package describes the clocked dot-product unit, and estimates what a multiplier costs inside it."""
