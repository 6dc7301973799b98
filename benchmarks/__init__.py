"""This package measures speed and memory, beside float and any importable ApproxTorch. Run `python -m benchmarks`."""
