"""This package holds `amnn.fuse` and the faster norms and padding, from their modules down to their operators."""
