"""This package keeps a run's folder and its checkpoints."""
