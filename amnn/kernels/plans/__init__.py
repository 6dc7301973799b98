"""This package holds the plans, each of which runs the passes of one layer shape."""
