"""This package turns a converted model into a list of steps that compute in integers only."""
