"""This package plans a layer's product, chooses its kernel, and specifies every kernel in plain PyTorch."""
