"""This package holds the small commands, amnn-lut and amnn-doctor, and what commands print and draw."""
