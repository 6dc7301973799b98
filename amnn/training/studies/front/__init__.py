"""This package is `amnn-front`, which retrains circuits and their hand-made rivals alike, and compares them."""
