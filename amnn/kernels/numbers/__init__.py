"""This package quantizes and multiplies operands that have `numbers`, whose codes are not evenly spaced."""
