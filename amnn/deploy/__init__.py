"""This package takes a model out of Python: as a saved file, as an export, or as a network in integers."""
