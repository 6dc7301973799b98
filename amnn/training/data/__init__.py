"""This package serves a run's inputs and labels in batches."""
