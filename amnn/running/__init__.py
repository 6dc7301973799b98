"""This package runs a user's model: on any kind of batch, in a chosen mode, or from a CUDA graph."""
