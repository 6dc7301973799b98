"""Speed and memory, beside float and beside ApproxTorch if that is importable. Run `python -m benchmarks --help`."""
