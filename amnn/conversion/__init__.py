"""This package finds a model's products and makes them approximate, in place."""
