"""This package chooses each layer's ranges from what the float model computes."""
