"""This package holds the formats whose codes are not evenly spaced: floats, posits, logarithms and free levels."""
